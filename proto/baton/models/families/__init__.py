"""Reads a model's `config.json` into an `Architecture`, without torch.

To add a family, write its reader in a file here, and add a row to `DECODERS` or `MULTIMODAL`.
"""

from collections.abc import Callable, Collection
from typing import Any

from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import INT4_GROUP, Architecture, MoEConfig
from baton.models.families import deepseek, granite, kimi, llama, qwen, smolvlm
from baton.models.families.common import Config, section

# Both tables are keyed by `model_type`.
DECODERS: dict[str, Callable[[Config], Architecture]] = {
    "llama": llama.read_llama,
    "qwen2": qwen.read_qwen2,
    "qwen3": qwen.read_qwen3,
    "qwen3_moe": qwen.read_qwen3_moe,
    "granitemoe": granite.read_granite_moe,
    "deepseek_v3": deepseek.read_deepseek,
    "kimi_k2": deepseek.read_deepseek,
}
# The decoder's type if `text_config` names none, and the reader that adds the vision tower.
MULTIMODAL = {
    "kimi_k25": ("kimi_k2", kimi.read_kimi_k25),
    "idefics3": ("llama", smolvlm.read_smolvlm),
}


def parse_architecture(raw: Config) -> Architecture:
    family = _model_type(raw, DECODERS | MULTIMODAL)
    if family in DECODERS:
        return read_decoder(raw)
    decoder_type, add_vision = MULTIMODAL[family]
    text, vision = section(raw, "text_config"), section(raw, "vision_config")
    inherited = ("quantization_config", "tie_word_embeddings")
    text = text | {key: raw[key] for key in inherited if raw.get(key) is not None}
    decoder = read_decoder({"model_type": decoder_type} | text)
    return add_vision(replace(decoder, family=family), raw | vision)


def read_decoder(raw: Config) -> Architecture:
    shape = DECODERS[_model_type(raw, DECODERS)](raw)
    if shape.head_dim % 2 or not shape.head_dim:
        raise SetupError(f"head_dim must be even and positive, not {shape.head_dim}")
    if shape.experts:
        _check_moe_gate(shape.experts)
    quantization = raw.get("quantization_config")
    return _quantized(shape, quantization) if quantization else shape


def _check_moe_gate(experts: MoEConfig) -> None:
    members, rest = divmod(experts.count, experts.groups)
    if rest or experts.chosen_groups > experts.groups or (experts.groups > 1 and members < 2):
        raise SetupError("n_group must divide the experts into pairs or more, and cover topk_group")
    if experts.chosen > members * experts.chosen_groups:
        raise SetupError("num_experts_per_tok is more than the experts that it can choose from")


def _quantized(shape: Architecture, config: Any) -> Architecture:
    wanted = {"num_bits": 4, "type": "int", "symmetric": True, "group_size": INT4_GROUP}
    try:
        schemes = list(config["config_groups"].values())
        known = config["format"] == "pack-quantized" and all(
            wanted.items() <= scheme["weights"].items()
            and scheme["weights"].get("actorder") not in ("group", "dynamic", True)
            and not scheme.get("input_activations")
            for scheme in schemes
        )
    except (KeyError, TypeError, AttributeError):
        known = False
    if not known or not shape.experts or shape.family == "granitemoe":
        raise SetupError(
            "quantization_config is not supported: the only quantized weights that Baton reads are "
            f"routed experts in symmetric INT4, pack-quantized in groups of {INT4_GROUP}"
        )
    if shape.hidden_size % INT4_GROUP or shape.experts.size % INT4_GROUP:
        raise SetupError(f"INT4 needs hidden and expert sizes that are multiples of {INT4_GROUP}")
    return replace(shape, experts=replace(shape.experts, int4=True))


def _model_type(raw: Config, known: Collection[str]) -> str:
    if raw.get("model_type") not in list(known):  # a list, since the value may be unhashable
        raise SetupError(
            f"model_type {raw.get('model_type')!r} is not supported; Baton runs {', '.join(known)}"
        )
    return raw["model_type"]
