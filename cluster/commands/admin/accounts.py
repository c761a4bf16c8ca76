"""`baton accounts`."""

from typing import Annotated

import typer
from typer import Argument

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
from router.admin.accounts import AccountDescription, QuotaChanges

app = typer.Typer(
    name="accounts", help="List and change accounts' limits and budgets.", no_args_is_help=True
)

_TITLES = "account", "spent of budget, USD", "requests/min", "tokens/min", "active keys"


@app.command("list")
def list_(
    as_json: AsJson = False,
    url: AskedUrl = None,
    api_key: ApiKey = None,
    config: ClusterFile = None,
    state_dir: StateDir = None,
    database: Location = None,
) -> None:
    """List the accounts that have keys, limits or a budget."""
    with reach(url, api_key, DatabaseFlags(config, state_dir, database)) as target:
        accounts = target.list_accounts().accounts
    return show_json(accounts) if as_json else _show(accounts)


@app.command()
def change(
    account: Annotated[str, Argument(help="It need not have a key yet.")],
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
    """Change the limits or the budget that all of an account's keys share."""
    check_account(account)
    require_change(changes := QuotaChanges(**read_quota(requests, tokens, budget)))
    with reach(url, api_key, DatabaseFlags(config, state_dir, database)) as target:
        changed = target.change_account(account, changes)
    await_routers()
    if not changed.active_keys:  # its name may be misspelt
        note(f"The account {account} has no active key.")
    return show_json(changed) if as_json else _show([changed])


def _show(accounts: list[AccountDescription]) -> None:
    rows = (
        [
            *(each.name, budget_cell(each.budget)),
            _rate(each.requests_per_minute, each.effective.requests_per_minute),
            _rate(each.tokens_per_minute, each.effective.tokens_per_minute),
            each.active_keys,
        ]
        for each in accounts
    )
    show_table(_TITLES, rows, 2)


def _rate(own: int | None, effective: int) -> str | int:
    if own is None:
        return f"{effective:,} (default)" if effective else ""
    return own or "no limit"
