"""Seeded prompts for a run, so that every server gets the same ones."""

import random
from dataclasses import dataclass

# Common words that are one token each, after a space, in the usual vocabularies.
_WORDS = (
    "time year people way day man thing woman life child world school state family student group "
    "country problem hand part place case week company system program question work number night "
    "point home water room mother area money story fact month right study book eye job word side"
)


@dataclass(frozen=True)
class Workload:
    streams: int
    requests: int
    prompt_tokens: int
    output_tokens: int
    shared_tokens: int = 0  # the length of the prefix that all of a run's prompts share
    warm: bool = False  # the server has been sent the prompts before

    def prompts(self, seed: str) -> list[str]:
        draw, own = random.Random(seed), self.prompt_tokens - self.shared_tokens
        shared = words(draw, self.shared_tokens)
        return [shared + words(draw, own) for _ in range(self.requests)]


def words(draw: random.Random, tokens: int) -> str:
    return "".join(f" {word}" for word in draw.choices(_WORDS.split(), k=tokens))
