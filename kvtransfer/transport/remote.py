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
from kvtransfer.messages import Shard
from kvtransfer.tiers.storage import Copy, Opened, Opening
from kvtransfer.transport.agent import Agent


class _Read(Struct, tag=True):
    sources: list[Shard]
    remote: list[int]
    local: list[int]


class _Checksums(Struct, tag=True):
    blocks: list[int]


class _Forget(Struct, tag=True):
    sources: list[Shard]


class _Serving(Struct, tag=True):
    serving: bool


_Call = _Read | _Checksums | _Forget | _Serving | Opening | Copy


class RemoteAgent:
    """If the link closes the whole replica ends, so a call that is left open needs no answer."""

    def __init__(self, link: Link, pool: Shard) -> None:
        self._link, self.pool = link, pool
        self._numbers = count(1)
        self._open: dict[int, tuple[Future, Any]] = {}
        self._serving = False

    def read(
        self, sources: Sequence[Shard], remote: Sequence[int], local: Sequence[int]
    ) -> Future[list[bytes] | None]:
        return self._ask(_Read(list(sources), list(remote), list(local)), list[bytes] | None)

    def checksums(self, blocks: Sequence[int]) -> Future[list[bytes]]:
        return self._ask(_Checksums(list(blocks)), list[bytes])

    def open_tiers(self, opening: Opening) -> Future[Opened]:
        return self._ask(opening, Opened)

    def copy(self, copy: Copy) -> Future[int]:
        return self._ask(copy, int)

    def forget(self, sources: Sequence[Shard]) -> None:
        self._link.send((0, _Forget(list(sources))))

    def set_serving(self, serving: bool) -> None:
        if serving != self._serving:
            self._serving = serving
            self._link.send((0, _Serving(serving)))

    async def follow(self) -> None:
        """Takes answers until the link closes."""
        async for number, value, error in self._link.read(tuple[int, Any, str | None]):
            answer, kind = self._open.pop(number)
            if error is None:
                answer.set_result(msgspec.convert(value, kind))
            else:
                answer.set_exception(SetupError(error))

    def _ask(self, call: _Call, kind: Any) -> Future:
        number, answer = next(self._numbers), Future[Any]()
        self._open[number] = answer, kind
        self._link.send((number, call))
        return answer


async def serve_agent(agent: Agent, link: Link) -> None:
    loop = asyncio.get_running_loop()

    def answer(number: int, result: Future) -> None:
        if not result.cancelled():
            error = result.exception()
            reply = (number, None, str(error)) if error else (number, result.result(), None)
            loop.call_soon_threadsafe(link.send, reply)

    async for number, call in link.read(tuple[int, _Call]):
        if result := _obey(agent, call):
            result.add_done_callback(partial(answer, number))


def _obey(agent: Agent, call: _Call) -> Future | None:
    match call:
        case _Read(sources, remote, local):
            return agent.read(sources, remote, local)
        case _Checksums(blocks):
            return agent.checksums(blocks)
        case Opening():
            return agent.open_tiers(call)
        case Copy():
            return agent.copy(call)
        case _Forget(sources):
            agent.forget(sources)
        case _Serving(serving):
            agent.set_serving(serving)
    return None
