"""Drives the NIXL agent and the tiers of another of the worker's shards, over a link."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any

import msgspec
from msgspec import Struct

from baton.errors import SetupError
from baton.link import Link
from kvtransfer.hello import Shard
from kvtransfer.messages import PartChecksums
from kvtransfer.tiers.storage import CopyBlocks, OpenedTiers, OpenTiers
from kvtransfer.transport.agent import PoolAgent


class _Read(Struct, tag=True):
    sources: list[Shard]
    remote: list[int]
    local: list[int]
    parts: list[int]


class _Checksums(Struct, tag=True):
    blocks: list[int]
    parts: list[int]


class _Forget(Struct, tag=True):
    sources: list[Shard]


class _Serving(Struct, tag=True):
    serving: bool


_Call = _Read | _Checksums | _Forget | _Serving | OpenTiers | CopyBlocks


class RemotePool:
    """Stands for a `PoolAgent`. Its calls go on the link of its rank's `RemoteAgent`."""

    states: "RemotePool | None" = None

    def __init__(self, agent: "RemoteAgent", pool: Shard) -> None:
        self._agent, self.pool = agent, pool
        self._serving = False

    def read(
        self,
        sources: Sequence[Shard],
        remote: Sequence[int],
        local: Sequence[int],
        parts: Sequence[int],
    ) -> Future[PartChecksums | None]:
        call = _Read(list(sources), list(remote), list(local), list(parts))
        return self._call(call, PartChecksums | None)

    def checksums(self, blocks: Sequence[int], parts: Sequence[int]) -> Future[PartChecksums]:
        return self._call(_Checksums(list(blocks), list(parts)), PartChecksums)

    def open_tiers(self, config: OpenTiers) -> Future[OpenedTiers]:
        return self._call(config, OpenedTiers)

    def copy(self, copy: CopyBlocks) -> Future[int]:
        return self._call(copy, int)

    def forget(self, sources: Sequence[Shard]) -> None:
        self._send(0, _Forget(list(sources)))

    def set_serving(self, serving: bool) -> None:
        if serving != self._serving:
            self._serving = serving
            self._send(0, _Serving(serving))

    def _call(self, call: _Call, kind: Any) -> Future:
        call_id, answer = next(self._agent._call_ids), Future[Any]()
        self._agent._pending[call_id] = answer, kind
        self._send(call_id, call)
        return answer

    def _send(self, call_id: int, call: _Call) -> None:
        self._agent._link.send((call_id, self is self._agent.states, call))


class RemoteAgent(RemotePool):
    """A closed link ends the whole replica, so pending calls then need no answer."""

    def __init__(self, link: Link, pool: Shard, states: Shard | None = None) -> None:
        super().__init__(self, pool)
        self.states = RemotePool(self, states) if states else None
        self._link, self._call_ids = link, count(1)
        self._pending: dict[int, tuple[Future, Any]] = {}

    async def follow(self) -> None:
        """Resolves pending calls with their replies, until the link closes."""
        async for call_id, value, error in self._link.read(tuple[int, Any, str | None]):
            answer, kind = self._pending.pop(call_id)
            if error is None:
                answer.set_result(msgspec.convert(value, kind))
            else:
                answer.set_exception(SetupError(error))


async def serve_agent(agent: PoolAgent, link: Link) -> None:
    loop = asyncio.get_running_loop()

    def answer(call_id: int, result: Future) -> None:
        if not result.cancelled():
            error = result.exception()
            reply = (call_id, None, str(error)) if error else (call_id, result.result(), None)
            loop.call_soon_threadsafe(link.send, reply)

    async for call_id, is_for_states, call in link.read(tuple[int, bool, _Call]):
        pool = agent.states if is_for_states else agent
        assert pool
        if result := _dispatch(pool, call):
            result.add_done_callback(partial(answer, call_id))


def _dispatch(agent: PoolAgent, call: _Call) -> Future | None:
    match call:
        case _Read(sources, remote, local, parts):
            return agent.read(sources, remote, local, parts)
        case _Checksums(blocks, parts):
            return agent.checksums(blocks, parts)
        case OpenTiers():
            return agent.open_tiers(call)
        case CopyBlocks():
            return agent.copy(call)
        case _Forget(sources):
            agent.forget(sources)
        case _Serving(serving):
            agent.set_serving(serving)
    return None
