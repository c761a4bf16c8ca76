import asyncio
import ctypes
import threading
import time

import pytest
from msgspec.structs import replace

from baton.directory import Listing
from baton.errors import SetupError
from baton.models.layout import Layout
from cluster.config import Model
from cluster.planning.models import resolve_model
from decode.policy import DecodePolicy
from engine.distributed.groups import ProcessGroup
from engine.executor import progress
from engine.executor import rank as rank_module
from engine.executor.rank import Rank
from engine.executor.replica import Replica
from tests.support.hub import Hub
from tests.support.ranks import MemoryStore
from tests.support.rig import MemoryDirectory, group


@pytest.fixture(autouse=True)
def frequent_reports(monkeypatch):
    monkeypatch.setattr(progress, "_REPEAT_SECONDS", 0.01)


def start(replica, directory, *models):
    """A rank for each model, as if on nodes whose folders differ."""

    async def start_ranks(name, on_progress):
        options = {"host": "127.0.0.1", "store": MemoryStore(), "on_progress": on_progress}
        policy, layout = DecodePolicy(64, 32, 64, 0), Layout(tp=len(models))
        specs = [group(model, "decode", layout=layout, step_timeout=2) for model in models]
        return [Rank(name, spec, policy, index, **options) for index, spec in enumerate(specs)]

    return asyncio.create_task(replica.start("decode", start_ranks, directory))


async def listed(directory, condition):
    async with asyncio.timeout(60):
        while not (found := list(filter(condition, directory.listings()))):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return found[0]


async def test_ranks_wait_and_stay_listed_while_one_downloads(tiny, tmp_path, monkeypatch):
    replica, directory = Replica(), MemoryDirectory()
    directory.publish(Listing("died-while-loading", 0.3))
    with Hub(tiny.folder) as hub:
        hub.use(monkeypatch, tmp_path)
        remote = resolve_model(Model(source=hub.repo, dtype=tiny.dtype), with_weights=False)
        hub.flowing.clear()
        starting = start(replica, directory, tiny, remote)
        loading = await listed(directory, lambda listing: listing.progress > 0.5)
        directory.withdraw(loading.id)
        await asyncio.sleep(2.2)  # beyond the step time-out, which also bounds a rendezvous
        assert directory.listings() == [loading]
        assert loading.progress < 0.75
        hub.flowing.set()
        await starting
    ready = await listed(directory, lambda listing: listing.info)
    await asyncio.sleep(0.05)
    assert directory.listings() == [ready]
    await replica.stop()


async def test_a_rank_that_starts_late_does_not_time_the_others_out(tiny, monkeypatch):
    delays, kernels_for = [0, 2.2], rank_module.kernels_for  # beyond the step time-out

    def slowly(spec):
        time.sleep(delays.pop())
        return kernels_for(spec)

    monkeypatch.setattr(rank_module, "kernels_for", slowly)
    replica, directory = Replica(), MemoryDirectory()
    await start(replica, directory, tiny, tiny)
    assert await listed(directory, lambda listing: listing.info)
    await replica.stop()


async def test_a_replica_that_loads_while_the_head_is_away_is_listed_later(tiny, monkeypatch):
    def refuse(*_):
        raise TimeoutError

    replica, directory = Replica(), MemoryDirectory()
    monkeypatch.setattr("engine.executor.replica._RELIST_SECONDS", 0.01)
    with monkeypatch.context() as away:
        for call in ("listings", "publish", "withdraw"):
            away.setattr(directory, call, refuse)
        await start(replica, directory, tiny)
    ready = await listed(directory, lambda listing: listing.info)
    assert directory.listings() == [ready]
    await replica.check_health()
    await replica.stop()


async def test_a_shuffled_all_gather_stops_the_start_before_any_weights_load(tiny, monkeypatch):
    gather = ProcessGroup.all_gather

    def shuffled_if_large(group, x):
        return gather(group, x).flip(0) if x.nbytes > 100_000 else gather(group, x)

    monkeypatch.setattr(ProcessGroup, "all_gather", shuffled_if_large)
    monkeypatch.setattr(rank_module, "fetch_model", lambda *_: pytest.fail("weights were fetched"))
    with pytest.raises(SetupError, match="ranks 0 to 1 did not return their parts in order"):
        await start(Replica(), MemoryDirectory(), tiny, tiny)


async def test_one_ranks_error_is_not_hidden_by_anothers_progress(tiny, tmp_path):
    directory = MemoryDirectory()
    with pytest.raises(SetupError):
        await start(Replica(), directory, tiny, replace(tiny, folder=str(tmp_path / "absent")))
    await asyncio.sleep(0.05)
    (listing,) = directory.listings()
    assert "has no folder" in listing.error


async def test_a_ranks_thread_has_the_stack_that_the_kernels_need(tiny):
    def own_stack():
        libc, attributes, size = ctypes.CDLL(None), (ctypes.c_long * 16)(), ctypes.c_size_t()
        libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes)
        libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
        return size.value

    threading.stack_size(2 << 20)  # as under `ulimit -s unlimited`
    options = {"host": "127.0.0.1", "store": MemoryStore(), "on_progress": print}
    rank = Rank("decode", group(tiny, "decode"), DecodePolicy(64, 32, 64), 0, **options)
    assert await rank._on_thread(own_stack) >= 8 << 20
    await rank.stop()
