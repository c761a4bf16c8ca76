"""Draws test images, and asks the model what they show."""

import base64
import io
from collections.abc import Iterator

from PIL import Image, ImageDraw, ImageFont

from cluster.checks.findings import Finding, quoted
from cluster.checks.subject import Subject
from cluster.checks.verify.answers import mentions

_COLOURS = {"red": (220, 20, 20), "green": (20, 160, 40), "blue": (20, 40, 220)}
_NUMBER = "4729"
_SIZE = (448, 336)
_CAUSE = "Suspect the vision tower's weights, and preprocessor_config.json."


def check_images(subject: Subject) -> Iterator[Finding]:
    if not subject.sees:
        yield Finding("images", "skip", "The model takes no images.")
        return
    yield _check_colours(subject)
    # Colours are recognized even if patches are out of order, but a number is not.
    text = _ask(subject, _number(), "What number is written in the image?")
    if mentions(text.replace(",", ""), _NUMBER):
        yield Finding("images", "pass", "A drawn number is read rightly.")
    else:
        detail = f"Expected the drawn number {_NUMBER}, and got {quoted(text)}."
        yield subject.wrong_answer("images", detail, _CAUSE)


def _check_colours(subject: Subject) -> Finding:
    for colour in _COLOURS:
        text = _ask(subject, _disc(colour), "What color is the circle?")
        if [name for name in _COLOURS if mentions(text, name)] != [colour]:
            detail = f"Expected {colour!r} for a {colour} circle, and got {quoted(text)}."
            return Finding("images", "fail", detail, _CAUSE)
    return Finding("images", "pass", f"The colours of {len(_COLOURS)} circles are named rightly.")


def _disc(colour: str) -> Image.Image:
    image = Image.new("RGB", _SIZE, "white")
    ImageDraw.Draw(image).circle((_SIZE[0] / 2, _SIZE[1] / 2), 120, _COLOURS[colour])
    return image


def _number() -> Image.Image:
    image, font = Image.new("RGB", _SIZE, "white"), ImageFont.load_default(140)
    ImageDraw.Draw(image).text((_SIZE[0] / 2, _SIZE[1] / 2), _NUMBER, "black", font, "mm")
    return image


def _ask(subject: Subject, image: Image.Image, question: str) -> str:
    file = io.BytesIO()
    image.save(file, "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    parts = [
        {"type": "image_url", "image_url": {"url": url, "detail": "low"}},
        {"type": "text", "text": question},
    ]
    return subject.chat([{"role": "user", "content": parts}], 48).text
