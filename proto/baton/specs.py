"""What the cluster decides once and hands down to routers and workers."""

from decimal import Decimal
from typing import Annotated, Literal

from blake3 import blake3
from msgspec import Meta, Struct
from msgspec.structs import replace

from baton.about import about, takes
from baton.models.architecture import Architecture
from baton.models.layout import Layout

BLOCK_TOKENS = 16
IMAGE_CACHE_BYTES = 256 << 20  # of encoded images, on each worker

DType = Literal["bfloat16", "float16", "float32"]
KVType = DType | Literal["float8_e4m3fn"]
Device = Literal["cpu", "cuda"]
Role = Literal["prefill", "decode"]
ResultShape = Literal["chat", "legacy"]  # of replies on the Workers AI run route
ToolFormatName = Literal[
    "kimi",
    "hermes",
    "granite",
    "llama3",
    "qwen_xml",
    "glm",
    "deepseek_v3",
    "deepseek_v31",
    "dsml",
    "generic",
]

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


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def element_bytes(dtype: KVType) -> int:
    return {"float32": 4, "float8_e4m3fn": 1}.get(dtype, 2)


class SamplingOptions(Struct, kw_only=True):
    """Settings that a request, the cluster file and `generation_config.json` may each give."""

    temperature: Annotated[Temperature | None, about("0 always takes the likeliest token")] = None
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
        Penalty | None, about("Taken from a token's logit for each time that it was generated")
    ] = None
    presence_penalty: Annotated[
        Penalty | None, about("Taken from a token's logit if it was generated before")
    ] = None
    max_tokens: Annotated[TokenCount | None, about("The longest output")] = None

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
            "Seconds to the first token that [placement](routing.md) aims to stay within. A long "
            "prompt gets five times its unloaded time, if that is more",
            flag="`--ttft-target`",
        ),
    ] = 2.0
    inter_token: Annotated[
        Annotated[float, Meta(ge=0.0001, le=60)] | None,
        about(
            "The same for a stream's mean seconds between tokens",
            flag="`--inter-token-target`",
            default="five idle steps, or 0.025 if that is more",
        ),
    ] = None
    deadline: Annotated[
        float,
        Meta(ge=0.001, le=86_400),
        about(
            "A request whose first token would take more seconds than this is "
            "[refused](failover.md#admission)"
        ),
    ] = 120


class Failover(Struct, frozen=True, kw_only=True):
    max_tries: Annotated[
        int,
        Meta(ge=2, le=100),
        about("A request gets a 500 once this many workers were lost under it"),
    ] = 3
    wait_seconds: Annotated[
        float,
        Meta(ge=0, le=86_400),
        about(
            "That a request waits for a decode worker. Raise it above the time that the model "
            "takes to load, if it has one replica or [sleeps](scaling.md#autoscaling)"
        ),
    ] = 120
    silence_seconds: Annotated[
        float, Meta(ge=2, le=15), about("After which a silent worker counts as lost")
    ] = 4


class Bounds(Struct, frozen=True, kw_only=True):
    """On the replicas of a group that scales."""

    min: Annotated[
        int, Meta(ge=0, le=1024), about("The fewest replicas. With 0, an idle group has none")
    ] = 1
    max: Annotated[int, Meta(ge=1, le=1024), about("The most replicas")]

    def __post_init__(self) -> None:
        if self.min > self.max:
            raise ValueError("`min` cannot be more than `max`. Lower it, or raise `max`")

    @property
    def awake(self) -> int:
        """The least while the group is in use."""
        return self.min or 1


class Scaling(Struct, frozen=True, kw_only=True):
    accelerators: Annotated[
        Annotated[int, Meta(ge=1)] | None,
        about("A budget for all the model's ranks together", default="no limit"),
    ] = None
    up_seconds: Annotated[
        float, Meta(ge=1, le=86_400), about("The need is averaged over about this long")
    ] = 10
    down_seconds: Annotated[
        float,
        Meta(ge=1, le=86_400),
        about("A group shrinks only once it has had replicas to spare for this long"),
    ] = 300


class Price(Struct, frozen=True, kw_only=True):
    """In USD for a million tokens."""

    input: Annotated[_Dollars, about("Of a million prompt tokens")]
    cached_input: Annotated[
        _Dollars | None, about("Of a million cached prompt tokens", default="`input`")
    ] = None
    output: Annotated[_Dollars, about("Of a million generated tokens")]

    def __post_init__(self) -> None:
        amounts = {"input": self.input, "cached_input": self.cached, "output": self.output}
        for name, amount in amounts.items():
            if not (amount.is_finite() and 0 <= amount <= 10**6 and amount == round(amount, 12)):
                raise ValueError(f"`{name}` should be from 0 to a million, with up to 12 decimals")
        if self.cached > self.input:
            raise ValueError("`cached_input` cannot be more than `input`. Lower it")

    @property
    def cached(self) -> Decimal:
        return self.input if self.cached_input is None else self.cached_input


