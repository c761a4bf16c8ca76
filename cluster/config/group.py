"""The cluster file's section for a group: a set of identical replicas of one model and role."""

from typing import Annotated

from msgspec import Meta, Struct

from baton.about import Size, about, takes
from baton.errors import SetupError
from baton.models.layout import Layout
from baton.specs import AccountName, Bounds, Device, GroupRole
from cluster.config.sizes import parse_size

ACCELERATOR_MEMORY = {"H100": "80GiB", "H200": "140GiB"}
NODES_PATTERN = r"^[A-Za-z0-9]([A-Za-z0-9_.-]{0,61}[A-Za-z0-9])?$(?!\n)"  # a valid Ray label value

_Count = Annotated[int, Meta(ge=1, le=1024)]
_Seconds = Annotated[float, Meta(ge=1, le=86_400)]
_GroupName = Annotated[
    str,
    Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,62}$(?!\n)"),
    takes("a name of up to 63 letters, digits and `_.-` that begins with a letter or digit"),
]
NodesName = Annotated[
    str,
    Meta(pattern=NODES_PATTERN),
    takes("a name of up to 63 letters, digits and `_.-`, with a letter or digit at each end"),
]
_BY_DEVICE = "[by device](configuration.md#devices)"
_TIER = "Each worker's KV [tier](routing.md#tiers) {}, over all its ranks. At most 4,194,304 blocks"


class Group(Struct, kw_only=True):
    role: Annotated[
        GroupRole,
        about(
            "Whether the workers compute prompts or generate tokens. `auto` workers [move between "
            "the two](configuration.md#roles) as the load changes"
        ),
    ]
    name: Annotated[_GroupName | None, about("Prefix of the worker ids", default="the role")] = None
    replicas: Annotated[
        Annotated[int, Meta(ge=0, le=1024)] | Bounds,
        about(
            "A number, or `{min, max}` to [autoscale](scaling.md#autoscaling). The flags "
            "cannot be combined with `--config`",
            flag="`--workers`, `--prefill`, `--decode`",
        ),
    ] = 1
    accounts: Annotated[
        list[AccountName],
        about(
            "[Dedicates](accounts.md#what-accounts-share) the group to these accounts",
            default="all accounts that have no dedicated group",
        ),
    ] = []
    nodes: Annotated[
        NodesName | None,
        about(
            "Restricts the group to the nodes that were started with this `baton node --name`",
            default="the nodes named after its role, if there are any, and otherwise any node",
        ),
    ] = None
    tp: Annotated[
        _Count, about("[Tensor-parallel](parallelism.md) ranks per worker", flag="`--tp`")
    ] = 1
    dcp: Annotated[
        _Count,
        about(
            "[Decode context parallelism](parallelism.md#decode-context-parallelism): this many "
            "of the `tp` ranks divide a KV head's blocks instead of repeating them",
            flag="`--dcp`",
        ),
    ] = 1
    dp: Annotated[_Count, about("[Data-parallel](parallelism.md) workers per replica")] = 1
    ep: Annotated[_Count, about("[Expert-parallel](parallelism.md) ranks per replica")] = 1
    device: Annotated[
        Device | None,
        about(
            "Where the workers run. A model's groups must agree, because the KV format differs",
            flag="`--device`",
            default="that of the model's other groups, or [detected](configuration.md#devices)",
        ),
    ] = None
    accelerator: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        about(
            "A GPU type, such as `H100`. Implies `cuda`. `baton check` plans for this type, and "
            "`baton serve` requires its words in the name of every usable GPU. Set it on all of a "
            "model's groups or on none"
        ),
    ] = None
    accelerator_memory: Annotated[
        Size | None,
        about(
            "The memory of one such GPU. `baton check` needs it for types that have no default",
            default=", ".join(f"{size} for `{name}`" for name, size in ACCELERATOR_MEMORY.items()),
        ),
    ] = None
    kv_memory: Annotated[
        Size | None,
        about(
            "Each rank's KV pool. `2GiB` and `2G` are binary, `2GB` is decimal",
            flag="`--kv-memory`",
            default="[a share of free memory](configuration.md#memory)",
        ),
    ] = None
    kv_host_memory: Annotated[
        Size | None, about(_TIER.format("in host memory"), flag="`--kv-host-memory`")
    ] = None
    kv_disk: Annotated[Size | None, about(_TIER.format("on disk"), flag="`--kv-disk`")] = None
    state_share: Annotated[
        Annotated[float, Meta(ge=0.01, le=0.99)] | None,
        about(
            "The share of `kv_memory` and of each tier that holds the [states]"
            "(configuration.md#states) of window and recurrent layers, if the model has any",
            default="what sessions of 24,576 tokens need, and more for a full batch",
        ),
    ] = None
    threads: Annotated[
        _Count | None,
        about(
            "CPU kernel threads per rank. Workers share cores, so there is no need to divide them",
            default="the physical cores, divided between ranks that step together",
        ),
    ] = None
    step_tokens: Annotated[
        Annotated[int, Meta(ge=16, le=16_384)] | None,
        about(
            "The token budget of one step. While decodes are running, prompts get at most half of "
            "it, and less where that would [pause streams](routing.md#pauses) for too long. "
            "An `auto` worker then gives them at most 512",
            default=_BY_DEVICE,
        ),
    ] = None
    max_running: Annotated[
        Annotated[int, Meta(ge=1, le=4096)] | None,
        about("Sequences in a batch. A request counts once for each of `n`", default=_BY_DEVICE),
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
            "The most [draft tokens](drafts.md) per sequence and step, within "
            "what is left of `step_tokens` and `max_running`. 0 turns speculative decoding off",
            flag="`--draft-tokens`",
            default="32, or 7 for a model with [states](configuration.md#states)",
        ),
    ] = None
    transfer_timeout: Annotated[
        _Seconds,
        about(
            "Seconds that a KV lease lasts without renewal, and that a pull waits without "
            "progress. Keep it above the time of one prefill step, and equal between groups"
        ),
    ] = 30
    backlog_pace: Annotated[
        Annotated[float, Meta(ge=0, le=100)] | None,
        about(
            "Slows a worker's decodes while two or more of its prompts wait on a prefill worker of "
            "the same machine: steps start at least this multiple of its shortest step apart, with "
            "a sleep of at most two ITL targets. 0 favours ITL over throughput and TTFT",
            default=_BY_DEVICE,
        ),
    ] = None
    step_timeout: Annotated[
        _Seconds,
        about("Seconds that a step may take before the replica fails. Ten times that for an image"),
    ] = 120
    drain_timeout: Annotated[
        _Seconds, about("Seconds that a stopping worker has to [drain](scaling.md#draining)")
    ] = 120

    @property
    def title(self) -> str:
        return self.name or self.role

    @property
    def can_decode(self) -> bool:
        return self.role != "prefill"

    @property
    def layout(self) -> Layout:
        return Layout(self.tp, self.dp, self.ep, self.dcp)

    @property
    def min_replicas(self) -> int:
        """The minimum while the group is in use. An idle group may scale to zero."""
        return self.replicas.awake if isinstance(self.replicas, Bounds) else self.replicas

    @property
    def max_replicas(self) -> int:
        return self.replicas.max if isinstance(self.replicas, Bounds) else self.replicas

    @property
    def ranks(self) -> int:
        return self.max_replicas * self.layout.ranks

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
