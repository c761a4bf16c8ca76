"""Reads a model's `config.json` into an `Architecture`, without torch.

To add a family, write its reader in a file here, and add a row to `DECODERS` or `MULTIMODAL`.
"""

from collections.abc import Callable, Collection

from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.families import (
    deepseek,
    dsa,
    gpt_oss,
    granite,
    kimi,
    llama,
    qwen,
    qwen3_5,
    smollm3,
    smolvlm,
)
from baton.models.families.common import Config, section
from baton.models.families.missing import refuse_known
from baton.models.families.quantization import read_quantization
from baton.models.moe import MoEConfig

# Both tables are keyed by `model_type`.
DECODERS: dict[str, Callable[[Config], Architecture]] = {
    "llama": llama.read_llama,
    "mistral": llama.read_mistral,
    "qwen2": qwen.read_qwen2,
    "qwen3": qwen.read_qwen3,
    "qwen3_moe": qwen.read_qwen3_moe,
    "granitemoe": granite.read_granite_moe,
    "deepseek_v3": deepseek.read_deepseek,
    "kimi_k2": deepseek.read_deepseek,
    "deepseek_v32": dsa.read_deepseek_v32,
    "glm_moe_dsa": dsa.read_glm_moe_dsa,
    "qwen3_5_text": qwen3_5.read_text,
    "qwen3_5_moe_text": qwen3_5.read_moe_text,
    "gpt_oss": gpt_oss.read_gpt_oss,
    "smollm3": smollm3.read_smollm3,
}
# The decoder's type if `text_config` names none, and the reader that adds the vision tower.
MULTIMODAL = {
    "kimi_k25": ("kimi_k2", kimi.read_kimi_k25),
    "idefics3": ("llama", smolvlm.read_smolvlm),
    "qwen3_5": ("qwen3_5_text", qwen3_5.read_whole),
    "qwen3_5_moe": ("qwen3_5_moe_text", qwen3_5.read_whole),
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
    return read_quantization(shape, quantization) if quantization else shape


def _check_moe_gate(experts: MoEConfig) -> None:
    members, rest = divmod(experts.count, experts.groups)
    if rest or experts.chosen_groups > experts.groups or (experts.groups > 1 and members < 2):
        raise SetupError("n_group must divide the experts into pairs or more, and cover topk_group")
    if experts.chosen > members * experts.chosen_groups:
        raise SetupError("num_experts_per_tok is more than the experts that it can choose from")


def _model_type(raw: Config, known: Collection[str]) -> str:
    if raw.get("model_type") not in list(known):  # a list, since the value may be unhashable
        refuse_known(raw)
        raise SetupError(
            f"model_type {raw.get('model_type')!r} is not supported; Baton runs {', '.join(known)}"
        )
    return raw["model_type"]
