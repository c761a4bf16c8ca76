"""The agent workload: sessions share a system prompt, and grow by a tool's result each turn."""

import random
from dataclasses import dataclass
from typing import NamedTuple


class Turn(NamedTuple):
    pause: float  # seconds after the last reply, or after the run's start
    new_tokens: int  # added to the history before it
    output_tokens: int


class Session(NamedTuple):
    system: int  # which system prompt it begins with
    turns: list[Turn]


@dataclass(frozen=True)
class Agents:
    """Lengths and the pause are means."""

    sessions: int
    turns: int
    system_tokens: int
    result_tokens: int
    output_tokens: int
    pause: float
    systems: int = 1

    def draw(self, seed: str, rate: float) -> list[Session]:
        """Sessions start at random, so that `rate` requests come each second in the long run."""
        source, start, sessions = random.Random(seed), 0.0, []

        def around(mean: float) -> float:
            return mean * source.gammavariate(2, 0.5)

        for _ in range(self.sessions):
            start += source.expovariate(1) * self.turns / rate
            pauses = [start, *(around(self.pause) for _ in range(self.turns - 1))]
            turns = [
                Turn(
                    pause, 1 + int(around(self.result_tokens)), 2 + int(around(self.output_tokens))
                )
                for pause in pauses
            ]
            sessions.append(Session(source.randrange(self.systems), turns))
        return sessions
