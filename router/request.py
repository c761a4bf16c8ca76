"""The request and output types that every API is translated to and from."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from baton.messages import Logprobs
from baton.specs import SamplingOptions
from router.placement.pins import NO_PIN, Pin
from router.prompt_log import PromptLog

CUSTOM_INPUT = "input"  # a custom tool takes free text; to the model that is its one argument

FinishReason: TypeAlias = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class Caller:
    """Without API keys, all callers share one account, whichever account the URL names."""

    account: str = "default"
    key: str = ""  # the API key's id
    is_admin: bool = False
    is_read_only: bool = False  # may watch the whole cluster, and do nothing

    def title(self, key: str | None) -> str:
        """Begins a sentence about the key's quota, or with None about the account's."""
        return f"The key {key}" if key else f"The account {self.account}"


class Allowance(NamedTuple):
    """What is left of a rate limit, and the Unix time at which all of it is back."""

    remaining: int
    limit: int
    full_at: float


@dataclass
class ImagePart:
    url: str
    field: str = "image"  # its location in the client's request, for error messages
    low_detail: bool = False
    fetched: bytes | None = None  # the file at an http(s) URL


@dataclass(frozen=True)
class UnreadablePart:
    """Content that no model here can read, such as a PDF or audio."""

    what: str  # for example, "a PDF"
    field: str


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["none", "auto", "required"] = "auto"
    names: tuple[str, ...] | None = None  # the tools that may be called; None for all
    parallel: bool = True


@dataclass(frozen=True)
class OutputFormat:
    """`value` is a JSON schema (None for any object), a regex, a list of texts, or a grammar."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    field: str
    is_strict: bool = True  # a finished reply that does not match it is an error
    may_be_cut: bool = False  # a stop string may end the reply before it matches


@dataclass
class Chat:
    """Messages and tools in a normalized form of OpenAI's chat API.

    A message has a `role` (system, user, assistant or tool) and `content`: a string, or a list of
    strings, `ImagePart`s and `UnreadablePart`s. It may have `name`, `reasoning_content`,
    `tool_call_id`, and `tool_calls` made by `past_call`. A tool is
    `{"type": "function", "function": {...}}`.

    A message may also have `tools`, which were loaded at that point of the conversation. They are
    declared right after its content, so the prompt before it stays cached. A tool that is loaded
    again is declared again only if it has changed, and its last form is the one that is called.
    """

    messages: list[dict[str, Any]]
    variables: dict[str, Any] = field(default_factory=dict)  # for the template
    tools: list[dict[str, Any]] = field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice()
    custom_tools: frozenset[str] = frozenset()  # the names of the tools made by `custom_tool`
    tools_with_grammars: frozenset[str] = frozenset()  # custom tools; shown, not enforced
    tool_fields: dict[str, str] = field(default_factory=dict)  # each tool's location in the request
    thinking: bool | None = None  # None leaves it to `variables`, and then to the model
    effort: str | None = None  # for templates that have levels of reasoning
    keeps_reasoning: bool | None = None  # of earlier turns; None leaves it to the template
    continues: bool = False  # the reply continues the last message, which is the assistant's
    images: list[ImagePart] = field(init=False)

    def __post_init__(self) -> None:
        lists = (m["content"] for m in self.messages if isinstance(m["content"], list))
        self.images = [part for parts in lists for part in parts if isinstance(part, ImagePart)]

    @property
    def is_instant(self) -> bool:
        """Whether thinking is turned off, by the request or by a template variable."""
        switches = self.thinking, *map(self.variables.get, ("thinking", "enable_thinking"))
        return any(switch is False for switch in switches)

    @property
    def callable_tools(self) -> list[dict[str, Any]]:
        """The tools at the top of the prompt, and the tools that messages loaded later."""
        loaded = (tool for message in self.messages for tool in message.get("tools", ()))
        later = {str(tool["function"].get("name")): tool for tool in loaded}
        first = [later.pop(str(tool["function"].get("name")), tool) for tool in self.tools]
        return first + list(later.values())

    @property
    def callable_fields(self) -> dict[str, str]:
        """Maps each tool's name to the request field by which errors and headers refer to it."""
        names = (tool["function"]["name"] for tool in self.callable_tools)
        return {name: self.tool_fields.get(name, f"tools[{i}]") for i, name in enumerate(names)}


