"""A worker's measured cost model. Routers use it to place requests."""

from typing import Literal

from msgspec import Struct

Tier = Literal["device", "host", "disk"]
LOWER_TIERS: tuple[Tier, ...] = ("host", "disk")


def pairs(start: int, end: int) -> int:
    """Counts the query-key pairs that causal attention computes for positions `start` to `end`."""
    return (end - start) * (start + end + 1) // 2


class Rates(Struct, frozen=True, array_like=True):
    seconds_per_step: float = 0.0  # for any step, however small
    seconds_per_decode: float = 0.0  # for each decode in the step
    seconds_per_context_token: float = 0.0  # for each token that a decode attends to
    seconds_per_token: float = 0.0  # for each token of a prompt
    seconds_per_pair: float = 0.0  # for each of a prompt's query-key `pairs`
    seconds_per_read: float = 0.0  # for any read from a peer
    seconds_per_peer_block: float = 0.0  # for each block of that read
    seconds_per_host_block: float = 0.0  # for each block that is loaded from this tier
    seconds_per_disk_block: float = 0.0

    def seconds_per_block(self, tier: Tier) -> float:
        return self.seconds_per_host_block if tier == "host" else self.seconds_per_disk_block

    def step_seconds(self, decodes: int, context_tokens: int) -> float:
        without_attention = self.seconds_per_step + decodes * self.seconds_per_decode
        return without_attention + context_tokens * self.seconds_per_context_token

    def work_seconds(self, tokens: int, attended: int) -> float:
        """The time for `tokens` prompt tokens with `attended` query-key pairs in all."""
        return tokens * self.seconds_per_token + attended * self.seconds_per_pair

    def prompt_seconds(self, start: int, end: int) -> float:
        """The time that prefilling positions `start` to `end` adds to their steps."""
        attention = self.seconds_per_pair * (start + end + 1) / 2  # for the average token
        return (end - start) * (self.seconds_per_token + attention)
