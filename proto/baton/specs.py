"""What the cluster decides once and hands down to routers and workers."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton.architecture import Architecture

BLOCK_TOKENS = 16

DType = Literal["bfloat16", "float16", "float32"]
Role = Literal["prefill", "decode"]

Temperature = Annotated[float, Meta(ge=0, le=2)]
Probability = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=2)]
TokenCount = Annotated[int, Meta(ge=1)]


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def element_bytes(dtype: DType) -> int:
    return 4 if dtype == "float32" else 2


class SamplingOptions(Struct, kw_only=True):
    """Settings that a request, the cluster file and `generation_config.json` may each give."""

    temperature: Temperature | None = None
    top_p: Probability | None = None
    top_k: TopK | None = None
    min_p: Probability | None = None
    repetition_penalty: RepetitionPenalty | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    max_tokens: TokenCount | None = None

    def over(self, fallback: "SamplingOptions") -> "SamplingOptions":
        return SamplingOptions(**fallback.given() | self.given())

    def given(self) -> dict:
        values = {name: getattr(self, name) for name in SamplingOptions.__struct_fields__}
        return {name: value for name, value in values.items() if value is not None}


class KVSpec(Struct, frozen=True):
    """The shape of a block: [KV head, layer, K|V, token, width]."""

    heads: int
    layers: int
    width: int
    dtype: DType

    @property
    def block_shape(self) -> tuple[int, ...]:
        return (self.heads, self.layers, 2, BLOCK_TOKENS, self.width)

    @property
    def block_bytes(self) -> int:
        return self.heads * self.layers * 2 * BLOCK_TOKENS * self.width * element_bytes(self.dtype)


class ModelSpec(Struct, kw_only=True):
    name: str
    aliases: list[str] = []
    folder: str
    architecture: Architecture
    dtype: DType
    max_context: int
    stop_tokens: list[int] = []
    defaults: SamplingOptions
    random_weights: bool = False

    @property
    def kv(self) -> KVSpec:
        shape = self.architecture
        # Kernels take a head's dimensions 16 at a time.
        return KVSpec(shape.kv_heads, shape.layers, -(-shape.head_dim // 16) * 16, self.dtype)


class GroupSpec(Struct, kw_only=True):
    """Identical workers of one model and role."""

    name: str
    role: Role
    model: ModelSpec
    replicas: int
    kv_blocks: int
    threads: int
    step_tokens: int
    max_running: int
    max_queued: int
    transfer_timeout: float
    backlog_pace: float = 0
