"""Who makes a change: a router's caller, or a user who has the database itself."""

import platform
from dataclasses import dataclass
from typing import Protocol

import psutil
from sqlalchemy import Connection

from router.accounts.keys import find_key, is_open, list_keys, lock_keys
from router.errors import Problem, RequestError
from router.request import Caller
from router.settings import Settings


class Actor(Protocol):
    def admit(self, connection: Connection, now: float) -> str:
        """Returns the actor's name for the audit log, and holds off other changes until the commit.

        A transaction that also locks the queue must do that first.
        """


class LocalUser:
    def admit(self, connection: Connection, now: float) -> str:
        lock_keys(connection)
        return f"user {psutil.Process().username()} on {platform.node()}"


@dataclass(frozen=True)
class RemoteAdmin:
    """A router's copy of the keys may be stale, so the caller is checked again under the lock."""

    caller: Caller
    settings: Settings

    def admit(self, connection: Connection, now: float) -> str:
        lock_keys(connection)
        if not self.caller.key:
            if not is_open(self.settings, list_keys(connection)):
                raise RequestError(Problem.NO_KEY, "The API key is missing. One is now needed.")
            return "anonymous"
        key = find_key(connection, self.caller.key)
        if not key or key.status(now) != "active":
            raise RequestError(Problem.NO_KEY, "The API key is revoked or has expired.")
        return f"key {key.id} ({key.name})" if key.name else f"key {key.id}"
