"""Reads an image's size from its header alone, and decodes its pixels as a viewer shows them."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from PIL import Image
from PIL.GifImagePlugin import GifImageFile
from PIL.ImageFile import ImageFile
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from router.errors import RequestError, invalid
from router.images.metadata import BareJpeg, bare_png, orientation, webp_header

MAX_PIXELS = 64_000_000
MAX_SIDE = 65_535  # each row costs memory and time, however narrow
# Each JPEG scan costs a pass over all pixels, and each EXIF segment a copy of the earlier ones.
# Either can be only a few bytes long, so their number is limited.
_COSTLY_JPEG_MARKS, _MAX_JPEG_MARKS = (b"\xff\xda", b"Exif\0\0"), 1000

# A larger JPEG is decoded at a fraction of its size. Smaller ones get transformers' exact pixels.
_MAX_WHOLE_PIXELS = 16_000_000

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


class Header(NamedTuple):
    size: tuple[int, int]  # once it is upright
    orientation: int


class _WebP(WebPImageFile):
    def load_prepare(self) -> None:
        """By now the frame has been copied out, so the decoder's two canvases can be freed."""
        del self._decoder
        super().load_prepare()


class EncodedImage:
    def __init__(self, data: bytes, field: str, header: Header | None = None) -> None:
        self._data, self._field = data, field
        self.header = header or self._read_header()
        self.size = self.header.size

    def decode(self, for_size: tuple[int, int] | None = None) -> Image.Image:
        """Decodes the first frame to RGB, applying EXIF orientation and a white background.

        If it will be resized to `for_size`, it may be as small as twice that.
        """
        with self._refusing():
            file = self._reader()
            if for_size and file.width * file.height > _MAX_WHOLE_PIXELS:
                width, height = _turned(for_size, self.header.orientation)
                file.draft(None, (2 * width, 2 * height))
            image = _on_white(file)
            del file
        transpose = _TRANSPOSES.get(self.header.orientation)
        return image if transpose is None else image.transpose(transpose)

    def _read_header(self) -> Header:
        with self._refusing():
            if not (found := self._is_webp and webp_header(self._data)):
                file = self._reader()
                found = file.size, file.info.get("exif", b"")
        (width, height), code = found[0], orientation(found[1])
        if not width * height:
            raise invalid(self._field, "the image is broken: it has no pixels")
        if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
            raise self._too_large(f"is {width}x{height}")
        return Header(_turned((width, height), code), code)

    @property
    def _is_webp(self) -> bool:
        return self._data.startswith(b"RIFF") and self._data[8:12] == b"WEBP"

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (RequestError, MemoryError):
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
        if self._is_webp:
            return _WebP(io.BytesIO(data))
        raise invalid(self._field, "unsupported image format: it is not PNG, JPEG, WebP or GIF")

    def _too_large(self, fact: str) -> RequestError:
        limits = f"the limits are {MAX_PIXELS:,} pixels and {MAX_SIDE:,} on a side"
        return invalid(self._field, f"too many pixels: the image {fact}, and {limits}")


def _turned(size: tuple[int, int], code: int) -> tuple[int, int]:
    return (size[1], size[0]) if code in _SIDEWAYS else size


def _on_white(file: ImageFile) -> Image.Image:
    """Converts only if it must, since `convert` copies even an image that has the mode already."""
    file.load()
    if file.mode.startswith("I"):
        return _from_16_bits(file).convert("RGB")
    if not file.has_transparency_data:
        return file if file.mode == "RGB" else file.convert("RGB")
    layer = file if file.mode == "RGBA" else file.convert("RGBA")
    page = Image.new("RGB", file.size, "white")
    page.paste(layer, mask=layer)
    return page


def _from_16_bits(file: ImageFile) -> Image.Image:
    """Scales 16-bit grey to 8 bits. Pillow's conversion clips, turning nearly all pixels white."""
    import numpy as np  # which would double the time that a helper process takes to start

    deep = np.asarray(file)
    grey = (deep >> 8).astype(np.uint8)
    if "transparency" in file.info:
        grey[deep == file.info["transparency"]] = 255
    return Image.fromarray(grey)
