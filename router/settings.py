"""What the cluster tells its routers about accounts, the queue and webhooks."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

from baton.specs import AccountName

Event = Literal["queued", "succeeded", "failed"]
Share = Annotated[float, Meta(ge=0, le=1)]
Rate = Annotated[float, Meta(ge=0, le=1e6)]
_Count = Annotated[int, Meta(ge=0, le=10**15)]
Days = Annotated[float, Meta(gt=0, le=36_500)]


class Limits(Struct, frozen=True, kw_only=True):
    """On synchronous requests. 0 is no limit, and None takes the cluster's."""

    requests_per_minute: _Count | None = None
    tokens_per_minute: _Count | None = None


class QueueSettings(Struct, frozen=True, kw_only=True):
    busy_threshold: Share = 0.8
    items_per_second: Rate = 0  # no limit
    max_tries: Annotated[int, Meta(ge=2, le=100)] = 3
    lease_seconds: Annotated[float, Meta(ge=1, le=3600)] = 10
    retention_days: Days = 7
    max_batch_items: Annotated[int, Meta(ge=1, le=100_000)] = 100_000
    max_batch_size: str | int = 10 << 20
    max_queued_items: Annotated[int, Meta(ge=1, le=10**9)] = 1_000_000
    max_queued_size: str | int = 10 << 30


class Webhook(Struct, frozen=True, kw_only=True):
    url: str
    secret: str | None = None
    secret_env: str | None = None  # the launcher reads it into `secret`
    events: list[Event] = field(default_factory=lambda: list(get_args(Event)))
    accounts: list[AccountName] = []  # all


class Settings(Struct, frozen=True, kw_only=True):
    database: str  # a PostgreSQL URL, or the absolute path of a SQLite file
    is_loopback: bool = True
    is_open: bool = False  # on any address, while there is no key in force
    launcher_key: bytes = b""  # the digest of an admin key that is in no database
    limits: Limits = Limits()
    account_limits: dict[str, Limits] = {}
    usage_days: Days = 90
    queue: QueueSettings = QueueSettings()  # with sizes in bytes
    webhooks: list[Webhook] = []
