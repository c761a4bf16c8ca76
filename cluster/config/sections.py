"""The sections of the cluster file. Its schema and its reference page are made from these."""

import os
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from baton.about import Size, about, takes
from baton.errors import SetupError
from baton.models.layout import Layout
from baton.specs import (
    AccountName,
    Bounds,
    Device,
    DType,
    Failover,
    Price,
    ResultShape,
    Role,
    SamplingOptions,
    Scaling,
    Targets,
    ToolFormatName,
)
from cluster.config.paths import expand, locate_database
from cluster.config.sizes import parse_size
from router.settings import Days, Limits, QueueSettings, Webhook

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_GRPC_PORT = 9000
ACCELERATOR_MEMORY = {"H100": "80GiB", "H200": "140GiB"}
NODES_PATTERN = r"^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$(?!\n)"  # a label's value, in Ray

LogLevel = Literal["warning", "info", "debug"]

_Port = Annotated[int, Meta(ge=1, le=65535)]
_Ranks = Annotated[int, Meta(ge=1, le=1024)]
_Text = Annotated[str, Meta(min_length=1)]
_Seconds = Annotated[float, Meta(ge=1, le=86_400)]
_GroupName = Annotated[
    str,
    Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$(?!\n)"),
    takes("a name of up to 63 letters, digits and `_.-` that begins with a letter or digit"),
]
_NodesName = Annotated[
    str,
    Meta(pattern=NODES_PATTERN),
    takes("a name of up to 63 letters, digits and `_.-`, with a letter or digit at each end"),
]
_BY_DEVICE = "[by device](configuration.md#devices)"


class Listen(Struct, kw_only=True):
    host: Annotated[_Text, about("The address of both listeners", flag="`--host`")] = "127.0.0.1"
    port: Annotated[_Port, about("For HTTP", flag="`--port`")] = 8000
    grpc_port: Annotated[
        _Port | None,
        about(
            "For the [gRPC API](api.md#grpc)",
            flag="`--grpc-port`",
            default=f"{DEFAULT_GRPC_PORT}, or a free port if that is taken",
        ),
    ] = None
    open: Annotated[
        bool,
        about(
            "Needs no [key](accounts.md#keys) on any address, while none is in force",
            flag="`--open`",
        ),
    ] = False


