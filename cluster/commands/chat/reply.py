"""Accumulates one streamed reply, and times it."""

import json
import time
from collections.abc import Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import httpx

from baton.errors import SetupError
from cluster.client import Client
from cluster.output.terminal import show_dollars, show_duration

Piece = tuple[Literal["reasoning", "content", "name", "arguments"], str]


@dataclass
class Call:
    id: str
    name: str
    arguments: str = ""


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)
    finish: str | None = None
    usage: dict[str, Any] | None = None
    workers: str = ""
    ttft: float | None = None
    seconds: float = 0

    def stream(self, client: Client, body: dict[str, Any], session: str) -> Generator[Piece]:
        """Raises if the stream ends early. Closing the generator aborts the request."""
        body, sent = body | {"stream": True}, time.monotonic()
        with client.stream("/v1/chat/completions", body, x_session_affinity=session) as response:
            ids = {role: response.headers.get(f"x-baton-{role}") for role in ("prefill", "decode")}
            self.workers = ", ".join(f"{role} on {worker}" for role, worker in ids.items())
            for chunk in _chunks(response):
                self.seconds = time.monotonic() - sent
                pieces = self._add(chunk)
                if self.ttft is None and pieces:
                    self.ttft = self.seconds
                yield from pieces

    @property
    def complete_calls(self) -> list[Call]:
        """Empty for a truncated reply, whose calls may be incomplete."""
        return self.calls if self.finish == "tool_calls" else []

    def message(self) -> dict[str, Any]:
        calls = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
            for c in self.complete_calls
        ]
        extras = {"reasoning_content": self.reasoning or None, "tool_calls": calls or None}
        return {"role": "assistant", "content": self.content} | extras

    def stats(self, price: list[float]) -> str:
        found = [f"first token {show_duration(self.ttft)}"]
        if self.usage:
            prompt, output = self.usage["prompt_tokens"], self.usage["completion_tokens"]
            cached = self.usage["prompt_tokens_details"]["cached_tokens"]
            # A reply that arrived in one chunk has no measurable speed.
            if self.ttft and output > 1 and self.seconds - self.ttft > 0.005:
                found.append(f"{(output - 1) / (self.seconds - self.ttft):,.1f} tok/s")
            found += [f"{cached:,} of {prompt:,} cached", f"{output:,} out"]
            if price:
                amounts = zip((prompt - cached, cached, output), price, strict=True)
                found.append(show_dollars(sum(count * rate for count, rate in amounts) / 1e6))
        return f"{', '.join(found)}\n{self.workers}"

    def _add(self, chunk: dict[str, Any]) -> list[Piece]:
        if "error" in chunk:
            raise SetupError(chunk["error"]["message"])
        (choice,) = chunk["choices"]
        self.usage, self.finish = chunk.get("usage"), choice["finish_reason"]
        delta = choice["delta"]
        reasoning, content = delta.get("reasoning_content", ""), delta.get("content", "")
        self.reasoning += reasoning
        self.content += content
        pieces: list[Piece] = [("reasoning", reasoning), ("content", content)]
        for entry in delta.get("tool_calls", ()):
            pieces += self._add_call(entry)
        return [piece for piece in pieces if piece[1]]

    def _add_call(self, entry: dict[str, Any]) -> list[Piece]:
        call = entry.get("function") or entry["custom"]
        arguments = call.get("arguments") or call.get("input", "")
        if entry["index"] == len(self.calls):
            self.calls.append(Call(entry["id"], call["name"]))
        self.calls[entry["index"]].arguments += arguments
        return [("name", call.get("name", "")), ("arguments", arguments)]


def _chunks(response: httpx.Response) -> Iterator[dict[str, Any]]:
    """Avoids `iter_lines`, which also splits at characters that a JSON string may contain."""
    partial = b""
    with suppress(httpx.HTTPError, ValueError):
        for data in response.iter_bytes():
            *lines, partial = (partial + data).split(b"\n")
            for line in lines:
                if line.strip() == b"data: [DONE]":
                    return
                if line.startswith(b"data: "):
                    yield json.loads(line[6:])
    raise SetupError("The connection was lost before the reply ended.")
