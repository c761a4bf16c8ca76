"""Renders a prompt that its reply shows: as OpenAI's `echo`, or as vLLM's `prompt_logprobs`."""

from collections.abc import Callable, Iterable
from functools import cache
from itertools import chain, islice
from typing import Any

import msgspec

from baton.vocabulary.base import Vocabulary
from baton.vocabulary.offsets import TextOffsets
from router.api.openai.reply_types import CompletionLogprobs, PromptLogprob, PromptLogprobs
from router.chat.detokenizer import detokenize
from router.prompt_log import PromptLog, Score
from router.thread_pool import checked, checkpoint

_SLICE_TOKENS = 128


def echoed_text(prompt: PromptLog, tokenizer: Vocabulary) -> str:
    return prompt.text or detokenize(tokenizer, prompt.tokens).decode(errors="replace")


def echoed_logprobs(
    prompt: PromptLog, alternatives: int, tokenizer: Vocabulary, name: Callable[[int], str]
) -> CompletionLogprobs:
    name = cache(name)

    def top(score: Score) -> dict[str, float]:
        return dict(zip(map(name, score.top_tokens), score.top_logprobs, strict=True))

    return CompletionLogprobs(
        _encoded(map(name, prompt.tokens)),
        _encoded(score and score.logprob for score in prompt.scores(0)),
        _encoded(score and top(score) for score in prompt.scores(alternatives)),
        _encoded(_offsets(prompt, tokenizer)),
    )


def prompt_logprobs(
    prompt: PromptLog, alternatives: int, name: Callable[[int], str]
) -> PromptLogprobs:
    name = cache(name)

    def entry(token: int, score: Score) -> dict[int, PromptLogprob]:
        found = {token: PromptLogprob(score.logprob, score.rank, name(token))}
        top = enumerate(zip(score.top_tokens, score.top_logprobs, strict=True), 1)
        return found | {other: PromptLogprob(x, rank, name(other)) for rank, (other, x) in top}

    pairs = zip(prompt.tokens, prompt.scores(alternatives), strict=True)
    return _encoded(score and entry(token, score) for token, score in pairs)


def _offsets(prompt: PromptLog, tokenizer: Vocabulary) -> Iterable[int]:
    """Where each token begins in the echo, in characters."""
    if prompt.text:
        return tokenizer.offsets(prompt.text, prompt.tokens, lambda *_: checkpoint())
    first, others = prompt.tokens[:1], islice(prompt.tokens, 1, None)
    pieces = chain([detokenize(tokenizer, first)], map(tokenizer.piece, others))
    return map(TextOffsets().place, pieces)


def _encoded(items: Iterable[Any]) -> list[Any]:
    """Returns a list whose JSON is that of the items. Each entry is the text of a run of them.

    So a long prompt's values never exist as objects all at once, and no one call holds the GIL.
    """
    remaining = iter(items)
    slices = iter(lambda: list(islice(remaining, _SLICE_TOKENS)), [])
    return [msgspec.Raw(msgspec.json.encode(some)[1:-1]) for some in checked(slices)]
