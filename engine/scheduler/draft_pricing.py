"""Picks the draft tokens that give a step the most tokens per second. Pure.

A token is worth the seconds that the step takes for each of its tokens. So a lone decode, whose
step mostly reads weights, tries unlikely drafts, and a full batch only those that are nearly sure.
"""

import math
from collections import Counter
from itertools import takewhile
from typing import NamedTuple

from engine.scheduler.calibration import Calibration, Work
from engine.scheduler.sequence import Sequence

_ROUNDS = 2  # drafts make a token worth less, so the choice is made again at the new price


class Offer(NamedTuple):
    """The tokens that one source could draft for one stream."""

    decode: Sequence
    is_model: bool
    probs: list[float]  # for each token, that it and all before it are accepted


class Pick(NamedTuple):
    is_model: bool
    tokens: int


class _Row(NamedTuple):
    gain: float  # the seconds that the token is worth, less its cost
    depth: int
    offer: Offer


class DraftPricing:
    """For one step. `overhead` is the seconds that any drafting adds to it.

    In lockstep, `replica` is the peers' last step, and all of them wait for what this worker adds.
    So a worker with fewer streams than the busiest decides as if it had as many, all like its own.
    """

    def __init__(
        self,
        calibration: Calibration,
        decodes: list[Sequence],
        overhead: float,
        replica: Work | None,
    ) -> None:
        self._rates = rates = calibration.rates
        self._num_decodes = len(decodes)
        streams, context = len(decodes), sum(decode.num_computed_tokens for decode in decodes)
        if replica:
            streams, context = max(streams, replica.streams), max(context, replica.context)
        self._share = share = len(decodes) / streams  # of the step's seconds, and of its limits
        self.plain_seconds = share * rates.step_seconds(streams, context)
        self._overhead, self._pass_seconds = share * overhead, share * rates.seconds_per_draft_pass
        # Rates are linear, but only the tokens that hide behind reading the weights are cheap.
        # Each further one costs as much as a prompt's.
        hidden = calibration.shortest_step / (rates.seconds_per_token or math.inf)
        self._cheap_rows = share * (hidden - streams)
        self._surcharge = max(rates.seconds_per_token - rates.seconds_per_decode, 0)
        self.model_could_pay = False  # whether or not the context offers more
        self.is_pass_too_dear = False  # the model's tokens would pay, if its passes were free

    def choose(
        self, offers: list[Offer], max_tokens: int, max_seconds: float
    ) -> dict[Sequence, Pick]:
        """Each stream gets tokens from one source. Returns none unless the step gains by them."""
        price, best = self.plain_seconds / self._num_decodes, dict[Sequence, Pick]()
        max_tokens, max_seconds = int(max_tokens * self._share), max_seconds * self._share
        for _ in range(_ROUNDS):
            picks, tokens, seconds = self._take(self._rank(offers, price)[:max_tokens], max_seconds)
            if not picks or self.plain_seconds + seconds >= price * (self._num_decodes + tokens):
                break
            price, best = (self.plain_seconds + seconds) / (self._num_decodes + tokens), picks
        return best

    def _rank(self, offers: list[Offer], price: float) -> list[_Row]:
        """Returns the profitable tokens of each stream's better offer, the best first."""
        margins = []
        for offer in offers:
            cost = self._row_seconds(offer)
            margins.append(list(takewhile(_is_gain, (prob * price - cost for prob in offer.probs))))
        # A pass of the draft model serves all streams that draft so deep, and they share its cost.
        models = (own for offer, own in zip(offers, margins, strict=True) if offer.is_model)
        users = Counter(depth for own in models for depth in range(len(own)))
        shares = [self._pass_seconds / users[depth] for depth in range(len(users))]

        best: dict[Sequence, tuple[list[float], Offer]] = {}
        for offer, gains in zip(offers, margins, strict=True):
            if offer.is_model:
                gains = list(takewhile(_is_gain, map(float.__sub__, gains, shares)))
                self.model_could_pay |= bool(gains)
            if sum(gains) > sum(best.get(offer.decode, ([],))[0]):
                best[offer.decode] = gains, offer
        self.is_pass_too_dear = bool(users) and not self.model_could_pay
        rows = (_Row(g, n, offer) for gains, offer in best.values() for n, g in enumerate(gains))
        return sorted(rows, key=lambda row: (-row.gain, row.depth))

    def _take(
        self, rows: list[_Row], max_seconds: float
    ) -> tuple[dict[Sequence, Pick], float, float]:
        """Returns the picks, and the tokens and seconds that they are expected to add."""
        picks, tokens, seconds, passes = dict[Sequence, Pick](), 0.0, self._overhead, 0
        for index, (gain, depth, offer) in enumerate(rows):
            adds_pass = offer.is_model and depth == passes
            surcharge = self._surcharge if index >= self._cheap_rows else 0
            cost = self._row_seconds(offer) + surcharge + adds_pass * self._pass_seconds
            if gain <= surcharge or seconds + cost > max_seconds:
                break
            picks[offer.decode] = Pick(offer.is_model, depth + 1)
            tokens, seconds, passes = (
                tokens + offer.probs[depth],
                seconds + cost,
                passes + adds_pass,
            )
        return picks, tokens, seconds

    def _row_seconds(self, offer: Offer) -> float:
        rates, context = self._rates, offer.decode.num_computed_tokens
        guess = rates.seconds_per_draft_token + context * rates.seconds_per_draft_context_token
        verification = rates.seconds_per_decode + context * rates.seconds_per_short_pair
        return verification + offer.is_model * guess


def _is_gain(seconds: float) -> bool:
    return seconds > 0
