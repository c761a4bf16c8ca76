"""Sends rows to the workers that hold their experts, and brings the results back."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.distributed.groups import ParallelGroups, ProcessGroup


def dispatch(
    groups: ParallelGroups,
    count: int,
    x: Tensor,
    routes: Tensor,
    mix: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """`mix` runs this rank's share of the `count` experts. All peers must call, even with no rows.

    Each of a worker's shards has all its rows and deals with its own peers, so that together they
    reach every rank once. A row goes to a peer once, however many of its experts are there.
    """
    peers, chosen = groups.peers, routes[:, : routes.shape[1] // 2]
    held = (groups.layout.experts(rank, count) for rank in peers.members)
    wanted = [((chosen >= own.start) & (chosen < own.stop)).any(1).nonzero()[:, 0] for own in held]
    sent, ones = [len(rows) for rows in wanted], [1] * peers.size
    received = peers.all_to_all(torch.tensor(sent), ones, ones).tolist()

    arrived = peers.all_to_all(torch.cat([x, routes], dim=1)[torch.cat(wanted)], sent, received)
    their_x, their_routes = arrived.tensor_split([x.shape[1]], dim=1)
    results = peers.all_to_all(mix(their_x.contiguous(), their_routes.contiguous()), received, sent)

    out = torch.zeros_like(x)
    for rows, result in zip(wanted, results.split(sent), strict=True):
        out[rows] += result
    return out


def broadcast(
    peers: ProcessGroup, x: Tensor, routes: Tensor, mix: Callable[[Tensor, Tensor], Tensor]
) -> Tensor:
    """The same on GPUs: every row goes to every peer, and all must have equally many.

    That sends more, but no size depends on the routes, so the host never waits to read them and a
    graph can hold the exchange.
    """
    return peers.reduce_scatter(mix(peers.all_gather(x), peers.all_gather(routes)))
