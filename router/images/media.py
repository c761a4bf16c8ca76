"""Puts a chat's images into its prompt, and deals with content that the model cannot read."""

from collections.abc import Callable

from baton.messages import Image
from baton.specs import ModelSpec
from baton.vocabulary.base import Vocabulary
from router.errors import invalid
from router.images.fetch import fetch_images
from router.images.inserter import MAX_IMAGES, ImageInserter
from router.request import Chat


class Media:
    def __init__(self, spec: ModelSpec, tokenizer: Vocabulary) -> None:
        self._spec = spec
        self._inserter = ImageInserter(spec, tokenizer) if spec.architecture.vision else None

    async def fetch(self, chat: Chat) -> int:
        """Downloads the images that have an http(s) URL, and returns their size in bytes."""
        self._check(chat)
        return await fetch_images(chat.images, self._spec.image_hosts) if chat.images else 0

    def encode(
        self, chat: Chat, field: str, tokenize: Callable[[Chat], list[int]]
    ) -> tuple[list[int], list[Image]]:
        """`tokenize` takes a chat of texts and images, and gives one placeholder for each image."""
        self._check(chat)
        tokens = tokenize(chat)
        if chat.images and self._inserter:
            return self._inserter.insert(tokens, chat.images, field)
        return tokens, []

    def _check(self, chat: Chat) -> None:
        if chat.images and not self._inserter:
            raise invalid(chat.images[0].field, f"{self._spec.name} takes only text, not images")
        if len(chat.images) > MAX_IMAGES:
            complaint = f"too many images: the request has {len(chat.images)}, over {MAX_IMAGES}"
            raise invalid(chat.images[MAX_IMAGES].field, complaint)
