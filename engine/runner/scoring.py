"""Scores prompts: the log-probability that the model gives each token, after those before it."""

from array import array
from collections import defaultdict, deque

import torch
from torch import Tensor

from engine.kernels.device import DeviceEvent, download, upload
from engine.scheduler.plan import Sampled, Span

# Logits are made for this many rows at a time. With 200,000 tokens in the vocabulary they take
# 51 MB, where those of a step of 8,192 tokens would take 6.5 GB.
SCORED_ROWS = 64


class PendingScores:
    """Reduces a step's logits on the device, a slice at a time. Only `add_to` waits for it."""

    _end: DeviceEvent

    def __init__(self, spans: list[Span]) -> None:
        # For each span, its index, its alternatives, and the tokens that are still to be scored.
        self._left = deque[tuple[int, int, "array[int]"]](
            (index, span.scoring.alternatives, span.scoring.tokens)
            for index, span in enumerate(spans)
            if span.scoring
        )
        self._parts: defaultdict[int, list[Tensor]] = defaultdict(list)

    def take(self, logits: Tensor) -> None:
        """Takes the logits of the next rows of `Batch.scored`."""
        values = logits.log_softmax(1)
        while len(values):
            index, alternatives, tokens = self._left.popleft()
            own, values = values[: len(tokens)], values[len(tokens) :]
            if len(own) < len(tokens):
                self._left.appendleft((index, alternatives, tokens[len(own) :]))
            self._parts[index].append(download(_records(own, tokens[: len(own)], alternatives)))
        self._end = DeviceEvent(logits.device)

    def add_to(self, results: list[Sampled]) -> list[Sampled]:
        """Takes a result for each span."""
        for index, parts in self._parts.items():
            self._end.wait()
            results[index].scores = torch.cat(parts).numpy().tobytes()
        return results


def _records(values: Tensor, tokens: "array[int]", alternatives: int) -> Tensor:
    """Returns a row of int32 for each token, laid out as `score_format` says."""
    chosen = values.gather(1, upload(torch.tensor(tokens), values.device)[:, None])
    ranks = (values > chosen).sum(1, keepdim=True, dtype=torch.int32) + 1
    top_values, top_tokens = values.topk(alternatives)
    columns = chosen.view(torch.int32), ranks, top_tokens.int(), top_values.view(torch.int32)
    return torch.cat(columns, dim=1)
