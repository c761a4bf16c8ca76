"""The model and group settings that the launcher resolves and passes to routers and workers."""

from decimal import Decimal
from typing import Annotated, Literal

from blake3 import blake3
from msgspec import Meta, Struct

from baton.about import about, takes
from baton.blocks import DType, KVType, blocks_for
from baton.models.architecture import Architecture
from baton.models.cache import KVSpec, block_parts, state_parts
from baton.models.draft import DraftArchitecture
from baton.models.layout import Layout
from baton.tool_format_names import ToolFormatName

IMAGE_CACHE_BYTES = 256 << 20  # each worker's cache of encoded images
_SHORT_CONTEXT = 8192

Device = Literal["cpu", "cuda"]
Role = Literal["prefill", "decode"]
GroupRole = Literal["prefill", "decode", "auto"]  # routers move `auto` workers between the two
ResultShape = Literal["chat", "legacy"]  # the reply format of the Workers AI run route

Temperature = Annotated[float, Meta(ge=0, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=2)]
TokenCount = Annotated[int, Meta(ge=1)]
AccountName = Annotated[
    str,
    Meta(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.-]{0,63}$(?!\n)"),
    takes("a name of up to 64 letters, digits and `_.-` that begins with a letter or digit"),
]
_Dollars = Annotated[
    Decimal,
    Meta(extra_json_schema={"minimum": 0, "maximum": 10**6}),
    takes("a number from 0 to 1,000,000"),
]
_Fraction = Annotated[
    Decimal, Meta(extra_json_schema={"minimum": 0, "maximum": 1}), takes("a number from 0 to 1")
]


class SamplingOptions(Struct, kw_only=True):
    """Settings that a request, the cluster file and `generation_config.json` may each give."""

    temperature: Annotated[Temperature | None, about("0 is greedy decoding")] = None
    top_p: Annotated[
        Probability | None, about("Keeps the likeliest tokens that add up to this probability")
    ] = None
    top_k: Annotated[
        TopK | None, about("Keeps this many of the likeliest tokens; 0 and -1 keep all")
    ] = None
    min_p: Annotated[
        Probability | None, about("Drops tokens with less than this share of the best probability")
    ] = None
    repetition_penalty: Annotated[
        RepetitionPenalty | None, about("Above 1, makes tokens that have occurred less likely")
    ] = None
    frequency_penalty: Annotated[
        Penalty | None, about("Subtracted from a token's logit once per time it was generated")
    ] = None
    presence_penalty: Annotated[
        Penalty | None, about("Subtracted from a token's logit if it was generated before")
    ] = None
    max_tokens: Annotated[TokenCount | None, about("The maximum output length")] = None

    def over(self, fallback: "SamplingOptions") -> "SamplingOptions":
        return SamplingOptions(**fallback.given() | self.given())

    def given(self) -> dict:
        values = {name: getattr(self, name) for name in SamplingOptions.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}


class Targets(Struct, frozen=True, kw_only=True):
    ttft: Annotated[
        float,
        Meta(ge=0.001, le=86_400),
        about(
            "The time to first token (TTFT), in seconds, that [placement](routing.md) aims for",
            flag="`--ttft-target`",
        ),
    ] = 2.0
    ttft_multiple: Annotated[
        float,
        Meta(ge=1, le=1000),
        about(
            "A long prompt's TTFT target is this many times its prefill on an idle worker "
            "with nothing cached, if that is more than `ttft`"
        ),
    ] = 5.0
    inter_token: Annotated[
        Annotated[float, Meta(ge=0.0001, le=60)] | None,
        about(
            "The target for a request's mean inter-token latency (ITL), in seconds. Other "
            "requests' prompts may [pause](routing.md#pauses) a stream for three times as long. If "
            "you set it, new requests [wait](routing.md#keeping-the-itl-target) rather than make "
            "streams miss it",
            flag="`--inter-token-target`",
            default="five idle steps, or 0.025 if that is more",
        ),
    ] = None
    deadline: Annotated[
        float,
        Meta(ge=0.001, le=86_400),
        about("A request is [refused](failover.md#admission) if it would wait longer for a token"),
    ] = 120


