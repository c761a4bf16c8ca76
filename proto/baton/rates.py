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

    step: float = 0.0  # for any step, however small
    stream: float = 0.0  # for each stream in it
    context: float = 0.0  # for each token that a stream looks back on
    token: float = 0.0  # for each token of a prompt
    pair: float = 0.0  # and for each of their `pairs`
    trip: float = 0.0  # for any read from a peer
    link: float = 0.0  # for each block in it
    host: float = 0.0  # for each block that is loaded from this tier
    disk: float = 0.0

    def step_seconds(self, streams: int, context_tokens: int) -> float:
        return self.step + streams * self.stream + context_tokens * self.context

    def work_seconds(self, tokens: int, attended: int) -> float:
        """For prompt tokens that bring `attended` pairs between them."""
        return tokens * self.token + attended * self.pair

    def prompt_seconds(self, start: int, end: int) -> float:
        """What those tokens add to the steps that they are in."""
        return (end - start) * (self.token + self.pair * (start + end + 1) / 2)
