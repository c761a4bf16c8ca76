"""Preprocesses a chat's images, and expands their placeholder tokens in the prompt."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from baton.hashing import image_digest
from baton.messages import Image
from baton.specs import ModelSpec
from baton.vocabulary.base import Vocabulary
from router.errors import ContextOverflow, RequestError, invalid
from router.images.attachments import Attachments
from router.images.decoding import ImageFile, ImageProcessor, Tile
from router.images.fetch import UNFETCHED, image_bytes, is_remote
from router.images.moonvit import MoonVitImageProcessor
from router.images.siglip import SiglipImageProcessor
from router.request import Chat
from router.thread_pool.checkpoints import checked
from router.thread_pool.helpers import reserved

MAX_IMAGES = 128
MAX_REQUEST_PIXELS = 256_000_000

_UNUSABLE = "it is broken, too large, or not a PNG, JPEG, WebP or GIF"

_Span = tuple[int, int]  # start and length
_Files = dict[int, ImageFile]  # by `id(part)`
_Layout = list[str | int]  # of an image: text, and each tile's number of image tokens


class Source(NamedTuple):
    """What a prompt was made from. It is enough to encode the chat again without its files."""

    chat: Chat  # with notes in place of the parts that were left out
    layouts: list[_Layout]


_Encoded = tuple[list[int], list[Image], Source]


class MultimodalProcessor:
    def __init__(self, spec: ModelSpec, tokenizer: Vocabulary) -> None:
        self._spec, self._tokenizer = spec, tokenizer
        if vision := spec.architecture.vision:
            self._placeholder = vision.token
            self._token_bytes = 3 * (vision.patch * vision.merge) ** 2
            self._processor: ImageProcessor = (
                SiglipImageProcessor(vision, Path(spec.folder))
                if vision.kind == "siglip"
                else MoonVitImageProcessor(vision)
            )

    def encode(self, chat: Chat, field: str, tokenize: Callable[[Chat], list[int]]) -> _Encoded:
        """`tokenize` encodes a chat, with one placeholder token for each image."""
        attachments = self.attachments(chat)
        if self._spec.architecture.vision and chat.images:
            return self._encode_images(attachments, field, tokenize)
        chat = attachments.readable_chat()
        return tokenize(chat), [], Source(chat, [])

    def encode_again(
        self, source: Source, images: list[Image], tokenize: Callable[[Chat], list[int]]
    ) -> tuple[list[int], list[Image]]:
        """For a chat that has gained only text since `encode` gave its layouts and `images`."""
        if not images:
            return tokenize(source.chat), []
        tokens, spans = self._lay_out(source, "", tokenize)
        moved = zip(images, spans, strict=True)
        return tokens, [replace(image, start=start) for image, (start, _) in moved]

    def attachments(self, chat: Chat) -> Attachments:
        """Leaves out the images that can be ruled out before any is fetched or opened."""
        attachments = Attachments(chat)
        if self._spec.architecture.vision:
            complaint = f"too many images: a request may have {MAX_IMAGES}"
            attachments.limit(MAX_IMAGES, lambda image: 1, complaint)
        else:
            for image in checked(chat.images):
                error = invalid(image.field, f"{self._spec.name} takes only text, not images")
                attachments.leave_out(image, "this model reads only text", error)
        return attachments

    def _encode_images(
        self, attachments: Attachments, field: str, tokenize: Callable[[Chat], list[int]]
    ) -> _Encoded:
        """Lays out the prompt from image headers first, so an overlong one costs no decoding."""
        files = _open(attachments)
        source = self._source(attachments, files)
        tokens, spans = self._lay_out(source, field, tokenize)
        parts = attachments.images()
        tiles = self._decode(attachments, files)
        if len(attachments.images()) < len(parts):  # an image with a valid header failed to decode
            source = self._source(attachments, files)
            tokens, spans = self._lay_out(source, field, tokenize)
        images = [
            Image(start, length, image_digest(*tile), *tile)
            for (start, length), tile in checked(zip(spans, tiles, strict=True))
        ]
        return tokens, images, source

    def _source(self, attachments: Attachments, files: _Files) -> Source:
        chat, layout = attachments.readable_chat(), self._processor.layout
        return Source(chat, [layout(files[id(part)].size, part.low_detail) for part in chat.images])

    def _lay_out(
        self, source: Source, field: str, tokenize: Callable[[Chat], list[int]]
    ) -> tuple[list[int], list[_Span]]:
        tokens, parts = tokenize(source.chat), source.chat.images
        if (found := tokens.count(self._placeholder)) != len(parts):
            complaint = f"the model's chat template placed {found} of their {len(parts)} images"
            raise invalid(field, complaint)
        tokens, spans = self._expand(tokens, source.layouts)
        if len(tokens) >= self._spec.max_context:
            raise ContextOverflow(field, self._spec.max_context, len(tokens))
        return tokens, spans

    def _expand(self, tokens: list[int], layouts: list[_Layout]) -> tuple[list[int], list[_Span]]:
        """Replaces each placeholder by its layout."""
        expanded: list[int] = []
        spans, done = [], 0
        for layout in checked(layouts):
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

    def _decode(self, attachments: Attachments, files: _Files) -> list[Tile]:
        """Takes the largest first, so that the most memory is needed while few tiles are held."""
        parts = sorted(attachments.images(), key=lambda part: -files[id(part)].pixels)
        if not parts:
            return []
        tiles, peak, held = {}, 0, 0
        for part in parts:
            layout = self._processor.layout((file := files[id(part)]).size, part.low_detail)
            held += self._token_bytes * sum(n for n in layout if isinstance(n, int))
            peak = max(peak, held + file.peak_bytes(self._processor))
        with reserved(peak):
            for part in parts:
                try:
                    tiles[id(part)] = files[id(part)].tiles(self._processor, part.low_detail)
                except RequestError as error:
                    attachments.leave_out(part, _UNUSABLE, error)
        return [tile for part in attachments.images() for tile in tiles[id(part)]]


def _open(attachments: Attachments) -> _Files:
    files = {}
    for part in attachments.images():
        try:
            files[id(part)] = ImageFile(image_bytes(part), part.field)
        except RequestError as error:
            is_missing = is_remote(part) and part.fetched is None
            attachments.leave_out(part, UNFETCHED if is_missing else _UNUSABLE, error)
    complaint = f"too many pixels: a request's images may have {MAX_REQUEST_PIXELS:,} in all"
    attachments.limit(MAX_REQUEST_PIXELS, lambda p: files[id(p)].pixels, complaint)
    return files
