"""The routers' settings for accounts, the batch queue, stored responses and webhooks."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct, field

from baton.about import Size, about
from baton.specs import AccountName

Event = Literal["queued", "succeeded", "failed"]
Share = Annotated[float, Meta(ge=0, le=1)]
Rate = Annotated[float, Meta(ge=0, le=1e6)]
MAX_COUNT = 10**15
_Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Days = Annotated[float, Meta(gt=0, le=36_500)]

ACCEPTED_HEADER = "x-baton-accepted"  # tells HAProxy, which removes it, that the key was valid
FLOODING = "flooding"  # its value if the key's account makes too many calls
CONTROL_VARIABLE = "BATON_CONTROL_DIR"  # a private folder, for the control sockets of routers
DEFAULT_MEMORY, DEFAULT_DRAIN_SECONDS = 4 << 30, 25


class Limits(Struct, frozen=True, kw_only=True):
    """Rate limits on synchronous requests. 0 is no limit, and None is the cluster's default."""

    requests_per_minute: Annotated[
        _Count | None, about("Synchronous requests per minute. 0 is no limit")
    ] = None
    tokens_per_minute: Annotated[
        _Count | None, about("Their prompt and output tokens, cached or not. 0 is no limit")
    ] = None


class QueueSettings(Struct, frozen=True, kw_only=True):
    busy_threshold: Annotated[
        Share, about("A worker whose interactive load is above this takes no more batch items")
    ] = 0.8
    items_per_second: Annotated[
        Rate, about("The rate at which all routers together may start items. 0 is no limit")
    ] = 0
    max_tries: Annotated[
        int, Meta(ge=2, le=100), about("Attempts before an item [fails](batches.md#failures)")
    ] = 3
    lease_seconds: Annotated[
        float,
        Meta(ge=1, le=3600),
        about(
            "How long until a dead router's items run elsewhere. Clock skew between routers must "
            "be well below this"
        ),
    ] = 10
    retention_days: Annotated[Days, about("How long a finished batch is kept")] = 7
    max_batch_items: Annotated[
        int, Meta(ge=1, le=100_000), about("The most items in a batch; more gets a 413")
    ] = 100_000
    max_batch_size: Annotated[
        Size,
        about(
            "The largest batch over Workers AI's route or gRPC, 1KiB to 128MiB; more gets a 413",
            default="`10MiB`",
        ),
    ] = 10 << 20
    max_queued_items: Annotated[
        int,
        Meta(ge=1, le=10**9),
        about("The most unfinished items per account; more gets a 429"),
    ] = 1_000_000
    max_queued_size: Annotated[
        Size, about("The same for their size, from 1KiB", default="`10GiB`")
    ] = 10 << 30
    max_file_size: Annotated[
        Size,
        about(
            "The largest [file](batches.md#files) or message batch, 1KiB to 8GiB; more gets a 413",
            default="`512MiB`",
        ),
    ] = 512 << 20
    max_stored_size: Annotated[
        Size,
        about("The most that an account's uploaded files may take, from 1KiB", default="`20GiB`"),
    ] = 20 << 30


class ResponseSettings(Struct, frozen=True, kw_only=True):
    retention_days: Annotated[
        float,
        Meta(ge=0, le=36_500),
        about("How long a response is kept after it ends. 0 stores none, and deletes any stored"),
    ] = 30
    max_size: Annotated[
        Size,
        about(
            "What one account may keep. Beyond it, its longest idle conversations are deleted",
            default="`10GiB`",
        ),
    ] = 10 << 30
    max_background: Annotated[
        int,
        Meta(ge=1, le=100_000),
        about("The most unfinished background responses per account; more gets a 429"),
    ] = 10_000


class Webhook(Struct, frozen=True, kw_only=True):
    url: Annotated[str, about("An http:// or https:// URL, listed once")]
    secret: Annotated[
        str | None,
        about("Signs the events: 24 or more bytes in base64, as from `openssl rand -base64 32`"),
    ] = None
    secret_env: Annotated[
        str | None,
        about("In place of `secret`, the `baton` command's environment variable that holds it"),
    ] = None
    events: Annotated[list[Event], about("The events to send", default="all")] = field(
        default_factory=lambda: list(get_args(Event))
    )
    accounts: Annotated[list[AccountName], about("The accounts to report on", default="all")] = []


class Settings(Struct, frozen=True, kw_only=True):
    database: str  # a PostgreSQL URL, or the absolute path of a SQLite file
    is_loopback: bool = True
    is_open: bool = False  # serves any address without a key, unless an unrevoked key exists
    cors_origins: list[str] = []
    allowed_hosts: list[str] = []
    memory: int = DEFAULT_MEMORY  # bytes
    drain_seconds: float = DEFAULT_DRAIN_SECONDS
    limits: Limits = Limits()
    account_limits: dict[str, Limits] = {}
    usage_days: Days = 90
    queue: QueueSettings = QueueSettings()  # with sizes in bytes
    responses: ResponseSettings = ResponseSettings()  # likewise
    webhooks: list[Webhook] = []
