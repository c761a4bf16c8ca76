"""Gets images' bytes from data URLs, or downloads them from the operator's `image_hosts` only."""

import asyncio
import base64
import weakref
from itertools import takewhile

import aiohttp
from yarl import URL

from router.errors import Problem, RequestError, busy, invalid
from router.images.attachments import Attachments
from router.request import Chat, ImagePart
from router.thread_pool.checkpoints import checked

FETCH_SECONDS = 20.0  # this limit and the next cover all of a request's images together
MAX_FETCHED_BYTES = 32 << 20
# For all the requests that are fetching or wait to be preprocessed, and for those of one account.
_MAX_HELD_BYTES, _MAX_ACCOUNT_BYTES = 192 << 20, 128 << 20
UNFETCHED = "it could not be fetched"
_MAX_REDIRECTS, _MAX_CONNECTIONS = 5, 8
_MAX_URL_CHARACTERS = 8192
_REDIRECTS = (301, 302, 303, 307, 308)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_DECODED_CHARACTERS = 1 << 18  # at a time, since decoding holds the GIL

_open: dict[int, "_Downloads"] = {}  # by `id(chat)`


def is_remote(part: ImagePart) -> bool:
    return part.url[:8].lower().startswith(("http://", "https://"))


def image_bytes(part: ImagePart) -> bytes:
    """Ignores a data URL's media type, which clients often get wrong. The bytes show the format."""
    if part.fetched is not None:
        return part.fetched
    url, start = part.url, part.url.find(",") + 1
    if not start or url[:start].lstrip()[:5].lower() != "data:":
        raise invalid(part.field, "the image's URL should look like `data:image/png;base64,...`")
    try:
        data = _from_base64(url, start)
    except ValueError:
        raise invalid(part.field, "the image is broken: its data is not valid base64") from None
    if not data:
        raise invalid(part.field, "the image is empty")
    return data


def _from_base64(text: str, start: int) -> bytes:
    pieces, rest, is_padded = [], b"", False
    for at in checked(range(start, len(text), _DECODED_CHARACTERS)):
        given = text[at : at + _DECODED_CHARACTERS].encode().translate(_URL_SAFE, b" \t\r\n\f\v")
        digits = given.rstrip(b"=")
        if b"=" in digits or (is_padded and digits):
            raise ValueError
        is_padded, rest = is_padded or digits != given, rest + digits
        whole = len(rest) - len(rest) % 4
        pieces.append(base64.b64decode(rest[:whole], validate=True))
        rest = rest[whole:]
    return b"".join([*pieces, base64.b64decode(rest + b"=" * (-len(rest) % 4), validate=True)])


def drop_fetched(chat: Chat) -> None:
    """Frees the files that `fetch_images` got."""
    if downloads := _open.pop(id(chat), None):
        for part in downloads.parts:
            part.fetched = None


async def fetch_images(chat: Chat, attachments: Attachments, hosts: list[str], account: str) -> int:
    """Sets `fetched` on the images that have an http(s) URL, and returns their total size."""
    downloads, wanted = _Downloads(hosts, account), []
    newest_first = (part for parts in attachments.images_by_message()[::-1] for part in parts)
    for part in filter(is_remote, newest_first):
        try:
            wanted.append((part, downloads.allowed(part, part.url)))
        except RequestError as error:
            attachments.leave_out(part, UNFETCHED, error)
    if wanted:
        _open[id(chat)] = downloads
        weakref.finalize(chat, _open.pop, id(chat), None)  # if it is never preprocessed
        try:
            await downloads.run(wanted, attachments)
        except BaseException:
            drop_fetched(chat)
            raise
    return sum(len(part.fetched or b"") for part, _ in wanted)


class _Downloads:
    """The byte limit is shared out in a fixed order, so timing does not decide which images fit."""

    def __init__(self, hosts: list[str], account: str = "") -> None:
        self.account, self.size = account, 0
        self.parts: list[ImagePart] = []
        self._hosts = {host.lower() for host in hosts}
        self._sizes: dict[int, int] = {}  # bytes so far by `id(part)`, in that order

    def allowed(self, part: ImagePart, link: str, base: URL | None = None) -> URL:
        """Returns the checked URL object, which is requested as is, so no two parsers disagree."""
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

    async def run(self, wanted: list[tuple[ImagePart, URL]], attachments: Attachments) -> None:
        self.parts = [part for part, _ in wanted]
        self._sizes = {id(part): 0 for part in self.parts}

        async def fetch(part: ImagePart, url: URL) -> None:
            try:
                await self._fetch(session, part, url)
            except RequestError as error:
                if error.problem is Problem.BUSY:  # no note, as the next try may fetch it
                    raise
                self.size -= self._sizes[id(part)]
                attachments.leave_out(part, UNFETCHED, error)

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
                        tasks.create_task(fetch(part, url))
            except ExceptionGroup as errors:
                raise errors.exceptions[0] from None
        for part, _ in wanted:
            if not self._fits(part):  # it finished before the images ahead of it used up the limit
                part.fetched = None
                attachments.leave_out(part, UNFETCHED, _too_large(part))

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
            self._sizes[id(part)] = len(data)
            self.size += len(chunk)
            if not self._fits(part):
                raise _too_large(part)
            self._check_room()
        return bytes(data)

    def _check_room(self) -> None:
        every = list(_open.values())
        own = sum(each.size for each in every if each.account == self.account)
        if own > _MAX_ACCOUNT_BYTES or sum(each.size for each in every) > _MAX_HELD_BYTES:
            raise busy()

    def _fits(self, part: ImagePart) -> bool:
        ahead = takewhile(lambda key: key != id(part), self._sizes)
        return sum(self._sizes[key] for key in (*ahead, id(part))) <= MAX_FETCHED_BYTES


def _too_large(part: ImagePart) -> RequestError:
    return _failed(part, f"a request may fetch {MAX_FETCHED_BYTES >> 20} MiB in all")


def _failed(part: ImagePart, reason: str) -> RequestError:
    return invalid(part.field, f"the image could not be fetched: {reason}")
