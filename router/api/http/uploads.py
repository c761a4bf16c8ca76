"""Reads a request's body within the memory budget and a deadline, and notices a client leaving."""

import asyncio
from collections.abc import AsyncIterator

import numpy as np
from starlette.requests import Request as HttpRequest
from starlette.types import Message, Receive

from router.errors import Problem, RequestError
from router.limits import MAX_BATCH_VALUES, MAX_VALUES
from router.memory import body_cost
from router.open_calls import OpenCall
from router.pacing import BRACKET_BYTES, COMMA_BYTES, FREE_BYTES

# An upload may fall this far behind the lowest rate. Being ahead of it earns no more time.
STALL_SECONDS, _LOWEST_BYTES_PER_SECOND = 20, 8 << 10
_SLICE_BYTES, _BLOCK_BYTES = 64 << 10, 1 << 20


async def read_bytes(http: HttpRequest, *, is_decoded_at_once: bool = False) -> bytearray:
    """Reserves memory for the parsed body too, which is held until the reply ends."""
    call: OpenCall = http.state.call
    account = call.caller.account
    async with call.uploading():
        await make_room(call, announced := int(http.headers.get("content-length", 0)))
        if announced > FREE_BYTES:
            await call.pacer.wait(account, announced)
        data, commas, brackets = await _receive(http, call)
        weight = len(data) + COMMA_BYTES * min(commas, MAX_VALUES) * is_decoded_at_once
        if is_decoded_at_once and BRACKET_BYTES * brackets > FREE_BYTES:
            weight += BRACKET_BYTES * min(await count_containers(data), MAX_VALUES)
        if announced > FREE_BYTES:
            call.pacer.charge(account, FREE_BYTES + weight - announced)
        elif weight > FREE_BYTES:
            await call.pacer.wait(account, weight)
        await call.memory.resize(body_cost(len(data), min(commas + brackets, MAX_BATCH_VALUES)))
    return data


def read_blocks(http: HttpRequest, limit: int) -> AsyncIterator[bytes]:
    """For a body that is not held whole. One that is announced as too large is refused at once."""
    check_length(int(http.headers.get("content-length", 0)), limit, "body")

    async def blocks() -> AsyncIterator[bytes]:
        block, size = bytearray(), 0
        async for chunk in arriving(http):
            check_length(size := size + len(chunk), limit, "body")
            await make_room(http.state.call, len(block) + len(chunk))
            block += chunk
            if len(block) >= _BLOCK_BYTES:
                yield bytes(block)
                block.clear()
        yield bytes(block)

    return blocks()


async def arriving(http: HttpRequest) -> AsyncIterator[bytes]:
    """The body's chunks. Only the time spent waiting for them counts against the client."""
    stream, clock, slack = http.stream(), asyncio.get_running_loop().time, float(STALL_SECONDS)
    while True:
        try:
            async with asyncio.timeout_at(deadline := clock() + slack):
                chunk = await anext(stream, None)
        except TimeoutError:
            message = f"The upload stalled for {STALL_SECONDS} s, or was slower than 8 KiB/s."
            raise RequestError(Problem.TIMED_OUT, message, "body") from None
        if chunk is None:
            return
        slack = min(deadline - clock() + len(chunk) / _LOWEST_BYTES_PER_SECOND, STALL_SECONDS)
        yield chunk


def check_length(size: int, limit: int, field: str) -> None:
    if size > limit:
        message = f"The {field} is over the limit of {limit:,} bytes. Split it."
        raise RequestError(Problem.TOO_LARGE, message, field)


def count_marks(data: bytes | memoryview, marks: bytes = b",[{") -> int:
    """Commas and opening brackets, in strings too, are a quick upper bound on JSON's values."""
    codes = np.frombuffer(data, np.uint8)  # ten times as fast as `bytes.count`
    return sum(int(np.count_nonzero(codes == mark)) for mark in marks)


async def count_containers(data: bytes | bytearray) -> int:
    """Counts the opening brackets outside strings, since pasted JSON is only text."""
    found, is_in_string, escape = 0, False, b""
    for at in range(0, len(data), _SLICE_BYTES):
        text = (escape + data[at : at + _SLICE_BYTES]).replace(b"\\\\", b"").replace(b'\\"', b"")
        codes, escape = np.frombuffer(text + b" ", np.uint8), b"\\" * text.endswith(b"\\")
        in_string = np.logical_xor.accumulate(codes == ord('"')) ^ is_in_string
        found += count_marks(codes[~in_string].data, b"[{")
        is_in_string = in_string[-1]
        await asyncio.sleep(0)
    return found


async def _receive(http: HttpRequest, call: OpenCall) -> tuple[bytearray, int, int]:
    """Also returns the numbers of commas and of opening brackets."""
    data, commas, brackets = bytearray(), 0, 0
    async for chunk in arriving(http):
        await make_room(call, len(data) + len(chunk))  # a chunked body gave no length
        data += chunk
        commas += count_marks(chunk, b",")
        brackets += count_marks(chunk, b"[{")
    return data, commas, brackets


async def make_room(call: OpenCall, size: int) -> None:
    if size > (limit := call.memory.budget.max_body):
        message = f"The request body is over the limit of {limit >> 20} MiB."
        raise RequestError(Problem.TOO_LARGE, message, "body")
    if body_cost(size) > call.memory.size:
        await call.memory.resize(body_cost(size))


class WatchedReceive:
    """An ASGI `receive`. Once the body has been read, it abandons the call if the client leaves."""

    def __init__(self, receive: Receive, call: OpenCall) -> None:
        self._receive, self._call = receive, call
        self._watcher: asyncio.Task | None = None

    async def __call__(self) -> Message:
        message = await self._receive()
        if message["type"] == "http.request" and not (message.get("more_body") or self._watcher):
            self._watcher = asyncio.create_task(self._watch())
        return message

    def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
            self._watcher = None  # its traceback refers to this object

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._call.abandon()
