"""The chains that a worker would most like to hand over when it drains. Pure."""

from collections import OrderedDict

from msgspec.structs import replace

from baton.messages import CachedPrefix, Submit
from engine.scheduler.block_pool import BlockPool

_CHAINS = 128
_SHARE = 0.5  # of the pool; the workers that take them have sessions of their own


class HotPrefixes:
    """The latest turn of each recent session, and other recent prompts that hit the cache."""

    def __init__(self) -> None:
        self._chains: OrderedDict[bytes, CachedPrefix] = OrderedDict()

    def add(self, submit: Submit, hashes: list[bytes]) -> None:
        if not hashes:
            return
        key = next(iter(submit.sessions), hashes[-1])
        self._chains.pop(key, None)
        self._chains[key] = CachedPrefix(submit.root, hashes, submit.sessions)
        if len(self._chains) > _CHAINS:
            self._chains.popitem(last=False)

    def held_in(self, pool: BlockPool) -> list[CachedPrefix]:
        """The newest first, without those that a newer one contains."""
        chains, seen = [], set[bytes]()
        for chain in reversed(self._chains.values()):
            hashes = chain.hashes[: len(pool.match(chain.hashes))]
            if hashes and (chain.sessions or hashes[-1] not in seen):
                chains.append(replace(chain, hashes=hashes))
                seen.update(hashes)
            if len(seen) >= _SHARE * pool.size:
                break
        return chains
