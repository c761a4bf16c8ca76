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
from kvtransfer.transport.agent import Agent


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


class RemoteAgent:
    """A closed link ends the whole replica, so pending calls then need no answer."""

    def __init__(self, link: Link, pool: Shard) -> None:
        self._link, self.pool = link, pool
        self._call_ids = count(1)
        self._pending: dict[int, tuple[Future, Any]] = {}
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
        self._link.send((0, _Forget(list(sources))))

    def set_serving(self, serving: bool) -> None:
        if serving != self._serving:
            self._serving = serving
            self._link.send((0, _Serving(serving)))

    async def follow(self) -> None:
        """Resolves pending calls with their replies, until the link closes."""
        async for call_id, value, error in self._link.read(tuple[int, Any, str | None]):
            answer, kind = self._pending.pop(call_id)
            if error is None:
                answer.set_result(msgspec.convert(value, kind))
            else:
                answer.set_exception(SetupError(error))

    def _call(self, call: _Call, kind: Any) -> Future:
        call_id, answer = next(self._call_ids), Future[Any]()
        self._pending[call_id] = answer, kind
        self._link.send((call_id, call))
        return answer


async def serve_agent(agent: Agent, link: Link) -> None:
    loop = asyncio.get_running_loop()

    def answer(call_id: int, result: Future) -> None:
        if not result.cancelled():
            error = result.exception()
            reply = (call_id, None, str(error)) if error else (call_id, result.result(), None)
            loop.call_soon_threadsafe(link.send, reply)

    async for call_id, call in link.read(tuple[int, _Call]):
        if result := _dispatch(agent, call):
            result.add_done_callback(partial(answer, call_id))


def _dispatch(agent: Agent, call: _Call) -> Future | None:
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
