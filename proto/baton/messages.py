"""What routers and workers say to each other."""

from typing import Literal, TypeAlias

from msgspec import Struct, field

from baton.rates import Rates, Tier
from baton.specs import Role


class Peer(Struct, frozen=True):
    """How to reach a worker. Only members of the cluster ever see `key`."""

    id: str
    address: str
    key: str
    node: str = ""


class WorkerInfo(Struct, frozen=True, kw_only=True):
    peer: Peer
    model: str
    edition: str = ""  # a router uses only the workers that have its own
    group: str
    role: Role
    pid: int
    shard_pids: list[int]
    kernels: str
    fingerprint: bytes  # of the weights, the config and the KV format
    block_bytes: int
    blocks_total: int
    tier_blocks: dict[Tier, int] = {}
    max_running: int
    step_tokens: int
    short_tail: int  # prompt tokens that fit in one step beside running streams
    hardware: str = ""  # the same for workers that slow each other; empty for one that has its own


class Sampling(Struct, frozen=True, kw_only=True):
    seed: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # how many alternatives to report beside each token

    @property
    def penalizes(self) -> bool:
        return bool(self.repetition_penalty != 1 or self.frequency_penalty or self.presence_penalty)


class BadWords(Struct, frozen=True):
    pieces: dict[int, bytes]  # the text of each token that can be part of a word
    barred: dict[bytes, list[int]]  # for the start of a word, the tokens that would complete it


class ThinkingBudget(Struct, frozen=True, kw_only=True):
    """After `tokens` tokens of reasoning, the next ones are `closing`."""

    tokens: int
    begin: bytes | None  # opens reasoning at the reply's start; None if the prompt has opened it
    end: bytes
    closing: list[int]  # the tokens of `end`
    pieces: dict[int, bytes]  # the text of each token that can be part of `begin` or `end`
    # Reasoning is not ended within a UTF-8 character. A token that ends within one has the number
    # of bytes that are then missing, and a token that only continues one has minus its length.
    partial_tokens: dict[int, int] = {}


class Restrictions(Struct, frozen=True, kw_only=True):
    """Limits on which token may come next, beside the grammar's."""

    min_tokens: int = 0  # before which no stop token may come
    allowed_tokens: frozenset[int] = frozenset()  # empty allows all
    bad_words: BadWords | None = None
    own_stop_tokens: frozenset[int] = frozenset()  # allowed wherever the grammar may end
    thinking_budget: ThinkingBudget | None = None


class Image(Struct, frozen=True):
    """One input of the vision tower: a picture or a tile of one, at the size that the tower takes.

    Its rows replace the embeddings of `length` placeholder tokens, from position `start`.
    """

    start: int
    length: int
    digest: bytes
    width: int
    height: int
    pixels: bytes  # RGB, row by row


class Submit(Struct, tag=True, kw_only=True):
    """Compute `tokens`, then generate. With `max_tokens` 0 it only fills the cache."""

    request: str  # each attempt has a name of its own
    tokens: list[int]
    root: bytes
    owner: bytes = b""  # its account's root without a salt, which must not buy more turns
    hashes: list[bytes]
    images: list[Image] = []  # in order
    max_tokens: int
    choices: int = 1
    # To resume, what each unfinished choice has generated. `tokens` then ends with the first's.
    outputs: dict[int, list[int]] = {}
    stop_tokens: frozenset[int] = frozenset()
    sampling: Sampling = field(default_factory=Sampling)
    grammar: str | None = None  # of the whole output, in llguidance's Lark
    restrictions: Restrictions | None = None
    found_blocks: int = 0  # leading ones that it should not have to compute
    source: Peer | None = None  # a worker that holds those, or soon will
    promise: str | None = None  # the request there that is bringing them, if one is
    # Only gets its blocks into the pool: from a tier, its source, or as another request computes
    # them. It never computes or queues, so no two workers can wait on each other through one.
    is_hold: bool = False
    sessions: dict[bytes, float] = {}  # its own, if it has one, with the router's time of day
    may_queue: bool = True
    is_background: bool = False  # it gets only the time and memory that others leave

    @property
    def tenant(self) -> tuple[bytes, bool]:
        """Those of one party share its turns and its part of a queue."""
        return self.owner or self.root, self.is_background

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - len(next(iter(self.outputs.values()), ()))


class Prefetch(Struct, tag=True, kw_only=True):
    """Brings blocks into the KV pool: from a tier, from `source`, or as a request computes them.

    It never computes or queues, so two workers cannot wait on each other through a prefetch.
    """

    request: str
    root: bytes
    hashes: list[bytes]
    source: Peer | None = None
    sessions: dict[bytes, float] = {}  # the sessions that migrate here with these blocks
    is_background: bool = False


