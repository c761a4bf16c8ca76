"""The log of recent placements and their costs, for `/admin/placements`."""

import json
import logging
from collections import deque

import msgspec
from msgspec import Struct

from baton.blocks import BLOCK_TOKENS
from router.placement.cost import TERMS, Estimate

logger = logging.getLogger(__name__)

_KEPT, _CANDIDATES = 100, 16


class CandidateCost(Struct):
    decode: str
    prefill: str  # or "local"
    fetch_from: str | None  # the peer from which the worker that prefills pulls a cached prefix
    found_tokens: int  # the cached prompt tokens
    ttft: float
    inter_token: float
    cost: float
    terms: dict[str, float]


class Decision(Struct):
    request: str
    model: str
    prompt_tokens: int
    home: str | None
    candidates: list[CandidateCost]  # the cheapest, which was chosen, comes first


class Decisions:
    def __init__(self) -> None:
        self._recent: deque[Decision] = deque(maxlen=_KEPT)

    def add(
        self, request: str, model: str, tokens: int, home: str | None, estimates: list[Estimate]
    ) -> None:
        candidates = [_candidate(estimate) for estimate in estimates[:_CANDIDATES]]
        self._recent.appendleft(decision := Decision(request, model, tokens, home, candidates))
        if logger.isEnabledFor(logging.DEBUG):
            logger.debug("Placed %s", json.dumps(msgspec.to_builtins(decision)))

    def newest_first(self) -> list[Decision]:
        return list(self._recent)


def _candidate(estimate: Estimate) -> CandidateCost:
    placement, prefix = estimate.placement, estimate.placement.prefix
    return CandidateCost(
        decode=placement.decode.id,
        prefill=placement.prefill.id if placement.prefill else "local",
        fetch_from=prefix.holder.worker.id if prefix.holder else None,
        found_tokens=prefix.blocks * BLOCK_TOKENS,
        ttft=estimate.ttft,
        inter_token=estimate.inter_token,
        cost=estimate.cost,
        terms=dict(zip(TERMS, estimate.terms, strict=True)),
    )
