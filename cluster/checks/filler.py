"""Deterministic filler text for long prompts, in which no long passage repeats."""

import random

from cluster.checks.subject import Subject

_WHO = ("farmer", "sailor", "teacher", "baker", "painter", "doctor", "miller", "weaver", "tailor")
_DID = ("carried", "mended", "painted", "bought", "sold", "washed", "found", "borrowed", "lost")
_WHAT = ("basket", "ladder", "blanket", "kettle", "wagon", "lantern", "bench", "rope", "barrel")
_WHEN = ("at dawn", "after lunch", "in the rain", "before dark", "last spring", "on market day")
_MIN_SENTENCE_TOKENS = 7


def sentences(count: int, seed: int = 0) -> list[str]:
    pick = random.Random(seed).choice
    return [f"The {pick(_WHO)} {pick(_DID)} a {pick(_WHAT)} {pick(_WHEN)}." for _ in range(count)]


def filler_tokens(subject: Subject, length: int, seed: int = 0) -> list[int]:
    return subject.tokenize(" ".join(sentences(length // _MIN_SENTENCE_TOKENS + 1, seed)))[:length]


def echoing_tokens(subject: Subject, length: int, seed: int = 0) -> list[int]:
    """Ends by repeating an earlier passage, so that the next token depends on distant KV."""
    echo = min(48, length // 4)
    tokens = filler_tokens(subject, length - echo, seed)
    return tokens + tokens[length // 4 :][:echo]
