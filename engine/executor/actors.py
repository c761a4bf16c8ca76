"""Starts a replica's ranks: in its own process if there is one, or else as Ray actors.

Ray only starts, watches and stops them. It has no part in a step.
"""

import asyncio
import gc
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import pynvml
import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.experimental import internal_kv
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from baton.errors import SetupError
from baton.messages import WorkerInfo
from baton.specs import GroupSpec
from engine.executor.messages import RankHandle, RankInfo
from engine.scheduler.batch import Policy

_NAMESPACE = b"baton-ranks"
_PING_SECONDS = 2
_SILENCE_SECONDS = 10  # a started rank that answers no ping for this long counts as hung
_START_SILENCE_SECONDS = 300  # imports and kernel compilers hold the GIL for long
_CLEANUP = ThreadPoolExecutor(1)  # while the head is away, each job would hold a thread


def bundles(group: GroupSpec) -> list[dict[str, float]]:
    """The placement group: the replica itself, then its ranks."""
    return [{"memory": float(1 << 20)}, *[_rank_bundle(group)] * group.layout.ranks]


def _rank_bundle(group: GroupSpec) -> dict[str, float]:
    """Reserves room for a rank's weights and KV pool, so that Ray spreads ranks over nodes."""
    if group.device == "cuda":
        return {"GPU": 1.0}  # never a fraction: NCCL refuses two ranks on one GPU
    pool = group.kv_blocks * group.model.kv.shard(group.layout).block_bytes
    return {"memory": float(group.rank_bytes + pool)}


async def start_ranks(
    group: GroupSpec, policy: Policy, replica: str, on_progress: Callable[[float], None]
) -> list[RankHandle]:
    make = partial(_make_rank, replica, group, policy, on_progress)
    if group.layout.ranks == 1:
        return [make(0)]
    placement = ray.util.get_current_placement_group()
    assert placement
    actor_class: Any = ray.remote(_RankActor)
    actors = [
        actor_class.options(
            num_cpus=0,
            num_gpus=_rank_bundle(group).get("GPU", 0),  # the actor sees only that GPU
            scheduling_strategy=PlacementGroupSchedulingStrategy(placement, bundle),
        ).remote()
        for bundle in range(1, group.layout.ranks + 1)
    ]
    # Neighbouring ranks communicate most, so they should share a node. Within one, Ray hands out
    # GPUs in any order, and NCCL's NVLS algorithms place parts by GPU where they should by rank.
    places = await asyncio.gather(*(actor.place.remote() for actor in actors))
    order = sorted(range(len(actors)), key=places.__getitem__)
    return [_RemoteRank(actors[i], partial(make, rank), replica) for rank, i in enumerate(order)]


def _pci_address(uuid: str) -> tuple[int, ...]:
    """Empty without a GPU. The ranks check their order in any case, once they have connected."""
    with suppress(pynvml.NVMLError):
        if uuid:
            pynvml.nvmlInit()
            info = pynvml.nvmlDeviceGetPciInfo(pynvml.nvmlDeviceGetHandleByUUID(uuid))
            return info.domain, info.bus, info.device
    return ()


def _make_rank(
    replica: str, group: GroupSpec, policy: Policy, on_progress: Callable[[float], None], index: int
) -> RankHandle:
    # Imported here, because the processes that deploy and supervise ranks have no use for torch.
    from engine.executor.rank import Rank

    return Rank(
        replica,
        group,
        policy,
        index,
        host=ray.util.get_node_ip_address(),
        store=_RayStore(replica),
        on_progress=on_progress if index == 0 else lambda fraction: None,
    )


@dataclass
class _RayStore:
    replica: str

    def put(self, key: str, value: bytes) -> None:
        internal_kv._internal_kv_put(f"{self.replica}/{key}", value, namespace=_NAMESPACE)

    def get(self, key: str) -> bytes | None:
        return internal_kv._internal_kv_get(f"{self.replica}/{key}", namespace=_NAMESPACE)

    def clear(self) -> None:
        internal_kv._internal_kv_del(f"{self.replica}/", del_by_prefix=True, namespace=_NAMESPACE)


class _RankActor:
    async def place(self) -> tuple[str, tuple[int, ...]]:
        gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "")  # Baton gives Ray a list of UUIDs
        return ray.get_runtime_context().get_node_id(), _pci_address(gpu)

    async def ping(self) -> None:
        pass

    async def prepare(self, make: Callable[[], RankHandle]) -> None:
        self._rank = make()
        await self._rank.prepare()

    async def connect(self) -> None:
        await self._rank.connect()

    async def load(self) -> dict[int, int]:
        return await self._rank.load()

    async def reserve(self) -> RankInfo:
        return await self._rank.reserve()

    async def start(self, infos: list[RankInfo], weights: int) -> WorkerInfo | None:
        info = await self._rank.start(infos, weights)
        # As Serve does for a replica. A full collection of torch's objects pauses steps for 100 ms.
        gc.collect()
        gc.freeze()
        return info

    async def failure(self) -> str:
        return await self._rank.failure()

    async def drain(self) -> None:
        await self._rank.drain()

    async def exit(self) -> None:
        os._exit(0)


class _RemoteRank:
    """The replica's end of a `_RankActor`."""

    def __init__(self, actor: Any, make: Callable[[], RankHandle], replica: str) -> None:
        self._actor, self._make, self._store = actor, make, _RayStore(replica)

    async def prepare(self) -> None:
        await self._watched(self._actor.prepare.remote(self._make), _START_SILENCE_SECONDS)

    async def connect(self) -> None:
        await self._watched(self._actor.connect.remote(), _START_SILENCE_SECONDS)

    async def load(self) -> dict[int, int]:
        return await self._watched(self._actor.load.remote(), _START_SILENCE_SECONDS)

    async def reserve(self) -> RankInfo:
        return await self._watched(self._actor.reserve.remote(), _START_SILENCE_SECONDS)

    async def start(self, infos: list[RankInfo], weights: int) -> WorkerInfo | None:
        return await self._watched(self._actor.start.remote(infos, weights), _START_SILENCE_SECONDS)

    async def failure(self) -> str:
        try:
            return await self._watched(self._actor.failure.remote(), _SILENCE_SECONDS)
        except RayActorError:
            return "its process has died"
        except TimeoutError as error:
            return str(error)

    async def drain(self) -> None:
        with suppress(RayActorError):
            await self._actor.drain.remote()

    async def stop(self) -> None:
        killed = asyncio.wrap_future(_CLEANUP.submit(self._kill))
        if not (await asyncio.wait([killed], timeout=_PING_SECONDS))[0]:
            self._actor.exit.remote()  # `ray.kill` needs the head, and a direct call does not
        await killed

    def _kill(self) -> None:
        ray.kill(self._actor)
        self._store.clear()

    async def _watched(self, call: Any, silence: float) -> Any:
        """Waits for the call however long it takes, as long as the process still answers pings."""
        result = asyncio.ensure_future(call)
        try:
            while not (await asyncio.wait([result], timeout=_PING_SECONDS))[0]:
                await asyncio.wait_for(self._actor.ping.remote(), silence)
            return result.result()
        except RayTaskError as error:
            raise error.cause if isinstance(error.cause, SetupError) else error from None
        except TimeoutError:
            raise TimeoutError(f"its process has not answered for {silence:g} s") from None
        finally:
            result.cancel()
