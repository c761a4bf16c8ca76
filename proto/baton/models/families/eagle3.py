"""EAGLE-3 and 3.1 drafts, in the formats of their authors, SpecForge, ModelOpt and speculators."""

from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.draft import DraftArchitecture
from baton.models.families import read_decoder
from baton.models.families.common import Config, Size, convert, given, section
from baton.models.families.windows import window_tokens

# The class decides the kind of layer. `model_type` is often just copied from the target.
LAYER_TYPES = {
    "LlamaForCausalLMEagle3": "llama",
    "Eagle3LlamaForCausalLM": "llama",
    "Eagle3DeepseekV2ForCausalLM": "deepseek_v3",
    "Eagle3DeepseekV3ForCausalLM": "deepseek_v3",
}
_SPECULATORS_LAYERS = ("llama", "qwen3")
_SPECULATORS_HEAD_SIZE = 32_000
_STATES_KEY = "eagle_aux_hidden_state_layer_ids"
# Options that change the computation, each with the only value that Baton computes. To ignore
# another value would only lower acceptance, with nothing to say why.
_FIXED_OPTIONS: dict[str, Any] = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "next_layer_regular": True,
    "parallel_draft_step": 1,
    "parallel_drafting": False,
    "use_moe": False,
    "use_qk_norm": False,
    "mla_use_nope": False,
    "partial_rotary_factor": 1,
    "logit_scale": 1,
    "efficient_lm_head_config": None,
    "quantization_config": None,
}


class _Eagle3(Struct):
    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    num_aux_hidden_states: Size | None = None
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False


class _States(Struct):
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()


def layer_config(raw: Config, class_name: str) -> Config:
    """Returns the config of the draft's decoder layers, as that of an ordinary model."""
    if "speculators_model_type" not in raw:
        return raw | {"model_type": LAYER_TYPES.get(class_name, "llama")}
    layer = {"model_type": "qwen3"} | given(section(raw, "transformer_layer_config"))
    if layer["model_type"] not in _SPECULATORS_LAYERS:
        raise SetupError(
            f"transformer_layer_config has the model_type {layer['model_type']!r}; Baton runs "
            f"EAGLE-3 with {' or '.join(_SPECULATORS_LAYERS)} layers"
        )
    return {"draft_vocab_size": _SPECULATORS_HEAD_SIZE} | layer


def read_eagle3(raw: Config, layer: Config, target: Architecture) -> DraftArchitecture:
    nested = section(raw, "eagle_config") if raw.get("eagle_config") is not None else {}
    # Trainers disagree on which of these sections an option belongs in.
    options = given(layer) | given(raw) | given(nested)
    _check_options(options)
    config = convert(options, _Eagle3)
    if config.norm_before_fc and config.fc_norm:
        raise SetupError("norm_before_fc and fc_norm cannot both be true")
    shape = _layer_shape(layer)
    head_size = config.draft_vocab_size or shape.vocab_size
    _check_sizes(shape, config, head_size, target)
    states = _state_layers(raw, nested, target.layers)
    if config.num_aux_hidden_states not in (None, len(states)):
        raise SetupError(
            f"num_aux_hidden_states is {config.num_aux_hidden_states}, so {_STATES_KEY} should "
            f"name that many layers, not {len(states)}"
        )
    return DraftArchitecture(
        kind="eagle3",
        shape=shape,
        head_size=head_size,
        state_layers=states,
        norm_before_residual=config.norm_before_residual,
        norm_before_fc=config.norm_before_fc,
        fc_norm=config.fc_norm,
        norm_output=config.norm_output,
    )


def _layer_shape(layer: Config) -> Architecture:
    shape = read_decoder(layer | {"layer_types": None, "use_sliding_window": False})
    # It has full attention, which gives a window's results up to the window's length.
    positions = min(shape.max_positions, window_tokens(layer) or shape.max_positions)
    # Its MLP is dense and its head is its own, whatever keys were copied from the target.
    return replace(
        shape, max_positions=positions, experts=None, draft_layers=0, tied_embeddings=False
    )


def _check_options(options: Config) -> None:
    for rope in ("rope_parameters", "rope_scaling"):
        if isinstance(options.get(rope), dict):
            options = options | given(options[rope])
    for key, supported in _FIXED_OPTIONS.items():
        if options.get(key, supported) != supported:
            only = "" if supported is None else f", unless it is {str(supported).lower()}"
            raise SetupError(f"{key} is not supported in an EAGLE-3 draft{only}")


def _check_sizes(
    shape: Architecture, config: _Eagle3, head_size: int, target: Architecture
) -> None:
    sizes = {
        "target_hidden_size": (config.target_hidden_size or target.hidden_size, target.hidden_size),
        "hidden_size": (shape.hidden_size, target.hidden_size),
        "vocab_size": (shape.vocab_size, target.vocab_size),
    }
    for key, (size, wanted) in sizes.items():
        if size != wanted:
            raise SetupError(
                f"{key} is {size}, and the model's is {wanted}. An EAGLE-3 draft works only with "
                "the model that it was trained for"
            )
    if head_size > shape.vocab_size:
        raise SetupError(f"draft_vocab_size is {head_size}, above vocab_size ({shape.vocab_size})")


def _state_layers(raw: Config, nested: Config, layers: int) -> tuple[int, ...]:
    """Returns the target's layers whose inputs the draft reads."""
    if ids := convert(raw, _States).eagle_aux_hidden_state_layer_ids:
        states = ids
    elif ids := convert(nested, _States).eagle_aux_hidden_state_layer_ids:
        # Here the ids count layers' outputs, as in Kimi's [1, 29, 57]. But some checkpoints give
        # inputs, as in [2, 30, 58]. They start at the usual layer 2, or end past the last output.
        counts_inputs = ids[0] == 2 or ids[-1] == layers
        states = ids if counts_inputs else tuple(index + 1 for index in ids)
    else:
        states = (2, layers // 2, layers - 3)
    if not all(0 <= index <= layers for index in states):
        named = f"is {list(ids)}" if ids else f"is missing, which means {list(states)}"
        raise SetupError(f"{_STATES_KEY} {named}, but the model has {layers} layers")
    return states
