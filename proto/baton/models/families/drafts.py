"""Reads a draft model's `config.json` into a `DraftArchitecture` for a given target."""

import re

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.draft import DraftArchitecture
from baton.models.families import eagle3, parse_architecture
from baton.models.families.common import Config, Count, convert

SUPPORTED = "Baton runs EAGLE-3, a model's own MTP layer (`draft: mtp`), or a smaller whole model"

# Each pattern is looked for in a config's class, its types and its keys. The first to match wins.
_OTHER_KINDS = {
    "dspark": "a DSpark draft",
    "dflash": "a DFlash draft",
    "medusa": "a Medusa draft",
    "mlp_?speculator": "an MLP speculator",
    "peagle|ptd_token|pard_token": "a parallel draft",
}


class _Names(Struct):
    architectures: list[str] = []
    model_type: str = ""
    speculators_model_type: str = ""
    num_hidden_layers: int = 0


class _Window(Struct):
    layer_types: list[str] | None = None
    use_sliding_window: bool = False
    sliding_window: Count = 0


def parse_draft(raw: Config, target: Architecture) -> DraftArchitecture:
    """Refuses a draft that does not fit `target`, as far as their configs can tell."""
    names = convert(raw, _Names)
    class_name = next(iter(names.architectures), "")
    _refuse_other_kinds(raw, names)
    if is_eagle3(raw):
        layer = eagle3.layer_config(raw, class_name)
        _check_window(layer, target)
        return eagle3.read_eagle3(raw, layer, target)
    if (
        re.search("(?i)eagle|nextn|mtp|speculator|draft", class_name)
        or names.speculators_model_type
    ):
        name = names.speculators_model_type or class_name
        what = (
            "an EAGLE-1 or EAGLE-2 draft" if re.search(r"(?i)eagle(?!\d)", name) else "this draft"
        )
        raise SetupError(f"{what} ({name}) is not supported. {SUPPORTED}")
    # Without its vision tower, it takes an image's placeholders as ordinary tokens.
    shape = replace(parse_architecture(raw), vision=None)
    head_size = min(shape.vocab_size, target.vocab_size)  # either may be padded
    return DraftArchitecture(kind="model", shape=shape, head_size=head_size)


def mtp_of(target: Architecture) -> DraftArchitecture:
    """Describes the first MTP layer of the target's checkpoint, which has full attention."""
    if not target.draft_layers:
        raise SetupError(
            "the model has no MTP layer (num_nextn_predict_layers or mtp_num_hidden_layers)"
        )
    experts = target.experts
    shape = replace(
        target,
        layers=1,
        draft_layers=0,
        vision=None,
        window=None,
        delta=None,
        indexer=replace(target.indexer, layers=(0,)) if target.indexer else None,
        experts=replace(experts, layers=(0,)) if experts and experts.layers else None,
    )
    return DraftArchitecture(
        kind="mtp", shape=shape, head_size=target.vocab_size, state_layers=(target.layers,)
    )


def is_eagle3(raw: Config) -> bool:
    names = convert(raw, _Names)
    if names.speculators_model_type:
        return names.speculators_model_type == "eagle3"
    if any(name in eagle3.LAYER_TYPES for name in names.architectures[:1]):
        return True
    # The authors' own checkpoints look like a Llama of one layer, but for this key.
    is_llama = names.architectures in ([], ["LlamaForCausalLM"]) and names.model_type == "llama"
    return is_llama and names.num_hidden_layers == 1 and raw.get("draft_vocab_size") is not None


def _refuse_other_kinds(raw: Config, names: _Names) -> None:
    words = " ".join([*names.architectures, names.model_type, names.speculators_model_type, *raw])
    for pattern, kind in _OTHER_KINDS.items():
        if re.search(pattern, words, re.IGNORECASE):
            raise SetupError(f"{kind} is not supported. {SUPPORTED}")


def _check_window(raw: Config, target: Architecture) -> None:
    """A draft has only full attention, which equals a sliding window up to its length."""
    config = convert(raw, _Window)
    kinds = set(config.layer_types or ["sliding_attention"] * config.use_sliding_window)
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise SetupError(f"layer_types has {min(others)!r}, which is not supported")
    if "sliding_attention" in kinds and 0 < config.sliding_window < target.max_positions:
        raise SetupError(
            f"its layers have a sliding_window of {config.sliding_window} tokens, which is "
            "supported only with a max_context of at most that"
        )
