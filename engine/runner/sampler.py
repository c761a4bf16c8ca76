"""Samples tokens. The result depends only on the logits and the `SampleRequest`."""

import struct
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from baton.messages import Logprobs
from engine.kernels.device import DeviceEvent, download, upload
from engine.kernels.interface import Draw, Kernels
from engine.scheduler.plan import GrammarError, Sampled, SampleRequest
from engine.scheduler.restrictions import NoTokenLeft

# Below this, sampling is greedy in effect, and the division could overflow.
_MIN_TEMPERATURE = 1e-5


class _Report(NamedTuple):
    """The log-probabilities of rows that ask for the same number of alternatives."""

    rows: list[int]
    chosen: Tensor
    top_values: Tensor
    top_tokens: Tensor


class PendingSample:
    """Gives the device all the work at once. Only `results` waits for it.

    Log-probabilities are the model's own, before grammar, bias, penalties and temperature.
    """

    def __init__(self, kernels: Kernels, logits: Tensor, picks: list[SampleRequest]) -> None:
        self._results = [Sampled() for _ in picks]
        logprobs = _logprobs(logits, picks)
        _penalize(logits, picks)
        _add_biases(logits, picks)
        rows, width = zip(picks, self._results, strict=True), logits.shape[1]
        draws = [_draw(pick, _mask(pick, result, width)) for pick, result in rows]
        self.tokens = kernels.sample(logits, draws)  # on the device
        self._tokens = download(self.tokens)
        self._reports = [_report(*group, self.tokens) for group in logprobs]
        self.end = DeviceEvent(logits.device)

    def results(self) -> list[Sampled]:
        self.end.wait()
        for token, result in zip(self._tokens.tolist(), self._results, strict=True):
            result.tokens.append(token)
        for rows, *columns in self._reports:
            lists = (column.tolist() for column in columns)
            for row, chosen, values, tokens in zip(rows, *lists, strict=True):
                top = list(zip(tokens, values, strict=True))
                self._results[row].logprobs.append(Logprobs(chosen, top))
        return self._results


def _logprobs(logits: Tensor, picks: list[SampleRequest]) -> list[tuple[list[int], Tensor, int]]:
    groups = defaultdict(list)
    for row, pick in enumerate(picks):
        if pick.sampling.logprobs is not None:
            groups[min(pick.sampling.logprobs, logits.shape[1])].append(row)
    return [(rows, logits[_sent(rows, logits)].log_softmax(1), n) for n, rows in groups.items()]


def _report(rows: list[int], values: Tensor, count: int, tokens: Tensor) -> _Report:
    chosen = values.gather(1, tokens[_sent(rows, values), None].long())[:, 0]
    return _Report(rows, *map(download, (chosen, *values.topk(count))))


def _mask(pick: SampleRequest, result: Sampled, width: int) -> bytes | None:
    try:
        mask = pick.matcher.mask(pick.output or ()) if pick.matcher else None
        return pick.progress.mask(mask, width) if pick.progress else mask
    except (GrammarError, NoTokenLeft) as error:
        result.failure = str(error)
        return None


def _draw(pick: SampleRequest, mask: bytes | None) -> Draw:
    sampling = pick.sampling
    key = xxhash.xxh3_64_intdigest(struct.pack("<Qqq", sampling.seed, pick.choice, pick.position))
    temperature = sampling.temperature if sampling.temperature >= _MIN_TEMPERATURE else 0
    return Draw(temperature, max(sampling.top_k, 0), sampling.top_p, sampling.min_p, key, mask)


def _add_biases(logits: Tensor, picks: list[SampleRequest]) -> None:
    """All rows at once: indexing a tensor costs more than sampling from it."""
    width, biases = logits.shape[1], [pick.sampling.logit_bias for pick in picks]
    if places := [row * width + token for row, bias in enumerate(biases) for token in bias]:
        amounts = np.array([amount for bias in biases for amount in bias.values()], np.float32)
        logits.view(-1).index_add_(0, _sent(places, logits), _sent(amounts, logits))


def _penalize(logits: Tensor, picks: list[SampleRequest]) -> None:
    """The repetition penalty counts the prompt too; the other two count only the output."""
    flat, width, repeated, counted = logits.view(-1), logits.shape[1], [], []
    for row, pick in enumerate(picks):
        if pick.history is None:
            continue
        sampling, places = pick.sampling, np.array(pick.history, np.int64) + row * width
        if sampling.repetition_penalty != 1:
            repeated.append((places, np.full(len(places), sampling.repetition_penalty, np.float32)))
        output = places[len(places) - (pick.position - pick.prompt_length) :]
        places, counts = np.unique(output, return_counts=True)
        amounts = counts * sampling.frequency_penalty + sampling.presence_penalty
        counted.append((places, amounts.astype(np.float32)))
    if repeated:
        where, penalties = (_sent(np.concatenate(x), logits) for x in zip(*repeated, strict=True))
        seen = flat[where]
        flat[where] = torch.where(seen > 0, seen / penalties, seen * penalties)
    if counted:
        where, penalties = (_sent(np.concatenate(x), logits) for x in zip(*counted, strict=True))
        flat.index_add_(0, where, penalties, alpha=-1)


def _sent(values: Any, beside: Tensor) -> Tensor:
    return upload(torch.as_tensor(values), beside.device)
