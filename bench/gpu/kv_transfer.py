"""Checks and times KV transfers on one GPU: the kernels, then a transfer between two processes.

Everything runs in child processes, so that a crash or a hang loses only these results.
"""

import ctypes
import logging
import multiprocessing
import os
import signal
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from cupy.cuda import runtime

from baton.models.cache import KVPart, KVSpec
from bench.gpu.results import Result, check, figure
from kvtransfer.hello import Shard
from kvtransfer.memory.gpu import CudaMemory, DeviceMemory, PinnedMemory
from kvtransfer.transport.agent import Agent

_SECONDS = 23
_LLAMA = KVPart(heads=8, layers=32, pages=2, width=128, dtype="bfloat16")
_KIMI = KVPart(heads=1, layers=61, pages=1, width=576, dtype="bfloat16")
_TINY = KVPart(heads=3, layers=1, pages=1, width=16, dtype="float8_e4m3fn")
_SPEC, _ALL_HEADS = KVSpec((_LLAMA,)), [range(_LLAMA.heads)]
_READ_BLOCKS = 256  # of Llama's blocks: the size of one read by a worker
_COMPARED_BLOCKS = 24
_FAR_BLOCK = (4 << 30) // _LLAMA.block_bytes + 3


class _Offer(NamedTuple):
    """The holder's message to the reader: a NIXL pool or a CUDA IPC handle, and its contents."""

    pool: Shard | bytes
    blocks: list[int]
    checksums: list[bytes]


def measure() -> Iterator[Result]:
    context = multiprocessing.get_context("spawn")
    (results, report), (offers, offer) = context.Pipe(False), context.Pipe(False)
    children = [
        context.Process(target=_hold, args=(offer,), daemon=True),
        context.Process(target=_read, args=(offers, report), daemon=True),
    ]
    try:
        for child in children:
            child.start()
        for end in (report, offers, offer):  # so that a child's death closes its pipe
            end.close()
        yield from _collect(results, time.monotonic() + _SECONDS)
    finally:
        for child in reversed(children):
            if child.pid:
                child.kill()
                child.join(timeout=0.5)


def _collect(results: Connection, deadline: float) -> Iterator[Result]:
    try:
        while results.poll(max(0, deadline - time.monotonic())):
            if (result := results.recv()) is None:
                return
            yield result
        yield check(f"KV transfers end within {_SECONDS} s", False)
    except EOFError:
        yield check("the KV reader's process survives", False)


def _begin_child() -> None:
    signal.alarm(_SECONDS + 2)  # ends the child even if the parent has been killed
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
    logging.getLogger("kvtransfer").setLevel(logging.INFO)


def _hold(offers: Connection) -> None:
    _begin_child()
    memory, blocks = DeviceMemory(_SPEC, 2 * _READ_BLOCKS), _scattered(seed=1)
    _fill(memory, blocks)
    pool: Shard | bytes
    if find_spec("nixl_cu13"):
        agent = Agent("holder", memory, _ALL_HEADS)
        agent.set_serving(True)
        pool = agent.pool
    else:
        pool = runtime.ipcGetMemHandle(memory.address)
    offers.send(_Offer(pool, blocks, memory.checksums(blocks, 0)))
    signal.pause()


def _read(offers: Connection, results: Connection) -> None:
    _begin_child()
    checks = _check_checksums(), _check_copies(), _check_parts()
    for stage in (*checks, _time_kernels(), _transfer(offers)):
        try:
            for result in stage:
                results.send(result)
        except Exception as error:
            traceback.print_exc()
            results.send(check(f"KV transfers raise nothing, but got {error!r}", False))
    ctypes.CDLL(None).fflush(None)  # flushes UCX's output before this process is killed
    results.send(None)


def _check_checksums() -> Iterator[Result]:
    # Kimi's head ends inside a tile, and the tiny blocks take more than one launch.
    for name, part, count in (("Llama", _LLAMA, 5), ("Kimi", _KIMI, 5), ("tiny", _TINY, 5000)):
        memory, blocks = DeviceMemory(KVSpec((part,)), count), range(count - 1, -1, -1)
        yield check(f"a new pool of {name} blocks is zero", not memory.blocks.get().any())
        data = _random(count, memory.part(0).shape)
        _store(memory.blocks, data)
        expected = [_checksums(data[block]) for block in blocks]
        yield check(f"checksums of {name} blocks", memory.checksums(blocks, 0) == expected)
    memory = DeviceMemory(_SPEC, 3)
    data = np.stack([_contents(0)] * 3)
    data[1, 5, -1] ^= 0x80
    words = data[2, 2].view(np.uint64)
    words[[7, 9000]] = words[[9000, 7]]
    _store(memory.blocks, data)
    whole, flipped, swapped = (np.frombuffer(s, np.uint64) for s in memory.checksums(range(3), 0))
    for name, sums, head in (("a flipped bit", flipped, 5), ("swapped words", swapped, 2)):
        changed = np.flatnonzero(sums != whole).tolist()
        yield check(f"checksums find {name} in the right head", changed == [head])