class Abort(Struct, tag=True):
    request: str
    choice: int | None = None  # None for all


class Resync(Struct, tag=True):
    """Asks for a new snapshot."""


class Crowded(Struct, tag=True):
    """Says whether another worker on the same hardware is serving people."""

    is_crowded: bool


class Lost(Struct, tag=True):
    """Says not to wait for blocks from this worker."""

    worker: str


Command: TypeAlias = Submit | Prefetch | Abort | Resync | Crowded | Lost


class Notice(Struct, tag=True, array_like=True):
    request: str


class Accepted(Notice):
    cached_tokens: int


class Refused(Notice):
    reason: Literal["busy", "too_long"]


FailureCause: TypeAlias = Literal["grammar", "image"]


class Failed(Notice):
    """Its grammar would not compile or allows no next token, or an image would not encode."""

    cause: FailureCause
    detail: str


class Started(Notice):
    """The worker now computes the rest of the prompt itself."""

    cached_tokens: int  # the prefix that it held before any fetch
    fetched_tokens: int  # the end of the prefix that it fetched, or 0
    loaded_tokens: int = 0  # of the cached ones, those that came from `tier`
    tier: Tier = "device"


class Fetched(Notice):
    """A transfer from a peer has ended."""

    holder: str
    blocks: int  # that came and were verified
    seconds: float  # since its first read began, or without one since it had room
    read_seconds: float  # of those, in the reads themselves
    failure: str | None


class Prefilled(Notice):
    """A request that only fills the cache has all its blocks."""


class Logprobs(Struct, array_like=True):
    chosen: float
    top: list[tuple[int, float]]


Finish: TypeAlias = Literal["stop", "length"]


class Tokens(Notice):
    choice: int
    position: int  # of the first of `tokens`, counted from the start of the output
    tokens: list[int]
    logprobs: list[Logprobs]
    finish: Finish | None


class Changes(Struct, array_like=True):
    stored: list[bytes]
    evicted: list[bytes]


class KVEvents(Struct, array_like=True):
    """Net changes to what a worker holds. A snapshot replaces all that came before."""

    number: int
    tiers: dict[Tier, Changes] = {}
    promised: dict[str, list[bytes]] = {}  # what each new request will compute
    settled: list[str] = []  # requests that have computed them, or never will
    sessions: dict[bytes, float] = {}  # that have come here, and when
    snapshot: bool = False


class GpuUse(Struct, array_like=True, frozen=True):
    """Of the GPU that a worker's first rank is on, by all processes."""

    utilization: float  # the share of recent time in which a kernel ran
    memory_used: int
    memory_total: int


class Load(Struct, array_like=True):
    """Background sequences count only in `background`, but their blocks count here too."""

    running: int = 0
    waiting: int = 0
    queued_prompts: int = 0  # that this worker has yet to compute, beyond a short tail
    queued_tokens: int = 0  # of prompts, tails included
    queued_pairs: int = 0  # that they bring to attention
    decodes: int = 0  # sequences that generate, or will
    context_tokens: int = 0  # of those
    blocks_in_use: int = 0
    blocks_cached: int = 0
    leases: int = 0
    kv_bytes_received: int = 0
    kv_read_seconds: float = 0.0  # that the reads of those bytes took
    failed_transfers: int = 0
    preemptions: int = 0
    images_encoded: int = 0
    grammars_compiled: int = 0
    blocks_loaded: int = 0  # from the tiers
    failed_copies: int = 0  # to or from them
    prompt_steps: int = 0
    rates: Rates = Rates()
    gpu: GpuUse | None = None
    background: "Load | None" = None
    is_draining: bool = False
    drafted_tokens: int = 0
    accepted_drafts: int = 0  # of those

    @property
    def firm_blocks(self) -> int:
        """Those in use that a person's request could not take."""
        return self.blocks_in_use - (self.background.blocks_in_use if self.background else 0)


class CachedPrefix(Struct, array_like=True):
    """A chain of blocks that is worth copying to another worker."""

    root: bytes
    hashes: list[bytes]
    sessions: dict[bytes, float] = {}  # that it belongs to


class Frame(Struct, array_like=True):
    """All that a worker has to tell one router after a step. It is also the heartbeat."""

    notices: list[Accepted | Refused | Failed | Started | Fetched | Prefilled | Tokens]
    events: KVEvents | None
    load: Load
    hot: list[
        CachedPrefix
    ] = []  # what a draining worker would like to hand over, the hottest first
