"""The current schema. A change here needs a migration. Times are Unix seconds."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    false,
    text,
)
from sqlalchemy.types import TypeEngine

metadata = MetaData()

_Number = BigInteger().with_variant(Integer, "sqlite")  # SQLite's rowid key must be INTEGER
PRICES = ("input_price", "cached_input_price", "output_price")  # as text, which is exact
TOKENS = ("input_tokens", "cached_tokens", "output_tokens")


def _key(name: str, kind: type[TypeEngine] | TypeEngine) -> Column:
    return Column(name, kind, primary_key=True, autoincrement=False)


def _required(kind: type[TypeEngine], *names: str) -> list[Column]:
    return [Column(name, kind, nullable=False) for name in names]


def _partial(name: str, *columns: str, where: str) -> Index:
    return Index(name, *columns, sqlite_where=text(where), postgresql_where=text(where))


def _quota() -> list[Column]:
    rates = (Column(name, BigInteger) for name in ("requests_per_minute", "tokens_per_minute"))
    return [*rates, Column("budget", Text), Column("budget_period", Text)]


keys = Table(
    "keys",
    metadata,
    _key("id", Text),
    *_required(LargeBinary, "digest"),
    *_required(Text, "account", "name"),
    *_required(Boolean, "is_admin"),
    *_required(Double, "created"),
    Column("revoked", Double),
    Column("is_read_only", Boolean, nullable=False, server_default=false()),
    Column("expires", Double),
    *_quota(),
)

# An account needs no row. It gets one when an admin gives it limits or a budget.
accounts = Table("accounts", metadata, _key("name", Text), *_quota())

# A counter that every change to `keys` or `accounts` increments, so that routers can poll cheaply.
keys_revision = Table("keys_revision", metadata, _key("number", _Number))

# Admins' changes. `account` and `key` are those changed, and `before` and `after` are JSON.
audit = Table(
    "audit",
    metadata,
    _key("id", _Number),
    *_required(Double, "time"),
    *_required(Text, "actor", "action", "before", "after"),
    Column("account", Text),
    Column("key", Text),
    Index("audit_by_account", "account", "id"),
)

# When each of an account's rate-limit buckets will be full. `name` is the account and its limits.
buckets = Table("buckets", metadata, _key("name", Text), *_required(Double, "requests", "tokens"))

usage = Table(
    "usage",
    metadata,
    _key("id", Text),
    *_required(Double, "time"),
    *_required(Text, "account", "model", "key", "kind", "outcome", *PRICES),
    *_required(BigInteger, "requests", *TOKENS),
    Index("usage_by_time", "time"),
)

daily_usage = Table(
    "daily_usage",
    metadata,
    *(_key(name, Text) for name in ("account", "day", "model", *PRICES)),
    *_required(BigInteger, "requests", *TOKENS),
)

# The part of `daily_usage` that each key caused. Callers of an open cluster have no row here.
daily_key_usage = Table(
    "daily_key_usage",
    metadata,
    *(_key(name, Text) for name in ("account", "key", "day", "model", *PRICES)),
    *_required(BigInteger, "requests", *TOKENS),
)

# One row. A transaction locks it before changing the tables below, which prevents deadlocks.
queue = Table(
    "queue",
    metadata,
    _key("id", Integer),
    *_required(BigInteger, "next_item"),
    *_required(Double, "claims_full_at"),
    *_required(Boolean, "paused"),
    Column("busy_threshold", Double),  # for this and the next, null means the cluster file's value
    Column("items_per_second", Double),
)

# A batch owns the keys `first` to `first + total - 1`, in both `items` and `tasks`.
batches = Table(
    "batches",
    metadata,
    _key("first", _Number),
    *_required(Text, "id", "account", "model", "key", "api", "status"),
    *_required(BigInteger, "total", "succeeded", "failed", *TOKENS, "reasoning_tokens"),
    *_required(Double, "created"),
    Column("ended", Double),
    Column("idempotency", LargeBinary),  # a hash of the client's key; `contents` hashes the items
    Column("contents", LargeBinary),
    Column("endpoint", Text),  # this and the next two are null unless the batch was staged
    Column("details", LargeBinary),  # JSON that only its API reads
    Column("has_files_due", Boolean),  # true until its output files are in `files`, then null
    Index("batches_by_id", "id", unique=True),
    Index("batches_by_account", "account", "first"),
    Index("batches_by_idempotency", "account", "idempotency", unique=True),
    Index("batches_by_end", "ended"),
    _partial("batches_staged", "account", "api", "id", where="endpoint IS NOT NULL"),
    _partial(
        "batches_with_lanes",
        *("account", "model", "first"),
        where="endpoint IS NOT NULL AND ended IS NULL",
    ),
    _partial(
        "batches_with_files_due",
        "account",
        where="has_files_due IS NOT NULL AND ended IS NOT NULL",
    ),
)

items = Table(
    "items",
    metadata,
    _key("number", _Number),
    Column("error_code", Integer),
    Column("reference", LargeBinary),  # JSON
    Column("body", LargeBinary),  # null once the item has ended
    Column("result", LargeBinary),  # in the form of the batch's API, or an error's message
    Column("error", LargeBinary),  # JSON: the error's OpenAI code, and the field at fault
)

# The items that have no result yet. They run in the order of `turn`, and `holder` has the lease.
tasks = Table(
    "tasks",
    metadata,
    _key("turn", _Number),
    *_required(BigInteger, "item", "batch", "prefix"),
    *_required(Text, "model", "account"),
    *_required(Integer, "size", "strikes"),
    Column("holder", Text),
    Column("expires", Double),
    _partial("tasks_waiting", "model", "account", "turn", where="holder IS NULL"),
    _partial("tasks_by_prefix", "prefix", "turn", where="holder IS NULL"),
    _partial("tasks_leased", "holder", where="holder IS NOT NULL"),
    _partial("tasks_struck", "model", "strikes", where="strikes > 0"),
)

# Running totals of `tasks` for each lane, so that no query has to count them.
backlogs = Table(
    "backlogs",
    metadata,
    _key("account", Text),
    _key("model", Text),
    *_required(BigInteger, "tasks", "size"),
)

files = Table(
    "files",
    metadata,
    _key("account", Text),
    _key("id", Text),
    *_required(Text, "name", "purpose"),
    *_required(BigInteger, "first", "size"),
    *_required(Double, "created"),
    Column("expires", Double),
    Index("files_by_first", "first"),
    Index("files_by_expiry", "expires"),
)

# The contents of uploaded files. Their keys come from `queue.next_item` too.
chunks = Table("chunks", metadata, _key("number", _Number), *_required(LargeBinary, "data"))

# The running total of each account's uploaded files.
stored_bytes = Table(
    "stored_bytes", metadata, _key("account", Text), *_required(BigInteger, "size")
)

# Ranges of the keys of `items`, `tasks` and `chunks` whose rows are deleted once `due` has passed.
leftovers = Table(
    "leftovers",
    metadata,
    _key("first", _Number),
    *_required(Text, "kind", "account"),
    *_required(BigInteger, "last", "size", "writes"),
    *_required(Double, "due"),
    Index("leftovers_by_due", "due"),
)

outbox = Table(
    "outbox",
    metadata,
    _key("id", Text),
    *_required(Text, "webhook", "batch", "body"),
    *_required(Double, "created", "due"),
    *_required(Integer, "attempts"),
    Index("outbox_by_due", "webhook", "due"),
)

# A stored response. `children` continue it, and `ended` is null while it runs in the background.
responses = Table(
    "responses",
    metadata,
    _key("id", Text),
    *_required(Text, "account"),
    Column("previous", Text),
    *_required(Integer, "children"),
    *_required(Boolean, "is_background"),
    Column("ended", Double),
    *_required(BigInteger, "size", "history_size"),
    Index("responses_by_end", "children", "ended"),
    Index("responses_by_account", "account", "children", "ended"),
)

# It is apart from `responses`, because SQLite writes a whole row to change any of its columns.
response_contents = Table(
    "response_contents",
    metadata,
    _key("id", Text),
    *_required(LargeBinary, "object", "output"),
    Column("job", LargeBinary),
    *_required(LargeBinary, "input"),
)

# The sum of each account's `responses.size`.
response_totals = Table(
    "response_totals", metadata, _key("account", Text), *_required(BigInteger, "size")
)

# The background responses that have not ended. Any router may claim one after `expires`.
response_runs = Table(
    "response_runs",
    metadata,
    _key("id", Text),
    *_required(Text, "account", "key", "model"),
    *_required(Boolean, "is_flex"),
    *_required(Double, "created", "expires"),
    Column("holder", Text),
    *_required(Integer, "tries", "steps"),
    Column("bill", LargeBinary),
    Index("response_runs_by_account", "account", "created"),
)

response_steps = Table(
    "response_steps",
    metadata,
    _key("id", Text),
    _key("number", Integer),
    *_required(Integer, "events"),
    *_required(LargeBinary, "tokens", "changes", "frames"),
)
