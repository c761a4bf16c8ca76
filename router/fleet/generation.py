"""`Generation`, the handle through which an API adapter reads a running request."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar
from urllib.parse import quote

from router.chat.next_turn import Reply
from router.dispatch.request_state import RequestState
from router.request import Delta, Usage
from router.thread_pool import ThreadPool

_MAX_HEADER_CHARACTERS = 2000
_INLINE_LOGPROBS = 500

_Result = TypeVar("_Result")


class Generation:
    """Gives an API adapter async access to a request's output. The adapter must `close` it."""

    def __init__(self, state: RequestState, on_close: Callable[[], None]) -> None:
        self.state, self.close = state, on_close
        self.changed = asyncio.Event()
        self.unenforced: tuple[str, ...] = ()  # schema keywords that the grammar does not enforce
        self.threads: ThreadPool | None = None
        self.reply: Reply | None = None  # if set, it is given all the deltas
        self.before_end: Callable[[], Awaitable[None]] | None = None  # delays the last deltas

    @property
    def num_choices(self) -> int:
        return self.state.submit.choices

    @property
    def usage(self) -> Usage:
        return self.state.usage

    async def admitted(self) -> None:
        """Waits until a decode worker has accepted the request, or raises the refusal."""
        state = self.state
        while not (state.accepted or state.log.ended):
            await self.changed.wait()
            self.changed.clear()
        if state.log.error and not state.accepted:
            raise state.log.error

    async def deltas(self) -> AsyncIterator[list[Delta]]:
        """Yields the new output each time `changed` is set. The list may be empty."""
        log, begun = self.state.log, set[int]()
        while True:
            self.changed.clear()
            ended, deltas = log.ended, self._take_deltas(begun)
            if self.reply:
                for delta in deltas:
                    self.reply.add(delta)
            if ended and self.before_end:
                await self.before_end()
            yield deltas
            if ended:
                break
            await self.changed.wait()
        if log.error:
            raise log.error

    @property
    def headers(self) -> dict[str, str]:
        attempt = self.state.attempt
        headers = {"x-baton-decode": attempt.decode, "x-baton-prefill": attempt.prefill or "local"}
        if self.unenforced:
            headers["x-baton-unenforced"] = _header_list(self.unenforced)
        return headers

    def final_usage(self, deltas: list[Delta]) -> Usage | None:
        """Returns the usage if `deltas` are the last of a reply that did not fail."""
        state = self.state
        return state.usage if deltas and state.log.ended and not state.log.error else None

    async def render(self, job: Callable[[], _Result], deltas: list[Delta]) -> _Result:
        """Runs a job that formats `deltas`. Many logprobs take seconds, so those go to a thread."""
        tokens = sum(len(delta.logprobs) for delta in deltas)
        logprobs = tokens * (1 + (self.state.submit.sampling.logprobs or 0))
        logprobs += sum(delta.prompt_log.num_values for delta in deltas if delta.prompt_log)
        if not self.threads or logprobs < _INLINE_LOGPROBS:
            return job()
        return await self.threads.run(job, self.state.account, may_refuse=False)

    async def collect(self) -> list[Delta]:
        """Waits for the request to end, and returns each choice's whole output."""
        choices = [Delta(index) for index in range(self.num_choices)]
        async for deltas in self.deltas():
            for delta in deltas:
                choices[delta.choice].extend(delta)
        return choices

    def _take_deltas(self, begun: set[int]) -> list[Delta]:
        """A choice's prompt comes first, and one choice may sample while another still scores."""
        if not (prompt := self.state.prompt_log):
            return self.state.log.take_deltas()
        deltas = [] if prompt.is_scoring else self.state.log.take_deltas()
        for delta in deltas:
            delta.prompt_log = None if delta.choice in begun else prompt
            begun.add(delta.choice)
        return deltas


def _header_list(entries: tuple[str, ...]) -> str:
    """Percent-encodes the client's text, and truncates the list to a size that proxies accept."""
    listed = ", ".join(quote(entry, safe="[]$", errors="replace") for entry in entries)
    if len(listed) <= _MAX_HEADER_CHARACTERS:
        return listed
    return listed[: listed.rfind(" ", 0, _MAX_HEADER_CHARACTERS) + 1] + "..."
