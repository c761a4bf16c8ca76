"""Expert parallelism: sends tokens to the ranks that hold their experts, and combines results."""

from collections.abc import Callable
from typing import TypeAlias

import torch
from torch import Tensor

from engine.distributed.groups import ParallelGroups, ProcessGroup

LocalExperts: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # (x, routes) -> this rank's output


def all_to_all_moe(
    groups: ParallelGroups, num_experts: int, x: Tensor, routes: Tensor, experts: LocalExperts
) -> Tensor:
    """Dispatch and combine by all-to-all, on CPUs. Every peer must call it, even with no tokens.

    Each rank of a worker has all of the worker's tokens and exchanges them with its own peers, so
    every rank is reached once. A token goes to a peer once, however many of its experts are there.
    """
    peers, chosen = groups.peers, routes[:, : routes.shape[1] // 2]
    held = (groups.layout.experts(rank, num_experts) for rank in peers.members)
    wanted = [((chosen >= own.start) & (chosen < own.stop)).any(1).nonzero()[:, 0] for own in held]
    sent, ones = [len(rows) for rows in wanted], [1] * peers.size
    received = peers.all_to_all(torch.tensor(sent), ones, ones).tolist()

    arrived = peers.all_to_all(torch.cat([x, routes], dim=1)[torch.cat(wanted)], sent, received)
    their_x, their_routes = arrived.tensor_split([x.shape[1]], dim=1)
    computed = experts(their_x.contiguous(), their_routes.contiguous())
    results = peers.all_to_all(computed, received, sent)

    out = torch.zeros_like(x)
    for rows, result in zip(wanted, results.split(sent), strict=True):
        out[rows] += result
    return out


def all_gather_moe(peers: ProcessGroup, x: Tensor, routes: Tensor, experts: LocalExperts) -> Tensor:
    """Dispatch by all-gather and combine by reduce-scatter, on GPUs. Peers pad to equal sizes.

    This sends more data than an all-to-all, but no size depends on the routes, so the host never
    waits for them and a CUDA graph can capture the exchange.
    """
    return peers.reduce_scatter(experts(peers.all_gather(x), peers.all_gather(routes)))
