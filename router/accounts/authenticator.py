"""Authenticates requests. Keys are cached in memory, so a known key needs no database read."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from typing import Literal

from router.accounts.keys import Key, digest_of, id_of, is_open, keys_since
from router.accounts.quotas import Quotas, account_quotas
from router.errors import Problem, RequestError
from router.request import Caller
from router.settings import Settings
from router.store.database import Database, Unavailable

# Which keys a route takes. "key" is for an account's own work and data, which a read-only key has
# no part in. "monitor" takes admin keys and read-only ones, and "any" takes every key.
Access = Literal["key", "admin", "monitor", "any"]

POLL_SECONDS = 0.4  # so that, with the read, a change is in force within half a second
_TIMEOUT = 3
_ANYONE = Caller(is_admin=True)


class Authenticator:
    def __init__(
        self, database: Database, settings: Settings, on_revoked: Callable[[set[str]], None]
    ) -> None:
        """`on_revoked` gets the ids of all revoked keys, whenever the keys change."""
        self._database, self._settings, self._on_revoked = database, settings, on_revoked
        self._keys: dict[bytes, Key] = {}  # those that are not revoked, by digest
        self._revision: int | None = None
        self.quotas = Quotas(settings)
        self._is_open = False
        self._loading = asyncio.Lock()
        self._loaded_at = 0.0
        self._failure: Unavailable | None = None

    @property
    def has_loaded(self) -> bool:
        """Whether it has ever loaded the keys. Until then, it can admit nobody."""
        return self._revision is not None

    async def is_open(self) -> bool:
        """Whether requests need no key."""
        if not self.has_loaded:
            await self.refresh()
        return self._is_open

    async def watch(self) -> None:
        while True:
            with suppress(Unavailable):
                await self.refresh()
            await asyncio.sleep(POLL_SECONDS)

    async def refresh(self) -> None:
        """Reloads the keys. Concurrent callers share one database read."""
        asked = time.monotonic()
        async with self._loading:
            if self._loaded_at < asked:
                self._loaded_at, self._failure = time.monotonic(), None
                try:
                    await self._load()
                except Unavailable as error:
                    self._failure = error
        if self._failure:
            raise Unavailable(self._failure.reason)

    async def identify(
        self, headers: Mapping[str, str], account: str | None = None, access: Access = "key"
    ) -> Caller:
        """`account` is the one that the request's path names. An open cluster ignores it."""
        caller = await self._find(_secret(headers), access)
        if caller.is_read_only:
            if access not in ("monitor", "any"):
                message = "The key is read-only. It can only GET /metrics, /admin/* and /account."
                raise RequestError(Problem.FORBIDDEN, message)
        elif access in ("admin", "monitor") and not caller.is_admin:
            message = "This route needs an admin key, as `baton keys create --admin` makes."
            raise RequestError(Problem.FORBIDDEN, message)
        if caller.key and account not in (None, caller.account):
            message = f"The key is for the account {caller.account}, which the path must name."
            raise RequestError(Problem.FORBIDDEN, message)
        return caller

    async def _find(self, secret: str, access: Access) -> Caller:
        digest = digest_of(secret)
        # A change's transaction would refuse a first key that this router took for no key.
        needs_key = not self._is_open or access == "admin"
        if digest not in self._keys and (not self.has_loaded or (needs_key and id_of(secret))):
            await self.refresh()
        if key := self._keys.get(digest):
            if key.expires and key.expires <= time.time():
                moment = datetime.fromtimestamp(key.expires, UTC)
                raise RequestError(Problem.NO_KEY, f"The API key expired on {moment:%F at %T} UTC.")
            return Caller(key.account, key.id, key.is_admin, key.is_read_only)
        if self._is_open:
            return _ANYONE
        fault = "is unknown or revoked" if secret else "is missing"
        message = f"The API key {fault}. Send one as `Authorization: Bearer <key>`."
        raise RequestError(Problem.NO_KEY, message)

    async def _load(self) -> None:
        if not (changed := await self._database.read(keys_since, self._revision, seconds=_TIMEOUT)):
            return
        accounts = await self._database.read(account_quotas, seconds=_TIMEOUT)
        self._revision, keys = changed
        self.quotas.load(accounts, {key.id: key.quota for key in keys})
        self._keys = {key.digest: key for key in keys if not key.revoked}
        self._is_open = is_open(self._settings, keys)
        self._on_revoked({key.id for key in keys if key.revoked})


def _secret(headers: Mapping[str, str]) -> str:
    """Anthropic's clients may send both headers, with a placeholder in one."""
    scheme, _, bearer = headers.get("authorization", "").strip().partition(" ")
    offered = [bearer.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "").strip()]
    return next(filter(id_of, offered), offered[0] or offered[1])
