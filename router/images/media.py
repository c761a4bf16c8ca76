"""Puts a chat's images into its prompt, and deals with content that the model cannot read."""

from collections.abc import Callable

from baton.messages import Image
from baton.specs import ModelSpec
from baton.vocabulary.base import Vocabulary
from router.errors import invalid
from router.images.attachments import Attachments
from router.images.fetch import fetch_images
from router.images.inserter import ImageInserter
from router.images.urls import is_remote
from router.request import Chat

MAX_IMAGES = 128


class Media:
    def __init__(self, spec: ModelSpec, tokenizer: Vocabulary) -> None:
        self._spec = spec
        self._inserter = ImageInserter(spec, tokenizer) if spec.architecture.vision else None

    async def fetch(self, chat: Chat) -> int:
        """Downloads the images that have an http(s) URL, and returns their size in bytes."""
        if not any(map(is_remote, chat.images)):
            return 0
        return await fetch_images(self._attachments(chat), self._spec.image_hosts)

    def encode(
        self, chat: Chat, field: str, tokenize: Callable[[Chat], list[int]]
    ) -> tuple[list[int], list[Image]]:
        """`tokenize` takes a chat of texts and images, and gives one placeholder for each image."""
        attachments = self._attachments(chat)
        if self._inserter and chat.images:
            return self._inserter.insert(attachments, field, tokenize)
        return tokenize(attachments.readable_chat()), []

    def _attachments(self, chat: Chat) -> Attachments:
        """Without the images that can be ruled out before any is fetched or opened."""
        attachments = Attachments(chat)
        if self._inserter:
            complaint = f"too many images: a request may have {MAX_IMAGES}"
            attachments.limit(MAX_IMAGES, lambda image: 1, complaint)
        else:
            for image in chat.images:
                error = invalid(image.field, f"{self._spec.name} takes only text, not images")
                attachments.leave_out(image, "this model reads only text", error)
        return attachments
