"""What the run route takes, for a model of each result shape."""

from typing import Annotated, get_args, get_type_hints

from msgspec import Meta
from msgspec.structs import replace

from baton.specs import ModelSpec, SamplingOptions
from router.api.openai.bodies import RunBody
from router.api.openai.messages import Message
from router.errors import Problem, RequestError
from router.limits import MAX_MESSAGES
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
        request = self.request()
        options, own = request.options, spec.defaults.given()
        if (penalty := options.repetition_penalty) is not None:
            # Logits are divided by it, so 0 can only mean that none is wanted.
            options = replace(options, repetition_penalty=max(penalty, 0.01) if penalty else 1.0)
        request.options = options.over(replace(_LEGACY_DEFAULTS, **dict.fromkeys(own)))
        request.logprobs = None  # the result has no place for them
        return request

    def _default_switch(self) -> bool:
        """Nor has it a place for reasoning, which would use up the small cap unseen."""
        return False
