"""Pictures, and the parts of a message that carry them."""

import base64
import io

import numpy as np
from PIL import Image


def noise(width, height, seed=0):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def saved(picture, kind="PNG", **options):
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


def data_url(picture):
    """From a picture, or from the bytes of a file."""
    data = picture if isinstance(picture, bytes) else saved(picture, compress_level=1)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(picture, **options):
    """From a picture, the bytes of a file, or a URL."""
    url = picture if isinstance(picture, str) else data_url(picture)
    return {"type": "image_url", "image_url": {"url": url, **options}}


def user(*parts):
    """A message of texts and of parts that are ready."""
    content = [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    return {"role": "user", "content": content}
