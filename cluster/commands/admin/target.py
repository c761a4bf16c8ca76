"""Runs `router.admin`'s transactions, by asking a cluster or on its database."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar
from urllib.parse import urlencode

import msgspec

from baton.errors import SetupError
from cluster.client import Client, Denied
from cluster.commands.database_choice import FLAGS, DatabaseFlags, choose, config_of_cluster, opened
from cluster.config import Config
from cluster.output.printing import note
from router.accounts.authenticator import POLL_SECONDS
from router.admin import accounts, audit, keys
from router.admin.accounts import AccountDescription, AccountList, QuotaChanges
from router.admin.actors import LocalUser
from router.admin.audit import AuditPage, AuditQuery
from router.admin.keys import CreatedKey, KeyChanges, KeyDescription, KeyList, KeyOrder, RevokedKey
from router.batch import revocation
from router.errors import RequestError
from router.settings import Settings
from router.store.database import Database

_Result = TypeVar("_Result")


class OnDatabase:
    def __init__(self, database: Database, config: Config) -> None:
        self._database, self.title, self._has_file = database, database.title, bool(config.models)
        self._settings = Settings(
            database=database.location, limits=config.limits, account_limits=config.accounts
        )

    def create_key(self, order: KeyOrder) -> CreatedKey:
        return self._change(keys.create_key, order)

    def list_keys(self, account: str | None = None) -> KeyList:
        with self._database.reading() as connection:
            return keys.list_keys(connection, account, time.time())

    def change_key(self, key_id: str, changes: KeyChanges) -> KeyDescription:
        return self._change(keys.change_key, key_id, changes)

    def revoke_key(self, key_id: str) -> RevokedKey:
        revoked = self._change(keys.revoke_key, key_id)
        revocation.revoke(self._database, key_id)  # cancels its batches, as no router may be up
        return revoked

    def list_accounts(self) -> AccountList:
        if not self._has_file:
            note("A cluster file's limits are left out. To see them, give --config or --url.")
        with self._database.reading() as connection:
            return accounts.list_accounts(connection, self._settings, time.time())

    def change_account(self, name: str, changes: QuotaChanges) -> AccountDescription:
        return self._change(accounts.change_account, name, changes, self._settings)

    def read_audit(self, query: AuditQuery) -> AuditPage:
        with self._database.reading() as connection:
            return audit.read_audit(connection, query)

    def _change(self, job: Callable[..., _Result], *arguments: Any) -> _Result:
        with self._database.writing() as connection:
            return job(connection, LocalUser(), *arguments, time.time())


class OverHttp:
    def __init__(self, url: str, key: str | None) -> None:
        self._client, self.title = Client(url, key), f"the cluster at {url}"

    def create_key(self, order: KeyOrder) -> CreatedKey:
        return self._call("POST", "keys", CreatedKey, order)

    def list_keys(self, account: str | None = None) -> KeyList:
        return self._call("GET", f"keys?account={account or ''}", KeyList)

    def change_key(self, key_id: str, changes: KeyChanges) -> KeyDescription:
        return self._call("PATCH", f"keys/{key_id}", KeyDescription, changes)

    def revoke_key(self, key_id: str) -> RevokedKey:
        return self._call("DELETE", f"keys/{key_id}", RevokedKey)

    def list_accounts(self) -> AccountList:
        return self._call("GET", "accounts", AccountList)

    def change_account(self, name: str, changes: QuotaChanges) -> AccountDescription:
        return self._call("PATCH", f"accounts/{name}", AccountDescription, changes)

    def read_audit(self, query: AuditQuery) -> AuditPage:
        given = {name: value for name, value in msgspec.to_builtins(query).items() if value}
        return self._call("GET", f"audit?{urlencode(given)}", AuditPage)

    def _call(self, method: str, path: str, kind: type[_Result], body: Any = None) -> _Result:
        try:
            reply = self._client.call(f"/admin/{path}", msgspec.to_builtins(body), method)
            return msgspec.convert(reply, kind)
        except Denied as error:
            hint = f"Without an admin key, use the database: give the cluster's {FLAGS}."
            raise SetupError(f"{error} {hint}") from None
        except msgspec.ValidationError:
            raise SetupError(f"The reply of {self.title} is not Baton's.") from None


@contextmanager
def reach(
    url: str | None, api_key: str | None, flags: DatabaseFlags, *, may_create: bool = False
) -> Iterator[OnDatabase | OverHttp]:
    is_explicit = url and api_key
    if not (asked := flags.url_to_ask(url)):
        config = choose(flags, os.environ.get("BATON_URL"))
    elif not is_explicit and not _is_operator(asked, api_key) and (own := config_of_cluster(asked)):
        config = own  # a shell that is set up for an ordinary key may still own the database
    else:
        yield OverHttp(asked, api_key)
        return
    try:
        with opened(config, may_create=may_create) as database:
            yield OnDatabase(database, config)
    except RequestError as error:
        raise SetupError(error.message) from None


def _is_operator(url: str, api_key: str | None) -> bool:
    try:
        caller = Client(url, api_key).call("/account")
    except Denied:
        return False
    return bool(caller.get("is_admin") or caller.get("is_read_only"))


def await_routers() -> None:
    """Waits for routers to reload their keys, so a change is in force when the command ends."""
    time.sleep(2 * POLL_SECONDS)
