"""Builds the draft model that a spec names."""

from dataclasses import replace

from baton.specs import DraftSpec
from engine.models.builder import LayerBuilder
from engine.models.decoder import Decoder
from engine.models.drafts.base import DraftModel
from engine.models.drafts.eagle3 import Eagle3
from engine.models.drafts.mtp import Mtp
from engine.models.drafts.whole import WholeModel


def load_draft(spec: DraftSpec, builder: LayerBuilder, target: Decoder) -> DraftModel:
    """`builder` is the target's, but with the draft's `weights` and `int8`."""
    draft = spec.architecture
    splits_heads = draft.splits_heads(builder.groups.layout)
    builder = replace(builder, arch=draft.shape, splits_heads=splits_heads)
    match draft.kind:
        case "eagle3":
            return Eagle3(replace(builder, hides_first=True), target, draft)
        case "mtp":
            return Mtp(replace(builder, hides_first=True), target)
        case "model":
            return WholeModel(builder, target)
