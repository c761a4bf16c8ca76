"""Prompt lookup: proposes what followed the last n tokens before, and learns how often it hits.

Tokens are kept as a string, one character each, so that searching runs at the speed of C.
"""

from array import array
from bisect import bisect_right
from itertools import cycle, islice

from engine.scheduler.speculation import Guess

# Matches are bucketed by length. Each bucket has a probability that the next token matches too.
_LENGTHS = (1, 2, 3, 4, 6, 10, 16)
_PRIORS = (0.15, 0.3, 0.4, 0.5, 0.65, 0.75, 0.9)
_PRIOR_TRIALS, _MAX_TRIALS = 4, 40  # how many trials a probability is averaged over
_MAX_LENGTH = _LENGTHS[-1]
_MIN_PROB = 0.02
_EDIT_TOKENS = 64  # after an edit, a match usually resumes within this many tokens


def as_text(tokens: "array[int]") -> str:
    return tokens.tobytes().decode("utf-32-le", "surrogatepass")


class NgramProposer:
    """Learns from every generated token, whether or not it was drafted."""

    def __init__(self, earlier: str) -> None:
        self._text, self._origin = earlier, len(earlier)
        self._match_end = self._length = 0  # the earlier text that equals the last `_length` tokens
        self._broke_at = 0  # where the last long match broke off
        self._probs, self._trials = list(_PRIORS), [_PRIOR_TRIALS] * len(_LENGTHS)

    @property
    def is_copying(self) -> bool:
        """Whether the output is in a long match, which is followed without a search."""
        return self._length >= _MAX_LENGTH

    def update(self, tokens: "array[int]") -> None:
        """Takes all of the sequence's tokens so far."""
        new = as_text(tokens[len(self._text) - self._origin :])
        text, self._text = self._text, ""  # Python extends a string in place if nothing else has it
        text += new
        self._text = text
        for token in new:
            if not self._length:
                break
            self._learn(is_hit=self._text[self._match_end] == token)
        if new and not self.is_copying:
            self._search()

    def propose(self, max_tokens: int) -> Guess:
        probs, prob = [], 1.0
        for length in range(self._length, self._length + max_tokens) if self._length else ():
            if (prob := prob * self._probs[_bucket_of(length)]) < _MIN_PROB:
                break
            probs.append(prob)
        # A draft that reaches the end of the text repeats, as a loop in the output would.
        source = self._text[self._match_end : self._match_end + len(probs)]
        return Guess(list(map(ord, islice(cycle(source), len(probs)))), probs)

    def _learn(self, *, is_hit: bool) -> None:
        bucket = _bucket_of(self._length)
        self._trials[bucket] = min(self._trials[bucket] + 1, _MAX_TRIALS)
        self._probs[bucket] += (is_hit - self._probs[bucket]) / self._trials[bucket]
        if is_hit:
            self._match_end, self._length = self._match_end + 1, self._length + 1
            return
        self._broke_at = self._match_end if self.is_copying else self._broke_at
        self._length = 0

    def _search(self) -> None:
        """Finds the latest of the longest matches. Together, the searches scan the text once."""
        text, end = self._text, len(self._text) - 1
        while (
            self._length < _MAX_LENGTH
            and (at := text.rfind(text[-self._length - 1 :], 0, end)) >= 0
        ):
            self._length += 1
            self._match_end = end = at + self._length
        if self._length and self._broke_at:
            near = self._broke_at, min(self._broke_at + _EDIT_TOKENS, len(text) - 1)
            if (at := text.find(text[-self._length :], *near)) >= 0:
                self._match_end = at + self._length


def _bucket_of(length: int) -> int:
    return bisect_right(_LENGTHS, length) - 1
