"""The usage report: tokens and cost by account, key, model and day, in exact decimals."""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from decimal import Context, Decimal, localcontext
from operator import attrgetter, itemgetter
from typing import Annotated, Any, Literal, NamedTuple

from msgspec import UNSET, Meta, Struct, UnsetType
from sqlalchemy import BigInteger, Connection, Select, Table, cast, func, literal, select, union_all

from baton.specs import AccountName
from router.store.tables import PRICES, TOKENS, daily_key_usage, daily_usage
from router.thread_pool import checked

_EXACT = Context(prec=60)  # more than the digits of any price times any count of tokens
_COUNTS = ("requests", *TOKENS)
_counts_of = itemgetter(*_COUNTS)
_GROUPS = ("day", "account", "model", *PRICES)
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


class DailySum(NamedTuple):
    """A row of the database. It is much quicker to read fields of than SQLAlchemy's."""

    key: str
    day: str
    account: str
    model: str
    input_price: str
    cached_input_price: str
    output_price: str
    requests: int
    input_tokens: int
    cached_tokens: int
    output_tokens: int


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


def count_rows(connection: Connection, query: UsageQuery) -> int:
    return connection.scalars(select(func.count()).select_from(_statement(query).subquery())).one()


def read_rows(connection: Connection, query: UsageQuery) -> list[DailySum]:
    rows = map(DailySum._make, connection.execute(_statement(query)))
    return [row for row in rows if query.model in (None, row.model)]


def make_report(rows: list[DailySum], query: UsageQuery) -> Report:
    """Takes seconds for a year of many keys, so it must not run inside a transaction."""
    groups, labels = defaultdict(list), query.labels  # a day has a row for each of its prices
    labels_of = attrgetter(*labels)
    for row in checked(rows):
        groups[labels_of(row)].append(row)
    lines = []
    for values in checked(sorted(groups)):
        if any(_counts_of(fields := _sums(groups[values]))):
            fields.update(zip(labels, (value or None for value in values), strict=True))
            lines.append(Line(**fields))
    return Report(lines, Sums(**_sums(rows)))


def _statement(query: UsageQuery) -> Any:
    by_key = _select(daily_key_usage, query, daily_key_usage.c.key)
    if query.key:
        return by_key.where(daily_key_usage.c.key == query.key)
    totals = _select(daily_usage, query, literal(""))
    if not query.group_by:
        return totals
    # Usage without a key is what the keys leave of the totals. One statement sees one snapshot.
    own = by_key.subquery()
    groups = own.c[_GROUPS]
    negated = (cast(-func.sum(own.c[name]), BigInteger) for name in _COUNTS)
    return union_all(totals, select(literal(""), *groups, *negated).group_by(*groups), by_key)


def _select(table: Table, query: UsageQuery, key: Any) -> Select:
    column = table.c
    rows = select(key.label("key"), *column[*_GROUPS, *_COUNTS])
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
    for line in checked(report.usage):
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


def _sums(rows: list[DailySum]) -> dict[str, Any]:
    counts = {name: sum(map(attrgetter(name), rows)) for name in _COUNTS}
    cost, saved = map(dollars, cost_of(rows))
    hit_rate = round(counts["cached_tokens"] / max(counts["input_tokens"], 1), 4)
    return counts | {"hit_rate": hit_rate, "cost": cost, "saved": saved}
