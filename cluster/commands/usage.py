"""`baton usage`: reports usage from the database or from a running cluster."""

from datetime import date
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlencode

import msgspec
from typer import Option

from baton.errors import SetupError
from baton.names import find_model
from cluster.client import Client, account_path
from cluster.commands.database_choice import DatabaseFlags, choose, opened
from cluster.commands.options import (
    ApiKey,
    AsJson,
    AskedUrl,
    ClusterFile,
    Location,
    StateDir,
    check_account,
)
from cluster.config import load_config
from cluster.output.printing import show_bytes, show_json, show_table
from router.accounts.keys import id_of
from router.accounts.report import (
    KeyId,
    Report,
    Sums,
    UsageQuery,
    as_csv,
    billed_models,
    make_report,
    read_rows,
)

_TITLES = "requests", "input", "cached", "output", "hit rate", "cost, USD", "saved, USD"


def usage(
    account: Annotated[str | None, Option(help="Report only this account.")] = None,
    key: Annotated[str | None, Option(help="Report only the key with this id.")] = None,
    by_key: Annotated[bool, Option("--by-key", help="Give each key its own lines.")] = False,
    model: Annotated[str | None, Option(help="Report only this model.")] = None,
    since: Annotated[str | None, Option(help="The first day, in UTC: 2026-12-01.")] = None,
    until: Annotated[str | None, Option(help="The last day.")] = None,
    form: Annotated[Literal["table", "json", "csv"], Option("--format")] = "table",
    as_json: AsJson = False,
    url: AskedUrl = None,
    api_key: ApiKey = None,
    config: ClusterFile = None,
    state_dir: StateDir = None,
    database: Location = None,
) -> None:
    """Report tokens, cost and what caching saved, by day, account and model."""
    if account is not None:
        check_account(account)
    first, last = _day(since, "--since"), _day(until, "--until")
    if first and last and first > last:
        raise SetupError("--since is later than --until.")
    query = UsageQuery(account=account, model=model, since=first, until=last)
    query.key, query.group_by = key and _key_id(key), "key" if by_key else None
    flags = DatabaseFlags(config, state_dir, database)
    if url := flags.url_to_ask(url):
        report = _fetch_report(Client(url, api_key), query)
    else:
        with opened(choose(flags)) as own, own.reading() as connection:
            query.model = model and _billed_name(model, billed_models(connection), config)
            sums = read_rows(connection, query)
        report = make_report(sums, query)
    if as_json or form == "json":
        show_json(report)
    elif form == "csv":
        show_bytes(as_csv(report, query).encode())
    else:
        labels = query.labels
        rows = [[*(getattr(own, n) or "" for n in labels), *_cells(own)] for own in report.usage]
        total = ["Total", *[""] * (len(labels) - 1), *_cells(report.total)]
        show_table((*labels, *_TITLES), [*rows, total], len(labels))


def _key_id(text: str) -> str:
    try:
        return msgspec.convert(id_of(text) or text, KeyId)
    except msgspec.ValidationError:
        raise SetupError("--key should be a key's id, as `baton keys list` shows.") from None


def _billed_name(model: str, billed: list[str], file: Path | None) -> str:
    """Refuses an unknown model name, which would otherwise look like zero usage."""
    entries = load_config(file).models if file else ()
    titles = {name: entry.title for entry in entries for name in (entry.title, *entry.aliases)}
    if (title := find_model(model, {name: name for name in billed} | titles)) is None:
        raise SetupError(
            f"{model!r} has no usage. There is some for: {', '.join(billed) or 'none'}."
        )
    return title


def _day(text: str | None, flag: str) -> date | None:
    try:
        return date.fromisoformat(text) if text else None
    except ValueError:
        raise SetupError(f"{flag} should be a day such as 2026-12-01, not {text!r}.") from None


def _fetch_report(client: Client, query: UsageQuery) -> Report:
    given = urlencode({name: value for name, value in msgspec.to_builtins(query).items() if value})
    if (caller := client.call("/account"))["is_admin"] or caller.get("is_read_only"):
        return msgspec.convert(client.call(f"/admin/usage?{given}"), Report)
    reply = client.call(f"{account_path(caller['account'])}/usage?{given}")
    return msgspec.convert(reply["result"], Report)


def _cells(sums: Sums) -> list[Any]:
    tokens = sums.input_tokens, sums.cached_tokens, sums.output_tokens
    return [sums.requests, *tokens, f"{sums.hit_rate:.1%}", sums.cost, sums.saved]
