"""Samples tokens. The result depends only on the logits and the `SampleRequest`."""

import struct
import time
from collections import defaultdict
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

from baton.messages import Logprobs
from engine.kernels.device import DeviceEvent, download, upload
from engine.kernels.interface import Kernels, SampleParams
from engine.scheduler.plan import GrammarError, Sampled, SampleRequest
from engine.scheduler.restrictions import NoTokenLeft

# Below this, sampling is greedy in effect, and the division could overflow.
_MIN_TEMPERATURE = 1e-5
_POLL_SECONDS = 0.001


class _TopLogprobs(NamedTuple):
    """The log-probabilities of rows that ask for the same number of alternatives."""

    rows: list[int]
    chosen: Tensor
    top_values: Tensor
    top_tokens: Tensor


class PendingSample:
    """Launches all of the sampling on the device at once. Only `results` waits for it.

    Log-probabilities are the model's own, before grammar, bias, penalties and temperature.
    """

    def __init__(
        self,
        kernels: Kernels,
        logits: Tensor,
        samples: list[SampleRequest],
        *,
        is_draft: bool = False,
    ) -> None:
        self._results = [Sampled() for _ in samples]
        self._is_late = [_lacks_mask(sample) for sample in samples]
        logprobs = [] if is_draft else _logprobs(logits, samples)
        _penalize(logits, samples)
        _add_biases(logits, samples)
        rows, vocab_size = zip(samples, self._results, strict=True), logits.shape[1]
        draws = [_params(sample, _mask(sample, result, vocab_size)) for sample, result in rows]
        self.tokens = kernels.sample(logits, draws)  # on the device
        self._tokens = download(self.tokens)
        self._top_logprobs = [_top_logprobs(*group, self.tokens) for group in logprobs]
        self.end = DeviceEvent(logits.device)

    def results(self) -> list[Sampled]:
        """Call it once."""
        self.end.wait()
        for token, result in zip(self._tokens.tolist(), self._results, strict=True):
            result.tokens.append(token)
        for rows, *columns in self._top_logprobs:
            lists = (column.tolist() for column in columns)
            for row, chosen, values, tokens in zip(rows, *lists, strict=True):
                top = list(zip(tokens, values, strict=True))
                self._results[row].logprobs.append(Logprobs(chosen, top))
        pairs = zip(self._results, self._is_late, strict=True)
        return [Sampled() if is_late else result for result, is_late in pairs]


def wait_for_masks(samples: list[SampleRequest], device: torch.device, seconds: float) -> None:
    """Waits for at most `seconds` after the forward pass, which on a GPU is still running."""
    if not (masks := [s.mask for s in reversed(samples) if s.mask and not s.mask.done()]):
        return
    forward, deadline = DeviceEvent(device), time.monotonic() + seconds
    while masks and (left := deadline - time.monotonic()) > 0:
        with suppress(TimeoutError):
            masks[-1].exception(min(left, _POLL_SECONDS))
            masks.pop()
        if not forward.is_done:
            deadline = time.monotonic() + seconds


def _lacks_mask(sample: SampleRequest) -> bool:
    return bool(sample.matcher) and not (sample.mask and sample.mask.done())


def _logprobs(logits: Tensor, samples: list[SampleRequest]) -> list[tuple[list[int], Tensor, int]]:
    groups = defaultdict(list)
    for row, sample in enumerate(samples):
        if sample.sampling.logprobs is not None:
            groups[min(sample.sampling.logprobs, logits.shape[1])].append(row)
    return [(rows, logits[_upload(rows, logits)].log_softmax(1), n) for n, rows in groups.items()]


def _top_logprobs(rows: list[int], values: Tensor, count: int, tokens: Tensor) -> _TopLogprobs:
    chosen = values.gather(1, tokens[_upload(rows, values), None].long())[:, 0]
    return _TopLogprobs(rows, *map(download, (chosen, *values.topk(count))))


def _mask(sample: SampleRequest, result: Sampled, vocab_size: int) -> bytes | None:
    if _lacks_mask(sample):
        return None
    try:
        mask = sample.mask.result() if sample.mask else None
        return sample.restrictions.mask(mask, vocab_size) if sample.restrictions else mask
    except (GrammarError, NoTokenLeft) as error:
        result.failure = str(error)
        return None


def _params(sample: SampleRequest, mask: bytes | None) -> SampleParams:
    sampling = sample.sampling
    key = xxh3_64_intdigest(struct.pack("<Qqq", sampling.seed, sample.choice, sample.position))
    temperature = sampling.temperature if sampling.temperature >= _MIN_TEMPERATURE else 0
    top_k = max(sampling.top_k, 0)
    return SampleParams(temperature, top_k, sampling.top_p, sampling.min_p, key, mask)


def _add_biases(logits: Tensor, samples: list[SampleRequest]) -> None:
    """Handles all rows at once, since indexing a tensor costs more than sampling from it."""
    vocab_size, biases = logits.shape[1], [sample.sampling.logit_bias for sample in samples]
    if indices := [row * vocab_size + token for row, bias in enumerate(biases) for token in bias]:
        amounts = np.array([amount for bias in biases for amount in bias.values()], np.float32)
        logits.view(-1).index_add_(0, _upload(indices, logits), _upload(amounts, logits))
    uploaded: dict[int, Tensor] = {}  # a request's choices share their array
    for row, sample in enumerate(samples):
        if (dense := sample.dense_bias) is not None:
            if id(dense) not in uploaded:
                uploaded[id(dense)] = _upload(dense, logits)
            logits[row, : len(dense)].add_(uploaded[id(dense)])


def _penalize(logits: Tensor, samples: list[SampleRequest]) -> None:
    """The repetition penalty counts the prompt too; the other two count only the output."""
    flat, vocab_size, repeated, counted = logits.view(-1), logits.shape[1], [], []
    for row, sample in enumerate(samples):
        if sample.history is None:
            continue
        sampling, indices = sample.sampling, np.array(sample.history, np.int64) + row * vocab_size
        if sampling.repetition_penalty != 1:
            factors = np.full(len(indices), sampling.repetition_penalty, np.float32)
            repeated.append((indices, factors))
        output = indices[len(indices) - (sample.position - sample.prompt_length) :]
        indices, counts = np.unique(output, return_counts=True)
        amounts = counts * sampling.frequency_penalty + sampling.presence_penalty
        counted.append((indices, amounts.astype(np.float32)))
    if repeated:
        where, penalties = (_upload(np.concatenate(x), logits) for x in zip(*repeated, strict=True))
        seen = flat[where]
        flat[where] = torch.where(seen > 0, seen / penalties, seen * penalties)
    if counted:
        where, penalties = (_upload(np.concatenate(x), logits) for x in zip(*counted, strict=True))
        flat.index_add_(0, where, penalties, alpha=-1)


def _upload(values: Any, like: Tensor) -> Tensor:
    return upload(torch.as_tensor(values), like.device)
