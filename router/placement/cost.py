"""One estimate, in seconds, for each way to serve a request. The cheapest wins."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from baton.hashing import reusable_blocks
from baton.specs import BLOCK_TOKENS, blocks_for
from router.placement.view import WorkerView

# Streams that may start on a decode worker while it computes a prompt, and be slowed by it.
# This is why a long prompt goes to a prefill worker even on an idle cluster.
EXPECTED_STREAMS = 4
EXPECTED_OUTPUT_TOKENS = 128
# What leaving a session's worker costs, beyond the prefix that the index already credits.
AFFINITY_TOKENS = 384
LINK_BYTES_PER_SECOND = 1e9


@dataclass(frozen=True)
class Demand:
    tokens: int
    hashes: Mapping[bytes, Sequence[bytes]]  # by the fingerprint that they were made for
    home: str | None = None  # the session's last decode worker


@dataclass(frozen=True)
class Placement:
    decode: WorkerView
    prefill: WorkerView | None
    prompt_tokens: int  # that the worker which does the prefill has to compute
    terms: dict[str, float]

    @property
    def cost(self) -> float:
        return sum(self.terms.values())


def place(demand: Demand, workers: Sequence[WorkerView]) -> Placement | None:
    """None if no decode worker can hold the prompt."""
    return min(placements(demand, workers), key=lambda placement: placement.cost, default=None)


def placements(demand: Demand, workers: Sequence[WorkerView]) -> Iterator[Placement]:
    missing = {
        worker: _missing_tokens(demand, worker)
        for worker in workers
        if worker.info.fingerprint in demand.hashes
        and blocks_for(demand.tokens) <= worker.info.blocks_total
    }
    tail = demand.tokens - reusable_blocks(demand.tokens) * BLOCK_TOKENS
    prefills = [worker for worker in missing if worker.info.role == "prefill"]
    for decode in (worker for worker in missing if worker.info.role == "decode"):
        shared = _decode_terms(demand, decode, missing[decode])
        yield Placement(decode, None, missing[decode], shared | _local(decode, missing[decode]))
        # A tail that fits in one step delays no stream, so sending it away gains nothing.
        if missing[decode] <= max(decode.info.short_tail, BLOCK_TOKENS):
            continue
        for prefill in prefills:
            if prefill.info.fingerprint == decode.info.fingerprint:
                terms = shared | _remote(decode, missing[decode], prefill, missing[prefill] - tail)
                # Left out, this would make moving a prompt look cheaper than staying with it.
                terms["tail"] = sum(_local(decode, tail).values())
                yield Placement(decode, prefill, missing[prefill], terms)


def _missing_tokens(demand: Demand, worker: WorkerView) -> int:
    hashes = demand.hashes[worker.info.fingerprint][: reusable_blocks(demand.tokens)]
    return demand.tokens - worker.matching_blocks(hashes) * BLOCK_TOKENS


def _decode_terms(demand: Demand, decode: WorkerView, missing: int) -> dict[str, float]:
    rate = decode.load.token_seconds
    is_away = demand.home not in (None, decode.id)
    return {
        "decode_queue": decode.queued_tokens * rate + _wait_for_room(decode, missing),
        # Each stream that shares the batch adds about one token's work to every step.
        "sharing": decode.requests * EXPECTED_OUTPUT_TOKENS * rate,
        "affinity": is_away * AFFINITY_TOKENS * rate,
    }


def _local(decode: WorkerView, missing: int) -> dict[str, float]:
    rate = decode.load.token_seconds
    streams = decode.requests + EXPECTED_STREAMS
    return {"prefill": missing * rate, "interference": missing * rate * streams}


def _remote(
    decode: WorkerView, missing: int, prefill: WorkerView, prefill_missing: int
) -> dict[str, float]:
    rate = prefill.load.token_seconds
    size = missing // BLOCK_TOKENS * decode.info.block_bytes
    return {
        "prefill_queue": prefill.queued_tokens * rate + _wait_for_room(prefill, prefill_missing),
        "prefill": prefill_missing * rate,
        "transfer": size / LINK_BYTES_PER_SECOND + decode.load.step_seconds,
    }


def _wait_for_room(worker: WorkerView, missing: int) -> float:
    """A full worker admits a request only when a running one ends."""
    free = worker.info.blocks_total - worker.load.blocks_in_use
    is_full = blocks_for(missing) > free or worker.requests >= worker.info.max_running
    step = worker.load.step_seconds + worker.load.running * worker.load.token_seconds
    return is_full * EXPECTED_OUTPUT_TOKENS * step
