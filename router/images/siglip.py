"""The image processor for SigLIP (Idefics3, SmolVLM): square tiles, then one global thumbnail."""

import math
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from PIL import Image

from baton.errors import SetupError
from baton.hub.model_dir import read_json
from baton.models.architecture import VisionConfig

_Size = tuple[int, int]

_BORDER, _WHOLE = "<fake_token_around_image>", "<global-img>"
_LONGEST_EDGE = 4096  # a hard cap, regardless of the config


class _Edge(Struct):
    longest_edge: Annotated[int, Meta(ge=1)]


class _Config(Struct):
    size: _Edge | None = None
    max_image_size: _Edge | None = None
    do_resize: bool = True
    do_image_splitting: bool = True
    resample: Image.Resampling = Image.Resampling.LANCZOS
    do_rescale: bool = True
    rescale_factor: float = 1 / 255
    do_normalize: bool = True
    image_mean: float | tuple[float, float, float] = 0.5
    image_std: float | tuple[float, float, float] = 0.5


class SiglipImageProcessor:
    """Every resize and rounding follows transformers, so that the pixels are the same."""

    def __init__(self, vision: VisionConfig, folder: Path) -> None:
        self._tile = vision.table[0] * vision.patch
        self._tokens = (vision.table[0] // vision.merge) ** 2
        self._config = _read_config(folder, self._tile)
        self._longest = self._config.size.longest_edge if self._config.size else 4 * self._tile

    def layout(self, size: _Size, low_detail: bool) -> list[str | int]:
        columns, rows = self._grid(self.resized(size), low_detail)
        layout: list[str | int] = []
        for row, column in product(range(rows), range(columns)):
            gap = "\n" if row and not column else ""
            layout += [f"{gap}{_BORDER}<row_{row + 1}_col_{column + 1}>", self._tokens]
        gap = "\n\n" if layout else ""
        return [*layout, f"{gap}{_BORDER}{_WHOLE}", self._tokens, _BORDER]

    def tiles(self, image: Image.Image, size: _Size, low_detail: bool) -> list[Image.Image]:
        """`size` is what `resized` gives for the file, which may have been decoded smaller."""
        tile, resample = self._tile, self._config.resample
        image = image.resize(size, resample)
        columns, rows = self._grid(image.size, low_detail)
        if rows:
            image = image.resize((columns * tile, rows * tile), resample)
        corners = product(range(0, rows * tile, tile), range(0, columns * tile, tile))
        tiles = [image.crop((left, top, left + tile, top + tile)) for top, left in corners]
        return [*tiles, image.resize((tile, tile), resample)]

    def resized(self, size: _Size) -> _Size:
        if not self._config.do_resize:
            return size
        size = _scaled(size, self._longest, lambda side: side + side % 2)
        return _scaled(size, _LONGEST_EDGE, int) if max(size) > _LONGEST_EDGE else size

    def _grid(self, size: _Size, low_detail: bool) -> _Size:
        """The columns and rows of tiles, or (0, 0) if only the thumbnail is used."""
        tile = self._tile
        if low_detail or not self._config.do_image_splitting or max(size) <= tile:
            return 0, 0
        width, height = _scaled(size, math.ceil(max(size) / tile) * tile, int)
        return math.ceil(width / tile), math.ceil(height / tile)


def _scaled(size: _Size, longest: int, adjust: Callable[[int], int]) -> _Size:
    """Scales to the given longer side, keeping the aspect ratio. `adjust` rounds the other side."""
    ratio = size[0] / size[1]
    if ratio >= 1:
        return longest, max(1, adjust(int(longest / ratio)))
    return max(1, adjust(int(longest * ratio))), longest


def _read_config(folder: Path, tile: int) -> _Config:
    path = folder / "preprocessor_config.json"
    given = read_json(path, required=False)
    if not path.exists():  # transformers now saves the settings inside the processor's
        path = folder / "processor_config.json"
        given = read_json(path, required=False).get("image_processor", {})
    try:
        config = msgspec.convert(given, _Config)
    except msgspec.ValidationError as error:
        raise SetupError(f"{path}: {error}.") from None
    is_scaled = config.do_rescale and math.isclose(config.rescale_factor, 1 / 255, rel_tol=1e-4)
    is_centred = {config.image_mean, config.image_std} <= {0.5, (0.5, 0.5, 0.5)}
    if not (is_scaled and config.do_normalize and is_centred):
        raise SetupError(
            f"{path}: Baton rescales pixels by 1/255 and normalizes them with an image_mean and "
            "an image_std of 0.5, and this file asks for something else."
        )
    if config.max_image_size and config.max_image_size.longest_edge != tile:
        raise SetupError(f"{path}: max_image_size should be {tile}, the vision tower's image_size.")
    return config
