"""Counts a prompt's tokens as they are made, and stops a prompt that cannot fit."""

import sys
from collections.abc import Callable

from baton.vocabulary.base import Progress
from router.chat.account_cache import AccountCache
from router.errors import ContextOverflow
from router.thread_pool.checkpoints import checkpoint

# Clients read the count in the error to decide how much to drop. So a prompt that seems to be
# this little over the limit is counted to its end, which costs little more than one that fits.
_COUNTED_SHARE, _COUNTED_TOKENS = 1.25, 8192
# `/tokenize` counts past the context, which is how an agent learns that it must compact.
_TOKENIZED_CONTEXTS, _TOKENIZED_TOKENS = 2, 1 << 20
_MOST_TOKENS_PER_CHARACTER = 4


class EstimatedOverflow(ContextOverflow):
    """The message has the tokens that were counted, and `tokens` an estimate for the whole."""

    def __init__(self, field: str, limit: int, counted: int, estimate: int) -> None:
        super().__init__(field, limit, counted, is_exact=False)
        self.tokens = estimate


class TokenCounter:
    """A tokenizer's `Progress`. With no `limit`, the prompt is not for a worker."""

    def __init__(self, field: str, context: int, limit: int | None, longest_token: int) -> None:
        self._field, self._context, self._longest_token = field, context, longest_token
        self._named_limit = limit or context
        self._limit = limit or max(_TOKENIZED_CONTEXTS * context, _TOKENIZED_TOKENS)
        self._characters = self._done = self._tokens = self._typed = 0

    def begin(self, characters: int) -> None:
        """Starts a count. Refuses text that cannot possibly fit, before paying to tokenize it."""
        fewest = -(-characters // self._longest_token)
        if fewest > self._context:
            raise ContextOverflow(self._field, self._context, fewest, is_exact=False)
        self._characters, self._done, self._tokens, self._typed = characters, 0, 0, 0

    def __call__(self, characters: int, tokens: int) -> None:
        checkpoint()
        self._done, self._tokens = self._done + characters, self._tokens + tokens
        if self._tokens >= self._limit and self._done < self._characters:
            most = self._tokens + _MOST_TOKENS_PER_CHARACTER * (self._characters - self._done)
            estimate = min(self._tokens * self._characters // max(self._done, 1), most)
            if estimate > self._limit * _COUNTED_SHARE + _COUNTED_TOKENS:
                raise EstimatedOverflow(self._field, self._named_limit, self._tokens, estimate)

    def add_typed(self, count: int) -> None:
        """Counts special tokens that a client typed. Each will be a token or more, as text."""
        self._typed += count
        if self._typed > self._limit * _COUNTED_SHARE + _COUNTED_TOKENS:
            raise ContextOverflow(self._field, self._named_limit, self._typed, is_exact=False)


def cached_tokens(
    cache: AccountCache, encode: Callable[[str, Progress], list[int]], text: str, progress: Progress
) -> list[int]:
    """`encode` must return interned tokens. Tokens that come from the cache are counted too."""
    is_cached = True

    def compute() -> list[int]:
        nonlocal is_cached
        is_cached = False
        return encode(text, progress)

    tokens = cache.get(text, compute, sys.getsizeof)
    if is_cached:
        progress(len(text), len(tokens))
    return tokens
