"""Says what Baton lacks for the well-known families that it does not run."""

from baton.errors import SetupError
from baton.models.families.common import Config

_MAMBA = "Mamba layers"
_KDA = "delta layers with a decay for each channel (KDA)"
# Keyed by `model_type`. A `_text` suffix is ignored.
_MISSING = {
    "deepseek_v4": "compressed sparse attention and hyper-connections",
    "deepseek_v41": "compressed sparse attention, hyper-connections and Engram tables",
    "glm5_next": f"{_KDA}, a pooled indexer and hyper-connections",
    "hy_v4": "sparse MLA with gates and sinks, and hyper-connections",
    "kimi_linear": _KDA,
    "kimi_k3": f"{_KDA}, gated MLA and attention across depth",
    "kimi_k31": f"{_KDA}, gated sparse MLA and attention across depth",
    "gemma2": "soft-capped logits, GELU and norms after each sublayer",
    "gemma3": "a RoPE for each kind of layer, GELU and norms after each sublayer",
    "gemma4": "heads whose width differs between layers, GELU and norms after each sublayer",
    "llama4": "chunked attention",
    "qwen3_next": "a reader for its fused Gated DeltaNet projections, which Qwen3.5 stores apart",
    "granitemoehybrid": _MAMBA,
    "jamba": _MAMBA,
    "mamba2": _MAMBA,
    "nemotron_h": _MAMBA,
}


def refuse_known(raw: Config) -> None:
    """Returns if the model is not one of them."""
    model_type = raw.get("model_type")
    if missing := _MISSING.get(str(model_type).removesuffix("_text")):
        raise SetupError(f"model_type {model_type!r} is not supported: Baton lacks {missing}")
