"""HAProxy's error replies for when no router is up, such as during a start.

By default it gives a 404 until Serve has a route, and then a plain-text 500. Clients retry a 503,
and parse a JSON body. This file edits Serve's template, which is one reason that Ray is pinned.
"""

import json

_NO_ROUTER = "The cluster is starting, or its router is being replaced."
_ROUTER_LOST = "The router stopped while it was answering."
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


def with_error_replies(template: str) -> str:
    """Adds Baton's replies to Serve's template of the HAProxy configuration."""
    unavailable = _error(503, _NO_ROUTER)
    page = f"status 503 content-type text/html string '{_PAGE}'"
    name = "{{ backend.name or 'unknown' }}"
    route = f"use_backend {name} if is_{name}"
    changes = {
        "errorfile 502 {{ config.error_file_path }}": f"http-error {_error(502, _ROUTER_LOST)}",
        "errorfile 503 {{ config.error_file_path }}": f"http-error {unavailable}",
        # While no router is up, requests fall through to the default backend.
        f"{route}\n": f"{route} {{ nbsrv({name}) gt 0 }}\n",
        # Serve's own 404 follows these two rules, and is never reached.
        "\nbackend default_backend\n": (
            "\nbackend default_backend\n"
            f"    http-request return {page} if {{ path / }}\n"
            f"    http-request return {unavailable}\n"
        ),
    }
    for old, new in changes.items():
        template = template.replace(old, new)
    return template


def _error(status: int, message: str) -> str:
    """The body has the keys of both OpenAI and Workers AI, as a router's errors have."""
    body = {
        "error": {"message": message, "type": "server_error", "param": None, "code": "no_router"},
        "errors": [{"code": 5001, "message": message}],
        "success": False,
        "result": {},
        "messages": [],
    }
    reply = f"status {status} content-type application/json string '{json.dumps(body)}'"
    # A keep-alive connection would stay with the old HAProxy after a reload, and get more errors.
    return f"{reply} hdr retry-after {_RETRY_SECONDS} hdr connection close"
