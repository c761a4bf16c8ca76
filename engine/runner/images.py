"""Encodes images on a thread of their own, so that a slow image delays no decode and no rank."""

import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter
from typing import TypeAlias

import torch
from cachetools import LRUCache
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from baton.messages import Image, Tenant
from baton.specs import IMAGE_CACHE_BYTES
from engine.scheduler.plan import ImageSlot

_TAIL_SHARE = 8  # tails get one eighth of the cache


Tower: TypeAlias = Callable[[Image], Tensor]


class _Abandoned(Exception):
    """The image's sequence has ended."""


class ImageEncoder:
    """A slot holds an image's embeddings while a sequence needs them. Recent images are cached.

    An image's last tokens (its tail) may lie in a partial block, which is neither cached nor
    transferred. So the tail's embeddings are cached longer, and sent along with a KV transfer.
    """

    def __init__(
        self, make_tower: Callable[[Callable[[], None]], Tower], width: int, device: torch.device
    ) -> None:
        """`make_tower` is given a function that the tower must call before each layer."""
        self._encode, self._width = make_tower(self._stop_if_abandoned), width
        # The tenant whose turn is next comes first.
        self._queues: dict[Tenant, deque[tuple[ImageSlot, Future[None]]]] = {}
        self._current: ImageSlot | None = None
        size, tails = attrgetter("nbytes"), IMAGE_CACHE_BYTES // _TAIL_SHARE
        self._cache: LRUCache[bytes, Tensor] = LRUCache(IMAGE_CACHE_BYTES - tails, size)
        self._tails: LRUCache[bytes, Tensor] = LRUCache(tails, size)
        self._lock = threading.Lock()
        self._thread = ThreadPoolExecutor(1, "baton-images", _prepare_thread, (device,))
        self.encoded = 0
        self.encoding_since: float | None = None

    def submit(self, slot: ImageSlot) -> Future[None] | None:
        """Sets the slot's embeddings. Returns a future unless they were cached."""
        if self._fill_from_cache(slot):
            return None
        filled = Future[None]()
        with self._lock:
            self._queues.setdefault(slot.tenant, deque()).append((slot, filled))
        self._thread.submit(self._take_turn)
        return filled

    def attachment(self, key: bytes) -> bytes | None:
        with self._lock:
            tail = self._tails.get(key)
        return None if tail is None else tail.numpy().tobytes()

    def attach(self, key: bytes, data: bytes) -> None:
        tail = torch.frombuffer(bytearray(data), dtype=torch.float32).view(-1, self._width)
        with self._lock:
            self._tails[key] = tail

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _take_turn(self) -> None:
        """Encodes one image. Tenants take turns, and interactive ones go before background ones."""
        with self._lock:
            tenant = min(self._queues, key=lambda tenant: tenant[1])
            self._current, filled = self._queues[tenant].popleft()
        try:
            with suppress(_Abandoned):
                self._fill(self._current)
            filled.set_result(None)
        except Exception as error:
            filled.set_exception(error)
        finally:
            self._current = None
            with self._lock:
                if rest := self._queues.pop(tenant):
                    self._queues[tenant] = rest

    def _stop_if_abandoned(self) -> None:
        if self._current and self._current.is_abandoned:
            raise _Abandoned

    def _fill(self, slot: ImageSlot) -> None:
        if not slot.is_wanted or self._fill_from_cache(slot):
            return
        self.encoding_since = time.monotonic()
        try:
            embeddings, digest = self._encode(slot.image).cpu().float(), slot.image.digest
        finally:
            self.encoding_since = None
        self.encoded += 1
        with self._lock:
            self._tails[digest] = embeddings[-BLOCK_TOKENS:].clone()
            if embeddings.nbytes <= self._cache.maxsize:
                self._cache[digest] = embeddings
        slot.embeddings = embeddings[slot.first :]

    def _fill_from_cache(self, slot: ImageSlot) -> bool:
        needed = slot.image.length - slot.first
        with self._lock:
            for cache in (self._tails, self._cache):
                if (rows := cache.get(slot.image.digest)) is not None and len(rows) >= needed:
                    slot.embeddings = rows[-needed:]
                    return True
        return False


def _prepare_thread(device: torch.device) -> None:
    torch.set_num_threads(1)
    if device.type == "cuda":  # so that no step queues behind an image
        torch.cuda.set_stream(torch.cuda.Stream(device))
