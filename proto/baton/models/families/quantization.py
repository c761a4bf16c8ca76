"""Reads `quantization_config`."""

from typing import Any

from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.quantization import INT4_GROUP


def read_quantization(shape: Architecture, config: Any) -> Architecture:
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