class Failover(Struct, frozen=True, kw_only=True):
    max_tries: Annotated[
        int, Meta(ge=2, le=100), about("A request gets a 500 after losing this many workers")
    ] = 3
    wait_seconds: Annotated[
        float,
        Meta(ge=0, le=86_400),
        about(
            "How long a request waits for a decode worker. Set it above the model's load time if "
            "the model has one replica or [scales to zero](scaling.md#autoscaling)"
        ),
    ] = 120
    silence_seconds: Annotated[
        float, Meta(ge=2, le=15), about("A worker that is silent for this long counts as lost")
    ] = 4


class Bounds(Struct, frozen=True, kw_only=True):
    """The replica range of an autoscaled group."""

    min: Annotated[
        int, Meta(ge=0, le=1024), about("The fewest replicas. With 0, an idle group has none")
    ] = 1
    max: Annotated[int, Meta(ge=1, le=1024), about("The most replicas")]

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError("`min` cannot be more than `max`. Lower it, or raise `max`")

    @property
    def awake(self) -> int:
        """The minimum while the group is in use. Only an idle group scales to zero."""
        return self.min or 1


class Scaling(Struct, frozen=True, kw_only=True):
    accelerators: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        about("The most ranks that the model's groups may have in total", default="no limit"),
    ] = None
    up_seconds: Annotated[
        float, Meta(ge=1, le=86_400), about("Demand is averaged over about this long")
    ] = 10
    down_seconds: Annotated[
        float, Meta(ge=1, le=86_400), about("A group shrinks after being too large for this long")
    ] = 300


class Price(Struct, frozen=True, kw_only=True):
    input: Annotated[_Dollars, about("USD per million prompt tokens")]
    cached_input: Annotated[
        _Dollars | None, about("USD per million cached prompt tokens", default="`input`")
    ] = None
    output: Annotated[_Dollars, about("USD per million generated tokens")]
    batch_discount: Annotated[
        _Fraction | None, about("The share of each price that batches and flex requests do not pay")
    ] = None

    def __post_init__(self) -> None:
        amounts = {"input": self.input, "cached_input": self.cached, "output": self.output}
        for name, amount in amounts.items():
            if not (amount.is_finite() and 0 <= amount <= 10**6 and amount == round(amount, 12)):
                raise ValueError(f"`{name}` should be from 0 to a million, with up to 12 decimals")
        if self.cached > self.input:
            raise ValueError("`cached_input` cannot be more than `input`. Lower it")
        if (share := self.batch_discount) and not (share.is_finite() and 0 <= share <= 1):
            raise ValueError("`batch_discount` should be from 0 to 1, such as 0.5 for half price")

    @property
    def cached(self) -> Decimal:
        return self.input if self.cached_input is None else self.cached_input

    def for_batches(self) -> "Price":
        if not self.batch_discount:
            return self
        amounts = {"input": self.input, "cached_input": self.cached, "output": self.output}
        return Price(**{n: round(a * (1 - self.batch_discount), 12) for n, a in amounts.items()})


class HubSource(Struct, frozen=True):
    repo: str
    commit: str  # never a branch, which could move between one node's download and another's


class DraftSpec(Struct, kw_only=True):
    name: str  # its `source`, or "mtp"
    folder: str  # for MTP, the target's
    hub: HubSource | None = None
    architecture: DraftArchitecture
    int8: bool = False
    fixed_tokens: int = 0  # if set, each stream drafts this many in each step, whatever they cost


