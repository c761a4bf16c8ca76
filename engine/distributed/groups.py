"""The sets of ranks that one rank works with, and their collectives.

Groups are built directly, so there is no default process group, and ranks can share a process.
"""

import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import AllgatherOptions
from torch.nn.functional import pad

from baton.models.layout import Layout, part
from engine.distributed.rendezvous import RendezvousStore


class ProcessGroup:
    """Every member must make the same calls in the same order. A team of one makes none."""

    def __init__(self, members: range, rank: int) -> None:
        self.members, self.size, self.index = members, len(members), members.index(rank)
        self.leads = self.index == 0
        self._group: Any = None
        self._nccl: Any = None  # for tensors on GPUs; what the hosts tell each other stays on gloo

    def connect(self, store: dist.Store, host: str, timeout: float, device: torch.device) -> None:
        if self.size == 1 or self._group:
            return
        if device.type == "cuda":
            nccl: Any = dist.ProcessGroupNCCL
            settings = nccl.Options()
            settings._timeout = timedelta(seconds=timeout)
            own = dist.PrefixStore(f"nccl {self.members}", store)
            self._nccl = nccl(own, self.index, self.size, settings)
        gloo: Any = dist.ProcessGroupGloo
        options = gloo._Options()
        # Left to itself, gloo looks up the machine's name and listens wherever that points.
        options._devices = [gloo.create_device(hostname=host)]
        options._timeout, options._threads = timedelta(seconds=timeout), 1
        self._group = gloo(
            dist.PrefixStore(str(self.members), store), self.index, self.size, options
        )

    def once(self, x: Tensor) -> Tensor | None:
        """For what all members hold, and an `all_reduce` must count once."""
        return x if self.leads else None

    def all_reduce(self, x: Tensor) -> Tensor:
        """May overwrite `x`. On CPUs it adds in the members' order.

        A ring's order would depend on a row's place in the batch.
        """
        if self.size == 1 or not len(x):
            return x
        if x.is_cuda:
            _run(self._nccl.allreduce, dist.AllreduceOptions(), [x])
            return x
        total, *others = self._gather(x)
        for other in others:
            total += other
        return total

    def all_gather_columns(self, x: Tensor, width: int) -> Tensor:
        """Each member has its `part` of `width` columns."""
        if self.size == 1:
            return x
        padded = self._gather(pad(x, (0, -(-width // self.size) - x.shape[1])))
        widths = (len(part(width, index, self.size)) for index in range(self.size))
        return torch.cat([own[:, :count] for own, count in zip(padded, widths, strict=True)], dim=1)

    def all_gather(self, x: Tensor) -> Tensor:
        out = x.new_empty(self.size * len(x), *x.shape[1:])
        _run(self._carrier(x)._allgather_base, AllgatherOptions(), out, x)
        return out

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """Takes rows as `join_rows` gives them."""
        out = x.new_empty(len(x) // self.size, *x.shape[1:])
        _run(self._carrier(x)._reduce_scatter_base, dist.ReduceScatterOptions(), out, x)
        return out

    def each(self, number: int) -> list[int]:
        """Every member's."""
        return [number] if self.size == 1 else self.all_gather(torch.tensor([number])).tolist()

    def most(self, numbers: Sequence[int]) -> list[int]:
        """The largest of each among the members."""
        return self.all_gather(torch.tensor([numbers])).amax(0).tolist()

    def any(self, flag: bool) -> bool:
        return any(self.each(int(flag)))

    def all_to_all(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """All-to-all: `sent[i]` of the rows go to member i, and `received[i]` come from it."""
        out = rows.new_empty(sum(received), *rows.shape[1:])
        self._group.alltoall_base(out, rows, received, sent).wait()
        return out

    def _gather(self, x: Tensor) -> tuple[Tensor, ...]:
        return self.all_gather(x).chunk(self.size)

    def _carrier(self, x: Tensor) -> Any:
        return self._nccl if x.is_cuda else self._group


def _run(collective: Any, options: Any, *tensors: Any) -> None:
    options.asyncOp = False  # NCCL then queues it on the current stream, and returns no handle
    if work := collective(*tensors, options):
        work.wait()


class ParallelGroups:
    def __init__(self, layout: Layout | None = None, rank: int = 0) -> None:
        self.layout = layout = layout or Layout()
        self.rank = rank

        def run_of(size: int) -> range:
            return range(rank - rank % size, rank - rank % size + size)

        # The ranks of this rank's worker, and those among them that divide the attention heads.
        self.shards = ProcessGroup(run_of(layout.shards), rank)
        self.heads = (
            self.shards if layout.tp == layout.shards else ProcessGroup(run_of(layout.tp), rank)
        )
        # The same shard of every worker, if the workers hold each other's experts.
        across = range(rank % layout.shards, layout.ranks, layout.shards)
        self.peers = ProcessGroup(across if layout.lockstep else run_of(1), rank)
        self.is_alone = self.shards.size == self.peers.size == 1

    def connect(
        self, board: RendezvousStore, host: str, timeout: float, device: torch.device
    ) -> None:
        """A collective that lasts over `timeout` seconds will raise."""
        self._store = _BoardStore(board, timeout)  # torch keeps no reference to it
        for team in (self.shards, self.heads, self.peers):
            team.connect(self._store, host, timeout, device)


class _BoardStore(dist.Store):
    """torch's own store would listen on all interfaces, unguarded."""

    def __init__(self, board: RendezvousStore, timeout: float) -> None:
        super().__init__()
        self._board, self._timeout = board, timeout

    def set(self, key: str, value: Any) -> None:
        self._board.put(key, value)

    def get(self, key: str) -> bytes:
        deadline = time.monotonic() + self._timeout
        while (value := self._board.get(key)) is None:
            if time.monotonic() > deadline:
                raise TimeoutError("another rank has not come to connect")
            time.sleep(0.01)
        return value

    def check(self, keys: list[str]) -> bool:
        return all(self._board.get(key) is not None for key in keys)

    def wait(self, keys: list[str], timeout: object = None) -> None:
        for key in keys:
            self.get(key)
