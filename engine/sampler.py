"""Turns logits into tokens. The result depends on the logits and the `Pick`, and nothing else."""

import struct

import numpy as np
import torch
import xxhash
from torch import Tensor

from baton.messages import Logprobs
from engine.kernels.interface import Draw, Kernels
from engine.plan import GrammarError, Pick, Sampled

# Below this, sampling is greedy in effect, and the division could overflow.
_MIN_TEMPERATURE = 1e-5


def sample(kernels: Kernels, logits: Tensor, picks: list[Pick]) -> list[Sampled]:
    """Log-probabilities are the model's own, before grammar, bias, penalties and temperature."""
    logprobs: dict[int, Tensor] = {}
    for row, pick in enumerate(picks):
        if pick.sampling.logprobs is not None:
            logprobs[row] = logits[row].log_softmax(0)
        if pick.history is not None:
            _penalize(logits[row], pick)
    _add_biases(logits, picks)
    results = [Sampled() for _ in picks]
    draws = [_draw(pick, _mask(pick, result)) for pick, result in zip(picks, results, strict=True)]
    tokens = kernels.sample(logits, draws)
    for token, result in zip(tokens, results, strict=True):
        result.tokens.append(token)
    for row, values in logprobs.items():
        top = values.topk(min(picks[row].sampling.logprobs or 0, len(values)))
        alternatives = list(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        results[row].logprobs.append(Logprobs(float(values[tokens[row]]), alternatives))
    return results


def _mask(pick: Pick, result: Sampled) -> bytes | None:
    try:
        return pick.guide.mask(pick.output) if pick.guide else None
    except GrammarError as error:
        result.failure = str(error)
        return None


def _draw(pick: Pick, mask: bytes | None) -> Draw:
    sampling = pick.sampling
    key = xxhash.xxh3_64_intdigest(struct.pack("<Qqq", sampling.seed, pick.choice, pick.position))
    temperature = sampling.temperature if sampling.temperature >= _MIN_TEMPERATURE else 0
    return Draw(temperature, max(sampling.top_k, 0), sampling.top_p, sampling.min_p, key, mask)


def _add_biases(logits: Tensor, picks: list[Pick]) -> None:
    """All rows at once: indexing a tensor costs more than sampling from it."""
    width, biases = logits.shape[1], [pick.sampling.logit_bias for pick in picks]
    if places := [row * width + token for row, bias in enumerate(biases) for token in bias]:
        amounts = [float(amount) for bias in biases for amount in bias.values()]
        logits.view(-1).index_add_(0, torch.tensor(places), torch.tensor(amounts))


def _penalize(logits: Tensor, pick: Pick) -> None:
    """The repetition penalty counts the prompt too; the other two count only the output."""
    sampling = pick.sampling
    history = torch.from_numpy(np.array(pick.history, dtype=np.int64))
    if (penalty := sampling.repetition_penalty) != 1:
        seen = logits[history]
        logits[history] = torch.where(seen > 0, seen / penalty, seen * penalty)
    tokens, counts = history[pick.prompt_length :].unique(return_counts=True)
    logits[tokens] -= counts * sampling.frequency_penalty + sampling.presence_penalty
