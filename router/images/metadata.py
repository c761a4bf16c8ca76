"""Reads an image's EXIF orientation, and hides all other metadata from Pillow.

Pillow inflates every text chunk and copies every EXIF value, so a small file can cost gigabytes.
"""

import struct
from contextlib import suppress

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

_PNG_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"eXIf", b"IDAT", b"IEND")
_ORIENTATION_TAG, _LONG = 0x0112, 4
_WEBP_HAS_EXIF = 8


class BareJpeg(JpegImageFile):
    """Leaves EXIF unparsed in `info`, and reads only the first image of a multi-picture file."""

    def getexif(self) -> Image.Exif:
        return Image.Exif()


def bare_png(data: bytes) -> bytes:
    """Keeps only the PNG chunks that the first frame needs, with EXIF moved ahead of the pixels."""
    kept = {kind: bytearray() for kind in _PNG_CHUNKS}
    at = 8
    while at + 8 <= len(data) and not kept[b"IEND"]:
        length, kind = struct.unpack_from(">I4s", data, at)
        if kind in kept:
            kept[kind] += data[at : at + length + 12]
        at += length + 12
    return data[:8] + b"".join(kept.values())


def webp_header(data: bytes) -> tuple[tuple[int, int], bytes] | None:
    """The canvas's size and the EXIF data. Pillow would allocate two canvases to tell them."""
    kind = data[12:16]
    if kind == b"VP8 " and data[23:26] == b"\x9d\x01\x2a":
        width, height = struct.unpack_from("<HH", data, 26)
        return (width & 0x3FFF, height & 0x3FFF), b""
    if kind == b"VP8L" and data[20:21] == b"\x2f":
        (bits,) = struct.unpack_from("<I", data, 21)
        return ((bits & 0x3FFF) + 1, (bits >> 14 & 0x3FFF) + 1), b""
    if kind != b"VP8X":
        return None
    flags, *sides = struct.unpack_from("<B3x3s3s", data, 20)
    width, height = (int.from_bytes(side, "little") + 1 for side in sides)
    at = 12
    while flags & _WEBP_HAS_EXIF and at + 8 <= len(data):
        kind, length = struct.unpack_from("<4sI", data, at)
        if kind == b"EXIF":
            return (width, height), data[at + 8 : at + 8 + length]
        at += 8 + length + length % 2
    return (width, height), b""


def orientation(exif: bytes) -> int:
    """Returns the EXIF orientation code, or 1 (upright) if it is missing or unreadable."""
    tiff = exif.removeprefix(b"Exif\0\0").removeprefix(b"Exif\0\0")  # some PNGs repeat it
    order = "<" if tiff.startswith(b"II") else ">"
    with suppress(struct.error):
        (table,) = struct.unpack_from(order + "I", tiff, 4)
        (entries,) = struct.unpack_from(order + "H", tiff, table)
        for at in range(table + 2, table + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == _ORIENTATION_TAG:
                return struct.unpack_from(order + ("I" if kind == _LONG else "H"), tiff, at + 8)[0]
    return 1
