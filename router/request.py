"""The one request type and the one event stream that every API adapts."""

from dataclasses import dataclass, field
from typing import Any

from baton.messages import Finish, Logprobs
from baton.specs import SamplingOptions


@dataclass
class ImagePart:
    url: str
    field: str = "image"  # where the client put it
    low_detail: bool = False
    fetched: bytes | None = None  # the file at an http(s) URL


@dataclass
class Chat:
    """A message's `content` is a string, or a list of strings and `ImagePart`s."""

    messages: list[dict[str, Any]]
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    tools: list[dict[str, Any]] = field(default_factory=list)
    images: list[ImagePart] = field(init=False)

    def __post_init__(self) -> None:
        lists = (m["content"] for m in self.messages if isinstance(m["content"], list))
        self.images = [part for parts in lists for part in parts if isinstance(part, ImagePart)]

    @property
    def is_instant(self) -> bool:
        """Whether thinking is turned off, in either spelling."""
        return any(self.variables.get(name) is False for name in ("thinking", "enable_thinking"))


@dataclass(kw_only=True)
class Request:
    prompt: Chat | str | list[int]
    prompt_field: str  # what the client called it
    options: SamplingOptions = field(default_factory=SamplingOptions)
    choices: int = 1
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    ignore_eos: bool = False
    may_queue: bool = True
    session: str | None = None
    size: int = 0  # in bytes, as it arrived


@dataclass(slots=True)
class Delta:
    """New output of one choice. `logprobs` covers the tokens whose text is now complete."""

    choice: int
    text: str = ""
    logprobs: list[tuple[int, Logprobs]] = field(default_factory=list)
    finish: Finish | None = None


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