class ModelSpec(Struct, kw_only=True):
    name: str
    aliases: list[str] = []
    folder: str
    hub: HubSource | None = None  # where a node downloads the model if it lacks `folder`
    architecture: Architecture
    draft: DraftSpec | None = None
    dtype: DType
    fp8_kv: bool = False
    int8: bool = False  # weights are quantized as they load
    deterministic: bool | None = None  # as the cluster file gives it; see `GroupSpec.deterministic`
    max_context: int
    stop_tokens: list[int] = []
    defaults: SamplingOptions
    instant_defaults: SamplingOptions | None = None  # replace `defaults` when thinking is off
    random_weights: bool = False
    chat_template: str | None = None  # Jinja source that overrides the model's template
    tool_format: ToolFormatName | None = None  # None to recognise it from the template
    image_hosts: list[str] = []
    warm_up: bool = True
    result_shape: ResultShape = "chat"
    targets: Targets = Targets()
    price: Price | None = None
    failover: Failover = Failover()
    scaling: Scaling = Scaling()
    protocol: int = 0  # the `PROTOCOL_VERSION` of the release that planned this model

    @property
    def compatibility_hash(self) -> str:
        """A hash of what a router and its workers must share: tokenizer, context and protocol."""
        return blake3(ascii((self.folder, self.max_context, self.protocol)).encode()).hexdigest(8)

    @property
    def kv(self) -> KVSpec:
        dtype: KVType = "float8_e4m3fn" if self.fp8_kv else self.dtype
        parts = block_parts(self.architecture, dtype)
        if draft := self.draft:
            parts += block_parts(draft.architecture.shape, dtype, draft.architecture)
        return KVSpec(parts)

    @property
    def state(self) -> KVSpec | None:
        """What a sequence keeps for window and recurrent layers, if the model has any."""
        parts = state_parts(self.architecture, self.dtype)
        return KVSpec(parts) if parts else None

    def useful_blocks(self, sequences: int) -> int:
        """Caps the default pool, since a tiny model cannot use the millions of blocks that fit."""
        return max(1 << 16, sequences * blocks_for(self.max_context))


class GroupSpec(Struct, kw_only=True):
    """Identical replicas of one model and role."""

    name: str
    role: GroupRole
    model: ModelSpec
    replicas: int  # the initial count, if the group autoscales
    kv_blocks: int  # in each rank's pool
    state_slots: int = 0  # in each rank's state pool; 0 if the model has no `state`
    state_share: float | None = None  # the states' share of a measured pool; None for the default
    threads: int
    step_tokens: int
    max_running: int
    max_queued: int
    transfer_timeout: float
    bounds: Bounds | None = None
    drain_timeout: float = 120
    accounts: list[str] = []  # the accounts that the group is dedicated to
    nodes: str | None = None  # the name of the nodes that the group is restricted to
    host_blocks: int = 0  # in each worker's tier, over all its shards
    disk_blocks: int = 0
    host_states: int = 0
    disk_states: int = 0
    disk_folder: str = ""
    backlog_pace: float = 0
    draft_tokens: int = 0
    layout: Layout = Layout()
    step_timeout: float = 120
    device: Device = "cpu"
    accelerator: str | None = None
    gpu_share: float = 1  # the fraction of a GPU that each rank gets
    gpu_bytes: int = 0  # each rank's budget for weights, activations and the KV pool
    measures_pool: bool = False  # the pools' sizes are estimates; ranks size them after loading
    rank_bytes: int = 0  # the size of the weights on the largest rank
    draft_bytes: int = 0  # the draft model's part of `rank_bytes`
    host_bytes: int = 0  # the host memory that one replica needs, including its KV pools
    default_pool: int = 0  # the pool size in bytes of a CPU rank that has no `kv_memory`

    @property
    def can_decode(self) -> bool:
        return self.role != "prefill"

    @property
    def gpus(self) -> float:
        """The GPUs that one replica needs."""
        return self.layout.ranks * self.gpu_share if self.device == "cuda" else 0

    @property
    def worker_blocks(self) -> int:
        """The distinct blocks that one worker holds."""
        return self.kv_blocks * self.layout.dcp

    @property
    def overlaps(self) -> bool:
        """Whether scheduling overlaps the previous step. On CPUs they would compete for cores."""
        return self.device == "cuda"

    @property
    def deterministic(self) -> bool:
        """Whether a token's logits must not depend on the batch. On CPUs they never do.

        On GPUs it is the default where it gives up none of the faster paths: expanded MLA, cuDNN's
        attention to long contexts, and NCCL's sums over more than two ranks.
        """
        model, layout = self.model, self.layout
        if self.device == "cpu" or model.deterministic is not None:
            return self.device == "cpu" or bool(model.deterministic)
        ranks = layout.ranks if layout.lockstep else layout.shards
        return not model.architecture.latent and model.max_context <= _SHORT_CONTEXT and ranks <= 2

    @property
    def shares_hardware(self) -> bool:
        """Whether a worker may share its cores or its GPU with other workers."""
        return self.device == "cpu" or self.gpu_share < 1

    @property
    def workers(self) -> int:
        return self.replicas * self.layout.dp

    @property
    def may_sleep(self) -> bool:
        return self.bounds is not None and self.bounds.min == 0
