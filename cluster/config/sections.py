"""The cluster file's top level and its models. The schema and reference page come from these."""

import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from baton.about import Size, about, takes
from baton.blocks import DType
from baton.specs import (
    AccountName,
    Device,
    Failover,
    Price,
    ResultShape,
    SamplingOptions,
    Scaling,
    Targets,
)
from baton.tool_format_names import ToolFormatName
from cluster.config.draft import NO_DRAFT, Draft
from cluster.config.group import Group, NodesName
from cluster.config.paths import expand, locate_database
from router.settings import (
    DEFAULT_DRAIN_SECONDS,
    DEFAULT_MEMORY,
    Days,
    Limits,
    QueueSettings,
    ResponseSettings,
    Webhook,
)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_GRPC_PORT = 9000

LogLevel = Literal["warning", "info", "debug"]

_Port = Annotated[int, Meta(ge=1, le=65535)]
_Text = Annotated[str, Meta(min_length=1)]


class Listen(Struct, kw_only=True):
    host: Annotated[_Text, about("The address for HTTP and gRPC", flag="`--host`")] = "127.0.0.1"
    port: Annotated[_Port, about("The HTTP port", flag="`--port`")] = 8000
    grpc_port: Annotated[
        _Port | None,
        about(
            "The port of the [gRPC API](api.md#grpc)",
            flag="`--grpc-port`",
            default=f"{DEFAULT_GRPC_PORT}, or a free port if that is taken",
        ),
    ] = None
    open: Annotated[
        bool,
        about("Lets anyone in until a [key](accounts.md#keys) is made", flag="`--open`"),
    ] = False
    cors_origins: Annotated[
        list[_Text],
        about(
            "The origins whose [web pages](accounts.md#web-pages) may call the API, such as "
            "`https://app.example.com`. `*` is any",
            flag="`--cors-origin`",
        ),
    ] = []
    allowed_hosts: Annotated[
        list[_Text],
        about(
            "The [host names](accounts.md#web-pages) that a cluster without keys answers to, "
            "besides `localhost`, `host` and IP addresses. `*` matches any text",
            flag="`--allowed-host`",
        ),
    ] = []


class _DefaultGroups(list[Group]):
    """A separate type distinguishes the default from the same groups written in the file."""

    def __init__(self) -> None:
        super().__init__([Group(role="prefill"), Group(role="decode")])


class Model(Struct, kw_only=True):
    source: Annotated[_Text, about("A [directory or a Hugging Face id](models.md)", flag="MODEL")]
    name: Annotated[_Text | None, about("The name that clients use", default="`source`")] = None
    aliases: Annotated[
        list[_Text],
        about(
            "Other names that clients may use. `*` matches any text, as in `claude-*`. An exact "
            "name wins, and then the longest pattern"
        ),
    ] = []
    revision: Annotated[_Text | None, about("A Hub branch, tag or commit", default="`main`")] = None
    dtype: Annotated[
        Literal[DType, "auto"],
        about(
            "The type of KV, and of the weights that the checkpoint has not quantized. `auto` is "
            "the checkpoint's",
            flag="`--dtype`",
        ),
    ] = "auto"
    quantize: Annotated[
        Literal["none", "int8"],
        about(
            "`int8` [quantizes the weights](performance.md#int8-weights) as they load, to about "
            "half their size. Those that the checkpoint has quantized stay as they are. It needs "
            "`cpu`",
            flag="`--quantize`",
        ),
    ] = "none"
    draft: Annotated[
        Annotated[_Text, takes("a directory, a Hub id, `mtp` or `none`")] | Draft | None,
        about(
            "A [draft model](models.md#draft-models) for speculative decoding, or its `source`",
            flag="`--draft`",
        ),
    ] = None
    kv_dtype: Annotated[
        Literal["auto", "fp8"],
        about(
            "`auto` is the same as `dtype`. `fp8` needs `cuda` and compute capability 8.9 or later",
            flag="`--kv-dtype`",
        ),
    ] = "auto"
    deterministic: Annotated[
        bool | None,
        about(
            "On GPUs, makes seeded text independent of the batch, the cache and drafts. On CPUs "
            "it always is",
            flag="`--deterministic`, `--no-deterministic`",
            default="see [the same bits](gpu.md#the-same-bits)",
        ),
    ] = None
    max_context: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        about(
            "Prompt plus output, in tokens",
            flag="`--max-context`",
            default="the model's, or the size of a decode worker's KV pool if that is less",
        ),
    ] = None
    random_weights: Annotated[
        bool, about("Gives all workers the same random weights", flag="`--random-weights`")
    ] = False
    chat_template: Annotated[
        _Text | None,
        about("A file with a Jinja chat template, or the template itself", default="the model's"),
    ] = None
    tool_format: Annotated[
        Literal[ToolFormatName, "auto"],
        about("The [tool-call format](chat-formats.md). `auto` detects it from the chat template"),
    ] = "auto"
    image_hosts: Annotated[
        list[_Text], about("Hosts, as `name` or `name:port`, that image URLs may be fetched from")
    ] = []
    warm_up: Annotated[
        bool,
        about("Computes [the start of a chat's next turn](chat-formats.md#warm-ups) in idle time"),
    ] = True
    result_shape: Annotated[
        ResultShape,
        about("`legacy` selects [the older Workers AI result](api.md#legacy-result-shape)"),
    ] = "chat"
    defaults: Annotated[
        SamplingOptions, about("Sampling defaults, which override `generation_config.json`")
    ] = field(default_factory=SamplingOptions)
    targets: Annotated[Targets, about("The latencies that routers aim for")] = Targets()
    failover: Annotated[
        Failover, about("What happens when [a worker is lost](failover.md#what-each-loss-does)")
    ] = Failover()
    scaling: Annotated[
        Scaling, about("How groups with `{min, max}` replicas [autoscale](scaling.md#autoscaling)")
    ] = Scaling()
    price: Annotated[
        Price | None, about("In [USD per million tokens](accounts.md#usage-and-prices)")
    ] = None
    groups: Annotated[
        list[Group],
        about(
            "Sets of identical replicas. At least one must be `auto` or `decode`",
            default="one prefill and one decode worker; only the latter if there are "
            "[too few GPUs](parallelism.md#gpus)",
        ),
    ] = field(default_factory=_DefaultGroups)

    @property
    def title(self) -> str:
        return self.name or self.source

    @property
    def has_default_groups(self) -> bool:
        return isinstance(self.groups, _DefaultGroups)

    @property
    def draft_settings(self) -> Draft | None:
        draft = Draft(source=self.draft) if isinstance(self.draft, str) else self.draft
        return draft if draft and draft.source.lower() != NO_DRAFT else None

    @property
    def device(self) -> Device | None:
        """The first device that a group names, which applies to the groups that name none."""
        named = (group.runs_on for group in self.groups if group.replicas and group.runs_on)
        draft = self.draft_settings
        needs_cpu = "int8" in (self.quantize, draft and draft.quantize)
        return next(named, "cpu" if needs_cpu else None)

    @property
    def accelerators(self) -> list[str]:
        return [group.accelerator for group in self.groups if group.replicas and group.accelerator]


