"""Authenticates requests. Keys are cached in memory, so a known key needs no database read."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import suppress

from router.accounts.keys import digest_of, id_of, keys_since
from router.errors import Problem, RequestError
from router.request import Caller
from router.settings import Settings
from router.store.database import Database, Unavailable

POLL_SECONDS = 0.5
_TIMEOUT = 3
_ANYONE = Caller(is_admin=True)


class Authenticator:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database, self._settings = database, settings
        self._callers = {settings.launcher_key: _ANYONE}  # by their key's digest
        self._revision: int | None = None
        self._is_open = False
        self._loading = asyncio.Lock()
        self._loaded_at = 0.0
        self._failure: Unavailable | None = None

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
        may_be_new = self._revision is None or (id_of(secret) and not self._is_open)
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
        (self._revision, keys), settings = changed, self._settings
        active = {k.digest: Caller(k.account, k.id, k.is_admin) for k in keys if not k.revoked}
        self._callers = active | {settings.launcher_key: _ANYONE}
        # Revoking a leaked key must not open the cluster, unless its operator has asked for that.
        self._is_open = not active if settings.is_open else settings.is_loopback and not keys


def _secret(headers: Mapping[str, str]) -> str:
    """Anthropic's clients may send both headers, with a placeholder in one."""
    scheme, _, bearer = headers.get("authorization", "").strip().partition(" ")
    offered = [bearer.strip() * (scheme.lower() == "bearer"), headers.get("x-api-key", "").strip()]
    return next(filter(id_of, offered), offered[0] or offered[1])
