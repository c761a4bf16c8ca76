"""Reads `quantization_config`, in each producer's dialect, and refuses what Baton cannot load.

Settings for activations and for the KV cache are not read: those are computed in the serving
dtype, which is at least as exact as what the checkpoint was calibrated for.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Literal, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.families.common import Config, Size, convert
from baton.models.quantization import Quantization, Scheme

MODELOPT_CONFIG = "hf_quant_config.json"

_Rules: TypeAlias = list[tuple[str, Scheme | None]]
_ROUTED_EXPERTS = r".*\.(experts|input_linear|output_linear)\b"
_NVFP4, _MXFP4, _MXFP8 = (
    Scheme("nvfp4", (1, 16)),
    Scheme("mxfp4", (1, 32)),
    Scheme("mxfp8", (1, 32)),
)
_MODELOPT = {
    "FP8": Scheme("fp8", (0, 0)),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8", (1, 0)),
    "FP8_PB_WO": Scheme("fp8", (128, 128)),
    "FP8_BLOCK_SCALES": Scheme("fp8", (128, 128)),
    "MXFP8": _MXFP8,
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
}


def with_modelopt(config: Config, modelopt: Config) -> Config:
    """Adds the content of `MODELOPT_CONFIG`, the only place where older exports state a format."""
    own = config.get("quantization_config")
    is_stated = isinstance(own, dict) and ("quant_algo" in own or _method(own) != "modelopt")
    if not modelopt or (own and is_stated):
        return config
    return config | {"quantization_config": modelopt | {"quant_method": "modelopt"}}


def read_quantization(shape: Architecture, config: Any) -> Architecture:
    try:
        if not isinstance(config, dict):
            raise SetupError("it is no mapping")
        if (method := _method(config)) not in _METHODS:
            raise SetupError(
                f"quant_method {method!r} is not supported; "
                f"Baton reads weights quantized by {', '.join(_METHODS)}"
            )
        quantization = Quantization(rules=tuple(_METHODS[method](config)))
        if not quantization.schemes:  # only the KV cache was calibrated
            return shape
    except SetupError as error:
        raise SetupError(f"quantization_config: {error}") from None
    return replace(shape, quantization=quantization)


def _method(config: Config) -> str:
    if method := config.get("quant_method"):
        return "modelopt" if str(method).startswith("modelopt") else str(method)
    if "quant_algo" in config or "quantization" in config:
        return "modelopt"
    return "compressed-tensors" if "config_groups" in config else ""


class _Lists(Struct):
    """Producers name the list of unquantized modules differently."""

    modules_to_not_convert: list[str] = []
    ignored_layers: list[str] = []
    ignore: list[str] = []
    exclude_modules: list[str] = []


def _ignored(config: Config, *more: str, substrings: bool = False) -> _Rules:
    lists = convert(config, _Lists)
    names = lists.modules_to_not_convert + lists.ignored_layers + lists.ignore
    return _rules([*names, *lists.exclude_modules, *more], None, substrings=substrings)


def _rules(names: Iterable[str], scheme: Scheme | None, *, substrings: bool = False) -> _Rules:
    """A name is a regular expression after `re:`, or else a glob for a run of dotted parts.

    With `substrings`, a glob may also begin or end inside a part.
    """
    patterns, globs = [], dict[str, None]()
    for name in names:
        if name.startswith("re:"):
            patterns.append(name[3:])
        else:
            # A layer's experts share a format, and a list may name tens of thousands of them.
            glob = re.sub(
                r"\.experts\.\d+\b.*", ".experts", name if substrings else name.strip(".")
            )
            glob = re.escape(glob.replace("model.language_model.", "model."))
            glob = re.sub(r"^model\\\.", lambda _: r"model\.(language_model\.)?", glob)
            globs[glob.replace(r"\*", ".*")] = None
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise SetupError(f"{pattern!r} is no regular expression: {error}") from None
    if globs:
        # Even as a substring, `mlp.gate` stands for the MoE gate and not for `mlp.gate_proj`.
        before, after = (".*", "(?!_proj)") if substrings else (r"(.*\.)?", r"(\.|$)")
        patterns.append(f"{before}({'|'.join(globs)}){after}")
    return [(pattern, scheme) for pattern in patterns]


class _Fp8(Struct):
    weight_block_size: tuple[Size, Size] | None = None
    fmt: Literal["e4m3"] = "e4m3"
    expert_dtype: Literal["fp8"] = "fp8"


def _read_fp8(config: Config) -> _Rules:
    block = convert(config, _Fp8).weight_block_size or (0, 0)
    return [*_ignored(config, "lm_head"), ("", Scheme("fp8", block))]


def _read_mxfp4(config: Config) -> _Rules:
    return [*_ignored(config), (_ROUTED_EXPERTS, _MXFP4)]


class _Awq(Struct):
    bits: int = 4
    group_size: int = 128
    zero_point: bool = True
    version: str | None = None
    format: str = "gemm"


def _read_awq(config: Config) -> _Rules:
    awq = convert(config, _Awq)
    version = (awq.version or awq.format).lower()
    if (awq.bits, awq.zero_point, version) != (4, True, "gemm"):
        raise SetupError(
            f"AWQ with bits {awq.bits}, zero_point {awq.zero_point} and version {version} is not "
            "supported; Baton reads 4 bits with zero points, packed for gemm"
        )
    scheme = Scheme("int4", (1, max(awq.group_size, 0)), zeros=True)
    return [*_ignored(config, "lm_head", substrings=True), ("", scheme)]


class _ModelOptLayer(Struct):
    quant_algo: str | None = None
    group_size: int | None = None
    pre_quant_scale: bool = False
    weight_scale_encoding: str | None = None


class _ModelOpt(_ModelOptLayer):
    quantization: Config | None = None  # `MODELOPT_CONFIG` has the other keys in here
    quantized_layers: dict[str, _ModelOptLayer] = {}


def _read_modelopt(config: Config) -> _Rules:
    modelopt = convert(config, _ModelOpt)
    if modelopt.quantization:
        return _read_modelopt(modelopt.quantization)
    if "quant_algo" not in config:
        raise SetupError(f"quant_algo is stated neither there nor in {MODELOPT_CONFIG}")
    if modelopt.quant_algo != "MIXED_PRECISION":
        return [*_ignored(config), ("", _modelopt_scheme(modelopt))]
    if not modelopt.quantized_layers:
        raise SetupError("MIXED_PRECISION needs quantized_layers")
    names = defaultdict(list)
    for name, layer in modelopt.quantized_layers.items():
        names[_modelopt_scheme(layer)].append(name)
    return [rule for scheme, own in names.items() for rule in _rules(own, scheme)]


def _modelopt_scheme(layer: _ModelOptLayer) -> Scheme | None:
    for key in ("pre_quant_scale", "weight_scale_encoding"):
        if getattr(layer, key):
            raise SetupError(f"{key} is not supported")
    if layer.quant_algo is None:
        return None
    if not (scheme := _MODELOPT.get(layer.quant_algo.upper())):
        raise SetupError(
            f"quant_algo {layer.quant_algo} is not supported; Baton reads {', '.join(_MODELOPT)}"
        )
    if scheme.format == "nvfp4" and layer.group_size not in (None, 16):
        raise SetupError(f"NVFP4 has groups of 16, but group_size is {layer.group_size}")
    return scheme


class _Weights(Struct):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: int | None = None
    block_structure: tuple[Size, Size] | None = None
    actorder: str | bool | None = None


class _Group(Struct):
    targets: list[str] | None = None
    weights: _Weights | None = None
    input_activations: Config | None = None
    format: str | None = None


class _CompressedTensors(Struct):
    format: str = "dense"
    config_groups: dict[str, _Group] = {}
    sparsity_config: Config = {}
    transform_config: Config = {}


def _read_compressed_tensors(config: Config) -> _Rules:
    compressed = convert(config, _CompressedTensors)
    if (sparsity := compressed.sparsity_config.get("format", "dense")) != "dense":
        raise SetupError(f"sparsity_config is not supported: its format is {sparsity}")
    if compressed.transform_config.get("config_groups"):
        raise SetupError("transform_config is not supported")
    named: _Rules = []
    others: _Rules = []
    for group in compressed.config_groups.values():
        if not group.weights:
            continue
        scheme = _compressed_scheme(group.weights, group.format or compressed.format)
        if scheme.format == "int4" and group.input_activations:
            raise SetupError("INT4 weights with quantized activations are not supported")
        if group.targets is None:
            others.append((_ROUTED_EXPERTS, scheme))
        elif "Linear" in group.targets:
            others.append(("", scheme))
        named += _rules([name for name in group.targets or () if name != "Linear"], scheme)
    return _ignored(config) + named + others


def _compressed_scheme(weights: _Weights, packing: str) -> Scheme:
    if weights.actorder in ("group", "dynamic", True):
        raise SetupError(f"actorder {weights.actorder} is not supported: it needs weight_g_idx")
    group = max(weights.group_size or 0, 0)
    strategy = weights.strategy or (
        "group" if group else "channel" if weights.group_size else "tensor"
    )
    blocks = {"tensor": (0, 0), "channel": (1, 0), "block": weights.block_structure}
    block = (1, group) if strategy in ("group", "tensor_group") else blocks.get(strategy)
    if block:
        match weights.type, weights.num_bits, packing, weights.symmetric:
            case "int", 4, "pack-quantized", _ if block[0] == 1:
                return Scheme("int4", block, zeros=not weights.symmetric)
            case "float", 8, "float-quantized" | "naive-quantized", True:
                return Scheme("fp8", block)
            case "float", 8, "mxfp8-quantized", True if block == _MXFP8.block:
                return _MXFP8
            case "float", 4, "nvfp4-pack-quantized", True if block == _NVFP4.block:
                return _NVFP4
            case "float", 4, "mxfp4-pack-quantized", True if block == _MXFP4.block:
                return _MXFP4
    raise SetupError(
        f"{weights.type}{weights.num_bits} weights, {packing} by {strategy}, are not supported; "
        "Baton reads pack-quantized INT4, FP8, MXFP8, NVFP4 and MXFP4"
    )


_METHODS: dict[str, Callable[[Config], _Rules]] = {
    "fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    "modelopt": _read_modelopt,
    "awq": _read_awq,
    "mxfp4": _read_mxfp4,
}
