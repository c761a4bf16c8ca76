"""Resolves a model's `draft` into a `DraftSpec`, and refuses one that does not fit the model."""

from pathlib import Path

from msgspec.structs import replace

from baton.blocks import MAX_STATE_DRAFTS
from baton.errors import SetupError
from baton.hub.model_dir import CONFIG, WEIGHT_INDEX, has_tokenizer, read_json
from baton.models.architecture import Architecture
from baton.models.draft import DraftArchitecture
from baton.models.families.drafts import SUPPORTED, is_eagle3, mtp_of, parse_draft
from baton.specs import DraftSpec, ModelSpec
from baton.vocabulary.load import load_vocabulary
from cluster.config import Draft, Model
from cluster.planning.sources import find_config, read_config
from cluster.planning.weight_size import mtp_modules, parameters
from cluster.planning.windows import without_idle_window


def resolve_draft(model: Model, target: ModelSpec, *, with_weights: bool) -> DraftSpec | None:
    """Needs only small files, so a draft is refused before any weights download."""
    if not (draft := model.draft_settings):
        return None
    try:
        spec = _own_layer(target) if draft.is_mtp else _checkpoint(draft, target, with_weights)
        _check_experts(spec.architecture, model)
        _check_states(spec.architecture.shape, draft, target)
    except SetupError as error:
        reason = str(error).removesuffix(".")
        raise SetupError(f"{model.title} cannot use the draft {draft.source}: {reason}.") from None
    # Output does not depend on the draft, and on CPUs a whole model's cost is that of its bytes.
    is_worth_int8 = target.int8 or (spec.architecture.kind == "model" and model.device == "cpu")
    int8 = is_worth_int8 if draft.quantize == "auto" else draft.quantize == "int8"
    return replace(spec, int8=int8, fixed_tokens=draft.fixed_tokens or 0)


def _own_layer(target: ModelSpec) -> DraftSpec:
    shape, index = target.architecture, Path(target.folder, WEIGHT_INDEX)
    architecture = mtp_of(shape)
    # A checkpoint that was saved again or quantized often loses the layer but keeps the key.
    layer = f"{mtp_modules(shape)[0]}."
    names = {} if target.random_weights else read_json(index, required=False).get("weight_map")
    if names and not any(name.startswith(layer) for name in names):
        raise SetupError(f"the model has no MTP layer ({index} lists no {layer}*)")
    return DraftSpec(name="mtp", folder=target.folder, hub=target.hub, architecture=architecture)


def _checkpoint(draft: Draft, target: ModelSpec, with_weights: bool) -> DraftSpec:
    path, hub = find_config(
        draft.source, draft.revision, with_weights=with_weights, is_complete=_has_small_files
    )
    folder = path.parent.absolute()
    served = replace(target.architecture, max_positions=target.max_context)
    architecture = parse_draft(read_config(path), served)
    shape = without_idle_window(architecture.shape, target.max_context)
    architecture = replace(architecture, shape=shape)
    if architecture.kind == "model":
        # A config that is named directly is for planning, and may lie among any other files.
        is_folder = hub is not None or path != Path(draft.source).expanduser()
        _check_whole_model(architecture, folder if is_folder else None, target)
    # A relative path would restart the workers when the same file is deployed from elsewhere.
    name = draft.source if hub else str(Path(draft.source).expanduser().absolute())
    return DraftSpec(name=name, folder=str(folder), hub=hub, architecture=architecture)


def _has_small_files(folder: Path) -> bool:
    return has_tokenizer(folder) or is_eagle3(read_json(folder / CONFIG))


def _check_whole_model(draft: DraftArchitecture, folder: Path | None, target: ModelSpec) -> None:
    compared = folder if folder and has_tokenizer(folder) else None
    if folder and not compared and not target.random_weights:
        # The first two EAGLEs' configs are those of a model with one layer.
        if draft.shape.layers == 1:
            raise SetupError(
                "with one layer and no tokenizer, it seems to be an EAGLE-1 or EAGLE-2 draft, "
                f"which is not supported. {SUPPORTED}"
            )
        raise SetupError("it has no tokenizer to compare with the model's")
    if has_tokenizer(Path(target.folder)):
        _check_vocabulary(draft, compared, Path(target.folder))
    size, limit = parameters(draft.shape), parameters(replace(target.architecture, vision=None))
    if size >= limit:
        raise SetupError(
            f"it has {size:,} parameters and the model {limit:,}, so drafting would save no time. "
            "Choose a smaller one"
        )


def _check_vocabulary(draft: DraftArchitecture, folder: Path | None, target: Path) -> None:
    wanted, advice = load_vocabulary(target), "Choose a draft of the same family"
    if folder:
        own = load_vocabulary(folder)
        if own.size != wanted.size:
            raise SetupError(
                f"its tokenizer has {own.size} tokens, and the model's has {wanted.size}. {advice}"
            )
        for token in range(own.size):
            if (piece := own.piece(token)) != (expected := wanted.piece(token)):
                raise SetupError(
                    f"its tokenizer differs from the model's: token {token} is "
                    f"{repr(piece)[1:]}, not {repr(expected)[1:]}. {advice}"
                )
    if draft.shape.vocab_size < wanted.size:
        raise SetupError(
            f"its vocab_size is {draft.shape.vocab_size}, and the model's tokenizer has "
            f"{wanted.size} tokens. {advice}"
        )


def _check_states(shape: Architecture, draft: Draft, target: ModelSpec) -> None:
    """A draft's cache is in blocks only, and a target's state can be rewound only so far."""
    if shape.delta:
        raise SetupError(
            "it has recurrent layers, and a draft may have only full attention. "
            "Try `draft: mtp`, or an EAGLE-3 draft"
        )
    if shape.window:
        raise SetupError(
            f"its layers have a sliding_window of {shape.window.tokens} tokens, which is "
            "supported only with a max_context of at most that"
        )
    if target.state and (draft.fixed_tokens or 0) > MAX_STATE_DRAFTS:
        raise SetupError(
            f"fixed_tokens is {draft.fixed_tokens}, but the model's window or recurrent layers "
            f"allow at most {MAX_STATE_DRAFTS}"
        )


def _check_experts(draft: DraftArchitecture, model: Model) -> None:
    experts = draft.shape.experts
    for group in model.groups:
        if group.replicas and experts and experts.count % group.ep:
            raise SetupError(
                f"the group {group.title} has ep {group.ep}, which does not divide the draft's "
                f"{experts.count} experts"
            )
