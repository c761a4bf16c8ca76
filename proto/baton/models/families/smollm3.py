"""SmolLM3: a Llama in which some layers have no RoPE."""

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.families.common import Config, Size, convert
from baton.models.families.llama import read_llama
from baton.models.families.windows import with_window

_DEFAULTS = {
    "num_key_value_heads": 4,
    "max_position_embeddings": 32_768,
    "rope_theta": 2_000_000.0,
    "tie_word_embeddings": True,
}


class _SmolLM3(Struct):
    no_rope_layers: list[int] | None = None  # despite the name, 1 marks a layer that has RoPE
    no_rope_layer_interval: Size = 4
    mlp_bias: bool = False


def read_smollm3(raw: Config) -> Architecture:
    shape, config = read_llama(_DEFAULTS | raw), convert(raw, _SmolLM3)
    marks, interval = config.no_rope_layers, config.no_rope_layer_interval
    if marks is None:
        nope = tuple(range(interval - 1, shape.layers, interval))
    elif len(marks) < shape.layers:
        raise SetupError(f"no_rope_layers has {len(marks)} entries for {shape.layers} layers")
    else:
        nope = tuple(index for index in range(shape.layers) if not marks[index])
    return with_window(replace(shape, nope_layers=nope, mlp_bias=config.mlp_bias), raw, nope)
