"""The machines that can be simulated: how long their work takes, and how much they hold."""

from dataclasses import dataclass, replace
from functools import cached_property

from msgspec import structs

from baton.blocks import BLOCK_TOKENS
from baton.rates import Rates
from baton.specs import Targets
from bench.common.agents import Agents
from bench.simulator.grain import grained
from engine.scheduler.calibration import Work


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A worker's speed and capacity, in real tokens.

    To run faster, one simulated token may stand for `grain` real ones.
    """

    label: str
    rates: Rates
    pool_tokens: int
    host_tokens: int = 0
    disk_tokens: int = 0
    max_running: int
    prefill_step: int
    decode_step: int  # tokens a step; a prompt gets half of them beside running decodes
    devices: int  # in a worker
    targets: Targets
    agents: Agents  # for each worker
    grain: int = 1
    dp: int = 1  # so many workers of a role step together
    dcp: int = 1  # the shards of a pool; `rates` and `pool_tokens` already allow for them
    draft_tokens: int = 0  # the most that the draft model guesses for a stream in a step
    draft_acceptance: float = 0  # the chance of each, once those before it are accepted
    shares_hardware: bool = False  # all workers are on one machine's cores
    contention: float = 0  # what each other worker that is in a step adds to a step, as a share
    backlog_pace: float = 0
    step_overhead: float = 0  # seconds between two steps, which a worker does not learn
    router_delay: float = 0  # seconds that a request and its reply spend in the router

    @cached_property
    def grained_rates(self) -> Rates:
        """The rates per simulated token and block."""
        return grained(self.rates, self.grain)

    def step_seconds(self, work: Work) -> float:
        """A step's true time, without overhead or contention. `work` is in simulated tokens."""
        return work.seconds(self.grained_rates)

    def ttft_allowed(self, targets: Targets, prompt_tokens: int) -> float:
        unloaded = self.rates.prompt_seconds(0, prompt_tokens)
        return max(targets.ttft, targets.ttft_multiple * unloaded)

    def blocks(self, tokens: int) -> int:
        return tokens // self.grain // BLOCK_TOKENS


_KIMI_BLOCK_BYTES = BLOCK_TOKENS * 61 * 576  # in FP8
# The seconds for one FLOP in each of 64 heads of 61 layers, on 8 GPUs at an assumed 400 TFLOP/s.
_KIMI_HEAD_FLOP = 61 * 64 / (8 * 400e12)

# docs/simulator.md gives the source of each figure.
_KIMI = Profile(
    label="Kimi K2.5 on workers of 8 H200, modelled from published figures",
    rates=Rates(
        seconds_per_step=0.012,
        seconds_per_decode=1e-4,
        seconds_per_context_token=8e-9,
        seconds_per_token=1 / 56_000,
        seconds_per_pair=640 * _KIMI_HEAD_FLOP,
        seconds_per_short_pair=2176 * _KIMI_HEAD_FLOP,
        seconds_per_cached_token=262_144 * _KIMI_HEAD_FLOP,
        seconds_per_read=0.002,
        seconds_per_peer_block=_KIMI_BLOCK_BYTES / 87e9,
        seconds_per_host_block=_KIMI_BLOCK_BYTES / 49e9,
        seconds_per_disk_block=_KIMI_BLOCK_BYTES / 6e9,
    ),
    pool_tokens=1_370_000,
    host_tokens=8_000_000,
    max_running=256,
    prefill_step=8192,
    decode_step=1024,
    devices=8,
    targets=Targets(ttft=2, inter_token=0.025),
    agents=Agents(24, 10, system_tokens=8000, result_tokens=2000, output_tokens=250, pause=2),
    grain=32,
)
_DRAFT_PASS = 0.001  # assumed, for one layer and the LM head

PROFILES = {
    "kimi-h200": _KIMI,
    # Each GPU holds half as many experts, and twice the KV. It is assumed that reading fewer
    # weights saves as much time as the collectives between two nodes take.
    "kimi-h200-ep": replace(
        _KIMI,
        label="Kimi K2.5 on pairs of workers of 8 H200 that share their experts, modelled",
        pool_tokens=2 * _KIMI.pool_tokens,
        dp=2,
    ),
    # The pool grows eightfold, as vLLM's recipe for Kimi found. A shard reads an eighth of the
    # context, so FLOPs bound a decode. Each layer's two more collectives take an assumed 15 us.
    "kimi-h200-dcp": replace(
        _KIMI,
        label="Kimi K2.5 on workers of 8 H200 with dcp 8, modelled",
        rates=structs.replace(
            _KIMI.rates,
            seconds_per_step=_KIMI.rates.seconds_per_step + 61 * 2 * 15e-6,
            seconds_per_context_token=2176 * _KIMI_HEAD_FLOP,
        ),
        pool_tokens=8 * _KIMI.pool_tokens,
        dcp=8,
    ),
    # Three guesses give the 2.49 tokens a step that Dynamo's recipe assumes. The draft is one more
    # layer beside 61, and its other rates follow from its pass as in `with_draft_rates`.
    "kimi-h200-eagle": replace(
        _KIMI,
        label="Kimi K2.5 with an EAGLE-3 draft on workers of 8 H200, modelled",
        rates=structs.replace(
            _KIMI.rates,
            seconds_per_draft_pass=_DRAFT_PASS,
            seconds_per_draft_token=(
                _KIMI.rates.seconds_per_decode * _DRAFT_PASS / _KIMI.rates.seconds_per_step
            ),
            seconds_per_draft_context_token=_KIMI.rates.seconds_per_context_token / 61,
        ),
        pool_tokens=_KIMI.pool_tokens * 61 // 62,
        draft_tokens=3,
        draft_acceptance=0.69,
    ),
    "smollm-cpu": Profile(
        label="SmolLM2-135M on workers of one Skylake core at 2 GHz, measured",
        rates=Rates(
            seconds_per_step=0.0338,
            seconds_per_decode=2.03e-3,
            seconds_per_context_token=2.42e-6,
            seconds_per_token=3.68e-3,
            seconds_per_pair=9.09e-7,
            seconds_per_short_pair=9.09e-7,
            seconds_per_read=2.5e-3,
            seconds_per_peer_block=3.47e-4,
            seconds_per_host_block=1e-4,
            seconds_per_disk_block=4e-4,
        ),
        pool_tokens=2560,
        max_running=64,
        prefill_step=256,
        decode_step=256,
        devices=1,
        targets=Targets(ttft=2, inter_token=0.15),
        agents=Agents(5, 5, system_tokens=400, result_tokens=80, output_tokens=12, pause=2),
    ),
}
