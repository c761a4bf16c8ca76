"""Tracks the cached prefixes that are worth migrating when the worker drains. Pure."""

from collections import OrderedDict

from msgspec.structs import replace

from baton.messages import CachedPrefix, Prefetch, Submit
from engine.scheduler.block_pool import BlockPool

_MAX_PREFIXES = 128
_MAX_POOL_SHARE = 0.5  # the workers that receive the prefixes have sessions of their own


class HotPrefixes:
    """The latest turn of each recent session, and other recent prompts that hit the cache."""

    def __init__(self) -> None:
        self._prefixes: OrderedDict[bytes, CachedPrefix] = OrderedDict()

    def add(self, submit: Submit | Prefetch, hashes: list[bytes], checkpoints: list[int]) -> None:
        """With a state, `checkpoints` counts the blocks before each one that should move too."""
        if not hashes:
            return
        key = next(iter(submit.sessions), hashes[-1])
        self._prefixes.pop(key, None)
        self._prefixes[key] = CachedPrefix(submit.root, hashes, submit.sessions, checkpoints[:-1])
        if len(self._prefixes) > _MAX_PREFIXES:
            self._prefixes.popitem(last=False)

    def cached_in(self, pool: BlockPool) -> list[CachedPrefix]:
        """Newest first. A prefix without a session is left out if a newer one contains it."""
        prefixes, seen = [], set[bytes]()
        for prefix in reversed(self._prefixes.values()):
            hashes = prefix.hashes[: len(pool.match(prefix.hashes))]
            if hashes and (prefix.sessions or hashes[-1] not in seen):
                prefixes.append(replace(prefix, hashes=hashes))
                seen.update(hashes)
            if len(seen) >= _MAX_POOL_SHARE * pool.size:
                break
        return prefixes
