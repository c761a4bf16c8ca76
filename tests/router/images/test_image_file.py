import base64
import io
import random
import struct
import tracemalloc
import zlib

import numpy as np
import pytest
from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from router.errors import RequestError
from router.images import fetch, image_file
from router.images.fetch import image_bytes
from router.images.image_file import EncodedImage
from router.request import ImagePart
from tests.support.images import noise, saved

RED, BLUE, WHITE = (200, 30, 40), (10, 20, 220), (255, 255, 255)
FORMATS = ["PNG", "JPEG", "WEBP", "GIF"]


def flat(mode, colour):
    return Image.new(mode, (16, 16), colour)


def two_frames(kind):
    return saved(flat("RGB", RED), kind, save_all=True, append_images=[flat("RGB", BLUE)])


def palette():
    image = flat("P", 1)
    image.putpalette([*BLUE, *RED])
    return image


def chunk(kind, data):
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def exif(orientation):
    tags = Image.Exif()
    tags[0x010F], tags[0x0112] = "a maker", orientation
    return tags


SAVED = {
    **{kind: (saved(flat("RGB", RED), kind), RED) for kind in FORMATS},
    **{f"frames-{kind}": (two_frames(kind), RED) for kind in ("GIF", "PNG", "WEBP", "MPO")},
    "progressive": (saved(flat("RGB", RED), "JPEG", progressive=True), RED),
    "cmyk": (saved(flat("CMYK", (55, 225, 215, 0)), "JPEG"), RED),
    "grey": (saved(flat("L", 90), "JPEG"), (90,) * 3),
    "one-bit": (saved(flat("1", 1)), WHITE),
    "16-bit": (saved(flat("I;16", 90 * 257)), (90,) * 3),
    "16-bit-clear": (saved(flat("I;16", 300), transparency=300), WHITE),
    "half-alpha": (saved(flat("RGBA", (0, 0, 255, 128))), (127, 127, 255)),
    "webp-alpha": (saved(flat("RGBA", (0, 0, 0, 0)), "WEBP"), WHITE),
    "grey-alpha": (saved(flat("LA", (0, 0))), WHITE),
    "colour-key": (saved(flat("RGB", RED), transparency=RED), WHITE),
    "palette": (saved(palette(), transparency=0), RED),
    "palette-clear": (saved(palette(), transparency=1), WHITE),
    "gif-clear": (saved(palette(), "GIF", transparency=1), WHITE),
    "broken-exif": (saved(flat("RGB", RED), "JPEG", exif=b"Exif\0\0II*\0\xff\xff"), RED),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_shows_the_colour_that_a_viewer_would(name):
    data, colour = SAVED[name]
    image = EncodedImage(data, "part").decode()
    assert (image.mode, image.size) == ("RGB", (16, 16))
    assert np.abs(np.asarray(image, int) - colour).max() <= 3


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_orientation_rotates_the_image_and_its_size(kind, orientation):
    data = saved(noise(6, 4), kind, exif=exif(orientation))
    image, expected = (
        EncodedImage(data, "part"),
        ImageOps.exif_transpose(Image.open(io.BytesIO(data))),
    )
    assert image.size == expected.size == ((4, 6) if 5 <= orientation <= 8 else (6, 4))
    assert image.decode().tobytes() == expected.tobytes()


def test_a_png_may_have_little_endian_exif_after_its_pixels():
    tags, data = exif(6), saved(noise(6, 4))
    tags.endian = "<"
    image = EncodedImage(data[:-12] + chunk(b"eXIf", tags.tobytes()[6:]) + data[-12:], "part")
    assert image.size == image.decode().size == (4, 6)


def test_metadata_is_never_unpacked():
    notes = PngInfo()
    notes.add_text("comment", "a" * 20_000_000, zip=True)
    overlapping = b"".join(struct.pack("<HHII", tag, 7, 30_000, 8) for tag in range(1000, 4000))
    tags = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 3000) + overlapping + bytes(4)
    files = [saved(noise(6, 4), pnginfo=notes), saved(noise(6, 4), "JPEG", exif=tags)]
    tracemalloc.start()
    try:
        assert [EncodedImage(data, "part").decode().size for data in files] == [(6, 4)] * 2
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("kind", FORMATS)
def test_a_truncated_file_is_refused(kind):
    data = saved(noise(64, 64), kind)
    for length in (14, 40, len(data) // 2, len(data) - 100):
        with pytest.raises(RequestError, match="broken or truncated"):
            EncodedImage(data[:length], "part").decode()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
def test_a_damaged_file_is_refused_or_has_the_size_that_its_header_gave(kind):
    draw, refused = random.Random(0), 0
    for _ in range(300):
        data = bytearray(saved(noise(12, 8), kind, exif=exif(6)))
        data[draw.randrange(len(data))] ^= 1 << draw.randrange(8)
        try:
            image = EncodedImage(bytes(data), "part")
            assert image.decode().size == image.size
        except RequestError:
            refused += 1
    assert refused


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("size", [(8001, 8000), (10_000, 10_000), (1, 70_000), (2**31 - 1, 9)])
def test_too_many_pixels_are_refused_from_the_header(size):
    data = saved(noise(1, 1))
    header = chunk(b"IHDR", struct.pack(">II", *size) + data[24:29])
    with pytest.raises(RequestError, match=f"too many pixels: the image is {size[0]}x{size[1]}"):
        EncodedImage(data[:8] + header + data[33:], "part")


def test_a_jpeg_of_endless_scans_or_exif_is_refused():
    data = saved(noise(8, 8), "JPEG", progressive=True)
    for segment in (data[data.rindex(b"\xff\xda") : -2], b"\xff\xe1\0\x09Exif\0\0a"):
        with pytest.raises(RequestError, match="scans and EXIF segments"):
            EncodedImage(data[:-2] + segment * 1000 + data[-2:], "part")


@pytest.mark.parametrize("orientation", [1, 6])
def test_a_large_jpeg_is_decoded_at_no_less_than_twice_the_size_wanted(monkeypatch, orientation):
    image = EncodedImage(saved(noise(320, 160), "JPEG", exif=exif(orientation)), "part")
    width, height = image.size
    assert image.decode((width // 8, height // 8)).size == image.size
    monkeypatch.setattr(image_file, "_MAX_WHOLE_PIXELS", 320 * 160 - 1)
    assert image.decode((width // 8, height // 8)).size == (width // 4, height // 4)


@pytest.mark.parametrize("options", [{}, {"lossless": True}, {"exif": exif(1)}])
def test_a_webps_size_is_read_without_its_decoder(monkeypatch, options):
    monkeypatch.delattr(image_file, "_WebP")
    assert EncodedImage(saved(noise(301, 7), "WEBP", **options), "part").size == (301, 7)


@pytest.mark.parametrize("characters", [7, 1 << 18])
def test_data_urls_as_clients_write_them_are_read(monkeypatch, characters):
    monkeypatch.setattr(fetch, "_DECODED_CHARACTERS", characters)
    with pytest.raises(RequestError, match="not valid base64"):
        image_bytes(ImagePart("data:,AAAAAA==AAAA"))
    data = bytes(range(256))
    plain = base64.b64encode(data).decode()
    assert {"+", "/", "="} <= set(plain)
    for url in (
        f"data:image/jpeg;base64, {plain}",
        f"DATA:;base64,{plain.rstrip('=')}",
        f"data:,{base64.urlsafe_b64encode(data).decode()}",
        "data:text/plain;charset=x;base64,"
        + base64.encodebytes(data).decode().replace("\n", "\r\n"),
    ):
        assert image_bytes(ImagePart(url)) == data
