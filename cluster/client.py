"""Asks a running cluster how it is."""

import json
import urllib.request
from http.client import HTTPException
from typing import Any

from baton.errors import SetupError
from baton.link import host_port


def url_for(host: str, port: int) -> str:
    """Where a client on this machine reaches a listener."""
    return "http://" + host_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def fetch_status(url: str) -> dict[str, Any]:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(f"{url.rstrip('/')}/admin/status", timeout=5) as reply:
            return json.load(reply)
    except (OSError, ValueError, HTTPException) as error:
        raise SetupError(f"No Baton cluster answers at {url}: {error}.") from None
