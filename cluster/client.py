"""Calls a running cluster."""

import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPException, HTTPResponse
from typing import Any
from urllib.parse import quote

from baton.errors import SetupError
from baton.link import host_port

DEFAULT_URL = "http://127.0.0.1:8000"


class TryAgain(SetupError):
    """The same call may succeed later."""

    def __init__(self, message: str, seconds: float = 2, *, is_full: bool = False) -> None:
        super().__init__(message)
        self.seconds, self.is_full = seconds, is_full


class Denied(SetupError):
    """The key does not allow the call."""


class Client:
    def __init__(self, url: str, key: str | None = None, timeout: float = 60) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._key, self._timeout = (key or "").strip(), timeout
        if not (self._key.isascii() and self._key.isprintable()):
            raise SetupError("The API key has characters that no key has.")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def call(self, path: str, body: Any = None, method: str | None = None, **headers: str) -> Any:
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        try:
            return json.loads(self.fetch(path, data, method, **headers))
        except ValueError:
            raise SetupError(f"What answers at {self._url} is no Baton cluster.") from None

    def fetch(
        self, path: str, data: bytes | None = None, method: str | None = None, **headers: str
    ) -> bytes:
        with self.open(path, data, method, **headers) as reply:
            try:
                return reply.read()
            except (OSError, ValueError, HTTPException) as error:
                raise self._no_answer(error) from None

    @contextmanager
    def open(
        self, path: str, data: bytes | None = None, method: str | None = None, **headers: str
    ) -> Iterator[HTTPResponse]:
        """Gives the reply once its headers have come. Leaving hangs up."""
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        try:
            request = urllib.request.Request(self._url + path, data, named, method=method)
            request.add_header("content-type", "application/json")
            if self._key:
                request.add_unredirected_header("authorization", f"Bearer {self._key}")
            reply = self._opener.open(request, timeout=self._timeout)
        except urllib.error.HTTPError as refusal:
            raise self._explain(refusal) from None
        except (OSError, ValueError, HTTPException) as error:
            raise self._no_answer(error) from None
        with reply:
            yield reply

    def _no_answer(self, error: Exception) -> TryAgain:
        cause = error.reason if isinstance(error, urllib.error.URLError) else error
        text = getattr(cause, "strerror", None) or str(cause)
        reason = text if text.isprintable() else "its reply is not HTTP/1.1"
        return TryAgain(f"No Baton cluster answers at {self._url}: {reason}.")

    def _explain(self, refusal: urllib.error.HTTPError) -> SetupError:
        message = f"No Baton cluster answers at {self._url}: {refusal}."
        with refusal, suppress(OSError, HTTPException, ValueError, LookupError, TypeError):
            message = json.load(refusal)["errors"][0]["message"]
        if refusal.code == 401:
            fault = "is unknown or revoked" if self._key else "is missing"
            return Denied(f"The API key {fault}. Give one with --api-key or BATON_API_KEY.")
        if refusal.code == 403:
            return Denied(message)
        if refusal.code not in (429, 502, 503, 504):
            return SetupError(message)
        wait = refusal.headers.get("retry-after", "")
        return TryAgain(message, int(wait) if wait.isdecimal() else 2, is_full=refusal.code == 429)


def url_for(host: str, port: int) -> str:
    """Where a client on this machine reaches a listener."""
    return "http://" + host_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def account_path(account: str) -> str:
    return f"/client/v4/accounts/{quote(account, safe='')}/ai"


def fetch_status(url: str, key: str | None = None) -> dict[str, Any]:
    return Client(url, key, timeout=5).call("/admin/status")
