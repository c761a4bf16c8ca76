"""Serves the console's static files. They hold no data, so they need no key."""

from collections.abc import Awaitable, Callable
from hashlib import sha256
from pathlib import Path

from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).parents[1] / "console"
# `mimetypes` depends on the machine's tables, and a browser refuses a module of the wrong type.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Trusted types make the browser refuse to parse any string as markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # so that an upgrade never mixes old and new modules
}


def console_routes() -> list[Route]:
    """Returns a route for the page at `/`, and one under `/console/` for each file it loads."""
    files = sorted(file for file in _FOLDER.rglob("*") if file.suffix in _TYPES)
    return [Route(_path(file), _endpoint(file), include_in_schema=False) for file in files]


def _path(file: Path) -> str:
    name = file.relative_to(_FOLDER).as_posix()
    return "/" if name == "index.html" else f"/console/{name}"


def _endpoint(file: Path) -> Callable[[HttpRequest], Awaitable[Response]]:
    content = file.read_bytes()
    tag = f'"{sha256(content).hexdigest()[:16]}"'
    headers = _HEADERS | {"etag": tag}

    async def send(http: HttpRequest) -> Response:
        if tag in http.headers.get("if-none-match", ""):
            return Response(status_code=304, headers=headers)
        return Response(content, headers=headers, media_type=_TYPES[file.suffix])

    return send
