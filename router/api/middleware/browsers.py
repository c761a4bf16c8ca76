"""Decides which web pages may use the cluster.

A page on any site can make its visitor's browser POST to a private address, and can read the
replies too if it points its own host name at that address (DNS rebinding). A key defeats both, so
only a cluster without keys checks `Origin` and `Host`.
"""

import re
import socket
from contextlib import suppress
from fnmatch import fnmatchcase, translate
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware

from router.api.middleware.rate_limits import RATE_LIMIT_HEADERS
from router.errors import Problem, RequestError
from router.settings import Settings

# No public name server answers for these.
_LOCAL_HOSTS = ("localhost", "*.localhost", "host.docker.internal", "host.containers.internal")
_REPLY_HEADERS = [
    "retry-after",
    "x-request-id",
    "x-baton-decode",
    "x-baton-prefill",
    "x-baton-unenforced",
    "x-should-retry",
    *RATE_LIMIT_HEADERS,
]


class BrowserPolicy:
    def __init__(self, settings: Settings) -> None:
        hosts = (*_LOCAL_HOSTS, socket.gethostname(), *settings.allowed_hosts)
        self._hosts = [_name(host) for host in hosts]
        origins = (translate(origin.lower().rstrip("/")) for origin in settings.cors_origins)
        self._origins = re.compile("|".join(origins) or "(?!)")
        self._has_origins = bool(settings.cors_origins)

    def refusal(self, headers: Headers) -> RequestError | None:
        """Returns what a cluster without keys answers to a foreign request."""
        host, origin = headers.get("host", "").lower(), headers.get("origin")
        if host and not self._is_own(_name(host)):
            complaint, setting = f"the host name {_name(host)[:200]!r}", "allowed_hosts"
        elif origin and origin.partition("://")[2] != host and not self._origins.fullmatch(origin):
            complaint, setting = f"web pages from {origin[:200]!r}", "cors_origins"
        else:
            return None
        message = f"A cluster without keys refuses {complaint}. Add it to `listen.{setting}`."
        return RequestError(Problem.FORBIDDEN, message)

    def cors(self) -> list[Middleware]:
        """Lets the pages of `cors_origins` read replies, whether or not the cluster has keys."""
        middleware = Middleware(
            CORSMiddleware,
            allow_origin_regex=self._origins.pattern,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=_REPLY_HEADERS,
        )
        return [middleware] if self._has_origins else []

    def _is_own(self, name: str) -> bool:
        with suppress(ValueError):
            return bool(ip_address(name))  # an address cannot be rebound
        return any(fnmatchcase(name, pattern) for pattern in self._hosts)


def _name(host: str) -> str:
    """Drops the port, an IPv6 address's brackets and a final dot."""
    return re.sub(r":\d*$", "", host.lower()).strip("[]").rstrip(".")
