"""The cluster file's section for a model's draft model."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.about import about

MTP, NO_DRAFT = "mtp", "none"  # in any case, and never a directory or a hub id

_Text = Annotated[str, Meta(min_length=1)]


class Draft(Struct, kw_only=True):
    source: Annotated[
        _Text,
        about(
            "A directory or a Hugging Face id of [an EAGLE-3 draft or a smaller model]"
            "(models.md#draft-models), or `mtp` for the model's own MTP layer"
        ),
    ]
    revision: Annotated[_Text | None, about("A Hub branch, tag or commit", default="`main`")] = None
    quantize: Annotated[
        Literal["auto", "none", "int8"],
        about(
            "`int8` quantizes the draft's weights, which does not change the output. It needs "
            "`cpu`. `auto` is `int8` if the model is, and for a smaller whole model on CPUs"
        ),
    ] = "auto"
    fixed_tokens: Annotated[
        Annotated[int, Meta(ge=1, le=16)] | None,
        about(
            "For measuring: each stream drafts this many tokens from the draft model in every "
            "step, whatever they cost. At most a decode group's `draft_tokens`",
            default="as many as are expected to save time",
        ),
    ] = None

    def __post_init__(self) -> None:
        if self.is_mtp and self.revision:
            raise ValueError("`revision` does not apply to `mtp`, which is part of the model")

    @property
    def is_mtp(self) -> bool:
        return self.source.lower() == MTP
