"""Test images, and the message parts that carry them."""

import base64
import io

import numpy as np
from PIL import Image


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(image):
    """Takes a Pillow image or a file's bytes."""
    data = image if isinstance(image, bytes) else saved(image, compress_level=1)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(image, **options):
    """Takes a Pillow image, a file's bytes or a URL."""
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url, **options}}


def user(*parts):
    """A user message made of strings and ready-made content parts."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}
