"""The agent workload: sessions share a system prompt, and grow by a tool result each turn.

`Agents` draws sessions as token counts, which the simulator replays directly and `filler_script`
turns into text. `run_coding` uses real code instead. `run_scripts` sends both kinds to a server.
"""

import asyncio
import random
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from bench.common.load import GREEDY, SAMPLED, Sample, Target, check_reply, checked, connect, send
from bench.common.texts import excerpt
from bench.common.workload import words

_CODING_TURNS = 4
# The bounds of uniform distributions, for coding sessions.
_RESULT_CHARACTERS, _OUTPUT_TOKENS, _PAUSE_SECONDS = (200, 1400), (16, 64), (0.2, 1.8)
# Coding sessions are staggered, but all start within the window, so more sessions mean more load.
_STAGGER_SECONDS, _WINDOW_SECONDS = 0.25, 8


class Turn(NamedTuple):
    pause: float  # seconds after the last reply, or after the run's start
    new_tokens: int  # appended to the history
    output_tokens: int


class Session(NamedTuple):
    system: int  # the index of its system prompt
    turns: list[Turn]


class Script(NamedTuple):
    """A session as text. Each turn is a pause, the new text, and the request's other fields."""

    system: str
    turns: list[tuple[float, str, dict[str, Any]]]


@dataclass(frozen=True)
class Agents:
    """The lengths and the pause are the means of gamma distributions."""

    sessions: int
    turns: int
    system_tokens: int
    result_tokens: int
    output_tokens: int
    pause: float
    systems: int = 1

    def draw(self, seed: str, rate: float) -> list[Session]:
        """Sessions arrive as a Poisson process that averages `rate` requests a second."""
        source, start, sessions = random.Random(seed), 0.0, []

        def around(mean: float) -> float:
            return mean * source.gammavariate(2, 0.5)

        for _ in range(self.sessions):
            start += source.expovariate(1) * self.turns / rate
            pauses = [start, *(around(self.pause) for _ in range(self.turns - 1))]
            result, output = self.result_tokens, self.output_tokens
            turns = [Turn(p, 1 + int(around(result)), 2 + int(around(output))) for p in pauses]
            sessions.append(Session(source.randrange(self.systems), turns))
        return sessions


def filler_script(session: Session, number: int, system_tokens: int, seed: str) -> Script:
    system = words(random.Random(f"{seed}/system {session.system}"), system_tokens)
    draw = random.Random(f"{seed}/{number}")
    turns = [(at, words(draw, new), GREEDY | {"max_tokens": n}) for at, new, n in session.turns]
    return Script(system, turns)


def shared_tokens(first: list[int], second: list[int]) -> int:
    """The length of the prefix that the two have in common."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))


async def run_scripts(
    target: Target, scripts: list[Script], max_wait: float = 600, concurrency: int | None = None
) -> list[Sample]:
    """Each turn resends the session's history, replies included. Samples are in script order."""
    slots, is_chat = asyncio.Semaphore(concurrency or len(scripts)), target.api == "chat"

    async def converse(script: Script) -> list[Sample]:
        messages, samples = [{"role": "system", "content": script.system}], []
        async with slots:
            for pause, text, fields in script.turns:
                await asyncio.sleep(pause)
                messages.append({"role": "user", "content": text})
                prompt = "".join(message["content"] for message in messages)
                history = {"messages": messages} if is_chat else {"prompt": prompt}
                samples.append(await send(client, target, fields | history))
                reply = samples[-1].choices.get(0) or ("(no reply)" if is_chat else "")
                messages.append({"role": "assistant", "content": reply})
        return samples

    async with connect(target, max_wait) as client:
        return [sample for own in await asyncio.gather(*map(converse, scripts)) for sample in own]


async def run_coding(target: Target, system: str, count: int, seed: str) -> list[Sample]:
    """Caches the system prompt, and then runs `count` sessions that each read a file per turn."""
    target, stagger = replace(target, api="chat"), min(_STAGGER_SECONDS, _WINDOW_SECONDS / count)
    opening = [{"role": "system", "content": system}, {"role": "user", "content": "Begin."}]
    await checked(target, [{"messages": opening, "max_tokens": 1}], 1)
    scripts = [Script(system, []) for _ in range(count)]
    for number, script in enumerate(scripts):
        draw = random.Random(f"{seed}/{number}")
        for turn in range(_CODING_TURNS):
            pause = draw.uniform(*_PAUSE_SECONDS) if turn else (number + draw.random()) * stagger
            name, code = excerpt(draw, draw.randint(*_RESULT_CHARACTERS))
            fields = {"max_tokens": draw.randint(*_OUTPUT_TOKENS), "seed": draw.getrandbits(31)}
            text = f"The result of read_file for {name}:\n{code}"
            script.turns.append((pause, text, SAMPLED | fields))
    samples = await run_scripts(target, scripts)
    wanted = (fields["max_tokens"] for script in scripts for _, _, fields in script.turns)
    for tokens, sample in zip(wanted, samples, strict=True):
        if sample.error is None:  # a failure counts against goodput instead
            check_reply(target, tokens, sample)
    return samples