class Config(Struct, kw_only=True):
    models: Annotated[list[Model], Meta(min_length=1), about("The models to serve")]
    listen: Annotated[Listen, about("Where clients connect")] = field(default_factory=Listen)
    routers: Annotated[
        int,
        Meta(ge=1, le=64),
        about("Router replicas, for each name in `router_nodes`", flag="`--routers`"),
    ] = 1
    router_nodes: Annotated[
        list[NodesName],
        Meta(max_length=64),
        about(
            "On several machines, the names of [the routers' nodes]"
            "(operations.md#surviving-the-head). `head` is Ray's head",
            default="`head`, and with PostgreSQL the groups' nodes too",
        ),
    ] = []
    router_memory: Annotated[
        Size,
        about(
            "Each router's [budget](api.md#memory) for requests' bodies, images and grammars",
            default="`4GiB`",
        ),
    ] = DEFAULT_MEMORY
    drain_seconds: Annotated[
        float,
        Meta(ge=0, le=3600),
        about(
            "How long running requests have to finish when the cluster "
            "[stops](failover.md#stopping)",
            flag="`--drain-seconds`",
        ),
    ] = DEFAULT_DRAIN_SECONDS
    state_dir: Annotated[
        _Text | None,
        about(
            "Holds the database, and the [log](configuration.md#logs), `cluster-PORT.log`",
            flag="`--state-dir`",
            default="`$XDG_STATE_HOME/baton`, or `~/.local/state/baton`",
        ),
    ] = None
    kv_disk_dir: Annotated[
        _Text | None, about("Holds the [disk tiers](routing.md#tiers)", default="`state_dir`")
    ] = None
    log_level: Annotated[
        LogLevel,
        about(
            "`warning` turns off [the request log](telemetry.md#the-request-log). `debug` adds "
            "each placement decision, with its candidates",
            flag="`--log-level`",
        ),
    ] = "info"
    database: Annotated[
        _Text | None,
        about(
            "A [SQLite file or a PostgreSQL URL](accounts.md#the-database)",
            flag="`--database`, `BATON_DATABASE`",
            default="`baton.db` in `state_dir`",
        ),
    ] = None
    limits: Annotated[
        Limits, about("[Rate limits](accounts.md#limits) for each account", default="none")
    ] = Limits()
    accounts: Annotated[
        dict[AccountName, Limits], about("Rate limits by account name, which override `limits`")
    ] = {}
    usage_days: Annotated[
        Days, about("How long each request's [usage](accounts.md#usage-and-prices) is kept")
    ] = 90
    queue: Annotated[QueueSettings, about("The batch API's [settings](batches.md#settings)")] = (
        QueueSettings()
    )
    responses: Annotated[
        ResponseSettings, about("What the Responses API [stores](responses.md#retention)")
    ] = ResponseSettings()
    webhooks: Annotated[
        list[Webhook], Meta(max_length=64), about("Where [batch events](batches.md#events) go")
    ] = []

    @property
    def state_folder(self) -> Path:
        default = Path(os.environ.get("XDG_STATE_HOME") or "~/.local/state", "baton")
        return expand(self.state_dir or str(default)).absolute()

    @property
    def disk_folder(self) -> Path:
        return expand(self.kv_disk_dir).absolute() if self.kv_disk_dir else self.state_folder

    @property
    def database_location(self) -> str:
        if self.database:
            return locate_database(self.database, Path())
        return str(self.state_folder / "baton.db")
