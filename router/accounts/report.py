"""The usage report: tokens and cost by account, model and day, in exact decimals."""

import csv
import io
from collections import defaultdict
from datetime import date
from decimal import Context, Decimal, localcontext
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import astuple
from sqlalchemy import Connection, select

from baton.specs import AccountName
from router.store.tables import TOKENS, daily_usage

_EXACT = Context(prec=60)  # more than the digits of any price times any count of tokens
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")


class UsageQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    """Days are in UTC, and both ends are included."""

    account: AccountName | None = None
    model: str | None = None
    since: date | None = None
    until: date | None = None
    format: Literal["json", "csv"] = "json"

    def __post_init__(self) -> None:
        if self.since and self.until and self.since > self.until:
            raise ValueError("`since` is later than `until`")


class Sums(Struct, kw_only=True):
    requests: int
    input_tokens: int  # includes the cached tokens
    cached_tokens: int
    output_tokens: int
    hit_rate: float
    cost: str  # this and `saved` are USD, as strings because a JSON number would be rounded
    saved: str


class Line(Sums, kw_only=True):
    day: str
    account: str
    model: str


class Report(Struct):
    usage: list[Line]
    total: Sums


COLUMNS = ("day", "account", "model", *Sums.__struct_fields__)


def read_report(connection: Connection, query: UsageQuery) -> Report:
    statement, column = select(daily_usage), daily_usage.c
    if query.account:
        statement = statement.where(column.account == query.account)
    statement = statement.where(
        column.day.between(str(query.since or date.min), str(query.until or date.max))
    )
    rows = [row for row in connection.execute(statement) if query.model in (None, row.model)]
    groups = defaultdict(list)  # a day has one row for each price in effect that day
    for row in rows:
        groups[row.day, row.account, row.model].append(row)
    lines = [
        Line(day=day, account=account, model=model, **_sums(own))
        for (day, account, model), own in sorted(groups.items())
    ]
    return Report(lines, Sums(**_sums(rows)))


def billed_models(connection: Connection) -> list[str]:
    return sorted(connection.scalars(select(daily_usage.c.model).distinct()))


def as_csv(report: Report) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(COLUMNS)
    for line in report.usage:
        names = map(_as_text, (line.day, line.account, line.model))
        writer.writerow([*names, *astuple(line)[: len(Sums.__struct_fields__)]])
    return text.getvalue()


def _as_text(cell: str) -> str:
    """A spreadsheet would run `@cf/moonshotai/kimi-k2.5` as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def _sums(rows: list[Any]) -> dict[str, Any]:
    counts = {name: sum(getattr(row, name) for row in rows) for name in ("requests", *TOKENS)}
    undiscounted = saved = Decimal(0)
    with localcontext(_EXACT):
        for row in rows:
            price = Decimal(row.input_price)
            undiscounted += row.input_tokens * price + row.output_tokens * Decimal(row.output_price)
            saved += row.cached_tokens * (price - Decimal(row.cached_input_price))
        money = {"cost": undiscounted - saved, "saved": saved}
        dollars = {name: f"{amount.scaleb(-6).normalize():f}" for name, amount in money.items()}
    hit_rate = round(counts["cached_tokens"] / max(counts["input_tokens"], 1), 4)
    return counts | {"hit_rate": hit_rate} | dollars
