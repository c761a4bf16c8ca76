"""Authenticates requests. Keys are cached in memory, so a known key needs no database read."""

import asyncio
import time
from collections.abc import Callable, Mapping
from contextlib import suppress

from router.accounts.keys import digest_of, id_of, keys_since
from router.accounts.quotas import Quotas, account_quotas
from router.errors import Problem, RequestError
from router.request import Caller
from router.settings import Settings
from router.store.database import Database, Unavailable

POLL_SECONDS = 0.5
_TIMEOUT = 3
_ANYONE = Caller(is_admin=True)


class Authenticator:
    def __init__(
        self, database: Database, settings: Settings, on_revoked: Callable[[set[str]], None]
    ) -> None:
        """`on_revoked` gets the ids of all revoked keys, whenever the keys change."""
        self._database, self._settings, self._on_revoked = database, settings, on_revoked
        self._callers: dict[bytes, Caller] = {}  # by their key's digest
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
        self, headers: Mapping[str, str], account: str | None = None, *, admin: bool = False
    ) -> Caller:
        """`account` is the one that the request's path names. An open cluster ignores it."""
        caller = await self._find(_secret(headers))
        if admin and not caller.is_admin:
            message = "This route needs an admin key, as `baton keys create --admin` makes."
            raise RequestError(Problem.FORBIDDEN, message)
        if caller.key and account not in (None, caller.account):
            message = f"The key is for the account {caller.account}, which the path must name."
            raise RequestError(Problem.FORBIDDEN, message)
        return caller

    async def _find(self, secret: str) -> Caller:
        digest = digest_of(secret)
        may_be_new = not self.has_loaded or (id_of(secret) and not self._is_open)
        if digest not in self._callers and may_be_new:
            await self.refresh()
        if caller := self._callers.get(digest, _ANYONE if self._is_open else None):
            return caller
        fault = "is unknown or revoked" if secret else "is missing"
        message = f"The API key {fault}. Send one as `Authorization: Bearer <key>`."
        raise RequestError(Problem.NO_KEY, message)

    async def _load(self) -> None:
        if not (changed := await self._database.read(keys_since, self._revision, seconds=_TIMEOUT)):
            return
        accounts = await self._database.read(account_quotas, seconds=_TIMEOUT)
        (self._revision, keys), settings = changed, self._settings
        self.quotas.load(accounts, {key.id: key.quota for key in keys})
        active = {k.digest: Caller(k.account, k.id, k.is_admin) for k in keys if not k.revoked}
        self._callers = active
        # Revoking a leaked key must not open the cluster, unless its operator has asked for that.
        self._is_open = not active if settings.is_open else settings.is_loopback and not keys
        self._on_revoked({key.id for key in keys if key.revoked})


def _secret(headers: Mapping[str, str]) -> str:
    """Anthropic's clients may send both headers, with a placeholder in one."""
    scheme, _, bearer = headers.get("authorization", "").strip().partition(" ")
    offered = [bearer.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "").strip()]
    return next(filter(id_of, offered), offered[0] or offered[1])
