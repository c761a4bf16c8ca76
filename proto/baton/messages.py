"""The messages on a link: a router sends commands, and a worker answers with frames."""

import struct
from typing import Literal, TypeAlias

from msgspec import Struct, field

from baton.deadlines import Deadline, PromptQueue
from baton.rates import Rates, Tier
from baton.restrictions import Restrictions
from baton.specs import GroupRole, Role

Tenant: TypeAlias = tuple[bytes, bool]  # for fair queueing: an account's root hash, is_background


class Peer(Struct, frozen=True):
    """How to reach a worker. Only members of the cluster ever see `key`."""

    id: str
    address: str
    key: str
    node: str = ""


class WorkerInfo(Struct, frozen=True, kw_only=True):
    peer: Peer
    model: str
    compatibility_hash: str = ""  # a router uses only the workers whose hash equals its own
    group: str
    role: GroupRole
    pid: int
    shard_pids: list[int]
    kernels: str
    fingerprint: bytes  # of the weights, the config and the KV format
    block_bytes: int
    blocks_total: int
    tier_blocks: dict[Tier, int] = {}
    state_bytes: int = 0  # 0 if the model has no window or recurrent layers
    states_total: int = 0
    max_running: int
    step_tokens: int
    mixed_prefill_tokens: int  # the most prompt tokens in one step beside running decodes
    hardware: str = ""  # equal for workers that share cores or a GPU; empty if unshared
    lockstep: str = ""  # equal for workers that step together; empty if it steps alone

    @property
    def state_blocks(self) -> int:
        """How many blocks take as long to copy as one checkpoint."""
        return -(-self.state_bytes // max(self.block_bytes, 1))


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


class Image(Struct, frozen=True):
    """One input of the vision tower: an image or a tile of one, at the size that the tower takes.

    Its embeddings replace those of `length` placeholder tokens, from position `start`.
    """

    start: int
    length: int
    digest: bytes
    width: int
    height: int
    pixels: bytes  # RGB, row by row


class Submit(Struct, tag=True, kw_only=True):
    """Prefill `tokens`, then generate. With `max_tokens` 0, it is a prefill-only request."""

    request: str  # each attempt has a name of its own
    tokens: list[int]
    root: bytes  # the parent of the first block hash
    owner: bytes = b""  # identifies the account for fair queueing, whatever its cache salt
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
    prompt_logprobs: int | None = None  # to score the prompt, with so many alternatives
    num_scored: int = 0  # to resume, the scores that the router has
    shared_tokens: int = 0  # the system prompt and tools, which other sessions may begin with too
    in_tool_loop: bool = False  # the prompt ends with a tool's result
    found_blocks: int = 0  # the leading blocks that the router expects a cache to supply
    source: Peer | None = None  # a worker that holds those blocks, or soon will
    promise: str | None = None  # the request on `source` that is still producing them, if any
    sessions: dict[bytes, float] = {}  # the request's session, if any, and the router's wall time
    may_queue: bool = True
    deadline: Deadline | None = None  # a resumed or background request has none
    is_background: bool = False  # it gets only the time and memory that interactive ones leave
    expects_keep: bool = False  # a `Keep` will decide whether its blocks are kept or promoted
    is_warm_up: bool = False  # a background prefill of the start of a chat's next turn

    @property
    def tenant(self) -> Tenant:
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

    @property
    def tenant(self) -> Tenant:
        return self.root, self.is_background

    @property
    def found_blocks(self) -> int:
        return len(self.hashes)


class Abort(Struct, tag=True):
    request: str
    choice: int | None = None  # None for all


class Resync(Struct, tag=True):
    """Asks for a new snapshot."""


class Contention(Struct, tag=True):
    """Says whether another worker on the same hardware is serving interactive requests."""

    is_contended: bool


class Lost(Struct, tag=True):
    """Says that a peer is gone, so that pulls from it end at once."""

    worker: str


class SetRole(Struct, tag=True):
    """Changes an `auto` worker's role, which it reports to all routers. It can still do both."""

    role: Role


# Ages of a pause in seconds, rising, each with the returns per second to expect until that age.
Outlook: TypeAlias = list[tuple[float, float]]


class NextTurn(Struct, array_like=True, frozen=True):
    """Tells a reply's next turn from other prompts with its anchor, as in a shared document."""

    sessions: frozenset[bytes] = frozenset()
    history_tokens: int = 0  # of the prompt and the reply

    def matches(self, submit: Submit) -> bool:
        if self.sessions and submit.sessions:
            return not self.sessions.isdisjoint(submit.sessions)
        return len(submit.tokens) >= self.history_tokens


class Keep(Struct, tag=True):
    """Says that a reply has just ended, and how long its history is worth keeping."""

    anchor: bytes  # a block hash that the next turn's prompt will have
    owner: bytes  # as in `Submit`
    hashes: list[bytes]  # of the prompt and the reply
    prompt_tokens: int
    outlook: Outlook  # if empty, the worker only promotes `hashes` and reports the next turn
    next_turn: NextTurn = NextTurn()


class Release(Struct, tag=True):
    """Ends a `Keep`, since the next turn has started."""

    anchor: bytes


Command: TypeAlias = (
    Submit | Prefetch | Abort | Keep | Release | Resync | Contention | Lost | SetRole
)


class Notice(Struct, tag=True, array_like=True):
    request: str


class Accepted(Notice):
    cached_tokens: int


RefusalReason: TypeAlias = Literal["busy", "too_long"]
FailureCause: TypeAlias = Literal["grammar", "image"]


class Refused(Notice):
    reason: RefusalReason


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
    seconds: float  # since the first read began, or else since blocks were allocated
    read_seconds: float  # the part of `seconds` spent in the reads themselves
    failure: str | None


class Prefilled(Notice):
    """A prefill-only request has all its blocks."""


class Logprobs(Struct, array_like=True):
    chosen: float
    top: list[tuple[int, float]]


class Scores(Notice):
    """The next scores of a prompt. Score i is of token i + 1, since the first token has none."""

    position: int
    records: bytes  # see `score_format`


def score_format(alternatives: int) -> struct.Struct:
    """A token's log-probability and rank, then the likeliest tokens, then their log-probabilities.

    As objects, a long prompt's scores would take ten times the memory, and pause both ends.
    """
    return struct.Struct(f"<fi{alternatives}i{alternatives}f")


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
    promised: dict[str, list[bytes]] = {}  # for each new request, blocks that it will compute
    settled: list[str] = []  # requests whose promised blocks are computed or cancelled
    sessions: dict[bytes, float] = {}  # sessions that have arrived, and when
    snapshot: bool = False
    checkpoints: dict[Tier, Changes] = {}
    returned: dict[bytes, str] = {}  # for a `Keep`'s anchor, the request that has arrived with it


class GpuUse(Struct, array_like=True, frozen=True):
    """The use of the GPU that a worker's first rank is on, by all processes."""

    utilization: float  # the share of recent time in which a kernel ran
    memory_used: int
    memory_total: int


# N-gram matches, tokens that a grammar forces, and the draft model.
DraftSource = Literal["context", "grammar", "model"]


class DraftCount(Struct, frozen=True, array_like=True):
    drafted: int = 0  # tokens that the target has verified
    accepted: int = 0


class Load(Struct, array_like=True):
    """A worker's load. Only the block counts include background requests; see `background`."""

    running: int = 0
    waiting: int = 0
    queued_prompts: int = 0  # too long to fit in one step beside running decodes
    queued_tokens: int = 0  # the uncomputed tokens of all prompts
    queued_pairs: int = 0  # the query-key pairs of those tokens
    decodes: int = 0  # sequences that generate, or will
    context_tokens: int = 0  # the total length of those sequences
    blocks_in_use: int = 0
    blocks_cached: int = 0
    leases: int = 0
    kv_bytes_received: int = 0
    kv_read_seconds: float = 0.0  # the time taken to read those bytes
    failed_transfers: int = 0
    preemptions: int = 0
    images_encoded: int = 0
    grammars_compiled: int = 0
    blocks_loaded: int = 0  # from the tiers
    failed_copies: int = 0  # to or from the tiers
    prompt_steps: int = 0
    rates: Rates = Rates()
    gpu: GpuUse | None = None
    background: "Load | None" = None
    is_draining: bool = False
    drafts: dict[DraftSource, DraftCount] = {}
    states_in_use: int = 0
    states_cached: int = 0
    slow_transports: list[str] = []  # warnings, about KV transfers and collectives
    role: Role = "decode"  # only for an `auto` worker
    pending: int = 0  # of `decodes`, those that have no token yet
    pending_tokens: int = 0  # their part of `context_tokens`
    queue: PromptQueue | None = None
    prompt_seconds: float = 0.0  # spent on interactive prompts, since it started
    draft_speedup: float = 1.0  # how many times faster draft tokens have lately made its streams
    role_changes: int = 0

    @property
    def streams(self) -> tuple[int, int]:
        """The sequences that are generating now, and their total length."""
        return self.decodes - self.pending, self.context_tokens - self.pending_tokens

    @property
    def drafted_tokens(self) -> int:
        return sum(count.drafted for count in self.drafts.values())

    @property
    def accepted_drafts(self) -> int:
        return sum(count.accepted for count in self.drafts.values())

    @property
    def non_preemptible_blocks(self) -> int:
        """The blocks in use that an interactive request could not free by preemption."""
        return self.blocks_in_use - (self.background.blocks_in_use if self.background else 0)


class CachedPrefix(Struct, array_like=True):
    """A prefix that is worth migrating to another worker."""

    root: bytes
    hashes: list[bytes]
    sessions: dict[bytes, float] = {}  # the sessions that use it
    checkpoints: list[int] = []  # the blocks before each earlier checkpoint that should move too


class Frame(Struct, array_like=True):
    """All that a worker has to tell one router after a step. It is also the heartbeat."""

    notices: list[Accepted | Refused | Failed | Started | Fetched | Prefilled | Scores | Tokens]
    events: KVEvents | None
    load: Load
    hot_prefixes: list[CachedPrefix] = []  # offered by a draining worker, hottest first
