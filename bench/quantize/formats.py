"""The tensors and the `quantization_config` that each producer writes."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from bench.quantize.rounding import Block, exponents, to_fp8, to_int4, to_mxfp4, to_nvfp4, to_words

# The stored tensors, and the matrix that they stand for. A key follows the weight's name, or the
# module's if it begins with a dot.
Encoded: TypeAlias = tuple[dict[str, Tensor], Tensor]
Config: TypeAlias = dict[str, Any]

_AWQ_ORDER = 0, 2, 4, 6, 1, 3, 5, 7


class Encoder(NamedTuple):
    encode: Callable[[Tensor], Encoded]
    unit: Block = (1, 1)  # a matrix's rows and columns must be multiples of these

    def fits(self, *shape: int) -> bool:
        return not any(size % unit for size, unit in zip(shape, self.unit, strict=True))


class Format(NamedTuple):
    encoder: Callable[[str], Encoder]  # for a module
    config: Callable[[list[str], list[str]], Config]  # takes the quantized modules, and the others


def _fp8(weight: Tensor, block: Block, key: str = "_scale", *, ue8m0: bool = False) -> Encoded:
    values, scales, rounded = to_fp8(weight, block, power_of_two=ue8m0)
    return {"": values, key: scales if any(block) else scales.view(1)}, rounded


def _static_fp8(weight: Tensor) -> Encoded:
    parts, rounded = _fp8(weight, (0, 0))
    return parts | {"_scale": parts["_scale"].view(()), ".input_scale": torch.ones(())}, rounded


def _mxfp8(weight: Tensor) -> Encoded:
    values, scales, rounded = to_fp8(weight, (1, 32), power_of_two=True)
    return {"": values, "_scale": exponents(scales)}, rounded


def _modelopt_nvfp4(weight: Tensor) -> Encoded:
    nibbles, scales, whole, rounded = to_nvfp4(weight)
    parts = {"": nibbles, "_scale": scales, "_scale_2": whole, ".input_scale": torch.ones(())}
    return parts, rounded


def _nvfp4(weight: Tensor) -> Encoded:
    nibbles, scales, whole, rounded = to_nvfp4(weight)
    return {"_packed": nibbles, "_scale": scales, "_global_scale": 1 / whole.view(1)}, rounded


def _mxfp4(weight: Tensor) -> Encoded:
    nibbles, scales, rounded = to_mxfp4(weight)
    return {"_packed": nibbles, "_scale": scales}, rounded


def _gpt_oss(weight: Tensor) -> Encoded:
    nibbles, scales, rounded = to_mxfp4(weight)
    return {"_blocks": nibbles.unflatten(1, (-1, 16)), "_scales": scales}, rounded


def _w4a16(weight: Tensor, group: int, *, symmetric: bool) -> Encoded:
    levels, scales, zeros, rounded = to_int4(weight, group, torch.bfloat16, symmetric=symmetric)
    parts = {"_packed": to_words(levels), "_scale": scales, "_shape": torch.tensor(weight.shape)}
    return parts | ({} if symmetric else {"_zero_point": to_words(zeros.T).T}), rounded


def _awq(weight: Tensor) -> Encoded:
    levels, scales, zeros, rounded = to_int4(weight, 128, torch.float16, symmetric=False)
    words, zero_words = (to_words(nibbles.T, _AWQ_ORDER) for nibbles in (levels, zeros))
    return {".qweight": words, ".qzeros": zero_words, ".scales": scales.T}, rounded


def _listed(encoder: Encoder, key: str = "modules_to_not_convert", **config: Any) -> Format:
    return Format(lambda module: encoder, lambda done, kept: config | {key: kept})


def _block_fp8(**more: str) -> Format:
    encode = partial(_fp8, block=(128, 128), key="_scale_inv", ue8m0=bool(more))
    config = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    return _listed(Encoder(encode), "modules_to_not_convert", quant_method="fp8", **config, **more)


def _compressed(encoder: Encoder, packing: str, **weights: Any) -> Format:
    group = {"targets": ["Linear"], "weights": {"symmetric": True} | weights}
    return _listed(
        encoder,
        "ignore",
        quant_method="compressed-tensors",
        quantization_status="compressed",
        format=packing,
        config_groups={"group_0": group},
    )


def _compressed_fp8(block: Block, **weights: Any) -> Format:
    encoder = Encoder(partial(_fp8, block=block))
    return _compressed(encoder, "float-quantized", type="float", num_bits=8, **weights)


def _compressed_fp4(
    encode: Callable[[Tensor], Encoded], name: str, group: int, strategy: str
) -> Format:
    weights = {"type": "float", "num_bits": 4, "group_size": group, "strategy": strategy}
    return _compressed(Encoder(encode, (1, group)), f"{name}-pack-quantized", **weights)


def _compressed_int4(group: int, *, symmetric: bool = True) -> Format:
    encoder = Encoder(partial(_w4a16, group=group, symmetric=symmetric))
    shape = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
    return _compressed(
        encoder, "pack-quantized", type="int", num_bits=4, symmetric=symmetric, **shape
    )


_MODELOPT = {
    "FP8": Encoder(_static_fp8),
    "MXFP8": Encoder(_mxfp8, (1, 32)),
    "NVFP4": Encoder(_modelopt_nvfp4, (1, 16)),
}


def _modelopt(algorithm: str) -> Format:
    return _listed(_MODELOPT[algorithm], "ignore", quant_method="modelopt", quant_algo=algorithm)


def _mixed_algorithm(module: str) -> str:
    return "FP8" if "_attn." in module else "NVFP4"


def _mixed_config(done: list[str], kept: list[str]) -> Config:
    """In the form of `hf_quant_config.json`."""
    layers = {module: {"quant_algo": _mixed_algorithm(module)} for module in done}
    settings = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    return {"producer": {"name": "modelopt"}, "quantization": settings}


FORMATS = {
    "fp8-block": _block_fp8(),
    "fp8-block-ue8m0": _block_fp8(scale_fmt="ue8m0"),
    "fp8-tensor": _compressed_fp8((0, 0), strategy="tensor"),
    "fp8-channel": _compressed_fp8((1, 0), strategy="channel"),
    "fp8-grid": _compressed_fp8((128, 128), strategy="block", block_structure=[128, 128]),
    "w4a16": _compressed_int4(128),
    "w4a16-32": _compressed_int4(32),
    "w4a16-channel": _compressed_int4(0),
    "w4a16-asymmetric": _compressed_int4(64, symmetric=False),
    "awq": _listed(
        Encoder(_awq, (8, 1)),
        quant_method="awq",
        bits=4,
        group_size=128,
        zero_point=True,
        version="gemm",
    ),
    "nvfp4": _compressed_fp4(_nvfp4, "nvfp4", 16, "tensor_group"),
    "mxfp4": _compressed_fp4(_mxfp4, "mxfp4", 32, "group"),
    "modelopt-fp8": _modelopt("FP8"),
    "modelopt-mxfp8": _modelopt("MXFP8"),
    "modelopt-nvfp4": _modelopt("NVFP4"),
    "modelopt-mixed": Format(lambda module: _MODELOPT[_mixed_algorithm(module)], _mixed_config),
}
GPT_OSS = _listed(Encoder(_gpt_oss, (1, 32)), quant_method="mxfp4")
