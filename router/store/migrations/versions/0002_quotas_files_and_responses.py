"""Quotas and usage by key, the audit log, files and their batches, and stored responses.

It only adds tables and optional columns, since the last release's routers go on using the database
during a rolling upgrade.
"""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text, false, text

revision, down_revision = "0002", "0001"

_PRICES = "input_price cached_input_price output_price"
_SUMS = "requests input_tokens cached_tokens output_tokens"


def _key(kind: Any, names: str) -> list[Column]:
    return [Column(name, kind, primary_key=True, autoincrement=False) for name in names.split()]


def _required(kind: Any, names: str) -> list[Column]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _optional(kind: Any, names: str) -> list[Column]:
    return [Column(name, kind) for name in names.split()]


def _table(name: str, *groups: list[Column]) -> None:
    op.create_table(name, *(column for group in groups for column in group))


def _add_columns(name: str, *groups: list[Column]) -> None:
    for column in (column for group in groups for column in group):
        op.add_column(name, column)


def upgrade() -> None:
    _key_usage()  # first, since it is slow and the others lock tables that routers use
    # Routers' transactions take this lock before those of any table that is altered below.
    op.execute("UPDATE queue SET id = id")
    _quotas()
    _responses()
    _audit()
    _files_and_staged_batches()


def _quotas() -> None:
    def quota() -> list[Column]:
        rates = _optional(BigInteger, "requests_per_minute tokens_per_minute")
        return rates + _optional(Text, "budget budget_period")

    is_read_only = Column("is_read_only", Boolean, nullable=False, server_default=false())
    _add_columns("keys", [is_read_only], _optional(Double, "expires"), quota())
    _table("accounts", _key(Text, "name"), quota())


def _audit() -> None:
    _table(
        "audit",
        _key(BigInteger().with_variant(Integer, "sqlite"), "id"),
        _required(Double, "time"),
        _required(Text, "actor action before after"),
        _optional(Text, "account key"),
    )
    op.create_index("audit_by_account", "audit", ["account", "id"])


def _key_usage() -> None:
    """Sums up the rows of single requests, as far back as they have been kept."""
    names = f"account key day model {_PRICES}"
    _table("daily_key_usage", _key(Text, names), _required(BigInteger, _SUMS))
    day = "date(CAST(time AS INTEGER), 'unixepoch')"
    if op.get_bind().dialect.name == "postgresql":
        day = "to_char(to_timestamp(floor(time)) AT TIME ZONE 'UTC', 'YYYY-MM-DD')"
    groups = ", ".join(day if name == "day" else name for name in names.split())
    sums = ", ".join(f"sum({name})" for name in _SUMS.split())
    op.execute(
        f"INSERT INTO daily_key_usage SELECT {groups}, {sums} FROM usage WHERE key <> '' "
        f"GROUP BY {groups}"
    )


def _responses() -> None:
    _table(
        "responses",
        _key(Text, "id"),
        _required(Text, "account"),
        _optional(Text, "previous"),
        _required(Integer, "children"),
        _required(Boolean, "is_background"),
        _optional(Double, "ended"),
        _required(BigInteger, "size history_size"),
    )
    op.create_index("responses_by_end", "responses", ["children", "ended"])
    op.create_index("responses_by_account", "responses", ["account", "children", "ended"])
    _table(
        "response_contents",
        _key(Text, "id"),
        _required(LargeBinary, "object output"),
        _optional(LargeBinary, "job"),
        _required(LargeBinary, "input"),
    )
    _table("response_totals", _key(Text, "account"), _required(BigInteger, "size"))
    _table(
        "response_runs",
        _key(Text, "id"),
        _required(Text, "account key model"),
        _required(Boolean, "is_flex"),
        _required(Double, "created expires"),
        _optional(Text, "holder"),
        _required(Integer, "tries steps"),
        _optional(LargeBinary, "bill"),
    )
    op.create_index("response_runs_by_account", "response_runs", ["account", "created"])
    _table(
        "response_steps",
        _key(Text, "id"),
        _key(Integer, "number"),
        _required(Integer, "events"),
        _required(LargeBinary, "tokens changes frames"),
    )


def _files_and_staged_batches() -> None:
    number = BigInteger().with_variant(Integer, "sqlite")
    _add_columns(
        "batches",
        _optional(Text, "endpoint"),
        _optional(LargeBinary, "details"),
        _optional(Boolean, "has_files_due"),
    )
    _add_columns("items", _optional(LargeBinary, "error"))  # second, as readers lock them
    for name, columns, where in [
        ("staged", "account api id", "endpoint IS NOT NULL"),
        ("with_lanes", "account model first", "endpoint IS NOT NULL AND ended IS NULL"),
        ("with_files_due", "account", "has_files_due IS NOT NULL AND ended IS NOT NULL"),
    ]:
        only: Any = {"sqlite_where": text(where), "postgresql_where": text(where)}
        op.create_index(f"batches_{name}", "batches", columns.split(), **only)
    _table(
        "files",
        _key(Text, "account id"),
        _required(Text, "name purpose"),
        _required(BigInteger, "first size"),
        _required(Double, "created"),
        _optional(Double, "expires"),
    )
    op.create_index("files_by_first", "files", ["first"])
    op.create_index("files_by_expiry", "files", ["expires"])
    _table("chunks", _key(number, "number"), _required(LargeBinary, "data"))
    _table("stored_bytes", _key(Text, "account"), _required(BigInteger, "size"))
    _table(
        "leftovers",
        _key(number, "first"),
        _required(Text, "kind account"),
        _required(BigInteger, "last size writes"),
        _required(Double, "due"),
    )
    op.create_index("leftovers_by_due", "leftovers", ["due"])
