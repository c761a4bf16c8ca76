"""The model that `baton verify` and `baton doctor` test, and typed calls to its cluster."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from baton.errors import SetupError
from baton.names import find_model
from cluster.checks.findings import Finding, quoted
from cluster.client import Client, Retry, account_path

_STRICT_FAMILIES = ("kimi",)  # these models are large enough to pass every check

_Shape = TypeVar("_Shape")


class Function(Struct):
    name: str
    arguments: str


class ToolCall(Struct):
    id: str
    type: str
    function: Function


class Message(Struct, omit_defaults=True):
    role: str
    content: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[ToolCall] = []

    @property
    def text(self) -> str:
        return self.content or ""


class Logprobs(Struct):
    tokens: list[str]
    top_logprobs: list[dict[str, float | None]]  # JSON has no NaN


class _Choice(Struct):
    message: Message = field(default_factory=lambda: Message("assistant"))
    logprobs: Logprobs | None = None


class _Usage(Struct):
    prompt_tokens: int
    prompt_tokens_details: dict[str, int]


class _Reply(Struct):
    choices: tuple[_Choice]
    usage: _Usage


@dataclass
class Completion:
    logprobs: Logprobs
    prompt_tokens: int
    cached_tokens: int
    decode: str
    prefill: str


class _Property(Struct):
    property_id: str
    value: Any


class _Entry(Struct):
    name: str
    aliases: list[str]
    description: str
    properties: list[_Property]


class Caller:
    """Retries on a 429, validates each reply's type, and keeps the latest reply's headers."""

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self._client = Client(url, key, timeout, Retry(max_tries=4, max_wait=60))
        self.headers: Mapping[str, str] = {}

    def ask(self, path: str, shape: type[_Shape], body: Any = None, **headers: str) -> _Shape:
        response = self._client.request(path, body, None, **headers)
        self.headers = response.headers
        try:
            return msgspec.json.decode(response.content, type=shape)
        except (msgspec.DecodeError, ValueError) as error:
            raise SetupError(f"The reply from {path} is not Baton's: {error}.") from None


class Subject:
    def __init__(self, caller: Caller, entry: _Entry, is_admin: bool, is_strict: bool) -> None:
        properties = {each.property_id: each.value for each in entry.properties}
        self.caller, self.name, self.is_admin = caller, entry.name, is_admin
        self.context = int(properties["context_window"])
        self.reasons, self.sees = "reasoning" in properties, "vision" in properties
        self.calls_tools = "function_calling" in properties
        self.is_strict = is_strict or any(name in entry.description for name in _STRICT_FAMILIES)

    def chat(self, prompt: Any, max_tokens: int, **fields: Any) -> Message:
        """`prompt` is a question or messages. By default, decoding is greedy, without thinking."""
        body = {"messages": _messages(prompt), "max_tokens": max_tokens, "temperature": 0}
        body |= self._instant() | {"model": self.name} | fields
        return self.caller.ask("/v1/chat/completions", _Reply, body).choices[0].message

    def count(self, prompt: Any) -> int:
        body = {"model": self.name, "messages": _messages(prompt)} | self._instant()
        return self.caller.ask("/tokenize", _Tokens, body).count

    def tokenize(self, text: str) -> list[int]:
        return self.caller.ask("/tokenize", _Tokens, {"model": self.name, "prompt": text}).tokens

    def complete(self, tokens: list[int], max_tokens: int, salt: str, **headers: str) -> Completion:
        body = {"model": self.name, "prompt": tokens, "max_tokens": max_tokens, "cache_salt": salt}
        body |= {"temperature": 0, "ignore_eos": True, "logprobs": 20}
        reply = self.caller.ask("/v1/completions", _Reply, body, **headers)
        if not (logprobs := reply.choices[0].logprobs):
            raise SetupError("A reply lacks the log-probabilities that were asked for.")
        return Completion(
            logprobs,
            reply.usage.prompt_tokens,
            reply.usage.prompt_tokens_details.get("cached_tokens", 0),
            decode=self.caller.headers.get("x-baton-decode", ""),
            prefill=self.caller.headers.get("x-baton-prefill", ""),
        )

    def wrong_answer(self, check: str, detail: str, cause: str) -> Finding:
        """A wrong answer may come from a weak model and not a bug, so only strict mode fails it."""
        if self.is_strict:
            return Finding(check, "fail", detail, cause)
        return Finding(check, "skip", detail, "A small model may be unable; --strict fails this.")

    def _instant(self) -> dict[str, Any]:
        return {"thinking": {"type": "disabled"}} if self.reasons else {}


class _Tokens(Struct):
    tokens: list[int]
    count: int


class _Account(Struct):
    account: str
    is_admin: bool


class _Catalog(Struct):
    result: list[_Entry]


def find_subjects(caller: Caller, model: str | None, *, is_strict: bool = False) -> list[Subject]:
    """Returns the named model, or all of the cluster's models."""
    own = caller.ask("/account", _Account)
    search = f"{account_path(own.account)}/models/search?per_page=10000"
    entries = caller.ask(search, _Catalog).result
    by_name = {name: entry for entry in entries for name in (entry.name, *entry.aliases)}
    chosen = entries if model is None else list(filter(None, [find_model(model, by_name)]))
    if not chosen:
        served = ", ".join(quoted(entry.name) for entry in entries)
        raise SetupError(f"The cluster has no model {model!r}. It has {served}.")
    return [Subject(caller, entry, own.is_admin, is_strict) for entry in chosen]


def new_salt() -> str:
    return secrets.token_hex(8)


def _messages(prompt: Any) -> Any:
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
