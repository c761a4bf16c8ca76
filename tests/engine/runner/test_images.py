"""The image encoder's queue, with a stand-in tower."""

import threading
from concurrent.futures import wait

import pytest
import torch

from baton.messages import Image
from engine.runner.images import ImageEncoder
from engine.scheduler.plan import ImageSlot
from tests.support.fake_engine import Engine
from tests.support.submits import make_submit


class Tower:
    """It has two layers, and its first waits for `gate`."""

    def __init__(self):
        self.begun, self.gate, self.ended = threading.Event(), threading.Event(), []
        self.encoder = ImageEncoder(self.make, 1, torch.device("cpu"))

    def make(self, before_layer):
        def encode(image):
            self.begun.set()
            self.gate.wait()
            before_layer()
            self.ended.append(image.digest)
            return torch.zeros(image.length, 1)

        return encode


@pytest.fixture
def tower():
    yield (made := Tower())
    made.gate.set()
    made.encoder.close()


def image(name):
    return Image(0, 4, name, 1, 1, b"")


def test_accounts_take_turns_at_the_encoder_and_background_images_go_last(tower):
    names = [b"x1", b"x2", b"x3", b"b1", b"y1", b"y2"]
    slots = [ImageSlot("", image(name), 0, (name[:1], name[:1] == b"b")) for name in names]
    encodings = [tower.encoder.submit(slot) for slot in slots]
    tower.gate.set()
    wait(encodings)
    assert tower.ended == [b"x1", b"y1", b"x2", b"y2", b"x3", b"b1"]


def test_an_encoding_stops_at_the_next_layer_once_its_request_is_aborted(tower):
    scheduler = Engine().scheduler
    for name in "ab":
        scheduler.submit(make_submit(name, [1] * 9, images=[image(name.encode())]))
    encodings = [tower.encoder.submit(slot) for slot in scheduler.plan().images]
    tower.begun.wait()
    scheduler.abort("a")
    tower.gate.set()
    assert [encoding.result() for encoding in encodings] == [None, None]
    assert tower.ended == [b"b"]