class Group(Struct, kw_only=True):
    role: Annotated[Role, about("Whether its workers compute prompts or generate tokens")]
    name: Annotated[_GroupName | None, about("Begins its workers' ids", default="the role")] = None
    replicas: Annotated[
        Annotated[int, Meta(ge=0, le=1024)] | Bounds,
        about(
            "A number, or `{min, max}` to [autoscale](scaling.md#autoscaling). The two flags "
            "cannot be combined with `--config`",
            flag="`--prefill`, `--decode`",
        ),
    ] = 1
    accounts: Annotated[
        list[AccountName],
        about(
            "[Dedicates](accounts.md#what-accounts-share) the group to these",
            default="all that have no group of their own",
        ),
    ] = []
    nodes: Annotated[
        _NodesName | None,
        about(
            "On a cluster of several machines, keeps the group to the nodes that were started "
            "with this name (`baton node --name`)",
            default="the nodes named after its role, if there are any, and otherwise any node",
        ),
    ] = None
    tp: Annotated[
        _Ranks, about("Each replica's [tensor-parallel](parallelism.md) ranks", flag="`--tp`")
    ] = 1
    dp: Annotated[_Ranks, about("Each replica's [data-parallel](parallelism.md) workers")] = 1
    ep: Annotated[
        _Ranks, about("The ranks that a replica's [experts are divided](parallelism.md) between")
    ] = 1
    device: Annotated[
        Device | None,
        about(
            "Where it runs. A model's groups must agree, since the KV format differs",
            flag="`--device`",
            default="that of the model's other groups, or "
            "[what is usable](configuration.md#devices)",
        ),
    ] = None
    accelerator: Annotated[
        _Text | None,
        about(
            "A GPU type, such as `H100`, which implies `cuda`. `baton check` plans for it; `baton "
            "serve` refuses unless every usable GPU has these words in its name. All of a model's "
            "groups have one or none"
        ),
    ] = None
    accelerator_memory: Annotated[
        Size | None,
        about(
            "For `baton check`, which needs it for other types",
            default=", ".join(f"{size} for `{name}`" for name, size in ACCELERATOR_MEMORY.items()),
        ),
    ] = None
    kv_memory: Annotated[
        Size | None,
        about(
            "Each rank's pool. `2GiB` and `2G` are binary, `2GB` is decimal",
            flag="`--kv-memory`",
            default="[a share of free memory](configuration.md#memory)",
        ),
    ] = None
    kv_host_memory: Annotated[
        Size | None,
        about(
            "Each worker's [tier](routing.md#tiers) in host memory, over all its ranks. It holds "
            "at most 4,194,304 blocks",
            flag="`--kv-host-memory`",
        ),
    ] = None
    kv_disk: Annotated[
        Size | None,
        about(
            "Each worker's [tier](routing.md#tiers) on disk, over all its ranks. It holds at most "
            "4,194,304 blocks",
            flag="`--kv-disk`",
        ),
    ] = None
    threads: Annotated[
        Annotated[int, Meta(ge=1, le=1024)] | None,
        about(
            "Each rank's CPU kernel threads. Workers share cores, so this need not be divided",
            default="the physical cores, divided between ranks that step together",
        ),
    ] = None
    step_tokens: Annotated[
        Annotated[int, Meta(ge=16, le=16_384)] | None,
        about(
            "Tokens in one step. Beside running streams, prompts get half; a tail that short is "
            "never sent to a prefill worker",
            default=_BY_DEVICE,
        ),
    ] = None
    max_running: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        about("Sequences in a batch. Each of a request's `n` choices is one", default=_BY_DEVICE),
    ] = None
    max_queued: Annotated[
        Annotated[int, Meta(ge=0)] | None,
        about(
            "Sequences that may wait beyond `max_running`, before their account's requests get 429",
            default=_BY_DEVICE,
        ),
    ] = None
    draft_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=256)] | None,
        about(
            "The most tokens that a decode worker [guesses](performance.md#speculation) for a "
            "stream in one step. Guesses take only what is left of `step_tokens` and "
            "`max_running`. 0 turns speculation off",
            flag="`--draft-tokens`",
            default=_BY_DEVICE,
        ),
    ] = None
    transfer_timeout: Annotated[
        _Seconds,
        about(
            "Seconds that a lease lasts without renewal, and that a pull waits without progress. "
            "Keep it above the time of one prefill step, and equal between groups"
        ),
    ] = 30
    backlog_pace: Annotated[
        Annotated[float, Meta(ge=0, le=100)] | None,
        about(
            "While two or more of its prompts wait on a prefill worker of the same machine, a "
            "decode worker starts steps at least this many of its shortest steps apart. 0 favours "
            "running streams over throughput and first tokens",
            default=_BY_DEVICE,
        ),
    ] = None
    step_timeout: Annotated[
        _Seconds,
        about(
            "Seconds that a step may take, before the replica fails. An image may take ten times "
            "as long"
        ),
    ] = 120
    drain_timeout: Annotated[
        _Seconds, about("Seconds that a worker has to [hand over](scaling.md#draining) its work")
    ] = 120

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.dp, self.ep)

    @property
    def fewest(self) -> int:
        """Replicas, while it is in use."""
        return self.replicas.awake if isinstance(self.replicas, Bounds) else self.replicas

    @property
    def most(self) -> int:
        return self.replicas.max if isinstance(self.replicas, Bounds) else self.replicas

    @property
    def ranks(self) -> int:
        return self.most * self.layout.ranks

    @property
    def runs_on(self) -> Device | None:
        return "cuda" if self.accelerator else self.device

    @property
    def local_gpu(self) -> bool:
        return self.device == "cuda" and not self.accelerator

    @property
    def accelerator_bytes(self) -> int:
        size = self.accelerator_memory or ACCELERATOR_MEMORY.get(self.accelerator or "")
        if size is None:
            raise SetupError(
                f"the accelerator {self.accelerator!r} needs an accelerator_memory; Baton knows "
                f"only that of {' and '.join(ACCELERATOR_MEMORY)}."
            )
        return parse_size(size, "accelerator_memory")


class _DefaultGroups(list[Group]):
    """Its type tells it from the same groups written out."""

    def __init__(self) -> None:
        super().__init__([Group(role="prefill"), Group(role="decode")])


