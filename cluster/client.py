"""The HTTP client that commands use to call a running cluster."""

import json
import re
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any, NamedTuple
from urllib.parse import quote

import httpx

from baton.errors import SetupError
from baton.link import host_port

DEFAULT_URL = "http://127.0.0.1:8000"

_system_tls = cache(ssl.create_default_context)  # httpx's default ignores the system's CA bundle


class TryAgain(SetupError):
    """The same call may succeed later. `is_full` marks a 429, as opposed to an outage."""

    def __init__(self, message: str, seconds: float = 2, *, status: int | None = None) -> None:
        """`status` is None if nothing answered."""
        super().__init__(message)
        self.seconds, self.status, self.is_full = seconds, status, status == 429


class Denied(SetupError):
    """The API key does not allow the call."""


class Retry(NamedTuple):
    max_tries: int | None = 1
    max_wait: float = 0  # caps the server's Retry-After
    outage_seconds: float = 0  # how long errors other than a 429 are retried
    on_first_wait: Callable[[TryAgain], None] | None = None


class Client:
    def __init__(
        self, url: str, key: str | None = None, timeout: float = 60, retry: Retry | None = None
    ) -> None:
        self._url = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
        self._key, self._timeout, self._retry = (key or "").strip(), timeout, retry or Retry()
        if not (self._key.isascii() and self._key.isprintable()):
            raise SetupError("The API key has invalid characters.")

    def call(self, path: str, body: Any = None, method: str | None = None, **headers: str) -> Any:
        try:
            return self.request(path, body, method, **headers).json()
        except ValueError:
            raise SetupError(f"The server at {self._url} is not a Baton cluster.") from None

    def request(
        self, path: str, body: Any = None, method: str | None = None, **headers: str
    ) -> httpx.Response:
        """Reads the whole response, retrying as the client's `Retry` allows."""
        retry, tries, outage_began = self._retry, 0, time.monotonic()
        while True:
            try:
                with self.stream(path, body, method, **headers) as response:
                    response.read()
                    return response
            except TryAgain as error:
                tries += 1
                if error.is_full:
                    outage_began = time.monotonic()
                elif time.monotonic() - outage_began >= retry.outage_seconds:
                    raise
                if tries == retry.max_tries:
                    raise
                if tries == 1 and retry.on_first_wait:
                    retry.on_first_wait(error)
                time.sleep(min(error.seconds, retry.max_wait))

    @contextmanager
    def stream(
        self, path: str, body: Any = None, method: str | None = None, **headers: str
    ) -> Iterator[httpx.Response]:
        """Sends `body` as JSON unless it is bytes. Leaving the block closes the connection."""
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        headers = {"content-type": "application/json", "accept-encoding": "identity"} | headers
        if self._key:  # httpx drops this header on a redirect to another host
            headers["authorization"] = f"Bearer {self._key}"
        method = method or ("GET" if body is None else "POST")
        try:
            with httpx.stream(
                method,
                self._url + path,
                content=body if body is None or isinstance(body, bytes) else json.dumps(body),
                headers=headers,
                timeout=self._timeout,
                follow_redirects=True,
                verify=_system_tls(),
                trust_env=False,  # ignores proxy variables
            ) as response:
                if response.request.method != method:  # a redirect has made it a GET
                    raise SetupError(f"{self._url} redirects to {response.url}. Use that server.")
                if not response.is_success:
                    raise self._error_for(response)
                yield response
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            reason = re.sub(r"^\[Errno -?\d+\] |\.$", "", str(error))
            raise TryAgain(f"No Baton cluster answers at {self._url}: {reason}.") from None

    def _error_for(self, response: httpx.Response) -> SetupError:
        status = response.status_code
        message = f"No Baton cluster answers at {self._url}: HTTP error {status}."
        with suppress(httpx.HTTPError, ValueError, LookupError, TypeError):
            body = json.loads(response.read())
            message = (body["errors"][0] if "errors" in body else body["error"])["message"]
        if status == 401:
            fault = message.partition(". ")[0].removesuffix(".")  # the rest is about headers
            return Denied(f"{fault}. Give a key with --api-key or BATON_API_KEY.")
        is_final = response.headers.get("x-should-retry") == "false"  # as for a spent budget
        if is_final or status not in (429, 502, 503, 504):
            return Denied(message) if status == 403 else SetupError(message)
        wait = response.headers.get("retry-after", "")
        return TryAgain(message, int(wait) if wait.isdecimal() else 2, status=status)


def url_for(host: str, port: int) -> str:
    """Returns the URL at which a client on this machine reaches a listener."""
    return "http://" + host_port({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)


def account_path(account: str) -> str:
    return f"/client/v4/accounts/{quote(account, safe='')}/ai"


def fetch_status(url: str, key: str | None = None) -> dict[str, Any]:
    return Client(url, key, timeout=5).call("/admin/status")
