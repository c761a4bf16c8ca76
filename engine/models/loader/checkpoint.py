"""Reads regions of the tensors in a safetensors checkpoint, so a rank reads only its shard."""

import json
import logging
import math
import re
import struct
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from baton.errors import SetupError
from baton.hub.model_dir import WEIGHT_INDEX, read_json, weight_files
from baton.models.architecture import Architecture
from engine.models.loader.checksums import checksums
from engine.models.loader.reader import Extent, Reader
from engine.models.loader.storage import squeezed, value_names
from engine.models.loader.weights import Part, Region

logger = logging.getLogger(__name__)

_FLOATS = ("BF16", "F16", "F32")
_WORDS = {
    torch.int32: ("I32",),
    torch.uint8: ("U8",),
    torch.float8_e4m3fn: ("F8_E4M3",),
    torch.float8_e8m0fnu: ("U8", "F8_E8M0"),
}
_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32, "I32": torch.int32}
_DTYPES |= dict.fromkeys(("U8", "F8_E4M3", "F8_E8M0"), torch.uint8)
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
# A decoder's prefix that a config calls for, and another one that exporters save it under.
_OTHER_PREFIXES = (
    ("model.", "model.language_model."),
    ("model.language_model.", "model."),
    ("language_model.model.", "language_model."),
)
_LAYER = re.compile(r"\.layers\.(\d+)\.")


class _Entry(msgspec.Struct, gc=False):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Stored(NamedTuple):
    path: Path
    offset: int  # from the start of the file
    dtype: str
    shape: tuple[int, ...]