class Model(Struct, kw_only=True):
    source: Annotated[_Text, about("A [folder or a hub id](models.md)", flag="MODEL")]
    name: Annotated[_Text | None, about("What clients call it", default="`source`")] = None
    aliases: Annotated[
        list[_Text],
        about(
            "Other names that clients may call it. In one, `*` stands for any text, as in "
            "`claude-*`. An exact name wins, and then the longest pattern"
        ),
    ] = []
    revision: Annotated[
        _Text | None, about("A branch, tag or commit on the hub", default="`main`")
    ] = None
    dtype: Annotated[
        Literal[DType, "auto"],
        about("Of weights and KV. `auto` is the checkpoint's", flag="`--dtype`"),
    ] = "auto"
    quantize: Annotated[
        Literal["none", "int8"],
        about(
            "`int8` [rounds the weights](performance.md#int8-weights) as they load, to about half "
            "their size. It needs `cpu`",
            flag="`--quantize`",
        ),
    ] = "none"
    kv_dtype: Annotated[
        Literal["auto", "fp8"],
        about(
            "`auto` is the same as `dtype`. `fp8` takes one byte a value. It needs `cuda` and "
            "compute capability 8.9 or later",
            flag="`--kv-dtype`",
        ),
    ] = "auto"
    max_context: Annotated[
        Annotated[int, Meta(ge=2)] | None,
        about(
            "Prompt plus output, in tokens",
            flag="`--max-context`",
            default="the model's, or what a decode pool holds if that is less",
        ),
    ] = None
    random_weights: Annotated[
        bool,
        about(
            "Every worker draws the same weights instead of loading any", flag="`--random-weights`"
        ),
    ] = False
    chat_template: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        about("A file with a Jinja chat template, or the template itself", default="the model's"),
    ] = None
    tool_format: Annotated[
        Literal[ToolFormatName, "auto"],
        about("How it [writes tool calls](chat-formats.md). `auto` learns that from the template"),
    ] = "auto"
    image_hosts: Annotated[
        list[_Text], about("Hosts, as `name` or `name:port`, that image URLs may be fetched from")
    ] = []
    result_shape: Annotated[
        ResultShape,
        about(
            "`legacy` gives the run route [the older Workers AI result](api.md#legacy-result-shape)"
        ),
    ] = "chat"
    defaults: Annotated[
        SamplingOptions,
        about(
            "For sampling. A request overrides these, and these override `generation_config.json`"
        ),
    ] = field(default_factory=SamplingOptions)
    targets: Annotated[Targets, about("The latencies that routers aim for")] = Targets()
    failover: Annotated[
        Failover, about("What [the loss of a worker](failover.md#what-each-loss-does) does")
    ] = Failover()
    scaling: Annotated[
        Scaling, about("How groups with `{min, max}` replicas [autoscale](scaling.md#autoscaling)")
    ] = Scaling()
    price: Annotated[
        Price | None, about("In [USD for a million tokens](accounts.md#usage-and-prices)")
    ] = None
    groups: Annotated[
        list[Group],
        about(
            "Sets of identical replicas. At least one decode replica is needed",
            default="one prefill and one decode worker; only the latter if "
            "[GPUs are short](parallelism.md#gpus)",
        ),
    ] = field(default_factory=_DefaultGroups)

    @property
    def title(self) -> str:
        return self.name or self.source

    @property
    def has_default_groups(self) -> bool:
        return isinstance(self.groups, _DefaultGroups)

    @property
    def device(self) -> Device | None:
        """A group that names none follows the others."""
        named = (group.runs_on for group in self.groups if group.replicas and group.runs_on)
        return next(named, "cpu" if self.quantize == "int8" else None)

    @property
    def accelerators(self) -> list[str]:
        return [group.accelerator for group in self.groups if group.replicas and group.accelerator]


class Config(Struct, kw_only=True):
    models: Annotated[list[Model], Meta(min_length=1), about("The models to serve")]
    listen: Annotated[Listen, about("Where clients connect")] = field(default_factory=Listen)
    routers: Annotated[int, Meta(ge=1, le=64), about("Router replicas", flag="`--routers`")] = 1
    state_dir: Annotated[
        _Text | None,
        about(
            "Holds the database, and the log of the last run, `cluster-PORT.log`",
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
            "`warning` leaves out [each request's line](telemetry.md#the-request-log). `debug` "
            "adds each placement, with its candidates",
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
        dict[AccountName, Limits],
        about("Rate limits by account name. What one leaves out comes from `limits`"),
    ] = {}
    usage_days: Annotated[
        Days, about("How long each request's [usage](accounts.md#usage-and-prices) is kept")
    ] = 90
    queue: Annotated[
        QueueSettings, about("The asynchronous API's [settings](batches.md#settings)")
    ] = QueueSettings()
    webhooks: Annotated[
        list[Webhook],
        Meta(max_length=64),
        about("Where the asynchronous API's [events](batches.md#events) go"),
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
        return (
            locate_database(self.database, Path())
            if self.database
            else str(self.state_folder / "baton.db")
        )
