"""Reads regions of the tensors in a safetensors checkpoint, so a rank reads only its shard."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError
from baton.hub.model_dir import WEIGHT_INDEX, read_json, weight_files
from baton.models.architecture import Architecture
from engine.models.loader.weights import Region

_FLOATS = ("BF16", "F16", "F32")
_REOPEN_BYTES = 256 << 20  # a file's pages stay mapped, and count as memory, while it is open
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


class Checkpoint:
    def __init__(self, model_dir: Path) -> None:
        self._model_dir = model_dir
        self._files: dict[Path, Any] = {}
        self._mapped = 0
        self._used: set[str] = set()
        self.weight_checksums: dict[int, int] = {}
        self._weight_map = read_json(model_dir / WEIGHT_INDEX, required=False).get("weight_map", {})
        self._paths: dict[str, Path] = {}
        for path in weight_files(model_dir):  # so that a damaged file is found before a long load
            self._paths |= dict.fromkeys(_open(path).keys(), path)

    def read(self, name: str, shape: tuple[int, ...], region: Region, *, words: bool) -> Tensor:
        stored = self._find(name, shape, ("I32",) if words else _FLOATS)
        tensor = stored[region.slices if region.matrix is None else (region.matrix, *region.slices)]
        self._mapped += tensor.nbytes
        key = xxhash.xxh3_64_intdigest(f"{name} {region}".encode())
        self.weight_checksums[key] = _checksum(name, region, tensor)
        return tensor

    def has(self, name: str) -> bool:
        return name in self._paths

    def expect(self, name: str, values: tuple[int, ...]) -> None:
        found = tuple(self._find(name, (len(values),), ("I32", "I64"))[:].tolist())
        if found != values:
            raise SetupError(
                f"{name} in {self._paths[name]} holds {found}, but config.json calls for {values}."
            )

    def check_all_used(self, arch: Architecture) -> None:
        """Call on rank 0 after loading. Refuses layer tensors that config.json leaves out."""
        of_layer = re.compile(rf"{re.escape(arch.prefix)}\.layers\.(\d+)\..*\.(weight|bias).*")
        for name in sorted(self._paths.keys() - self._used):
            found = of_layer.fullmatch(name)
            if not found or arch.layers <= int(found[1]) < arch.layers + arch.draft_layers:
                continue
            if re.sub(r"\.experts\.\d+\.", ".experts.0.", name) not in self._used:
                raise SetupError(f"{self._paths[name]} holds {name}, which config.json leaves out.")

    def _find(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> Any:
        if (path := self._paths.get(name)) is None:
            raise SetupError(self._missing_message(name))
        self._used.add(name)
        if self._mapped > _REOPEN_BYTES:
            self._files, self._mapped = {}, 0
        if path not in self._files:
            self._files[path] = _open(path)
        stored = self._files[path].get_slice(name)
        if tuple(stored.get_shape()) != shape or stored.get_dtype() not in dtypes:
            raise SetupError(
                f"{name} in {path} is {stored.get_dtype()} {stored.get_shape()}, "
                f"but config.json calls for {' or '.join(dtypes)} {list(shape)}."
            )
        return stored

    def _missing_message(self, name: str) -> str:
        if path := self._paths.get(f"{name}_packed"):
            return f"{name}_packed in {path} is quantized, but config.json calls for {name}."
        default = WEIGHT_INDEX if self._weight_map else "model.safetensors"
        path = self._model_dir / self._weight_map.get(name, default)
        return f"{path} has no tensor {name}, which config.json calls for."


def _open(path: Path) -> Any:
    try:
        return safe_open(path, framework="pt")
    except (SafetensorError, OSError) as error:
        reason = f"it ends within {name}" if (name := _first_truncated_tensor(path)) else error
        raise SetupError(f"{path} is damaged or cut short: {reason}.") from None


def _first_truncated_tensor(path: Path) -> str | None:
    """Names the first truncated tensor. safetensors only says that the file is incomplete."""
    with (
        suppress(OSError, ValueError, LookupError, TypeError, AttributeError),
        path.open("rb") as file,
    ):
        length = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(min(length, _MAX_HEADER_BYTES)))
        header.pop("__metadata__", None)
        size = path.stat().st_size - 8 - length
        ends = {name: entry["data_offsets"][1] for name, entry in header.items()}
        return min((name for name in ends if ends[name] > size), key=ends.__getitem__)
    return None


def _checksum(name: str, region: Region, tensor: Tensor) -> int:
    """An additive checksum: the regions of a tensor sum to the same value however it is sharded.

    Ranks can therefore fingerprint a checkpoint that none of them reads whole. The sum of each
    row's bits, and of each column's, is weighted by a pseudo-random number for that row or column.
    """
    if not tensor.numel():
        return 0
    unsigned = torch.uint16 if tensor.itemsize == 2 else torch.uint32
    bits = tensor.reshape(len(tensor), -1).view(unsigned)
    total = 0
    for axis, part in enumerate(region[:2]):
        sums = bits.numpy().sum(axis=1 - axis, dtype=np.uint64)
        seed = xxhash.xxh3_64_intdigest(f"{name} {region.matrix} {axis}".encode()) >> 1
        first = np.uint64(seed + (part.start if part else 0))
        total += int(sums @ _hash64(np.arange(len(sums), dtype=np.uint64) + first))
    return total % 2**64


def _hash64(x: np.ndarray) -> np.ndarray:
    for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        x = (x ^ x >> np.uint64(31)) * np.uint64(factor)
    return x ^ x >> np.uint64(31)