class KVSpec(Struct, frozen=True):
    """The shape of a block: [KV head, layer, K|V, token, width]. A latent has no V."""

    heads: int
    layers: int
    pages: int
    width: int
    dtype: KVType

    @property
    def block_shape(self) -> tuple[int, ...]:
        return (self.heads, self.layers, self.pages, BLOCK_TOKENS, self.width)

    @property
    def head_bytes(self) -> int:
        return self.layers * self.pages * BLOCK_TOKENS * self.width * element_bytes(self.dtype)

    @property
    def block_bytes(self) -> int:
        return self.heads * self.head_bytes

    def shard(self, layout: Layout) -> "KVSpec":
        """What one rank holds of each block."""
        return replace(self, heads=len(layout.heads(0, self.heads)))


class HubSource(Struct, frozen=True):
    repo: str
    commit: str  # never a branch, which could move between one node's download and another's


class ModelSpec(Struct, kw_only=True):
    name: str
    aliases: list[str] = []
    folder: str
    hub: HubSource | None = None  # where a node that lacks the folder gets it
    architecture: Architecture
    dtype: DType
    fp8_kv: bool = False
    int8: bool = False  # weights are rounded to it as they load
    max_context: int
    stop_tokens: list[int] = []
    defaults: SamplingOptions
    instant_defaults: SamplingOptions | None = None  # in their place, with thinking turned off
    random_weights: bool = False
    chat_template: str | None = None  # Jinja, in the place of the folder's own
    tool_format: ToolFormatName | None = None  # None to recognise it from the template
    image_hosts: list[str] = []
    result_shape: ResultShape = "chat"
    targets: Targets = Targets()
    price: Price | None = None
    failover: Failover = Failover()
    scaling: Scaling = Scaling()
    protocol: int = 0  # the `PROTOCOL_VERSION` of the release that planned this model

    @property
    def edition(self) -> str:
        """Names what a router and a worker must agree on: vocabulary, context and protocol."""
        return blake3(ascii((self.folder, self.max_context, self.protocol)).encode()).hexdigest(8)

    @property
    def kv(self) -> KVSpec:
        shape = self.architecture
        pages, width = (
            (1, shape.latent.rank + shape.head_dim) if shape.latent else (2, shape.head_dim)
        )
        dtype: KVType = "float8_e4m3fn" if self.fp8_kv else self.dtype
        # Kernels take a head's dimensions 16 at a time.
        return KVSpec(shape.kv_heads, shape.layers, pages, -(-width // 16) * 16, dtype)

    def useful_blocks(self, streams: int) -> int:
        """A tiny model has no use for the millions that would fit."""
        return max(1 << 16, streams * blocks_for(self.max_context))


class GroupSpec(Struct, kw_only=True):
    """Identical replicas of one model and role."""

    name: str
    role: Role
    model: ModelSpec
    replicas: int  # at first, if it has `bounds`
    kv_blocks: int
    threads: int
    step_tokens: int
    max_running: int
    max_queued: int
    transfer_timeout: float
    bounds: Bounds | None = None
    drain_timeout: float = 120
    accounts: list[str] = []  # that it is dedicated to
    nodes: str | None = None  # the label of the machines that it is kept to
    host_blocks: int = 0
    disk_blocks: int = 0
    disk_folder: str = ""
    backlog_pace: float = 0
    draft_tokens: int = 0
    layout: Layout = Layout()
    step_timeout: float = 120
    device: Device = "cpu"
    accelerator: str | None = None
    gpu_share: float = 1  # of a GPU, for each rank; less where workers share one
    gpu_bytes: int = 0  # that each rank may use, for weights, a step's work and the pool
    measures_pool: bool = False  # `kv_blocks` is an estimate, and ranks take what memory is free
    rank_bytes: int = 0  # of weights, on the rank that has most
    host_bytes: int = 0  # that a replica takes of its nodes' memory, with its pools
    default_pool: int = 0  # in bytes, of a rank on a CPU that was given no size

    @property
    def gpus(self) -> float:
        """Of a replica."""
        return self.layout.ranks * self.gpu_share if self.device == "cuda" else 0

    @property
    def overlaps(self) -> bool:
        """Whether a step starts before the last has ended. On CPUs both would want the cores."""
        return self.device == "cuda"

    @property
    def shares_hardware(self) -> bool:
        """Whether other workers on its node may take turns with it on its cores or GPU."""
        return self.device == "cpu" or self.gpu_share < 1

    @property
    def workers(self) -> int:
        return self.replicas * self.layout.dp

    @property
    def may_sleep(self) -> bool:
        return self.bounds is not None and self.bounds.min == 0