def _check_copies() -> Iterator[Result]:
    pool, theirs, ours = DeviceMemory(_SPEC, _FAR_BLOCK + 2), [_FAR_BLOCK, 0, 6], [1, 3, 0]
    _fill(pool, theirs)
    data, sums = np.stack([_contents(block) for block in theirs]), pool.checksums(theirs, 0)
    yield check("checksums beyond 4 GiB", sums == [_checksums(block) for block in data])

    narrow = DeviceMemory(_SPEC.narrowed([range(2)]), 4)
    narrow.copy_from(pool, theirs, ours, pool.runs(_ALL_HEADS, [range(4, 6)], [0]))
    got = narrow.part(0).get()
    is_exact = np.array_equal(got[ours], data[:, 4:6]) and not got[2].any()
    is_same = narrow.checksums(ours, 0) == _of_heads(sums, range(4, 6))
    yield check("resharding 8 heads to 2 keeps bytes and checksums", is_exact and is_same)
    pool.copy_from(narrow, [1], [2], pool.runs([range(3, 5)], _ALL_HEADS, [0]))
    expected = np.zeros_like(data[0])
    expected[3:5] = data[0, 4:6]
    yield check("resharding 2 heads to 8", np.array_equal(pool.part(0)[2].get(), expected))

    pinned, back = PinnedMemory(_SPEC, 4), [4, _FAR_BLOCK + 1, 1]
    pinned.copy_from(pool, theirs, ours)
    is_exact = np.array_equal(pinned.part(0)[ours], data) and pinned.checksums(ours, 0) == sums
    pool.copy_from(pinned, ours, back)
    is_exact &= np.array_equal(np.stack([pool.part(0)[block].get() for block in back]), data)
    yield check("a round trip through pinned memory, from and to beyond 4 GiB", is_exact)


def _check_parts() -> Iterator[Result]:
    spec = KVSpec((_KIMI, _TINY))
    pool, data = DeviceMemory(spec, 3), _random(3, (3, spec.block_bytes))
    _store(pool.blocks, data)
    target, draft = np.split(data, [_KIMI.block_bytes], axis=1)
    for index, (part, own) in enumerate(zip(spec.parts, (target, draft), strict=True)):
        expected = [_checksums(block.reshape(part.heads, -1)) for block in own]
        yield check(
            f"checksums of a block's part {index}", pool.checksums(range(3), index) == expected
        )
    pinned = PinnedMemory(spec.narrowed([range(0), range(_TINY.heads)]), 2)
    pinned.copy_from(pool, [2], [1])
    pool.copy_from(pinned, [1], [0])
    draft[0] = draft[2]
    yield check("a round trip of the draft's part alone", np.array_equal(pool.blocks.get(), data))


def _time_kernels() -> Iterator[Result]:
    pool, pinned = DeviceMemory(_SPEC, 2 * _READ_BLOCKS), PinnedMemory(_SPEC, _READ_BLOCKS)
    blocks, slots = _scattered(seed=1), range(_READ_BLOCKS)
    others = sorted(set(range(2 * _READ_BLOCKS)) - set(blocks))
    size, note = _READ_BLOCKS * _LLAMA.block_bytes, f"{_READ_BLOCKS} scattered blocks of 2 MiB"
    yield _time("KV checksums", size, lambda: pool.checksums(blocks, 0), note)
    yield _time("KV copy on the GPU", size, lambda: pool.copy_from(pool, blocks, others), note)
    yield _time("KV to pinned memory", size, lambda: pinned.copy_from(pool, blocks, slots), note)
    yield _time("KV from pinned memory", size, lambda: pool.copy_from(pinned, slots, blocks), note)


def _transfer(offers: Connection) -> Iterator[Result]:
    offer: _Offer = offers.recv()
    kind = _NixlReader if isinstance(offer.pool, Shard) else _IpcReader
    source = offer.pool if isinstance(offer.pool, Shard) else runtime.ipcOpenMemHandle(offer.pool)
    for name, heads in (("whole blocks", range(8)), ("half the heads", range(4, 8))):
        memory = DeviceMemory(_SPEC.narrowed([heads]), 2 * _READ_BLOCKS)
        yield from _receive(f"KV transfer of {name}", kind(source, memory, heads), offer)


