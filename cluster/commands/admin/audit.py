"""`baton audit`."""

import json
from typing import Annotated, Any

from typer import Option

from cluster.commands.admin.target import reach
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
from router.admin.audit import DEFAULT_PAGE, MAX_ID, MAX_PAGE, AuditQuery, Change

_TITLES = "id", "time", "actor", "action", "account", "key", "change"


def audit(
    account: Annotated[str | None, Option(help="Show only changes to this account.")] = None,
    limit: Annotated[int, Option(help="The most to show.", min=1, max=MAX_PAGE)] = DEFAULT_PAGE,
    before: Annotated[
        int | None, Option(help="Show those before this id.", metavar="ID", min=1, max=MAX_ID)
    ] = None,
    as_json: AsJson = False,
    url: AskedUrl = None,
    api_key: ApiKey = None,
    config: ClusterFile = None,
    state_dir: StateDir = None,
    database: Location = None,
) -> None:
    """Show who changed keys, accounts and the batch queue, the newest first."""
    if account is not None:
        check_account(account)
    with reach(url, api_key, DatabaseFlags(config, state_dir, database)) as target:
        page = target.read_audit(AuditQuery(limit, before, account))
    if as_json:
        show_json(page.changes)
    else:
        show_table(_TITLES, map(_cells, page.changes), len(_TITLES))
    if page.has_more:
        note(f"There are more: add --before {page.changes[-1].id}.")


def _cells(change: Change) -> list[str]:
    before, after = change.before, change.after
    if before is None:
        parts = [f"{name}: {_text(value)}" for name, value in after.items() if value]
    else:
        changed = (name for name in after if before.get(name) != after[name])
        parts = [f"{name}: {_text(before.get(name))} -> {_text(after[name])}" for name in changed]
    if "batch" in after:
        parts.insert(0, f"batch: {after['batch']}")
    subject = change.account or "", change.key_id or ""
    return [str(change.id), change.time, change.actor, change.action, *subject, ", ".join(parts)]


def _text(value: Any) -> str:
    if isinstance(value, dict):  # a budget
        return f"{value['amount']}/{value['period']}"
    return json.dumps(value, ensure_ascii=False)
