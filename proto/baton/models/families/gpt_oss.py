"""gpt-oss: attention sinks, a window on every other layer, and experts with biases."""

from msgspec import Struct
from msgspec.structs import replace

from baton.models.architecture import Architecture, Positive
from baton.models.families.common import Config, Size, convert
from baton.models.families.llama import read_llama
from baton.models.families.windows import with_window
from baton.models.moe import ClampedSwiglu, MoEConfig, MoENames

_DEFAULTS = {
    "head_dim": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150_000.0,
    "attention_bias": True,
    "sliding_window": 128,
}
_YARN = {
    "rope_type": "yarn",
    "factor": 32.0,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}
_NAMES = MoENames(gate="router", stacked=("experts.gate_up_proj", "experts.down_proj"))


class _GptOss(Struct):
    num_local_experts: Size = 128
    num_experts: Size | None = None
    num_experts_per_tok: Size = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0


def read_gpt_oss(raw: Config) -> Architecture:
    raw = _DEFAULTS | raw | {"use_sliding_window": True}
    if raw.get("rope_parameters") is None and raw.get("rope_scaling") is None:
        raw["rope_parameters"] = _YARN
    shape, config = read_llama(raw), convert(raw, _GptOss)
    # A softmax over the chosen experts' logits equals one over all of them, normalized again.
    experts = MoEConfig(
        layers=tuple(range(shape.layers)),
        count=config.num_experts or config.num_local_experts,
        chosen=config.num_experts_per_tok,
        size=shape.mlp_size,
        gate_bias=True,
        expert_bias=True,
        swiglu=ClampedSwiglu(alpha=config.swiglu_alpha, limit=config.swiglu_limit),
        interleaved=True,
        names=_NAMES,
    )
    return with_window(replace(shape, sinks=True, experts=experts), raw, range(0, shape.layers, 2))
