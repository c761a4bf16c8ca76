"""The image processor for MoonViT (Kimi): one tile at native resolution, unless very large."""

import math

from PIL import Image

from baton.models.architecture import VisionConfig

_MAX_PATCHES, _MAX_SIDE_PATCHES = 16_384, 512


class MoonVitImageProcessor:
    """Kimi has no setting for detail, so `low_detail` changes nothing."""

    def __init__(self, vision: VisionConfig) -> None:
        self._patch = vision.patch
        self._token_side = vision.patch * vision.merge

    def layout(self, size: tuple[int, int], low_detail: bool) -> list[str | int]:
        width, height = self._padded(self.resized(size))
        return [width * height // self._token_side**2]

    def tiles(
        self, image: Image.Image, size: tuple[int, int], low_detail: bool
    ) -> list[Image.Image]:
        """`size` is what `resized` gives for the file, which may have been decoded smaller."""
        view = Image.new("RGB", self._padded(size))
        view.paste(image.resize(size, Image.Resampling.BICUBIC))
        return [view]

    def resized(self, size: tuple[int, int]) -> tuple[int, int]:
        longest = _MAX_SIDE_PATCHES * self._patch
        patches = math.prod(max(1, side // self._patch) for side in size)
        scale = min(1, math.sqrt(_MAX_PATCHES / patches), longest / max(size))
        width, height = (min(max(1, int(side * scale)), longest) for side in size)
        return width, height

    def _padded(self, size: tuple[int, int]) -> tuple[int, int]:
        width, height = (side + -side % self._token_side for side in size)
        return width, height