class _NixlReader:
    def __init__(self, source: Any, memory: CudaMemory, heads: range) -> None:
        self.memory, self.heads, self._source = memory, heads, source
        self._agent = Agent(f"reader-of-{len(heads)}", memory, [heads])

    def read(self, theirs: Sequence[int], ours: Sequence[int]) -> list[bytes] | None:
        sums = self._agent.read([self._source], theirs, ours, [0]).result()
        return sums[0] if sums else None

    def transport(self) -> str:
        return f"NIXL over {self._agent.transports.used.get('intra-node', 'an unknown transport')}"


class _IpcReader:
    def __init__(self, address: Any, memory: CudaMemory, heads: range) -> None:
        self.memory, self.heads = memory, heads
        # The copy kernel needs only to know where the holder's pool is mapped, and its shape.
        blocks = SimpleNamespace(shape=(2 * _READ_BLOCKS, _LLAMA.block_bytes))
        self._source: Any = SimpleNamespace(address=address, blocks=blocks, gpu=memory.gpu)
        self._runs = memory.runs(_ALL_HEADS, [heads], [0])

    def read(self, theirs: Sequence[int], ours: Sequence[int]) -> list[bytes] | None:
        self.memory.copy_from(self._source, theirs, ours, self._runs)
        return self.memory.checksums(ours, 0)

    def transport(self) -> str:
        return "a CUDA IPC handle and the copy kernel, as NIXL is not installed"


def _receive(name: str, reader: _NixlReader | _IpcReader, offer: _Offer) -> Iterator[Result]:
    theirs, ours, heads = offer.blocks, _scattered(seed=2), reader.heads
    expected, few = _of_heads(offer.checksums, heads), slice(_COMPARED_BLOCKS)
    is_exact = reader.read(theirs[few], ours[few]) == expected[few] and all(
        np.array_equal(reader.memory.part(0)[our].get(), _contents(their)[heads])
        for their, our in zip(theirs[few], ours[few], strict=True)
    )
    yield check(f"{name} keeps bytes and checksums", is_exact)
    size, landed = len(ours) * len(heads) * _LLAMA.head_bytes, []
    note = f"{reader.transport()}; {size >> 20} MiB, scattered, with checksums, on one GPU"
    timing = _time(name, size, lambda: landed.append(reader.read(theirs, ours)), note)
    is_exact = all(sums == expected for sums in landed)
    yield check(f"{name} keeps checksums while timed", is_exact)
    if is_exact:
        yield timing


def _time(name: str, size: int, work: Callable[[], object], note: str) -> Result:
    """The median wall time of whole calls. Slow calls are repeated fewer times."""
    seconds: list[float] = []
    while len(seconds) < 15 and sum(seconds) < 0.5:
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    rate = size / float(np.median(seconds)) / 1e9
    return figure(name, rate, "GB/s", note)


def _scattered(seed: int) -> list[int]:
    return np.random.default_rng(seed).permutation(2 * _READ_BLOCKS)[:_READ_BLOCKS].tolist()


def _random(seed: int, shape: tuple[int, ...]) -> np.ndarray:
    words = np.random.PCG64(seed).random_raw(int(np.prod(shape)) // 8)
    return words.view(np.uint8).reshape(shape)


def _contents(block: int) -> np.ndarray:
    """Either process can work out what a Llama block should hold."""
    return _random(block, (_LLAMA.heads, _LLAMA.head_bytes))


def _fill(memory: DeviceMemory, blocks: Sequence[int]) -> None:
    for block in blocks:
        _store(memory.blocks[block], _contents(block))


def _store(target: Any, data: np.ndarray) -> None:
    target.set(data.reshape(target.shape))
    runtime.deviceSynchronize()  # the pool's stream does not wait for the default one


def _checksums(block: np.ndarray) -> bytes:
    """The checksum kernel's expected result, in NumPy."""
    words = block.view(np.uint64)
    words = words + np.arange(1, words.shape[1] + 1, dtype=np.uint64) * 0x9E3779B97F4A7C15
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words = (words ^ (words >> shift)) * factor
    return words.sum(axis=1).tobytes()


def _of_heads(checksums: list[bytes], heads: range) -> list[bytes]:
    return [block[8 * heads.start : 8 * heads.stop] for block in checksums]
