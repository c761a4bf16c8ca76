"""Drives the NIXL agent of another of the worker's shards, over a link."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from itertools import count
from typing import Any

from msgspec import Struct

from baton.link import Link
from kvtransfer.agent import Agent
from kvtransfer.messages import Shard


class _Read(Struct, tag=True):
    number: int
    sources: list[Shard]
    remote: list[int]
    local: list[int]


class _Checksums(Struct, tag=True):
    number: int
    blocks: list[int]


class _Forget(Struct, tag=True):
    sources: list[Shard]


class _Serving(Struct, tag=True):
    serving: bool


class RemoteAgent:
    """If the link closes the whole replica ends, so a call that is left open needs no answer."""

    def __init__(self, link: Link, pool: Shard) -> None:
        self._link, self.pool = link, pool
        self._numbers = count()
        self._open: dict[int, Future] = {}
        self._serving = False

    def read(
        self, sources: Sequence[Shard], remote: Sequence[int], local: Sequence[int]
    ) -> Future[list[bytes] | None]:
        return self._ask(_Read(next(self._numbers), list(sources), list(remote), list(local)))

    def checksums(self, blocks: Sequence[int]) -> Future[list[bytes]]:
        return self._ask(_Checksums(next(self._numbers), list(blocks)))

    def forget(self, sources: Sequence[Shard]) -> None:
        self._link.send(_Forget(list(sources)))

    def set_serving(self, serving: bool) -> None:
        if serving != self._serving:
            self._serving = serving
            self._link.send(_Serving(serving))

    async def follow(self) -> None:
        """Takes answers until the link closes."""
        async for number, checksums in self._link.read(tuple[int, list[bytes] | None]):
            self._open.pop(number).set_result(checksums)

    def _ask(self, question: _Read | _Checksums) -> Future:
        answer = self._open[question.number] = Future[Any]()
        self._link.send(question)
        return answer


async def serve_agent(agent: Agent, link: Link) -> None:
    loop = asyncio.get_running_loop()

    def answer(number: int, result: Future) -> None:
        loop.call_soon_threadsafe(link.send, (number, result.result()))

    async for message in link.read(_Read | _Checksums | _Forget | _Serving):
        match message:
            case _Read(number, sources, remote, local):
                agent.read(sources, remote, local).add_done_callback(partial(answer, number))
            case _Checksums(number, blocks):
                agent.checksums(blocks).add_done_callback(partial(answer, number))
            case _Forget(sources):
                agent.forget(sources)
            case _Serving(serving):
                agent.set_serving(serving)
