"""`baton keys`."""

import re
import time
from typing import Annotated, Any

import typer
from msgspec import UNSET, UnsetType
from msgspec.structs import asdict
from typer import Argument, Option

from baton.errors import SetupError
from cluster.commands.admin.quotas import (
    Dollars,
    Requests,
    Tokens,
    budget_cell,
    read_quota,
    require_change,
)
from cluster.commands.admin.target import await_routers, reach
from cluster.commands.database_choice import DatabaseFlags
from cluster.commands.options import (
    ApiKey,
    AsJson,
    AskedUrl,
    ClusterFile,
    Location,
    StateDir,
    check_account,
)
from cluster.output.printing import note, show_json, show_table
from router.accounts.keys import ID_PATTERN, id_of
from router.admin.keys import KeyChanges, KeyDescription, KeyOrder

app = typer.Typer(
    name="keys", help="Create, list, change and revoke API keys.", no_args_is_help=True
)

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 7 * 86_400, "y": 365 * 86_400}
_TITLES = (
    *("id", "account", "scope", "status", "name", "created", "expires"),
    *("spent of budget, USD", "requests/min", "tokens/min"),
)
_NO_ADMIN = "There is no admin key. `baton keys create --admin` on the database makes one."

_Key = Annotated[str, Argument(help="The key's id, or the key itself.")]
_Name = Annotated[str | None, Option(help="A label, such as the key's owner.")]
_Expires = Annotated[
    str | None,
    Option(metavar="WHEN", help="Such as 30d, 12h, 2030-01-31, 2030-01-31T18:00:00Z or never."),
]


@app.command()
def create(
    account: Annotated[str, Argument(help="Created with its first key.")] = "default",
    admin: Annotated[bool, Option("--admin", help="Also allow the /admin routes.")] = False,
    read_only: Annotated[
        bool, Option("--read-only", help="Allow only reading /metrics and /admin, of all accounts.")
    ] = False,
    name: _Name = None,
    expires: _Expires = None,
    requests: Requests = None,
    tokens: Tokens = None,
    budget: Dollars = None,
    as_json: AsJson = False,
    url: AskedUrl = None,
    api_key: ApiKey = None,
    config: ClusterFile = None,
    state_dir: StateDir = None,
    database: Location = None,
) -> None:
    """Make a key, and print it. It cannot be shown again."""
    check_account(account)
    quota, expiry = read_quota(requests, tokens, budget), _expiry(expires)
    order = KeyOrder(
        account=account, admin=admin, read_only=read_only, name=name, expires_at=expiry, **quota
    )
    with reach(url, api_key, DatabaseFlags(config, state_dir, database), may_create=True) as target:
        is_first = all(key.revoked_at for key in target.list_keys().keys)
        made = target.create_key(order)
    if as_json:
        show_json(_as_json(made))
    else:
        print(made.key, flush=True)
    note(f"Key {made.id} of the account {account} is in {target.title}.")
    if made.expires_at:
        note(f"It expires at {_time(made.expires_at)}.")
    if is_first:
        await_routers()
        note("Any cluster that uses this database now needs a key for every request.")
        if not made.admin:
            note(_NO_ADMIN)


@app.command("list")
def list_(
    account: Annotated[str | None, Argument(help="List only this account's keys.")] = None,
    as_json: AsJson = False,
    url: AskedUrl = None,
    api_key: ApiKey = None,
    config: ClusterFile = None,
    state_dir: StateDir = None,
    database: Location = None,
) -> None:
    """List the keys, expired and revoked ones too."""
    if account is not None:
        check_account(account)
    with reach(url, api_key, DatabaseFlags(config, state_dir, database)) as target:
        keys = target.list_keys(account).keys
    return show_json(list(map(_as_json, keys))) if as_json else _show(keys)


@app.command()
def change(
    key: _Key,
    name: _Name = None,
    expires: _Expires = None,
    requests: Requests = None,
    tokens: Tokens = None,
    budget: Dollars = None,
    as_json: AsJson = False,
    url: AskedUrl = None,
    api_key: ApiKey = None,
    config: ClusterFile = None,
    state_dir: StateDir = None,
    database: Location = None,
) -> None:
    """Change a key's name, expiry, limits or budget."""
    key_id, quota = _id(key), read_quota(requests, tokens, budget)
    changes = KeyChanges(name=UNSET if name is None else name, expires_at=_expiry(expires), **quota)
    require_change(changes)
    with reach(url, api_key, DatabaseFlags(config, state_dir, database)) as target:
        changed = target.change_key(key_id, changes)
    await_routers()
    return show_json(_as_json(changed)) if as_json else _show([changed])


@app.command()
def revoke(
    key: _Key,
    url: AskedUrl = None,
    api_key: ApiKey = None,
    config: ClusterFile = None,
    state_dir: StateDir = None,
    database: Location = None,
) -> None:
    """Refuse a key from now on, stop its running requests, and cancel its batches."""
    key_id = _id(key)
    with reach(url, api_key, DatabaseFlags(config, state_dir, database)) as target:
        # Listed first, since the caller may be revoking its own key.
        left = [k for k in target.list_keys().keys if k.id != key_id and not k.revoked_at]
        revoked = target.revoke_key(key_id)
    await_routers()
    note(f"Key {key_id} of the account {revoked.account} is revoked.")
    if revoked.cancelled_batches:
        note(f"Its unfinished batches are cancelled: {revoked.cancelled_batches:,}.")
    if not left:
        note("No key is left. Its clusters refuse every request, unless started with --open.")
    elif revoked.admin and not any(k.admin and k.status == "active" for k in left):
        note(_NO_ADMIN)


def _id(text: str) -> str:
    """Only an id goes into a URL, since proxies log those."""
    if not ID_PATTERN.fullmatch(key_id := id_of(text.strip()) or text.strip()):
        raise SetupError("There is no such key. `baton keys list` gives the keys' ids.")
    return key_id


def _expiry(text: str | None) -> str | float | UnsetType | None:
    if text is None:
        return UNSET
    if found := re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdwy])", text):
        return round(time.time() + float(found[1]) * _UNIT_SECONDS[found[2]], 3)
    return None if text == "never" else text


def _scope(key: KeyDescription) -> str:
    return "read-only" if key.read_only else "admin" if key.admin else "account"


def _time(timestamp: str | None) -> str:
    return re.sub(r"\.\d+", "", timestamp or "")


def _as_json(key: KeyDescription) -> dict[str, Any]:
    return asdict(key) | {"scope": _scope(key)}


def _show(keys: list[KeyDescription]) -> None:
    rows = (
        [
            *(key.id, key.account, _scope(key), key.status, key.name),
            *(_time(key.created_at), _time(key.expires_at), budget_cell(key.budget)),
            *(key.requests_per_minute or "", key.tokens_per_minute or ""),
        ]
        for key in keys
    )
    show_table(_TITLES, rows, _TITLES.index("requests/min"))
