"""The usage report: tokens and cost by account, key, model and day, in exact decimals."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from decimal import Context, Decimal, localcontext
from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType
from sqlalchemy import Connection, Select, Table, literal, select, union_all

from baton.specs import AccountName
from router.store.tables import PRICES, TOKENS, daily_key_usage, daily_usage

_EXACT = Context(prec=60)  # more than the digits of any price times any count of tokens
_COUNTS = ("requests", *TOKENS)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r", "\n")

KeyId = Annotated[str, Meta(pattern="^[0-9a-f]{12}$", max_length=12)]


class UsageQuery(Struct, kw_only=True, forbid_unknown_fields=True):
    """Days are in UTC, and both ends are included."""

    account: AccountName | None = None
    key: KeyId | None = None
    model: str | None = None
    since: date | None = None
    until: date | None = None
    group_by: Literal["key"] | None = None
    format: Literal["json", "csv"] = "json"

    def __post_init__(self) -> None:
        if self.since and self.until and self.since > self.until:
            raise ValueError("`since` is later than `until`")

    @property
    def labels(self) -> tuple[str, ...]:
        """The fields that tell the report's lines apart."""
        return "day", "account", *["key"] * bool(self.key or self.group_by), "model"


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
    key: str | UnsetType | None = UNSET  # None for usage that no key is known for
    model: str


class Report(Struct):
    usage: list[Line]
    total: Sums


def read_report(connection: Connection, query: UsageQuery) -> Report:
    by_key = _rows(daily_key_usage, query, daily_key_usage.c.key)
    statement: Any = _rows(daily_usage, query, literal(""))
    if query.key:
        statement = by_key.where(daily_key_usage.c.key == query.key)
    elif query.group_by:  # what the keys leave of the total; one statement, so one snapshot
        statement = union_all(statement, _rows(daily_key_usage, query, literal(""), -1), by_key)
    rows = [row for row in connection.execute(statement) if query.model in (None, row.model)]
    groups, labels = defaultdict(list), query.labels  # a day has a row for each of its prices
    for row in rows:
        groups[tuple(getattr(row, name) for name in labels)].append(row)
    lines = [
        Line(**sums | {name: value or None for name, value in zip(labels, values, strict=True)})
        for values, own in sorted(groups.items())
        if any((sums := _sums(own))[name] for name in _COUNTS)
    ]
    return Report(lines, Sums(**_sums(rows)))


def _rows(table: Table, query: UsageQuery, key: Any, sign: int = 1) -> Select:
    column = table.c
    counts = ((column[name] * sign).label(name) for name in _COUNTS)
    rows = select(key.label("key"), *column["day", "account", "model", *PRICES], *counts)
    if query.account:
        rows = rows.where(column.account == query.account)
    return rows.where(
        column.day.between(str(query.since or date.min), str(query.until or date.max))
    )


def billed_models(connection: Connection) -> list[str]:
    return sorted(connection.scalars(select(daily_usage.c.model).distinct()))


def as_csv(report: Report, query: UsageQuery) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*query.labels, *Sums.__struct_fields__])
    for line in report.usage:
        labels = (_as_text(getattr(line, name) or "") for name in query.labels)
        writer.writerow([*labels, *(getattr(line, name) for name in Sums.__struct_fields__)])
    return text.getvalue()


def cost_of(rows: Iterable[Any]) -> tuple[Decimal, Decimal]:
    """Returns the USD that daily sums cost, and the USD that the cache saved."""
    undiscounted = saved = Decimal(0)
    with localcontext(_EXACT):
        for row in rows:
            price = Decimal(row.input_price)
            undiscounted += row.input_tokens * price + row.output_tokens * Decimal(row.output_price)
            saved += row.cached_tokens * (price - Decimal(row.cached_input_price))
        return (undiscounted - saved).scaleb(-6), saved.scaleb(-6)


def dollars(amount: Decimal) -> str:
    return f"{amount.normalize(_EXACT):f}"


def _as_text(cell: str) -> str:
    """A spreadsheet would run `@cf/moonshotai/kimi-k2.5` as a formula."""
    return f"'{cell}" if cell.lstrip(" ").startswith(_FORMULA_STARTS) else cell


def _sums(rows: list[Any]) -> dict[str, Any]:
    counts = {name: sum(getattr(row, name) for row in rows) for name in _COUNTS}
    cost, saved = map(dollars, cost_of(rows))
    hit_rate = round(counts["cached_tokens"] / max(counts["input_tokens"], 1), 4)
    return counts | {"hit_rate": hit_rate, "cost": cost, "saved": saved}
