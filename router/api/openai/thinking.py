"""The objects with which a chat request configures reasoning."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

Budget = Annotated[int, Meta(ge=-1, description="The most tokens of reasoning; -1 for no limit.")]
NO_EFFORT = ("none", "off")


class Thinking(Struct):
    """The form that Moonshot and Anthropic use."""

    type: Literal["enabled", "adaptive", "auto", "disabled"] | None = None
    budget_tokens: Budget | None = None
    effort: str | None = None
    keep: Literal["all"] | None = None
    clear_thinking: bool | None = None  # GLM's opposite of `keep`

    @property
    def is_enabled(self) -> bool | None:
        return self.type != "disabled" if self.type else None

    @property
    def keeps_reasoning(self) -> bool | None:
        if self.keep:
            return True
        return None if self.clear_thinking is None else not self.clear_thinking


class Reasoning(Struct):
    """The form that OpenRouter uses, which SGLang accepts too."""

    enabled: bool | None = None
    effort: str | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None
    enable: bool | None = None  # this field and the next are SGLang's aliases
    reasoning_effort: str | None = None


class CustomParams(Struct):
    """The form that SGLang uses. Its other keys are for custom logits processors."""

    thinking_budget: Budget | None = None
