"""The machines that can be simulated: how long their work takes, and how much they hold."""

from dataclasses import dataclass

from msgspec.structs import replace

from baton.blocks import BLOCK_TOKENS
from baton.rates import Rates
from baton.specs import Targets
from bench.common.agents import Agents

_IDLE_MULTIPLE = 5  # a long prompt may take this many times what it would on an idle worker


@dataclass(frozen=True, kw_only=True)
class Profile:
    """A worker's speed and capacity, in real tokens.

    To run faster, one simulated token may stand for `grain` real ones, and one simulated step of a
    decode worker for `stride` real ones.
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
    stride: int = 1

    @property
    def grained_rates(self) -> Rates:
        """The rates per simulated token and block."""
        rates = self.rates
        units = ("context_token", "token", "peer_block", "host_block", "disk_block")
        names = [f"seconds_per_{unit}" for unit in units]
        scaled = {name: getattr(rates, name) * self.grain for name in names}
        pair = rates.seconds_per_pair * self.grain**2  # a profile's spans all have one form
        return replace(rates, seconds_per_pair=pair, seconds_per_short_pair=pair, **scaled)

    def ttft_allowed(self, targets: Targets, unloaded: float) -> float:
        """A long prompt is allowed more than the TTFT target, and that scales with `targets`."""
        return targets.ttft * max(1, _IDLE_MULTIPLE * unloaded / self.targets.ttft)

    def blocks(self, tokens: int) -> int:
        return tokens // self.grain // BLOCK_TOKENS


_KIMI_BLOCK_BYTES = BLOCK_TOKENS * 61 * 576  # in FP8

PROFILES = {
    # docs/routing.md gives the source of each figure.
    "kimi-h200": Profile(
        label="Kimi K2.5 on workers of 8 H200, modelled from published figures",
        rates=Rates(
            seconds_per_step=0.012,
            seconds_per_decode=1e-4,
            seconds_per_context_token=8e-9,
            seconds_per_token=1 / 56_000,
            seconds_per_pair=7.8e-10,
            seconds_per_short_pair=7.8e-10,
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
        stride=4,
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
