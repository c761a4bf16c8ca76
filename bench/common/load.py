"""Drives an OpenAI-compatible server with streamed requests, and records when tokens arrive."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp

from baton.errors import SetupError
from bench.common.agents import Session
from bench.common.workload import Workload, words

Api = Literal["completions", "chat"]


@dataclass
class Target:
    url: str
    api: Api = "completions"
    model: str | None = None
    key: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # added to each request
    keeps_alive: bool = False  # its connections, as SDKs do

    def route(self, path: str) -> str:
        base = self.url if "://" in self.url else f"http://{self.url}"
        return f"{base.rstrip('/').removesuffix('/v1')}/v1/{path}"


@dataclass
class Sample:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # of each chunk that held text
    ended: float = 0.0
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    status: int | None = None
    worker: str = ""  # the first that decoded it, if the server says
    choices: dict[int, str] = field(default_factory=dict)
    finishes: dict[int, str] = field(default_factory=dict)

    @property
    def output_tokens(self) -> int:
        return self.usage.get("completion_tokens", len(self.arrivals))

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def pace(self) -> float:
        """The mean seconds between tokens. Gaps would not do, since a chunk may hold several."""
        return (self.ended - self.arrivals[0]) / max(self.output_tokens - 1, 1)


def succeeded(samples: list[Sample], server: str = "The server") -> list[Sample]:
    if error := next((sample.error for sample in samples if sample.error), None):
        raise SetupError(f"{server} failed a request: {error}")
    return samples


def seconds_of(samples: list[Sample]) -> float:
    return max(sample.ended for sample in samples) - min(sample.sent for sample in samples)


async def run_load(target: Target, workload: Workload, seed: str, patience: float) -> list[Sample]:
    """Keeps `workload.streams` requests in flight until all are done."""
    bodies = [_body(target, prompt, workload.output_tokens) for prompt in workload.prompts(seed)]
    return await send_all(target, bodies, workload.streams, patience)


async def run_arrivals(
    target: Target, workload: Workload, times: list[float], seed: str, patience: float
) -> list[Sample]:
    """Sends a request at each of `times`, in seconds from now, however many are in flight."""
    bodies = [_body(target, prompt, workload.output_tokens) for prompt in workload.prompts(seed)]
    return await send_at(target, list(zip(times, bodies, strict=False)), patience)


async def run_agents(
    target: Target, sessions: list[Session], system_tokens: int, seed: str, patience: float
) -> list[Sample]:
    """Each turn sends the last one's prompt and reply again, with more, and names no session."""
    samples: list[Sample] = []
    async with connect(target, patience) as client:

        async def converse(number: int, session: Session) -> None:
            history = words(random.Random(f"{seed}/system {session.system}"), system_tokens)
            draw = random.Random(f"{seed}/{number}")
            for turn in session.turns:
                await asyncio.sleep(turn.pause)
                history += words(draw, turn.new_tokens)
                body = _body(target, history, turn.output_tokens)
                samples.append(await send(client, target, body))
                history += samples[-1].choices.get(0, "")

        await asyncio.gather(*(converse(*pair) for pair in enumerate(sessions)))
    return samples


async def send_all(
    target: Target, bodies: Iterable[dict], streams: int, patience: float = 600, pause: float = 0
) -> list[Sample]:
    """Keeps `streams` of the requests in flight. The samples are in the order of `bodies`."""
    numbered, samples = enumerate(bodies), dict[int, Sample]()
    async with connect(target, patience) as session:

        async def stream() -> None:
            for number, body in numbered:
                samples[number] = await send(session, target, body)
                await asyncio.sleep(pause)

        await asyncio.gather(*(stream() for _ in range(streams)))
    return [samples[number] for number in range(len(samples))]


async def send_at(
    target: Target, bodies: list[tuple[float, dict]], patience: float = 600
) -> list[Sample]:
    """Sends each at its time, in seconds from now, however many are in flight."""
    async with connect(target, patience) as session:

        async def arrive(at: float, body: dict) -> Sample:
            await asyncio.sleep(at)
            return await send(session, target, body)

        return await asyncio.gather(*(arrive(*pair) for pair in bodies))


@asynccontextmanager
async def connect(target: Target, patience: float) -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not target.keeps_alive),
        timeout=aiohttp.ClientTimeout(total=patience),
        headers={"authorization": f"Bearer {target.key}"} if target.key else None,
    ) as session:
        target.model = target.model or await _first_model(session, target)
        yield session


async def _first_model(session: aiohttp.ClientSession, target: Target) -> str:
    url = target.route("models")
    try:
        async with session.get(url, raise_for_status=True) as reply:
            return (await reply.json())["data"][0]["id"]
    except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
        raise SetupError(f"Cannot list the models at {url}: {error}.") from None


def _body(target: Target, prompt: str, output_tokens: int) -> dict[str, Any]:
    chat = target.api == "chat"
    return {
        **({"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}),
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
    }


async def send(session: aiohttp.ClientSession, target: Target, body: dict[str, Any]) -> Sample:
    body = body | {"model": target.model, "stream": True, "stream_options": {"include_usage": True}}
    url = target.route("chat/completions" if target.api == "chat" else "completions")
    sample = Sample(time.perf_counter())
    try:
        async with session.post(url, json=body | target.fields) as reply:
            sample.status, sample.worker = reply.status, reply.headers.get("x-baton-decode", "")
            if reply.status == 200:
                sample.error = await _read_events(reply, sample)
            else:
                sample.error = f"HTTP {reply.status}: {(await reply.text())[:300]}"
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        sample.error = str(error) or type(error).__name__
    sample.ended = time.perf_counter()
    return sample


async def _read_events(reply: aiohttp.ClientResponse, sample: Sample) -> str | None:
    """Returns what went wrong, if anything did."""
    async for line in reply.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        chunk = json.loads(line[5:])
        if chunk.get("error"):
            return str(chunk["error"])
        sample.usage = chunk.get("usage") or sample.usage
        for choice in chunk.get("choices") or []:
            delta = choice.get("delta") or {}
            thought = delta.get("reasoning_content") or delta.get("reasoning")
            text = choice.get("text") or delta.get("content") or thought
            index, finish = choice.get("index", 0), choice.get("finish_reason")
            sample.choices[index] = sample.choices.get(index, "") + (text or "")
            has_output = text or delta.get("tool_calls")
            if has_output or (finish and not sample.arrivals):  # a token may have no text
                sample.arrivals.append(time.perf_counter())
            if finish:
                sample.finishes[index] = finish
    return None if sample.finishes else "the stream ended without a finish reason"
