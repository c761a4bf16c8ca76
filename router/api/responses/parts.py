"""Converts an input item's content to text, images and unreadable parts."""

from typing import TypeAlias

from msgspec import Struct

from router.api.openai.messages import File, file_text
from router.errors import invalid
from router.request import ImagePart, UnreadablePart
from router.thread_pool import checked

Part: TypeAlias = str | ImagePart | UnreadablePart

_TEXTS = ("input_text", "output_text", "text", "summary_text", "reasoning_text")
_MEDIA = {"input_audio": "audio", "input_video": "a video", "input_video_reference": "a video"}
_CIPHERTEXT = "gAAAAA"  # how a Fernet token begins


class Outcome(Struct):
    type: str | None = None
    exit_code: int | None = None


class ItemPart(Struct):
    type: str | None = None
    text: str | None = None
    refusal: str | None = None
    image_url: str | None = None
    file_id: str | None = None
    detail: str | None = None
    file_data: str | None = None
    filename: str | None = None
    encrypted_content: str | None = None
    # The result of one shell command has these, and no type.
    stdout: str | None = None
    stderr: str | None = None
    outcome: Outcome | None = None


def normalize_parts(content: str | list[ItemPart] | None, field: str) -> list[Part]:
    if isinstance(content, list):
        return [
            normalize_part(part, f"{field}[{index}]") for index, part in enumerate(checked(content))
        ]
    return [content] if content else []


def normalize_part(part: ItemPart, field: str) -> Part:
    match part.type:
        case kind if kind in _TEXTS:
            if part.text is None:
                raise invalid(f"{field}.text", "it is required")
            return part.text
        case "refusal":
            return part.refusal or ""
        case "input_image" | "computer_screenshot":
            return _image(part, field)
        case "input_file":
            text = file_text(File(part.file_data, part.filename))
            what = "a file (an `input_file` that is not inline text)"
            return text or UnreadablePart(what, f"{field}.type")
        case "encrypted_content":
            # OpenAI encrypts messages between agents. Codex forwards the call's argument under this
            # type regardless, so a message that Baton generated is plain text.
            text = part.encrypted_content or ""
            if text.startswith(_CIPHERTEXT):
                return UnreadablePart("text that another server encrypted", field)
            return text
        case str(kind):
            what = _MEDIA.get(kind, f"a part of the type {kind[:50]!r}")
            return UnreadablePart(what, f"{field}.type")
    if part.outcome:
        return _command_result(part, part.outcome)
    raise invalid(f"{field}.type", "it is required")


def _image(part: ItemPart, field: str) -> Part:
    if part.image_url is not None:
        return ImagePart(part.image_url, f"{field}.image_url", low_detail=part.detail == "low")
    if part.file_id is None:
        raise invalid(f"{field}.image_url", "it is required")
    return UnreadablePart("an image that is stored on another server", f"{field}.file_id")


def _command_result(part: ItemPart, outcome: Outcome) -> str:
    ending = "Timed out" if outcome.type == "timeout" else f"Exit code: {outcome.exit_code}"
    lines = part.stdout, part.stderr and f"stderr:\n{part.stderr}", ending
    return "".join(line.removesuffix("\n") + "\n" for line in lines if line)
