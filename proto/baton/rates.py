"""How long a worker takes for things, as it has measured. Routers place requests by these."""

from typing import Literal

from msgspec import Struct

Tier = Literal["device", "host", "disk"]
LOWER_TIERS: tuple[Tier, ...] = ("host", "disk")


def pairs(start: int, end: int) -> int:
    """How many pairs of a query and a key the tokens from `start` to `end` bring to attention."""
    return (end - start) * (start + end + 1) // 2


class Rates(Struct, frozen=True, array_like=True):
    """All in seconds."""

    seconds_per_step: float = 0.0  # for any step, however small
    seconds_per_decode: float = 0.0  # for each stream in it
    seconds_per_context_token: float = 0.0  # for each token that a stream looks back on
    seconds_per_token: float = 0.0  # for each token of a prompt
    seconds_per_pair: float = 0.0  # and for each of their `pairs`
    seconds_per_read: float = 0.0  # for any read from a peer
    seconds_per_peer_block: float = 0.0  # for each block in it
    seconds_per_host_block: float = 0.0  # for each block that is loaded from this tier
    seconds_per_disk_block: float = 0.0

    def seconds_per_block(self, tier: Tier) -> float:
        return self.seconds_per_host_block if tier == "host" else self.seconds_per_disk_block

    def step_seconds(self, decodes: int, context_tokens: int) -> float:
        return (
            self.seconds_per_step
            + decodes * self.seconds_per_decode
            + context_tokens * self.seconds_per_context_token
        )

    def work_seconds(self, tokens: int, attended: int) -> float:
        """For prompt tokens that bring `attended` pairs between them."""
        return tokens * self.seconds_per_token + attended * self.seconds_per_pair

    def prompt_seconds(self, start: int, end: int) -> float:
        """What those tokens add to the steps that they are in."""
        return (end - start) * (
            self.seconds_per_token + self.seconds_per_pair * (start + end + 1) / 2
        )
