"""Reads an image's size from its header alone, and decodes its pixels as a viewer shows them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from PIL import Image
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from router.errors import RequestError, invalid
from router.images.metadata import BareJpeg, bare_png, orientation

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # each row costs memory and time, however narrow
# Each JPEG scan costs a pass over all pixels, and each EXIF segment a copy of the earlier ones.
# Either can be only a few bytes long, so their number is limited.
_COSTLY_JPEG_MARKS, _MAX_JPEG_MARKS = (b"\xff\xda", b"Exif\0\0"), 1000

_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)


class EncodedImage:
    def __init__(self, data: bytes, field: str) -> None:
        self._data, self._field = data, field
        with self._open() as file:
            width, height = file.size
            self._orientation = orientation(file.info.get("exif", b""))
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise self._too_large(f"is {width}x{height}")
        self.size = (height, width) if self._orientation in _SIDEWAYS else (width, height)

    def decode(self) -> Image.Image:
        """Decodes the first frame to RGB, applying EXIF orientation and a white background."""
        with self._open() as file:
            image = _on_white(file)
        transpose = _TRANSPOSES.get(self._orientation)
        return image if transpose is None else image.transpose(transpose)

    @contextmanager
    def _open(self) -> Iterator[ImageFile]:
        try:
            with self._reader() as file:
                yield file
        except RequestError:
            raise
        except Image.DecompressionBombError:
            raise self._too_large("is far too large") from None
        except Exception as error:  # Pillow's readers raise many kinds on bad data
            detail = str(error)[:100].rstrip(".") or type(error).__name__
            raise invalid(self._field, f"the image is broken or truncated ({detail})") from None

    def _reader(self) -> ImageFile:
        """Avoids `Image.open`, which applies process-wide size limits and emits warnings."""
        data = self._data
        if data.startswith(b"\x89PNG\r\n\x1a\n"):
            return PngImageFile(io.BytesIO(bare_png(data)))
        if data.startswith(b"\xff\xd8\xff"):
            if sum(map(data.count, _COSTLY_JPEG_MARKS)) > _MAX_JPEG_MARKS:
                raise invalid(
                    self._field, f"the JPEG has over {_MAX_JPEG_MARKS} scans and EXIF segments"
                )
            return BareJpeg(io.BytesIO(data))
        if data.startswith((b"GIF87a", b"GIF89a")):
            return GifImageFile(io.BytesIO(data))
        if data.startswith(b"RIFF") and data[8:12] == b"WEBP":
            return WebPImageFile(io.BytesIO(data))
        raise invalid(self._field, "unsupported image format: it is not PNG, JPEG, WebP or GIF")

    def _too_large(self, fact: str) -> RequestError:
        limits = f"the limits are {MAX_PIXELS:,} pixels and {MAX_SIDE:,} on a side"
        return invalid(self._field, f"too many pixels: the image {fact}, and {limits}")


def _on_white(file: ImageFile) -> Image.Image:
    file.load()
    if file.mode.startswith("I"):
        return _from_16_bits(file).convert("RGB")
    if not file.has_transparency_data:
        return file.convert("RGB")
    layer, page = file.convert("RGBA"), Image.new("RGB", file.size, "white")
    page.paste(layer, mask=layer)
    return page


def _from_16_bits(file: ImageFile) -> Image.Image:
    """Scales 16-bit grey to 8 bits. Pillow's conversion clips, turning nearly all pixels white."""
    deep = np.asarray(file)
    grey = (deep >> 8).astype(np.uint8)
    if "transparency" in file.info:
        grey[deep == file.info["transparency"]] = 255
    return Image.fromarray(grey)
