"""Questions that any working chat model answers, with and without thinking."""

import re
from collections.abc import Iterator

from cluster.checks.findings import Finding, quoted
from cluster.checks.subject import Subject

_QUESTIONS = {
    "What is the capital of France?": "Paris",
    "What is the capital of Japan?": "Tokyo",
    "Who wrote Romeo and Juliet?": "Shakespeare",
    "What is the largest planet in the solar system?": "Jupiter",
    "What is the largest ocean on Earth?": "Pacific",
}
_PROBLEM, _PRODUCT = "What is 17 times 23?", "391"
_THINKING_TOKENS = 4096
WRONG_MODEL = (
    "The weights are likely random, damaged or wrongly loaded, or the tokenizer or template is "
    "another model's. Check `source` and `random_weights`, and run `baton doctor` on the nodes."
)


def check_answers(subject: Subject) -> Iterator[Finding]:
    misses = [
        f"Expected {answer!r} for {question!r}, and got {quoted(text)}."
        for question, answer in _QUESTIONS.items()
        if not mentions(text := subject.chat(question, 64).text, answer)
    ]
    score = f"{len(_QUESTIONS) - len(misses)} of {len(_QUESTIONS)} known answers are right."
    if not misses:
        yield Finding("answers", "pass", score)
    elif len(misses) == 1 and not subject.is_strict:
        yield Finding("answers", "warn", f"{score} {misses[0]}", "A small model may not know it.")
    else:
        yield Finding("answers", "fail", f"{score} {misses[0]}", WRONG_MODEL)


def check_reasoning(subject: Subject) -> Iterator[Finding]:
    if not subject.reasons:
        yield Finding("reasoning", "skip", "The model has no thinking mode.")
        return
    # Uses the model's default temperature, since greedy reasoning can loop.
    switch = {"thinking": {"type": "enabled"}, "temperature": None, "seed": 0}
    reply = subject.chat(_PROBLEM, _THINKING_TOKENS, **switch)
    if reply.reasoning_content and mentions(reply.text, _PRODUCT):
        yield Finding("reasoning", "pass", "The model reasons, ends that, and answers rightly.")
    else:
        detail = (
            f"Expected reasoning and then {_PRODUCT} for {_PROBLEM!r}, and got the reasoning "
            f"{quoted(reply.reasoning_content or '')} and the answer {quoted(reply.text)}."
        )
        yield subject.wrong_answer("reasoning", detail, WRONG_MODEL)


def mentions(text: str, word: str) -> bool:
    return re.search(rf"\b{re.escape(word)}\b", text, re.IGNORECASE) is not None
