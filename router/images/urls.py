"""From an image's URL to the bytes of its file."""

import base64

from router.errors import invalid
from router.request import ImagePart

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def is_remote(part: ImagePart) -> bool:
    return part.url[:8].lower().startswith(("http://", "https://"))


def image_bytes(part: ImagePart) -> bytes:
    """A data URL's media type is ignored: clients often get it wrong, and the bytes tell."""
    if part.fetched is not None:
        return part.fetched
    header, comma, payload = part.url.partition(",")
    if not comma or not header.lstrip().lower().startswith("data:"):
        raise invalid(part.field, "the image's URL should look like `data:image/png;base64,...`")
    digits = payload.encode().translate(_URL_SAFE, b" \t\r\n\f\v").rstrip(b"=")
    if not digits:
        raise invalid(part.field, "the image is empty")
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), validate=True)
    except ValueError:
        raise invalid(part.field, "the image is broken: its data is not valid base64") from None