def past_call(call_id: str, name: str, arguments: str) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def custom_tool(name: Any, description: Any) -> dict[str, Any]:
    parameters = {
        "type": "object",
        "properties": {CUSTOM_INPUT: {"type": "string"}},
        "required": [CUSTOM_INPUT],
        "additionalProperties": False,
    }
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


@dataclass(kw_only=True)
class Request:
    """Says what a client asked for, in a form that is the same for every API."""

    prompt: Chat | str | list[int]
    prompt_field: str  # the prompt's name in the client's API, for error messages
    options: SamplingOptions = field(default_factory=SamplingOptions)
    format: OutputFormat | None = None
    choices: int = 1
    seed: int | None = None
    stop: list[str] = field(default_factory=list)
    includes_stop: bool = False  # the stop string or stop token stays in the text
    stop_tokens: list[int] = field(default_factory=list)  # in addition to the model's own
    min_tokens: int = 0  # until then no end token, stop token or stop string ends a choice
    bad_words: list[str] = field(default_factory=list)
    allowed_tokens: list[int] = field(default_factory=list)  # empty allows all
    logit_bias: dict[int, float] = field(default_factory=dict)
    logprobs: int | None = None
    prompt_logprobs: int | None = None  # the prompt is scored, with so many alternatives
    echoes: bool = False  # the reply begins with the prompt
    ignore_eos: bool = False
    thinking_budget: int | None = None  # reasoning is ended after this many tokens
    shows_special_tokens: bool = False
    adds_special_tokens: bool = True  # such as BOS, to a prompt that is a string
    lists_tokens: bool = False  # its deltas have `tokens` and `prompt`
    may_queue: bool = True
    timeout: float | None = None  # in seconds, the client's own time-out
    session: str | None = None
    parent_session: str | None = None  # a sub-agent's first request prefers this session's worker
    salt: str | None = None  # only requests with the same salt share cached blocks
    pin: Pin = NO_PIN
    size: int = 0  # in bytes, as it arrived
    caller: Caller = Caller()
    is_streamed: bool = False
    is_background: bool = False  # a batch item, or a flex request
    is_flex: bool = False  # its client waits for it, so it fails over and is billed like any other
    busy_threshold: float = 1  # a batch item avoids workers whose `busy_share` is above this

    @property
    def is_prompt_only(self) -> bool:
        return self.options.max_tokens == 0

    @property
    def reasoning_limit(self) -> int | None:
        """The smaller of `thinking_budget` and the template variable of that name."""
        variables = self.prompt.variables if isinstance(self.prompt, Chat) else {}
        given: tuple[Any, ...] = self.thinking_budget, variables.get("thinking_budget")
        budgets = [each for each in given if type(each) in (int, float) and each >= 0]
        return int(min(*budgets, 2**31)) if budgets else None


@dataclass(slots=True)
class Call:
    """A piece of a tool call. Only the first piece has `id` and `name`. Calls never interleave."""

    index: int  # within the choice
    arguments: str  # for a custom tool, its free text
    id: str | None = None
    name: str | None = None
    is_custom: bool = False


@dataclass(slots=True)
class Delta:
    """New output of one choice. All its reasoning comes first, then all text, then its calls.

    `logprobs` covers the tokens whose text is now complete.
    """

    choice: int
    text: str = ""
    logprobs: list[tuple[int, Logprobs]] = field(default_factory=list)
    finish: FinishReason | None = None
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)
    stop: str | None = None  # the stop string that ended it
    tokens: list[int] = field(default_factory=list)  # only if the request lists them
    prompt: list[int] | None = None  # likewise, and only in a choice's first delta
    prompt_log: PromptLog | None = None  # in the first too, if the prompt is echoed or scored

    def add_call(self, call: Call) -> None:
        if self.calls and self.calls[-1].index == call.index:
            self.calls[-1].arguments += call.arguments
        else:
            self.calls.append(call)

    def extend(self, later: "Delta") -> None:
        self.reasoning += later.reasoning
        self.text += later.text
        for call in later.calls:
            self.add_call(call)
        self.logprobs += later.logprobs
        self.tokens += later.tokens
        self.prompt = self.prompt or later.prompt
        self.prompt_log = self.prompt_log or later.prompt_log
        self.finish, self.stop = later.finish, later.stop


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int = 0  # included in `completion_tokens`

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*(own + vars(other)[name] for name, own in vars(self).items()))
