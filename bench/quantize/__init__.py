"""Writes a model's checkpoint again in a published quantized format, rounding to nearest.

    PYTHONPATH=proto python -m bench.quantize SOURCE TARGET --format nvfp4

It is for tests and benchmarks. Nothing is calibrated, so real quantizers lose less accuracy.
"""

import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from baton.errors import SetupError
from baton.hub.model_dir import CONFIG, SMALL_FILES, WEIGHT_INDEX, read_json, weight_files
from baton.models.architecture import Architecture
from baton.models.families import parse_architecture
from baton.models.families.quantization import MODELOPT_CONFIG
from bench.quantize.formats import FORMATS, GPT_OSS, Encoded, Encoder

__all__ = ["FORMATS", "quantize"]

_FILE_BYTES = 1 << 30  # a file's tensors are in memory until it is written
# What published checkpoints leave in 16 bits, among the matrices of the decoder's layers.
_KEPT = re.compile(
    r".*\.(gate|router|router\.layer|shared_expert_gate|weights_proj|in_proj_[ab]|eh_proj"
    r"|embed_tokens|head)\.weight"
)


def quantize(source: Path, target: Path, format: str, oracle: Path | None = None) -> Path:
    """With `oracle`, also writes there a float32 checkpoint of exactly the rounded weights."""
    config = read_json(source / CONFIG)
    arch = parse_architecture(config)
    if arch.quantization:
        raise SetupError(f"{source} is already quantized.")
    is_gpt_oss = bool(arch.experts and arch.experts.interleaved)
    if is_gpt_oss and format != "mxfp4":
        raise SetupError(f"{arch.family} is published only in mxfp4.")
    chosen = GPT_OSS if is_gpt_oss else FORMATS[format]
    folders = _Folder(source, target), oracle and _Folder(source, oracle)
    done: list[str] = []
    kept = [arch.head_name]
    for name, tensor in _tensors(source):
        stored, module = {name: tensor}, name.removesuffix(".weight")
        encoder = chosen.encoder(module)
        if _is_stack(name, arch):
            stored, tensor = _encode_stack(name, tensor, encoder, arch)
            done.append(module)
        elif tensor.ndim == 2 and name.endswith(".weight"):
            if not is_gpt_oss and _is_projection(name, arch) and encoder.fits(*tensor.shape):
                parts, tensor = encoder.encode(tensor.float())
                stored = _named(name, parts)
                done.append(module)
            else:
                kept.append(module)
        folders[0].add(stored)
        if folders[1]:
            folders[1].add({name: tensor.float() if tensor.is_floating_point() else tensor})

    settings = chosen.config(done, sorted(set(kept)))
    if "quantization" in settings:
        (target / MODELOPT_CONFIG).write_text(json.dumps(settings, indent=2))
        folders[0].finish(config)
    else:
        folders[0].finish(config | {"quantization_config": settings})
    if folders[1]:
        folders[1].finish(config | {"dtype": "float32", "torch_dtype": "float32"})
    return target


def _tensors(folder: Path) -> Iterator[tuple[str, Tensor]]:
    for path in weight_files(folder):
        with safe_open(path, framework="pt") as file:
            for name in file.keys():  # noqa: SIM118, since it is no dict
                yield name, file.get_tensor(name)


def _is_projection(name: str, arch: Architecture) -> bool:
    in_layer = name.startswith((f"{arch.prefix}.layers.", "mtp.layers."))
    return in_layer and not _KEPT.fullmatch(name)


def _is_stack(name: str, arch: Architecture) -> bool:
    return bool(arch.experts and name.endswith(arch.experts.names.stacked or ()))


def _encode_stack(name: str, stack: Tensor, encoder: Encoder, arch: Architecture) -> Encoded:
    """Granite's and gpt-oss's experts stay stacked. Other families' are published one by one."""
    assert arch.experts
    transposed = arch.experts.interleaved
    matrices = (stack.mT if transposed else stack).float()
    is_split = not transposed and not name.endswith(".weight")
    experts, _, kind = name.rpartition(".")
    kinds = ["gate_proj", "up_proj"] if is_split and kind == "gate_up_proj" else [kind]
    matrices = matrices.unflatten(1, (len(kinds), -1)).flatten(0, 1)
    if not encoder.fits(*matrices.shape[1:]):
        return {name: stack}, stack
    encoded = [encoder.encode(matrix) for matrix in matrices]
    rounded = torch.stack([weight for _, weight in encoded]).view(len(stack), -1, matrices.shape[2])
    stored: dict[str, Tensor] = {}
    if is_split:
        for index, (parts, _) in enumerate(encoded):
            expert, own = divmod(index, len(kinds))
            stored |= _named(f"{experts}.{expert}.{kinds[own]}.weight", parts)
    else:
        parts = {key: torch.stack([own[key] for own, _ in encoded]) for key in encoded[0][0]}
        if "_shape" in parts:
            parts["_shape"] = torch.tensor(stack.shape)
        stored = _named(name, parts)
    return stored, rounded.mT if transposed else rounded


def _named(weight: str, parts: dict[str, Tensor]) -> dict[str, Tensor]:
    module = weight.removesuffix(".weight")
    return {(module if key[:1] == "." else weight) + key: part for key, part in parts.items()}


class _Folder:
    """Writes a checkpoint a file at a time."""

    def __init__(self, source: Path, folder: Path) -> None:
        if folder.exists() and any(folder.iterdir()):
            raise SetupError(f"{folder} is not empty.")
        self._folder, self._size = folder, 0
        self._pending: dict[str, Tensor] = {}
        self._files: dict[str, str] = {}
        folder.mkdir(parents=True, exist_ok=True)
        for name in SMALL_FILES:
            if (source / name).is_file():
                (folder / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(source / name, folder / name)

    def add(self, tensors: dict[str, Tensor]) -> None:
        self._pending |= {name: tensor.contiguous() for name, tensor in tensors.items()}
        self._size += sum(tensor.nbytes for tensor in tensors.values())
        if self._size >= _FILE_BYTES:
            self._flush()

    def finish(self, config: dict[str, object]) -> None:
        if self._pending:
            self._flush()
        index = {"metadata": {}, "weight_map": self._files}
        (self._folder / WEIGHT_INDEX).write_text(json.dumps(index, indent=2))
        (self._folder / CONFIG).write_text(json.dumps(config, indent=2))

    def _flush(self) -> None:
        file = f"model-{len(set(self._files.values())) + 1:05}.safetensors"
        save_file(self._pending, self._folder / file, {"format": "pt"})
        self._files |= dict.fromkeys(self._pending, file)
        self._pending, self._size = {}, 0
