"""Puts a chat's images where its format left one placeholder for each."""

from collections.abc import Iterator
from pathlib import Path

from baton.hashing import image_digest
from baton.messages import Image
from baton.specs import ModelSpec
from baton.vocabulary.base import Vocabulary
from router.errors import ContextOverflow, invalid
from router.images.moonvit import MoonVitViews
from router.images.picture import Picture
from router.images.siglip import SiglipViews
from router.images.urls import image_bytes
from router.request import ImagePart

MAX_IMAGES = 128
MAX_REQUEST_PIXELS = 256_000_000

_Span = tuple[int, int]  # start and length


class ImageInserter:
    def __init__(self, spec: ModelSpec, tokenizer: Vocabulary) -> None:
        vision = spec.architecture.vision
        assert vision
        self._placeholder, self._max_context = vision.token, spec.max_context
        self._tokenizer = tokenizer
        self._views = (
            SiglipViews(vision, Path(spec.folder))
            if vision.kind == "siglip"
            else MoonVitViews(vision)
        )

    def insert(
        self, tokens: list[int], parts: list[ImagePart], field: str
    ) -> tuple[list[int], list[Image]]:
        """Sizes come from headers, so nothing is decoded for a prompt that will not fit."""
        if (found := tokens.count(self._placeholder)) != len(parts):
            complaint = f"the model's chat template placed {found} of their {len(parts)} images"
            raise invalid(field, complaint)
        pictures = _open(parts)
        layouts = [
            self._views.layout(picture.size, part.low_detail)
            for part, picture in zip(parts, pictures, strict=True)
        ]
        tokens, spans = self._expand(tokens, layouts)
        if len(tokens) >= self._max_context:
            raise ContextOverflow(field, self._max_context, len(tokens))
        return tokens, list(self._images(parts, pictures, iter(spans)))

    def _expand(
        self, tokens: list[int], layouts: list[list[str | int]]
    ) -> tuple[list[int], list[_Span]]:
        """A layout has the text around an image's views, and the length of each view."""
        expanded: list[int] = []
        spans, done = [], 0
        for layout in layouts:
            at = tokens.index(self._placeholder, done)
            expanded += tokens[done:at]
            done = at + 1
            for item in layout:
                if isinstance(item, str):
                    expanded += self._tokenizer.encode(item)
                else:
                    spans.append((len(expanded), item))
                    expanded += [self._placeholder] * item
        return expanded + tokens[done:], spans

    def _images(
        self, parts: list[ImagePart], pictures: list[Picture], spans: Iterator[_Span]
    ) -> Iterator[Image]:
        for part, picture in zip(parts, pictures, strict=True):
            for view in self._views.cut(picture.decode(), part.low_detail):
                pixels = view.tobytes()
                yield Image(*next(spans), image_digest(*view.size, pixels), *view.size, pixels)


def _open(parts: list[ImagePart]) -> list[Picture]:
    pictures, pixels = [], 0
    for part in parts:
        picture = Picture(image_bytes(part), part.field)
        pictures.append(picture)
        pixels += picture.size[0] * picture.size[1]
        if pixels > MAX_REQUEST_PIXELS:
            complaint = (
                f"too many pixels: a request's images may have {MAX_REQUEST_PIXELS:,} in all"
            )
            raise invalid(part.field, complaint)
    return pictures
