"""The error replies of HAProxy, and of the server that Serve puts around a router.

By default they are HTML or plain text, and a cluster with no router gives a 404 or a 500. Clients
retry a 503, and parse a JSON body.
"""

import json

from cluster.hooks.templates import BACKEND, edit

_NO_ROUTER = "The cluster is starting, or its router is being replaced."
_RETRY_SECONDS = 2
_PAGE = (
    '<!doctype html><html lang="en"><title>Baton</title>'
    '<meta name="viewport" content="width=device-width"><meta name="color-scheme" '
    'content="light dark"><body style="font: 15px system-ui; margin: 30vh 1em; text-align: center">'
    f"<h2>Baton is not ready yet</h2><p>{_NO_ROUTER} The console opens here when it can."
    # A `Refresh` header would do nothing at an address with a fragment, such as /#cluster.
    '<script>setInterval(() => fetch("").then((r) => r.ok && location.reload(), () => {}), 2000)'
    "</script>"
)

# For each status that HAProxy may give: the codes of Workers AI and OpenAI, and the message.
_ERRORS = {
    400: (5006, "invalid_http", "The request is not valid HTTP."),
    408: (3007, "request_timeout", "The request came too slowly."),
    414: (3006, "request_too_large", "The URL is over 15 KB."),
    431: (3006, "request_too_large", "The URL and headers are over 15 KB."),
    500: (5001, "execution_failed", "The proxy could not pass on the request or its reply."),
    501: (5006, "invalid_http", "The request uses a part of HTTP that is not supported."),
    502: (5001, "no_router", "The router stopped while it was answering."),
    503: (5001, "no_router", _NO_ROUTER),
    504: (5001, "no_router", "The router did not answer in time."),
}
_FROM_HAPROXY, _FROM_SERVE = (400, 408, 500, 501, 502, 503, 504), (400, 500, 503)


def error_body(status: int, error: tuple[int, str, str] | None = None) -> str:
    """It has the keys of both OpenAI and Workers AI, as a router's errors have."""
    number, code, message = error or _ERRORS[status]
    kind = "server_error" if status >= 500 else "invalid_request_error"
    kind = "rate_limit_error" if status == 429 else kind
    body = {
        "error": {"message": message, "type": kind, "param": None, "code": code},
        "errors": [{"code": number, "message": message}],
        "success": False,
        "result": {},
        "messages": [],
    }
    return json.dumps(body)


def _reply(status: int, error: tuple[int, str, str] | None = None) -> str:
    reply = f"status {status} content-type application/json string '{error_body(status, error)}'"
    retry = f" hdr retry-after {_RETRY_SECONDS}" if status == 429 or status > 501 else ""
    # A keep-alive connection would stay with the old HAProxy after a reload, and get more errors.
    return f"{reply}{retry} hdr connection close"


BUSY = _reply(503, (3040, "capacity_exceeded", "The cluster has too many open connections."))
FLOODED = _reply(503, (3040, "capacity_exceeded", "Too many requests have no valid key."))
TOO_FAST = _reply(429, (3040, "capacity_exceeded", "The requests with this key come too fast."))


def with_error_replies(template: str) -> str:
    """Adds Baton's replies to Serve's template of the HAProxy configuration."""
    replies = {status: _reply(status) for status in _FROM_HAPROXY}
    errors = [f"http-error {reply}" for reply in replies.values()]
    page = f"status 503 content-type text/html string '{_PAGE}'"
    route = f"use_backend {BACKEND} if is_{BACKEND}"
    is_text = "{ res.hdr(content-type) -m beg text/plain }"
    frontend = [
        "\nfrontend http_frontend",
        *(f"http-response return {replies[n]} if {{ status {n} }} {is_text}" for n in _FROM_SERVE),
    ]
    files = (f"errorfile {status} {{{{ config.error_file_path }}}}" for status in (502, 503, 504))
    changes = {
        "\n    ".join(files): "\n    ".join(errors),
        frontend[0]: "\n    ".join(frontend),
        # While no router is up, requests fall through to the default backend.
        f"{route}\n": f"{route} {{ nbsrv({BACKEND}) gt 0 }}\n",
        # Serve's own 404 follows these two rules, and is never reached.
        "\nbackend default_backend\n": (
            "\nbackend default_backend\n"
            f"    http-request return {page} if {{ path / }}\n"
            f"    http-request return {replies[503]}\n"
        ),
    }
    return edit(template, changes)
