"""Limits on a reply's tokens, which a router turns into token ids for the worker."""

from msgspec import Struct


class BadWords(Struct, frozen=True):
    pieces: dict[int, bytes]  # the text of each token that can be part of a word
    banned_after: dict[bytes, list[int]]  # for the start of a word, the tokens that complete it


class ThinkingBudget(Struct, frozen=True, kw_only=True):
    """After `tokens` tokens of reasoning, the next ones are `closing`."""

    tokens: int
    begin: bytes | None  # opens reasoning at the reply's start; None if the prompt has opened it
    end: bytes
    closing: list[int]  # the tokens of `end`
    pieces: dict[int, bytes]  # the text of each token that can be part of `begin` or `end`
    # Reasoning is not ended within a UTF-8 character. A token that ends within one has the number
    # of bytes that are then missing, and a token that only continues one has minus its length.
    partial_tokens: dict[int, int] = {}


class Restrictions(Struct, frozen=True, kw_only=True):
    """Limits on which token may come next, beside the grammar's."""

    min_tokens: int = 0  # before which no stop token may come
    allowed_tokens: frozenset[int] = frozenset()  # empty allows all
    bad_words: BadWords | None = None
    own_stop_tokens: frozenset[int] = frozenset()  # allowed wherever the grammar may end
    thinking_budget: ThinkingBudget | None = None
