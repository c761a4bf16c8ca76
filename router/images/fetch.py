"""Downloads a request's images, from the hosts that the operator listed and no others."""

import asyncio

import aiohttp
from yarl import URL

from router.errors import RequestError, invalid
from router.images.urls import is_remote
from router.request import ImagePart

FETCH_SECONDS = 20.0  # for all of a request's images, as is the next
MAX_FETCHED_BYTES = 32 << 20
_MAX_REDIRECTS, _MAX_CONNECTIONS = 5, 8
_MAX_URL_CHARACTERS = 8192
_REDIRECTS = (301, 302, 303, 307, 308)


async def fetch_images(parts: list[ImagePart], hosts: list[str]) -> int:
    """Sets `fetched` on the parts that have an http(s) URL, and returns the bytes taken."""
    downloads = _Downloads(hosts)
    wanted = [(part, downloads.allowed(part, part.url)) for part in parts if is_remote(part)]
    if wanted:
        await downloads.run(wanted)
    return downloads.size


class _Downloads:
    def __init__(self, hosts: list[str]) -> None:
        self._hosts = {host.lower() for host in hosts}
        self.size = 0

    def allowed(self, part: ImagePart, link: str, base: URL | None = None) -> URL:
        """The URL object that is checked is the one that is requested, so no parser differs."""
        if len(link) > _MAX_URL_CHARACTERS:
            raise invalid(part.field, f"the image's URL is over {_MAX_URL_CHARACTERS} characters")
        try:
            url = base.join(URL(link)) if base else URL(link)
            host = (url.host_subcomponent or "").lower()
            names = {f"{host}:{url.port}", *([host] if url.is_default_port() else [])}
        except (ValueError, IndexError):
            raise invalid(part.field, "the image's URL is malformed") from None
        if url.scheme not in ("http", "https") or not names & self._hosts:
            subject = "the image's URL redirects to" if base else "the image is at"
            raise invalid(
                part.field,
                f"{subject} a host that is not in this model's `image_hosts` setting "
                f"({url.host_port_subcomponent or url.scheme:.200}); send it as a data URL",
            )
        return url

    async def run(self, wanted: list[tuple[ImagePart, URL]]) -> None:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=_MAX_CONNECTIONS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"accept-encoding": "identity"},
            auto_decompress=False,
            trust_env=False,
        ) as session:
            try:
                async with asyncio.TaskGroup() as tasks:
                    for part, url in wanted:
                        tasks.create_task(self._fetch(session, part, url))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None

    async def _fetch(self, session: aiohttp.ClientSession, part: ImagePart, url: URL) -> None:
        try:
            async with asyncio.timeout(FETCH_SECONDS):
                part.fetched = await self._follow(session, part, url)
        except TimeoutError:
            raise _failed(part, f"it took over {FETCH_SECONDS:g} s") from None
        except (aiohttp.ClientError, OSError, ValueError) as error:
            raise _failed(part, type(error).__name__) from None

    async def _follow(self, session: aiohttp.ClientSession, part: ImagePart, url: URL) -> bytes:
        for _ in range(_MAX_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await self._read(response, part)
                if response.status not in _REDIRECTS or "location" not in response.headers:
                    raise _failed(part, f"its host answered {response.status}")
                url = self.allowed(part, response.headers["location"], url)
        raise _failed(part, f"it was redirected more than {_MAX_REDIRECTS} times")

    async def _read(self, response: aiohttp.ClientResponse, part: ImagePart) -> bytes:
        data = bytearray()
        async for chunk in response.content.iter_any():
            data += chunk
            self.size += len(chunk)
            if self.size > MAX_FETCHED_BYTES:
                raise _failed(part, f"a request may fetch {MAX_FETCHED_BYTES >> 20} MiB in all")
        return bytes(data)


def _failed(part: ImagePart, reason: str) -> RequestError:
    return invalid(part.field, f"the image could not be fetched: {reason}")
