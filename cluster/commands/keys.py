"""`baton keys`. It works on the database itself, so a cluster need not be running."""

import time
from typing import Annotated, Any

import msgspec
import typer
from typer import Argument, Option

from baton.errors import SetupError
from baton.specs import AccountName
from cluster.commands.database_choice import DatabaseFlags, opened
from cluster.commands.options import AsJson, ClusterFile, Location, StateDir
from cluster.output.printing import note, show_json, show_table
from router.accounts.authenticator import POLL_SECONDS
from router.accounts.keys import Key, create_key, id_of, list_keys
from router.batch import revocation
from router.batch.outbox import timestamp

app = typer.Typer(name="keys", help="Create, list and revoke API keys.", no_args_is_help=True)

_NAME_CHARACTERS = 200
_Url = Annotated[
    str | None, Option(help="A running cluster, whose database this must be.", envvar="BATON_URL")
]


@app.command()
def create(
    account: Annotated[str, Argument(help="Created with its first key.")] = "default",
    admin: Annotated[bool, Option("--admin", help="Also allow the /admin routes.")] = False,
    name: Annotated[str, Option(help="A label, such as the key's owner.")] = "",
    config: ClusterFile = None,
    state_dir: StateDir = None,
    database: Location = None,
    url: _Url = None,
) -> None:
    """Make a key, and print it. It cannot be shown again."""
    check_account(account)
    if len(name) > _NAME_CHARACTERS or not name.isprintable():
        raise SetupError(f"--name should be one line of up to {_NAME_CHARACTERS} characters.")
    flags = DatabaseFlags(config, state_dir, database)
    with opened(flags, url, may_create=True) as own, own.writing() as connection:
        is_first = all(key.revoked for key in list_keys(connection))
        secret = create_key(connection, account, time.time(), name, admin)
    print(secret, flush=True)
    note(f"Key {id_of(secret)} of the account {account} is in {own.title}.")
    if is_first:
        _await_routers()
        note("Any cluster that uses this database now needs a key for every request.")


@app.command("list")
def list_(
    account: Annotated[str | None, Argument(help="List only this account's keys.")] = None,
    as_json: AsJson = False,
    config: ClusterFile = None,
    state_dir: StateDir = None,
    database: Location = None,
    url: _Url = None,
) -> None:
    """List the keys, revoked ones too."""
    flags = DatabaseFlags(config, state_dir, database)
    with opened(flags, url) as own, own.reading() as connection:
        keys = [_describe(key) for key in list_keys(connection) if account in (None, key.account)]
    if as_json:
        return show_json(keys)
    titles = ("id", "account", "scope", "created_at", "revoked_at", "name")
    return show_table(titles, ([key[title] or "" for title in titles] for key in keys), len(titles))


@app.command()
def revoke(
    key: Annotated[str, Argument(help="The key's id, or the key itself.")],
    config: ClusterFile = None,
    state_dir: StateDir = None,
    database: Location = None,
    url: _Url = None,
) -> None:
    """Refuse a key from now on, stop its running requests, and cancel its batches."""
    name = id_of(key.strip()) or key.strip()
    flags = DatabaseFlags(config, state_dir, database)
    with opened(flags, url) as own:
        with own.reading() as connection:
            keys = {each.id: each for each in list_keys(connection)}
        if name not in keys:
            raise SetupError(f"{own.title} has no such key. `baton keys list` gives their ids.")
        cancelled = revocation.revoke(own, name)
    _await_routers()
    note(f"Key {name} of the account {keys[name].account} is revoked.")
    if cancelled:
        note(f"Its unfinished batches are cancelled: {cancelled:,}.")
    if all(each.revoked or each.id == name for each in keys.values()):
        note("No key is left. Its clusters refuse every request, unless started with --open.")


def check_account(name: str) -> None:
    try:
        msgspec.convert(name, AccountName)
    except (msgspec.ValidationError, UnicodeError):
        raise SetupError(
            "An account's name has up to 64 of A-Z, a-z, 0-9, `_`, `.` and `-`, and starts with "
            f"a letter or digit. {name[:80]!r} is not one."
        ) from None


def _await_routers() -> None:
    """Waits for routers to reload their keys, so the change is in effect when the command ends."""
    time.sleep(2 * POLL_SECONDS)


def _describe(key: Key) -> dict[str, Any]:
    return {
        "id": key.id,
        "account": key.account,
        "scope": "admin" if key.is_admin else "account",
        "name": key.name,
        "created_at": timestamp(key.created),
        "revoked_at": timestamp(key.revoked) if key.revoked else None,
    }
