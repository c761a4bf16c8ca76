"""Puts a chat's images where its format left one placeholder for each."""

import math
from collections.abc import Callable
from pathlib import Path

from baton.hashing import image_digest
from baton.messages import Image
from baton.specs import ModelSpec
from baton.vocabulary.base import Vocabulary
from router.errors import ContextOverflow, RequestError, invalid
from router.images.attachments import Attachments
from router.images.fetch import UNFETCHED
from router.images.image_file import EncodedImage
from router.images.moonvit import MoonVitViews
from router.images.siglip import SiglipViews
from router.images.urls import image_bytes, is_remote
from router.request import Chat

MAX_REQUEST_PIXELS = 256_000_000

_UNUSABLE = "it is broken, too large, or not a PNG, JPEG, WebP or GIF"

_Span = tuple[int, int]  # start and length
_View = tuple[int, int, bytes]  # width, height and pixels
_Pictures = dict[int, EncodedImage]  # by the id of their parts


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
        self, attachments: Attachments, field: str, tokenize: Callable[[Chat], list[int]]
    ) -> tuple[list[int], list[Image]]:
        """Sizes come from headers, so nothing is decoded for a prompt that will not fit."""
        pictures = _open(attachments)
        tokens, spans = self._lay_out(attachments.readable_chat(), pictures, field, tokenize)
        parts, views = attachments.images(), []
        for part in parts:
            try:
                views += self._cut(pictures[id(part)], part.low_detail)
            except RequestError as error:
                attachments.leave_out(part, _UNUSABLE, error)
        if len(attachments.images()) < len(parts):  # a good header hid broken pixels
            tokens, spans = self._lay_out(attachments.readable_chat(), pictures, field, tokenize)
        return tokens, [
            Image(start, length, image_digest(*view), *view)
            for (start, length), view in zip(spans, views, strict=True)
        ]

    def _lay_out(
        self, chat: Chat, pictures: _Pictures, field: str, tokenize: Callable[[Chat], list[int]]
    ) -> tuple[list[int], list[_Span]]:
        tokens, parts = tokenize(chat), chat.images
        if (found := tokens.count(self._placeholder)) != len(parts):
            complaint = f"the model's chat template placed {found} of their {len(parts)} images"
            raise invalid(field, complaint)
        layouts = [self._views.layout(pictures[id(part)].size, part.low_detail) for part in parts]
        tokens, spans = self._expand(tokens, layouts)
        if len(tokens) >= self._max_context:
            raise ContextOverflow(field, self._max_context, len(tokens))
        return tokens, spans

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

    def _cut(self, picture: EncodedImage, low_detail: bool) -> list[_View]:
        views = self._views.cut(picture.decode(), low_detail)
        return [(*view.size, view.tobytes()) for view in views]


def _open(attachments: Attachments) -> _Pictures:
    pictures = {}
    for part in attachments.images():
        try:
            pictures[id(part)] = EncodedImage(image_bytes(part), part.field)
        except RequestError as error:
            is_missing = is_remote(part) and part.fetched is None
            attachments.leave_out(part, UNFETCHED if is_missing else _UNUSABLE, error)
    complaint = f"too many pixels: a request's images may have {MAX_REQUEST_PIXELS:,} in all"
    attachments.limit(MAX_REQUEST_PIXELS, lambda p: math.prod(pictures[id(p)].size), complaint)
    return pictures
