"""Drives an OpenAI-compatible server with streamed requests, and records when tokens arrive."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp

from baton.errors import SetupError
from bench.common.workload import Workload

Api = Literal["completions", "chat"]

_MAX_CHUNK_TOKENS = 64  # the most that speculative decoding might emit in one step
GREEDY = {"temperature": 0, "ignore_eos": True}
# A small model's greedy text soon repeats, which would flatter speculative decoding.
SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 1, "min_p": 0, "ignore_eos": True}


@dataclass
class Target:
    url: str
    api: Api = "completions"
    model: str | None = None
    key: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # added to each request
    keep_alive: bool = False  # reuses connections, as SDKs do

    def route(self, path: str) -> str:
        base = self.url if "://" in self.url else f"http://{self.url}"
        return f"{base.rstrip('/').removesuffix('/v1')}/v1/{path}"


@dataclass
class Sample:
    sent: float
    arrivals: list[float] = field(default_factory=list)  # the time of each chunk that had output
    ended: float = 0.0
    usage: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    status: int | None = None
    worker: str = ""  # the first decode worker, if the server names it
    choices: dict[int, str] = field(default_factory=dict)
    finishes: dict[int, str] = field(default_factory=dict)
    request: str = ""  # the reply's id without its prefix, which is how Baton's workers name it
    # With `return_token_ids`, for a request with one choice.
    prompt_ids: list[int] = field(default_factory=list)
    output_ids: list[int] = field(default_factory=list)

    @property
    def output_tokens(self) -> int:
        return self.usage.get("completion_tokens", len(self.arrivals))

    @property
    def ttft(self) -> float:
        return self.arrivals[0] - self.sent

    @property
    def mean_itl(self) -> float:
        """Mean inter-token latency. It counts tokens and not chunks, which may hold several."""
        return (self.ended - self.arrivals[0]) / max(self.output_tokens - 1, 1)


def succeeded(samples: list[Sample], server: str = "The server") -> list[Sample]:
    if error := next((sample.error for sample in samples if sample.error), None):
        raise SetupError(f"{server} failed a request: {error}")
    return samples


def seconds_of(samples: list[Sample]) -> float:
    return max(sample.ended for sample in samples) - min(sample.sent for sample in samples)


def _bodies(target: Target, workload: Workload, seed: str) -> list[dict[str, Any]]:
    fields = GREEDY | {"max_tokens": workload.output_tokens}
    prompts = workload.prompts(seed)
    if target.api == "completions":
        return [fields | {"prompt": text} for text in prompts]
    return [fields | {"messages": [{"role": "user", "content": text}]} for text in prompts]


async def run_load(target: Target, workload: Workload, seed: str, max_wait: float) -> list[Sample]:
    """Keeps `workload.streams` requests in flight until all are done."""
    return await send_all(target, _bodies(target, workload, seed), workload.streams, max_wait)


async def run_arrivals(
    target: Target, workload: Workload, times: list[float], seed: str, max_wait: float
) -> list[Sample]:
    """Sends a request at each of `times`, in seconds from now, however many are in flight."""
    timed = zip(times, _bodies(target, workload, seed), strict=False)
    return await send_at(target, list(timed), max_wait)


async def send_all(
    target: Target, bodies: Iterable[dict], streams: int, max_wait: float = 600, pause: float = 0
) -> list[Sample]:
    """Keeps `streams` of the requests in flight. The samples are in the order of `bodies`."""
    numbered, samples = enumerate(bodies), dict[int, Sample]()
    async with connect(target, max_wait) as session:

        async def stream() -> None:
            for number, body in numbered:
                samples[number] = await send(session, target, body)
                await asyncio.sleep(pause)

        await asyncio.gather(*(stream() for _ in range(streams)))
    return [samples[number] for number in range(len(samples))]


async def checked(target: Target, bodies: Sequence[dict[str, Any]], streams: int) -> list[Sample]:
    """Sends the requests, and fails unless the server streams every token that was asked for."""
    samples = succeeded(await send_all(target, bodies, streams), target.url)
    for body, sample in zip(bodies, samples, strict=True):
        check_reply(target, body["max_tokens"], sample)
    return samples


def check_reply(target: Target, wanted: int, sample: Sample) -> None:
    if wanted > 1 and sample.usage and (given := sample.output_tokens) < wanted:
        raise SetupError(f"{target.url} gave {given} of {wanted} tokens, despite ignore_eos.")
    if wanted > _MAX_CHUNK_TOKENS and len(sample.arrivals) < 2:
        raise SetupError(f"{target.url} sent a whole reply in one chunk, so it has no pace.")


async def send_at(
    target: Target, bodies: list[tuple[float, dict]], max_wait: float = 600
) -> list[Sample]:
    """Sends each body at its time, in seconds from now, however many are in flight."""
    async with connect(target, max_wait) as session:

        async def arrive(at: float, body: dict) -> Sample:
            await asyncio.sleep(at)
            return await send(session, target, body)

        return await asyncio.gather(*(arrive(*pair) for pair in bodies))


@asynccontextmanager
async def connect(target: Target, max_wait: float) -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=not target.keep_alive),
        timeout=aiohttp.ClientTimeout(total=max_wait),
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
    """Records the stream in `sample`, and returns an error message if it failed."""
    async for line in reply.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        chunk = json.loads(line[5:])
        if chunk.get("error"):
            return str(chunk["error"])
        sample.usage = chunk.get("usage") or sample.usage
        sample.request = sample.request or str(chunk.get("id") or "").rpartition("-")[2]
        sample.prompt_ids = chunk.get("prompt_token_ids") or sample.prompt_ids
        for choice in chunk.get("choices") or []:
            sample.output_ids += choice.get("token_ids") or []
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
