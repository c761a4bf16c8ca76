"""Drives an OpenAI-compatible server with streamed requests, and records when tokens arrive."""

import asyncio
import json
import random
import time
from dataclasses import dataclass, field
from typing import Any, Literal

import aiohttp

from baton.errors import SetupError
from bench.agents import Session
from bench.workload import Workload, words

Api = Literal["completions", "chat"]


@dataclass
class Target:
    url: str
    api: Api = "completions"
    model: str | None = None
    key: str | None = None
    fields: dict[str, Any] = field(default_factory=dict)  # added to each request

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
    text: str = ""


async def run_load(target: Target, workload: Workload, seed: str, patience: float) -> list[Sample]:
    """Keeps `workload.streams` requests in flight until all are done."""
    prompts = iter(workload.prompts(seed))
    samples: list[Sample] = []
    async with _client(target, patience) as session:
        target.model = target.model or await _first_model(session, target)

        async def stream() -> None:
            for prompt in prompts:
                samples.append(await _request(session, target, prompt, workload.output_tokens))

        await asyncio.gather(*(stream() for _ in range(workload.streams)))
    return samples


async def run_arrivals(
    target: Target, workload: Workload, times: list[float], seed: str, patience: float
) -> list[Sample]:
    """Sends a request at each of `times`, in seconds from now, however many are in flight."""
    async with _client(target, patience) as session:
        target.model = target.model or await _first_model(session, target)

        async def arrive(at: float, prompt: str) -> Sample:
            await asyncio.sleep(at)
            return await _request(session, target, prompt, workload.output_tokens)

        return await asyncio.gather(*map(arrive, times, workload.prompts(seed)))


async def run_agents(
    target: Target, sessions: list[Session], system_tokens: int, seed: str, patience: float
) -> list[Sample]:
    """Each turn sends the last one's prompt and reply again, with more, and names no session."""
    samples: list[Sample] = []
    async with _client(target, patience) as client:
        target.model = target.model or await _first_model(client, target)

        async def converse(number: int, session: Session) -> None:
            history = words(random.Random(f"{seed}/system {session.system}"), system_tokens)
            draw = random.Random(f"{seed}/{number}")
            for turn in session.turns:
                await asyncio.sleep(turn.pause)
                history += words(draw, turn.new_tokens)
                samples.append(await _request(client, target, history, turn.output_tokens))
                history += samples[-1].text

        await asyncio.gather(*(converse(*pair) for pair in enumerate(sessions)))
    return samples


def _client(target: Target, patience: float) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=patience),
        headers={"authorization": f"Bearer {target.key}"} if target.key else None,
    )


async def _first_model(session: aiohttp.ClientSession, target: Target) -> str:
    url = target.route("models")
    try:
        async with session.get(url, raise_for_status=True) as reply:
            return (await reply.json())["data"][0]["id"]
    except (aiohttp.ClientError, TimeoutError, LookupError, TypeError, ValueError) as error:
        raise SetupError(f"Cannot list the models at {url}: {error}.") from None


async def _request(
    session: aiohttp.ClientSession, target: Target, prompt: str, output_tokens: int
) -> Sample:
    chat = target.api == "chat"
    body = {
        "model": target.model,
        **({"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}),
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    url = target.route("chat/completions" if chat else "completions")
    sample = Sample(time.perf_counter())
    try:
        async with session.post(url, json=body | target.fields) as reply:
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
    finished = False
    async for line in reply.content:
        if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
            continue
        chunk = json.loads(line[5:])
        if chunk.get("error"):
            return str(chunk["error"])
        sample.usage = chunk.get("usage") or sample.usage
        for choice in chunk.get("choices") or []:
            delta = choice.get("delta") or {}
            text = choice.get("text") or delta.get("content") or delta.get("reasoning_content")
            sample.text += text or ""
            ends = bool(choice.get("finish_reason"))
            if text or (ends and not sample.arrivals):  # a token may have no text
                sample.arrivals.append(time.perf_counter())
            finished |= ends
    return None if finished else "the stream ended without a finish reason"
