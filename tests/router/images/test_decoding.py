import pytest
from PIL import Image

from router.errors import RequestError
from router.images import decoding
from router.images.decoding import ImageFile
from router.images.moonvit import MoonVitImageProcessor
from router.thread_pool import helpers
from tests.router.fixtures import MOONVIT
from tests.support.images import saved

PROCESSOR = MoonVitImageProcessor(MOONVIT)


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGBA", "WEBP", {"lossless": True, "method": 0}),
        ("RGB", "PNG", {"transparency": (0, 0, 0), "compress_level": 1}),
        ("CMYK", "JPEG", {"progressive": True}),
        ("P", "GIF", {"transparency": 0, "disposal": 2}),
    ],
)
def test_decoding_fits_in_the_memory_that_is_reserved(monkeypatch, mode, kind, options):
    file = ImageFile(saved(Image.new(mode, (2400, 2400)), kind, **options), "part")
    monkeypatch.setattr(decoding, "_UNTOUCHED_BYTES", 0)
    assert file.tiles(PROCESSOR, False)[0][:2] == (1820, 1820)


def test_a_new_helper_has_room_to_import_what_a_16_bit_image_needs():
    helpers._kill_idle()
    file = ImageFile(saved(Image.new("I;16", (28, 28), 90 * 257)), "part")
    assert file.tiles(PROCESSOR, False) == [(28, 28, bytes([90]) * 28 * 28 * 3)]


def test_an_image_that_outgrows_its_limits_is_refused(monkeypatch):
    file = ImageFile(saved(Image.new("1", (6000, 6000))), "part")
    monkeypatch.setattr(file, "peak_bytes", lambda processor: 0)
    with pytest.raises(RequestError, match=r"`part`.*far more time or memory"):
        file.tiles(PROCESSOR, False)
