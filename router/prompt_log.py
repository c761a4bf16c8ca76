"""The router's record of a prompt that its reply shows: echoed, scored, or both. Pure."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from baton.messages import Image, Scores, score_format


class Score(NamedTuple):
    logprob: float
    rank: int  # 1 for the likeliest token
    top_tokens: tuple[int, ...]
    top_logprobs: tuple[float, ...]


class PromptLog:
    """Keeps the scores as workers send them, so that a new attempt can go on from the last."""

    def __init__(
        self, tokens: list[int], text: str | None, images: list[Image], alternatives: int | None
    ) -> None:
        """`text` is the prompt, if it came as a string. Without `alternatives` it has no scores."""
        self.tokens, self.text = tokens, text
        self._placeholders = [range(image.start, image.start + image.length) for image in images]
        self._alternatives, self._format = alternatives, score_format(alternatives or 0)
        self._records: list[bytes] = []
        self.num_scored = 0

    @property
    def is_scoring(self) -> bool:
        return self._alternatives is not None and self.num_scored < len(self.tokens) - 1

    @property
    def num_values(self) -> int:
        return len(self.tokens) * (1 + (self._alternatives or 0))

    def append(self, notice: Scores) -> None:
        """A notice for the wrong position is dropped."""
        if notice.position == self.num_scored:
            self._records.append(notice.records)
            self.num_scored += len(notice.records) // self._format.size

    def scores(self, alternatives: int) -> Iterator[Score | None]:
        """Yields one for each token. The model predicts neither the first, nor an image's."""
        placeholders = set(chain.from_iterable(self._placeholders))
        records = chain.from_iterable(map(self._format.iter_unpack, self._records))
        middle = 2 + (self._alternatives or 0)
        top_tokens, top_logprobs = slice(2, 2 + alternatives), slice(middle, middle + alternatives)
        yield None
        for position, fields in enumerate(records, 1):
            score = Score(fields[0], fields[1], fields[top_tokens], fields[top_logprobs])
            yield None if position in placeholders else score
