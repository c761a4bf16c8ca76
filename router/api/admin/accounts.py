"""The routes for keys, accounts and the audit log."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from baton.specs import AccountName
from router.admin import accounts, audit, keys
from router.admin.accounts import AccountDescription, AccountList, QuotaChanges
from router.admin.audit import AuditPage, AuditQuery
from router.admin.keys import CreatedKey, KeyChanges, KeyDescription, KeyList, KeyOrder, RevokedKey
from router.api.admin.changes import actor_of, read_body
from router.api.http.delivery import json_response
from router.api.http.parsing import read_query, refusal
from router.api.openapi.document import Operation
from router.batch.revocation import cancel_doomed
from router.service import Service
from router.store.database import Unavailable

_Result = TypeVar("_Result")


class KeyQuery(Struct):
    account: AccountName | None = None


async def create_key(service: Service, http: HttpRequest) -> Response:
    """Makes a key. Only this reply holds its secret."""
    order = await read_body(service, http, KeyOrder)
    made = await _change(service, http, keys.create_key, order)
    return json_response(made, headers={"cache-control": "no-store"})


async def list_keys(service: Service, http: HttpRequest) -> KeyList:
    """The keys of all accounts or of one, oldest first, with expired and revoked ones."""
    return await _read(service, keys.list_keys, read_query(http, KeyQuery).account)


async def get_key(service: Service, http: HttpRequest) -> KeyDescription:
    """A key's scope, limits and budget."""
    return await _read(service, keys.get_key, http.path_params["key_id"])


async def change_key(service: Service, http: HttpRequest) -> KeyDescription:
    """Changes a key's name, expiry, limits or budget."""
    changes = await read_body(service, http, KeyChanges)
    return await _change(service, http, keys.change_key, http.path_params["key_id"], changes)


async def revoke_key(service: Service, http: HttpRequest) -> RevokedKey:
    """Refuses a key from now on, stops its running requests, and cancels its batches."""
    actor, key_id = actor_of(service, http), http.path_params["key_id"]
    revoked = await service.queue.write(keys.revoke_key, actor, key_id)
    with suppress(Unavailable):  # the key is revoked, so the routers' polls will do the rest
        await service.authenticator.refresh()
        await cancel_doomed(service.queue, key_id)
    return revoked


async def list_accounts(service: Service, http: HttpRequest) -> AccountList:
    """The accounts that have keys, limits or a budget."""
    return await _read(service, accounts.list_accounts, service.settings)


async def get_any_account(service: Service, http: HttpRequest) -> AccountDescription:
    """An account's limits and budget."""
    return await _read(service, accounts.get_account, _account(http), service.settings)


async def change_account(service: Service, http: HttpRequest) -> AccountDescription:
    """Changes an account's limits or budget. It need not have a key yet."""
    name, changes = _account(http), await read_body(service, http, QuotaChanges)
    return await _change(service, http, accounts.change_account, name, changes, service.settings)


async def get_audit(service: Service, http: HttpRequest) -> AuditPage:
    """Admins' changes and who made them, newest first."""
    return await service.database.read(audit.read_audit, read_query(http, AuditQuery))


def _account(http: HttpRequest) -> str:
    try:
        return msgspec.convert(http.path_params["name"], AccountName)
    except msgspec.ValidationError as error:
        raise refusal(error, "name") from None


async def _read(service: Service, job: Callable[..., _Result], *arguments: Any) -> _Result:
    with suppress(Unavailable):  # a database on a full disk can still be read
        await service.ledger.flush()
    return await service.database.read(job, *arguments, time.time())


async def _change(
    service: Service, http: HttpRequest, job: Callable[..., _Result], *arguments: Any
) -> _Result:
    """Puts the change in force on this router before it returns."""
    result = await service.database.write(job, actor_of(service, http), *arguments, time.time())
    with suppress(Unavailable):  # it has committed, and a new key's secret must not be lost
        await service.authenticator.refresh()
    return result


OPERATIONS = [
    Operation("/admin/keys", create_key, CreatedKey, KeyOrder),
    Operation("/admin/keys", list_keys, KeyList, query=KeyQuery),
    Operation("/admin/keys/{key_id}", get_key, KeyDescription),
    Operation("/admin/keys/{key_id}", change_key, KeyDescription, KeyChanges, method="PATCH"),
    Operation("/admin/keys/{key_id}", revoke_key, RevokedKey, method="DELETE"),
    Operation("/admin/accounts", list_accounts, AccountList),
    Operation("/admin/accounts/{name}", get_any_account, AccountDescription),
    Operation(
        "/admin/accounts/{name}", change_account, AccountDescription, QuotaChanges, method="PATCH"
    ),
    Operation("/admin/audit", get_audit, AuditPage, query=AuditQuery),
]
