"""The run route's bodies, one for each result shape. A batch item has the same body."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple, get_args, get_type_hints

from msgspec import Meta
from msgspec.structs import replace

from baton.specs import ModelSpec, SamplingOptions
from router.api.http.delivery import Reply
from router.api.http.parsing import parse
from router.api.openai.bodies import RunBody
from router.api.openai.messages import Message
from router.api.workers_ai.legacy import LegacyReply
from router.api.workers_ai.replies import FunctionsRunReply, RunReply
from router.errors import Problem, RequestError, invalid
from router.limits import MAX_MESSAGES
from router.model import Model
from router.request import Request

_LEGACY_DEFAULTS = SamplingOptions(max_tokens=256, temperature=0.6)
_ROLES = get_args(get_type_hints(Message)["role"])
_UpToTwo = Annotated[float, Meta(ge=0, le=2)]


class WorkersBody(RunBody, kw_only=True):
    """Give either `messages` or `prompt`, which is a user's message unless `raw` is true."""

    lora: str | None = None

    def request(self) -> Request:
        if self.lora:
            message = "LoRA adapters are not supported; serve the merged weights instead."
            raise RequestError(Problem.NO_LORA, message, "lora")
        return super().request()


class LegacyMessage(Message):
    """`ipython` is Llama's name for `tool`. Any other unknown role is read as `user`."""

    role: str  # type: ignore[assignment]

    def __post_init__(self) -> None:
        if self.role not in _ROLES:
            self.role = "tool" if self.role == "ipython" else "user"


_LegacyMessages = Annotated[list[LegacyMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


class LegacyBody(WorkersBody, kw_only=True):
    """Give either `messages` or `prompt`, which is a user's message unless `raw` is true."""

    messages: _LegacyMessages | None = None  # type: ignore[assignment]
    temperature: Annotated[float, Meta(ge=0, le=5)] | None = None
    top_k: Annotated[int, Meta(ge=1, le=50)] | None = None
    repetition_penalty: _UpToTwo | None = None
    frequency_penalty: _UpToTwo | None = None
    presence_penalty: _UpToTwo | None = None
    n: Annotated[int, Meta(ge=1, le=1)] | None = None

    def request_for(self, spec: ModelSpec) -> Request:
        if self.prompt_logprobs is not None:
            raise invalid("prompt_logprobs", "this model's legacy result has no place for them")
        request = self.request()
        options, own = request.options, spec.defaults.given()
        if (penalty := options.repetition_penalty) is not None:
            # Logits are divided by the penalty, so 0 can only mean no penalty.
            options = replace(options, repetition_penalty=max(penalty, 0.01) if penalty else 1.0)
        request.options = options.over(replace(_LEGACY_DEFAULTS, **dict.fromkeys(own)))
        request.logprobs = None  # the legacy result has no field for them
        return request

    def _thinks_by_default(self) -> bool:
        """The legacy result cannot show reasoning, which would use up the small `max_tokens`."""
        return False


class Run(NamedTuple):
    request: Request
    stream: bool
    make_reply: Callable[[str], Reply]


def read_run(data: bytes | bytearray, model: Model) -> Run:
    body = parse(data, LegacyBody if model.spec.result_shape == "legacy" else WorkersBody)
    style, stream = body.reply_style(), bool(body.stream)
    if isinstance(body, LegacyBody):
        request = body.request_for(model.spec)
        is_json = request.format is not None and request.format.kind == "json"
        return Run(request, stream, lambda _: LegacyReply(is_json, style))
    style.usage_chunk = True
    kind = FunctionsRunReply if body.uses_functions else RunReply
    return Run(body.request(), stream, partial(kind, model=model, style=style))
