"""The KV fingerprint. Workers with equal fingerprints can share KV blocks.

The disk tier stores it, so changing it empties every disk cache. That is why each hashed value is
spelled out under a fixed label here: renaming or adding a field elsewhere changes nothing.
"""

from blake3 import blake3
from msgspec import msgpack

from baton.models.architecture import Architecture, MLAConfig, RopeConfig, VisionConfig
from baton.models.moe import MoEConfig
from baton.models.quantization import Scheme
from baton.specs import DraftSpec, ModelSpec

FORMAT = 0  # Raise it when the same model and tokens would give different KV.


def kv_fingerprint(spec: ModelSpec, weight_checksum: int, page_format: str) -> bytes:
    """`page_format` names the order of values inside a KV page, which the kernels choose."""
    kv = spec.kv.parts[0]  # a draft's part follows from its architecture
    values = [
        weight_checksum % 2**64,
        spec.random_weights,
        spec.int8,
        _architecture(spec.architecture),
        {
            "heads": kv.heads,
            "layers": kv.layers,
            "pages": kv.pages,
            "width": kv.width,
            "dtype": kv.dtype,
        },
        page_format,
    ]
    # New values go here. Each is hashed only when set, so other models keep their fingerprints.
    optional = {
        "format": FORMAT,
        "scaled_fp8": spec.fp8_kv,
        "state_dtype": spec.state and spec.dtype,  # with FP8 KV, nothing else gives the dtype
        "draft": spec.draft and _draft(spec.draft),
    }
    values += [(label, value) for label, value in optional.items() if value]
    return blake3(msgpack.encode(values)).digest()


def _draft(spec: DraftSpec) -> dict[str, object]:
    draft = spec.architecture
    return {
        "kind": draft.kind,
        "shape": _architecture(draft.shape),
        "head_size": draft.head_size,
        "state_layers": draft.state_layers,
        "norm_before_residual": draft.norm_before_residual,
        "norm_before_fc": draft.norm_before_fc,
        "fc_norm": draft.fc_norm,
        "norm_output": draft.norm_output,
        "int8": spec.int8,
    }


def _architecture(shape: Architecture) -> dict[str, object]:
    # Kimi's format has a label of its own, which released fingerprints hold.
    schemes = shape.quantization.schemes if shape.quantization else []
    int4 = bool(shape.experts) and schemes == [Scheme("int4", (1, 32))]
    # The structs among these are hashed with their field names.
    optional = {
        "norm_offset": shape.norm_offset,
        "rotary_dim": shape.rotary_dim,
        "nope_layers": shape.nope_layers,
        "sinks": shape.sinks,
        "output_gate": shape.output_gate,
        "indexer": shape.indexer,
        "window": shape.window,
        "delta": shape.delta,
        "quantization": None if int4 else shape.quantization,
    }
    return {
        "family": shape.family,
        "prefix": shape.prefix,
        "head_name": shape.head_name,
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.hidden_size,
        "mlp_size": shape.mlp_size,
        "layers": shape.layers,
        "heads": shape.heads,
        "kv_heads": shape.kv_heads,
        "head_dim": shape.head_dim,
        "norm_epsilon": shape.norm_epsilon,
        "max_positions": shape.max_positions,
        "rope": _rope(shape.rope),
        "tied_embeddings": shape.tied_embeddings,
        "attention_scale": shape.attention_scale,
        "qkv_bias": shape.qkv_bias,
        "output_bias": shape.output_bias,
        "mlp_bias": shape.mlp_bias,
        "qk_norm": shape.qk_norm,
        "embedding_scale": shape.embedding_scale,
        "residual_scale": shape.residual_scale,
        "logit_scale": shape.logit_scale,
        "draft_layers": shape.draft_layers,
        "latent": shape.latent and _mla(shape.latent),
        "experts": shape.experts and _moe(shape.experts, int4=int4),
        "vision": shape.vision and _vision(shape.vision),
    } | {label: value for label, value in optional.items() if value}


def _rope(rope: RopeConfig) -> dict[str, object]:
    return {
        "rope_type": rope.rope_type,
        "rope_theta": rope.rope_theta,
        "original_max_position_embeddings": rope.original_max_position_embeddings,
        "factor": rope.factor,
        "low_freq_factor": rope.low_freq_factor,
        "high_freq_factor": rope.high_freq_factor,
        "attention_factor": rope.attention_factor,
        "beta_fast": rope.beta_fast,
        "beta_slow": rope.beta_slow,
        "mscale": rope.mscale,
        "mscale_all_dim": rope.mscale_all_dim,
        "truncate": rope.truncate,
    }


def _mla(mla: MLAConfig) -> dict[str, object]:
    return {
        "rank": mla.rank,
        "query_rank": mla.query_rank,
        "plain_dim": mla.plain_dim,
        "value_dim": mla.value_dim,
        "interleaved": mla.interleaved,
        "norm_epsilon": mla.norm_epsilon,
    }


def _moe(moe: MoEConfig, *, int4: bool) -> dict[str, object]:
    optional = {
        "gate_bias": moe.gate_bias,
        "expert_bias": moe.expert_bias,
        "swiglu": moe.swiglu,
        "shared_gate": moe.shared_gate,
        "interleaved": moe.interleaved,
    }
    return {
        "layers": moe.layers,
        "count": moe.count,
        "chosen": moe.chosen,
        "size": moe.size,
        "shared_size": moe.shared_size,
        "scoring": moe.scoring,
        "normalize": moe.normalize,
        "scale": moe.scale,
        "groups": moe.groups,
        "chosen_groups": moe.chosen_groups,
        "int4": int4,
    } | {label: value for label, value in optional.items() if value}


def _vision(vision: VisionConfig) -> dict[str, object]:
    return {
        "kind": vision.kind,
        "token": vision.token,
        "hidden_size": vision.hidden_size,
        "mlp_size": vision.mlp_size,
        "layers": vision.layers,
        "heads": vision.heads,
        "patch": vision.patch,
        "merge": vision.merge,
        "table": vision.table,
        "norm_epsilon": vision.norm_epsilon,
    }
