"""Has helper processes read and decode image files, within limits that follow from their sizes.

Pillow cannot be interrupted, and holds the GIL while it decodes a WebP.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from router.errors import invalid
from router.images.image_file import EncodedImage, Header
from router.images.moonvit import MoonVitImageProcessor
from router.images.siglip import SiglipImageProcessor
from router.thread_pool.helpers import OverLimit, call_in_helper, reserved

ImageProcessor = MoonVitImageProcessor | SiglipImageProcessor
Tile = tuple[int, int, bytes]  # width, height and pixels

_Result = TypeVar("_Result")

_PIXEL_BYTES = 12  # three copies at once, at worst: a WebP's two canvases and its frame
_RESIZED_BYTES = 12  # for each pixel of the result: an image, its tiles and their bytes
_FILE_COPIES = 3
_HEADER_BYTES = 64 << 20  # Pillow fills a GIF's background as it opens it
_UNTOUCHED_BYTES = 96 << 20  # a helper's limit also counts pages that are allocated and never used
_SECONDS, _PIXELS_PER_SECOND = 5, 4_000_000  # ten times what a photograph takes


class ImageFile:
    def __init__(self, data: bytes, field: str) -> None:
        self._data, self._field = data, field
        with reserved(memory := _HEADER_BYTES + _FILE_COPIES * len(data)):
            self._header = self._call(partial(_header, data, field), memory, _SECONDS)
        self.size, self.pixels = self._header.size, math.prod(self._header.size)

    def peak_bytes(self, processor: ImageProcessor) -> int:
        """What `tiles` needs."""
        resizing = 8 * self.pixels + _RESIZED_BYTES * math.prod(processor.resized(self.size))
        return _FILE_COPIES * len(self._data) + max(_PIXEL_BYTES * self.pixels, resizing)

    def tiles(self, processor: ImageProcessor, low_detail: bool) -> list[Tile]:
        """The caller must have reserved `peak_bytes`."""
        image = EncodedImage(self._data, self._field, self._header)
        seconds = _SECONDS + self.pixels / _PIXELS_PER_SECOND
        job = partial(_tiles, image, processor, low_detail)
        return self._call(job, self.peak_bytes(processor), seconds)

    def _call(self, job: Callable[[], _Result], memory: int, seconds: float) -> _Result:
        try:
            return call_in_helper(job, memory + _UNTOUCHED_BYTES, seconds)
        except OverLimit:
            complaint = "the image takes far more time or memory to decode than its size calls for"
            raise invalid(self._field, complaint) from None


def _header(data: bytes, field: str) -> Header:
    return EncodedImage(data, field).header


def _tiles(image: EncodedImage, processor: ImageProcessor, low_detail: bool) -> list[Tile]:
    size = processor.resized(image.size)
    tiles = processor.tiles(image.decode(for_size=size), size, low_detail)
    return [(*tile.size, tile.tobytes()) for tile in tiles]
