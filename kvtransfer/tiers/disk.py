"""The disk tier: a data file of block-sized slots, and an index file with a record for each.

Nothing is synced. A record's checksum covers its hash and its slot's bytes, so damage from a crash
or a full disk is detected on reading, and is then only a cache miss.
"""

import fcntl
import logging
import os
import struct
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from baton.models.cache import KVSpec
from kvtransfer.memory.pool import Memory

logger = logging.getLogger(__name__)

VERSION = 1  # part of the directory's name, so a release never touches files of another format
_HEADER = struct.Struct("<32s16x")  # the fingerprint; it takes the place of slot 0's record
_RECORD = struct.Struct("<16s16sQQ")  # hash, parent's hash, time of writing in ns, checksum
_NO_HASH = bytes(16)
_MAX_IO_BYTES = 1 << 30  # Linux moves under 2 GiB in a call, and a state can be larger


class Record(NamedTuple):
    slot: int  # counted from 1
    hash: bytes
    parent: bytes
    written: int = 0


class DiskStorage:
    """Uses the first pair of files that it can lock, so a new worker inherits a dead one's."""

    def __init__(self, pool: Memory, kv: KVSpec, folder: Path, number: int | None) -> None:
        self._pool, self._block_bytes = pool, kv.block_bytes
        # A GPU pool is copied through host memory, and so is one of which only some parts are
        # stored. Staging block 0 saves, and block 1 loads.
        self._staging = None if pool.gpu is None and kv == pool.spec else pool.host_pool(kv, 2)
        self._has_warned = False
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.number, self._index = _lock_unused_index(folder, number)
        self._data = _open(folder / f"{self.number}.blocks")

    def restore(self, fingerprint: bytes, slots: int) -> list[Record]:
        """Returns the stored records. Files without this fingerprint are emptied first."""
        header = _HEADER.pack(fingerprint)
        kept = slots if os.pread(self._index, _HEADER.size, 0) == header else 0
        _truncate(self._index, _HEADER.size + kept * _RECORD.size)
        _truncate(self._data, kept * self._block_bytes)
        os.pwrite(self._index, header, 0)
        with open(self._index, "rb", closefd=False) as file:
            index = file.read()[_HEADER.size :]
        written_slots = os.fstat(self._data).st_size // self._block_bytes
        complete = min(len(index) // _RECORD.size, written_slots)
        entries = enumerate(_RECORD.iter_unpack(index[: complete * _RECORD.size]), 1)
        return [
            Record(slot, block_hash, b"" if parent == _NO_HASH else parent, written)
            for slot, (block_hash, parent, written, _) in entries
            if block_hash != _NO_HASH
        ]

    def save(self, blocks: Sequence[int], records: Sequence[Record]) -> int:
        for done, (block, record) in enumerate(zip(blocks, records, strict=True)):
            if self._staging:
                self._staging.copy_from(self._pool, [block], [0])
            data = self._staging.blocks[0] if self._staging else self._pool.blocks[block]
            checksum = _checksum(record, data)
            entry = _RECORD.pack(record.hash, record.parent, time.time_ns(), checksum)
            try:
                for piece, offset in self._pieces(record, data):
                    _write(self._data, piece, offset)
                _write(self._index, entry, record.slot * _RECORD.size)
            except OSError as error:
                self._warn(f"cannot be written: {error}")
                return done
        return len(blocks)

    def load(self, blocks: Sequence[int], records: Sequence[Record]) -> int:
        for done, (block, record) in enumerate(zip(blocks, records, strict=True)):
            data = self._staging.blocks[1] if self._staging else self._pool.blocks[block]
            if not self._read(record, data):
                self._warn("has a damaged block")
                return done
            if self._staging:
                self._pool.copy_from(self._staging, [1], [block])
        return len(blocks)

    def close(self) -> None:
        os.close(self._data)
        os.close(self._index)

    def _read(self, record: Record, data: np.ndarray) -> bool:
        try:
            *_, checksum = _RECORD.unpack(
                os.pread(self._index, _RECORD.size, record.slot * _RECORD.size)
            )
            pieces = self._pieces(record, data)
            size = sum(os.preadv(self._data, [piece], offset) for piece, offset in pieces)
        except (OSError, struct.error):
            return False
        return size == self._block_bytes and checksum == _checksum(record, data)

    def _pieces(self, record: Record, data: np.ndarray) -> Iterator[tuple[memoryview, int]]:
        """Yields the pieces of a slot's bytes, each with its offset in the data file."""
        origin = (record.slot - 1) * self._block_bytes
        for start in range(0, len(data), _MAX_IO_BYTES):
            yield data[start : start + _MAX_IO_BYTES].data, origin + start

    def _warn(self, fault: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            logger.warning("The disk tier %s. Such blocks are computed again.", fault)


def oldest_first(records: Iterable[Record]) -> list[Record]:
    """Returns the records whose whole prefix is stored, in eviction order: children first."""
    children = defaultdict(list)
    for record in {record.hash: record for record in records}.values():
        children[record.parent].append(record)
    reached = list(children[b""])
    for record in reached:  # a breadth-first walk, which appends to the list as it goes
        reached += children[record.hash]
    latest: defaultdict[bytes, int] = defaultdict(int)
    for record in reversed(reached):
        latest[record.hash] = max(latest[record.hash], record.written)
        latest[record.parent] = max(latest[record.parent], latest[record.hash])
    reached.reverse()  # so that among equals, children come first
    return sorted(reached, key=lambda record: latest[record.hash])


def _lock_unused_index(folder: Path, preferred: int | None) -> tuple[int, int]:
    numbers = count()
    number = next(numbers) if preferred is None else preferred
    while True:
        index = _open(folder / f"{number}.index")
        try:
            fcntl.flock(index, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(index)
            number = next(numbers)
        else:
            return number, index


def _open(path: Path) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o600)  # private, as KV can reveal its prompt


def _truncate(file: int, size: int) -> None:
    os.ftruncate(file, min(size, os.fstat(file).st_size))


def _write(file: int, data: bytes | memoryview, offset: int) -> None:
    if os.pwrite(file, data, offset) < len(data):
        raise OSError("the disk is full")


def _checksum(record: Record, data: np.ndarray) -> int:
    digest = xxhash.xxh3_64(record.hash)
    digest.update(data.data)
    return digest.intdigest()
