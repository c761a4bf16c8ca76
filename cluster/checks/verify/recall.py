"""A needle-in-a-haystack test: hides facts at several depths of ever longer prompts."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from cluster.checks.filler import sentences
from cluster.checks.findings import Finding, quoted
from cluster.checks.subject import Subject, new_salt
from cluster.checks.verify.answers import WRONG_MODEL

SHORTEST = 512
_ANSWER_TOKENS = 48
_GROWTH = 4
_MAX_SECONDS = 90  # for one length; routers reject a prompt that would take 120 s
_LONG_CAUSE = (
    "Short prompts work, so suspect what only long ones meet: the RoPE settings in config.json, "
    "kv_dtype fp8, or attention over many blocks."
)


@dataclass(frozen=True)
class _Needle:
    depth: float
    question: str
    opening: str
    answer: str


# The facts are of different kinds, since small models confuse five numbers even in a short prompt.
_NEEDLES = (
    _Needle(0, "What is the name of the queen's cat?", "The queen's cat is named", "Marzipan"),
    _Needle(0.25, "What is the passkey of the vault?", "The passkey of the vault is", "48213"),
    _Needle(0.5, "Where was the astronaut born?", "The astronaut was born in", "Timbuktu"),
    _Needle(0.75, "What does the dragon play?", "The dragon plays the", "bassoon"),
    _Needle(1, "What does the robot like to eat?", "The robot likes to eat", "artichokes"),
)


@dataclass
class _Trial:
    tokens: int
    seconds: float
    misses: list[str]


def check_recall(
    subject: Subject, context: int | None, progress: Callable[[str], None]
) -> Iterator[Finding]:
    longest, length, passed = context or subject.context, SHORTEST, None
    if longest < SHORTEST:
        yield Finding("recall", "skip", f"A context of {longest} tokens is too short for this.")
        return
    while True:
        progress(f"Recall at about {length:,} tokens...")
        trial = _try(subject, length)
        if trial.misses:
            yield from _judge_misses(subject, trial, passed)
            return
        passed, following = trial, min(length * _GROWTH, longest)
        # Time grows between linearly and quadratically with length, because of attention.
        is_slow = not context and trial.seconds * (following / length) ** 1.5 > _MAX_SECONDS
        if length == longest or is_slow:
            break
        length = following
    yield _found_all(passed)
    if length < longest:
        detail = f"Longer prompts would take minutes. --context {longest} tries them."
        yield Finding("recall", "skip", detail)


def _found_all(trial: _Trial) -> Finding:
    detail = f"Facts at {len(_NEEDLES)} depths were all found, in up to {trial.tokens:,} tokens."
    return Finding("recall", "pass", detail)


def _judge_misses(subject: Subject, trial: _Trial, passed: _Trial | None) -> Iterator[Finding]:
    detail = (
        f"In {trial.tokens:,} tokens, {len(trial.misses)} of {len(_NEEDLES)} facts were missed. "
        f"{trial.misses[0]}"
    )
    if not passed:
        yield subject.wrong_answer("recall", detail, WRONG_MODEL)
        return
    yield _found_all(passed)
    if subject.is_strict:
        yield Finding("recall", "fail", detail, _LONG_CAUSE)
    else:
        yield Finding("recall", "warn", detail, f"This may be the model's limit. {_LONG_CAUSE}")


def _try(subject: Subject, length: int) -> _Trial:
    haystack, tokens = _fit(subject, length - _ANSWER_TOKENS)
    misses, salt, began = [], new_salt(), time.monotonic()
    for needle in _NEEDLES:
        # The regex forces the answer's opening words, so that a chatty model is not penalized.
        form = {"type": "regex", "regex": rf"{needle.opening} \w{{1,16}}\."}
        fields = {"response_format": form, "cache_salt": salt, "prompt_cache_key": salt}
        text = subject.chat(f"{haystack}\n\n{needle.question}", _ANSWER_TOKENS, **fields).text
        if needle.answer.lower() not in text.lower():
            misses.append(
                f"Expected {needle.answer!r} from depth {needle.depth:.0%}, and got {quoted(text)}."
            )
    return _Trial(tokens, time.monotonic() - began, misses)


def _fit(subject: Subject, room: int) -> tuple[str, int]:
    """Returns a haystack that just fits in `room` with the longest question, and their tokens."""
    question = max((needle.question for needle in _NEEDLES), key=len)

    def size(count: int) -> int:
        return subject.count(f"{_haystack(count)}\n\n{question}")

    bare, sample = size(0), 200
    each = (size(sample) - bare) / sample
    count = max(0, int((room - bare) / each))
    while (tokens := size(count)) > room and count:
        count = max(0, count - int((tokens - room) / each) - 1)
    return _haystack(count), tokens


def _haystack(count: int) -> str:
    haystack = sentences(count)
    for needle in reversed(_NEEDLES):
        haystack.insert(round(needle.depth * count), f"{needle.opening} {needle.answer}.")
    return " ".join(haystack)