class Checkpoint:
    def __init__(self, model_dir: Path) -> None:
        self._model_dir, self._started = model_dir, time.perf_counter()
        self._used: set[str] = set()
        self.weight_checksums: dict[int, int] = {}
        self.bytes_read = 0
        self._weight_map = read_json(model_dir / WEIGHT_INDEX, required=False).get("weight_map", {})
        self._tensors: dict[str, _Stored] = {}
        paths = weight_files(model_dir)
        for path in paths:  # so that a damaged file is found before a long load
            self._tensors |= _read_header(path)
        self._prefixes = {name.partition("layers.")[0] for name in self._tensors}
        self._reader = Reader(paths)

    def read(
        self,
        parts: Sequence[Part],
        shape: tuple[int, ...],
        device: torch.device,
        *,
        words: torch.dtype | None,
    ) -> Tensor:
        found = [self._find(name, shape, _WORDS[words] if words else _FLOATS) for name, _ in parts]
        if any(stored.dtype != found[0].dtype for stored in found):
            return torch.cat([self.read([part], shape, device, words=words) for part in parts])
        extents = [_extent(stored, part.region) for stored, part in zip(found, parts, strict=True)]
        self._read_next_layer_ahead(parts, found, extents)
        size = len(parts), *_region_shape(shape, parts[0].region)
        values = torch.empty(size, dtype=_DTYPES[found[0].dtype], device=device)
        self._reader.read(extents, values)
        self.bytes_read += values.nbytes
        for (name, region), checksum in zip(parts, checksums(parts, values), strict=True):
            self.weight_checksums[xxhash.xxh3_64_intdigest(f"{name} {region}".encode())] = checksum
        return values

    def has(self, name: str) -> bool:
        return self._get(name) is not None

    def describe(self, name: str) -> tuple[str, tuple[int, ...]] | None:
        stored = self._get(name)
        return (stored.dtype, stored.shape) if stored else None

    def expect(self, name: str, values: tuple[int, ...]) -> None:
        if (found := self.integers(name, len(values))) != values:
            path = self._tensors[name].path
            raise SetupError(f"{name} in {path} holds {found}, but config.json calls for {values}.")

    def integers(self, name: str, count: int) -> tuple[int, ...]:
        stored = self._find(name, (count,), ("I32", "I64"))
        layout = f"<{count}{'i' if stored.dtype == 'I32' else 'q'}"
        data = self._reader.read_bytes(stored.path, stored.offset, struct.calcsize(layout))
        return struct.unpack(layout, data)

    def log_speed(self, rank: int) -> None:
        seconds, gigabytes = time.perf_counter() - self._started, self.bytes_read / 1e9
        message = "Rank %d loaded %.2f GB of weights in %.1f s (%.2f GB/s)"
        logger.info(message, rank, gigabytes, seconds, gigabytes / seconds)

    def check_all_used(self, arch: Architecture) -> None:
        """Call on rank 0 after loading. Refuses layer tensors that config.json leaves out."""
        mtp = "".join(rf"(?!{arch.layers + index}\.)" for index in range(arch.draft_layers))
        wanted = f"(?!{arch.unread})" if arch.unread else ""
        # Scales for activations and for the KV cache have other names.
        kinds = r"(q?weight|bias|_?pre_quant_scale)[^.]*"
        self.check_used(rf"{wanted}{re.escape(arch.prefix)}\.layers\.{mtp}\d+\..*\.{kinds}")

    def check_used(self, pattern: str) -> None:
        """Like `check_all_used`, for the tensors whose whole names match `pattern`."""
        for name in filter(
            re.compile(pattern).fullmatch, sorted(self._tensors.keys() - self._used)
        ):
            if re.sub(r"\.experts\.\d+\.", ".experts.0.", name) not in self._used:
                path = self._tensors[name].path
                raise SetupError(f"{path} holds {name}, which config.json leaves out.")

    def _get(self, name: str) -> _Stored | None:
        """The first use of a prefix that the files lack gives their tensors that name too."""
        for wanted, other in _OTHER_PREFIXES:
            if name.startswith(wanted) and wanted not in self._prefixes and other in self._prefixes:
                self._prefixes.add(wanted)
                for own in [own for own in self._tensors if own.startswith(other)]:
                    self._tensors.setdefault(wanted + own.removeprefix(other), self._tensors[own])
        return self._tensors.get(name)

    def _find(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> _Stored:
        if (stored := self._get(name)) is None:
            raise SetupError(self._missing_message(name))
        self._used.add(name)
        if stored.shape != shape and _is_view(stored, shape):
            stored = stored._replace(shape=shape)
        if stored.shape != shape or stored.dtype not in dtypes:
            raise SetupError(
                f"{name} in {stored.path} is {stored.dtype} {list(stored.shape)}, "
                f"but config.json calls for {' or '.join(dtypes)} {list(shape)}."
            )
        return stored

    def _read_next_layer_ahead(
        self, parts: Sequence[Part], found: list[_Stored], extents: list[Extent]
    ) -> None:
        """Keeps a cold disk busy with the same regions of the next layer.

        Reading whole files ahead would fetch the experts of other nodes too.
        """
        ahead: list[Extent] = []
        for part, stored, extent in zip(parts, found, extents, strict=True):
            name = _LAYER.sub(lambda layer: f".layers.{int(layer[1]) + 1}.", part.name)
            own = self._tensors[part.name]
            later = self._tensors.get(name, own)
            if later is own or (later.dtype, later.shape) != (own.dtype, own.shape):
                continue
            offset = later.offset + extent.offset - stored.offset
            ahead.append(extent._replace(path=later.path, offset=offset))
            if len(ahead) == 1 and self._reader.is_cached(ahead[0]):
                return
        self._reader.read_ahead(ahead)

    def _missing_message(self, name: str) -> str:
        for other in filter(self.has, value_names(name)):
            path = self._tensors[other].path
            return f"{other} in {path} is quantized, but config.json calls for {name}."
        default = WEIGHT_INDEX if self._weight_map else "model.safetensors"
        path = self._model_dir / self._weight_map.get(name, default)
        return f"{path} has no tensor {name}, which config.json calls for."


def _is_view(stored: _Stored, shape: tuple[int, ...]) -> bool:
    """gpt-oss gives each group of nibbles its own axis."""
    if stored.dtype == "U8" and len(stored.shape) == 4:
        return (*stored.shape[:2], math.prod(stored.shape[2:])) == shape
    return squeezed(stored.shape) == squeezed(shape)


def _region_shape(shape: tuple[int, ...], region: Region) -> tuple[int, ...]:
    shape = shape if region.matrix is None else shape[1:]
    cut = [len(range(size)[part]) for size, part in zip(shape, region.slices, strict=False)]
    return *cut, *shape[len(cut) :]


def _extent(stored: _Stored, region: Region) -> Extent:
    height, width, *rest = *stored.shape[region.matrix is not None :], 1
    rows = range(height) if region.rows is None else region.rows
    columns = range(width) if region.columns is None else region.columns
    cell = math.prod(rest) * _DTYPES[stored.dtype].itemsize
    first = ((region.matrix or 0) * height + rows.start) * width + columns.start
    offset = stored.offset + first * cell
    return Extent(stored.path, offset, len(rows), len(columns) * cell, width * cell)


def _read_header(path: Path) -> dict[str, _Stored]:
    """safetensors validates the header, but does not say where in the file a tensor is."""
    try:
        with safe_open(path, framework="pt"), path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = msgspec.json.decode(file.read(length), type=dict[str, msgspec.Raw])
    except (SafetensorError, OSError) as error:
        reason = f"it ends within {name}" if (name := _first_truncated_tensor(path)) else error
        raise SetupError(f"{path} is damaged or cut short: {reason}.") from None
    header.pop("__metadata__", None)
    entries = zip(header, map(msgspec.json.Decoder(_Entry).decode, header.values()), strict=True)
    return {
        name: _Stored(path, 8 + length + entry.data_offsets[0], entry.dtype, entry.shape)
        for name, entry in entries
    }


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
