"""Keys, limits, usage, the queue and its outbox."""

from typing import Any

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Double, Integer, LargeBinary, Text, text

revision, down_revision = "0001", None

_Number = BigInteger().with_variant(Integer, "sqlite")
_PRICES = "input_price cached_input_price output_price"
_TOKENS = "input_tokens cached_tokens output_tokens"


def _key(kind: Any, names: str) -> list[Column]:
    return [Column(name, kind, primary_key=True, autoincrement=False) for name in names.split()]


def _required(kind: Any, names: str) -> list[Column]:
    return [Column(name, kind, nullable=False) for name in names.split()]


def _optional(kind: Any, names: str) -> list[Column]:
    return [Column(name, kind) for name in names.split()]


def _table(name: str, *groups: list[Column]) -> None:
    op.create_table(name, *(column for group in groups for column in group))


def upgrade() -> None:
    _accounts()
    _batches()
    _tasks()


def _accounts() -> None:
    _table(
        "keys",
        _key(Text, "id"),
        _required(LargeBinary, "digest"),
        _required(Text, "account name"),
        _required(Boolean, "is_admin"),
        _required(Double, "created"),
        _optional(Double, "revoked"),
    )
    _table("keys_revision", _key(_Number, "number"))
    op.execute("INSERT INTO keys_revision VALUES (0)")
    _table("buckets", _key(Text, "name"), _required(Double, "requests tokens"))
    _table(
        "usage",
        _key(Text, "id"),
        _required(Double, "time"),
        _required(Text, f"account model key kind outcome {_PRICES}"),
        _required(BigInteger, f"requests {_TOKENS}"),
    )
    op.create_index("usage_by_time", "usage", ["time"])
    _table(
        "daily_usage",
        _key(Text, f"account day model {_PRICES}"),
        _required(BigInteger, f"requests {_TOKENS}"),
    )


def _batches() -> None:
    _table(
        "batches",
        _key(_Number, "first"),
        _required(Text, "id account model key api status"),
        _required(BigInteger, f"total succeeded failed {_TOKENS} reasoning_tokens"),
        _required(Double, "created"),
        _optional(Double, "ended"),
        _optional(LargeBinary, "idempotency contents"),
    )
    op.create_index("batches_by_id", "batches", ["id"], unique=True)
    op.create_index("batches_by_account", "batches", ["account", "first"])
    op.create_index("batches_by_idempotency", "batches", ["account", "idempotency"], unique=True)
    op.create_index("batches_by_end", "batches", ["ended"])
    _table(
        "items",
        _key(_Number, "number"),
        _optional(Integer, "error_code"),
        _optional(LargeBinary, "reference body result"),
    )
    _table(
        "outbox",
        _key(Text, "id"),
        _required(Text, "webhook batch body"),
        _required(Double, "created due"),
        _required(Integer, "attempts"),
    )
    op.create_index("outbox_by_due", "outbox", ["webhook", "due"])


def _tasks() -> None:
    _table(
        "queue",
        _key(Integer, "id"),
        _required(BigInteger, "next_item"),
        _required(Double, "claims_full_at"),
        _required(Boolean, "paused"),
        _optional(Double, "busy_threshold items_per_second"),
    )
    op.execute("INSERT INTO queue (id, next_item, claims_full_at, paused) VALUES (1, 1, 0, false)")
    _table("backlogs", _key(Text, "account model"), _required(BigInteger, "tasks size"))
    _table(
        "tasks",
        _key(_Number, "turn"),
        _required(BigInteger, "item batch prefix"),
        _required(Text, "model account"),
        _required(Integer, "size strikes"),
        _optional(Text, "holder"),
        _optional(Double, "expires"),
    )
    for name, columns, where in [
        ("tasks_waiting", ["model", "account", "turn"], text("holder IS NULL")),
        ("tasks_by_prefix", ["prefix", "turn"], text("holder IS NULL")),
        ("tasks_leased", ["holder"], text("holder IS NOT NULL")),
        ("tasks_struck", ["model", "strikes"], text("strikes > 0")),
    ]:
        op.create_index(name, "tasks", columns, sqlite_where=where, postgresql_where=where)
