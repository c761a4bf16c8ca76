"""Defines every metric once. `prometheus.py` and `otlp_metrics.py` encode them."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

from msgspec import Struct
from opentelemetry.semconv._incubating.attributes.gen_ai_attributes import GEN_AI_REQUEST_MODEL
from opentelemetry.semconv._incubating.metrics import gen_ai_metrics as gen_ai
from opentelemetry.semconv.attributes.error_attributes import ERROR_TYPE

from baton.directory import Counts, Listing
from router.dispatch.counters import (
    CACHE_TIERS,
    DRAFT_SOURCES,
    OUTCOMES,
    TOKEN_KINDS,
    WARM_UP_OUTCOMES,
    by_label,
    histogram_of,
)
from router.errors import Problem
from router.placement.view import WorkerView

Point: TypeAlias = tuple[dict[str, str], Any]  # labels, and a number or a histogram

_MODEL = GEN_AI_REQUEST_MODEL
_HISTOGRAMS = {
    "ttft": (gen_ai.GEN_AI_SERVER_TIME_TO_FIRST_TOKEN, "From arrival to the first token."),
    "inter_token": ("baton.inter_token", "Each gap between two tokens of a choice."),
    "time_per_token": (gen_ai.GEN_AI_SERVER_TIME_PER_OUTPUT_TOKEN, "Each reply's mean gap."),
    "duration": (gen_ai.GEN_AI_SERVER_REQUEST_DURATION, "From arrival to a completed reply."),
}
_EVENTS = {
    "failovers": "Requests placed again because their worker was lost.",
    "moves": "Streams moved off a draining or overloaded worker.",
    "late_refusals": "Requests refused because they would miss their deadline.",
}
# A series that first appears with the value 1 shows no increase, so these start at 0.
_WATCHED_ERRORS = Problem.LIMITED, Problem.BUSY, Problem.FAILED, Problem.UNAVAILABLE


class Backlog(Struct):
    model: str
    account: str
    requests: int  # including those that are running
    oldest_seconds: float  # since the oldest was submitted


class Metric(NamedTuple):
    name: str
    kind: Literal["counter", "gauge", "histogram"]
    description: str
    points: list[Point]
    unit: Literal["", "s", "By"] = ""


def counted_metrics(counts: Counts, models: list[str]) -> Iterator[Metric]:
    def labelled(name: str, label: str, values: Iterable[str], own: list[str]) -> list[Point]:
        return [
            ({_MODEL: model, label: value}, count)
            for model in own
            for value, count in by_label(counts, model, name, values).items()
        ]

    def plain(name: str, label: str) -> list[Point]:
        return [({_MODEL: model}, counts.get((model, name, label), 0)) for model in models]

    seen = {label for _, name, label in counts if name == "errors"}
    codes = sorted(seen | {problem.code for problem in _WATCHED_ERRORS})
    requests = labelled("requests", "outcome", OUTCOMES, [*models, ""])
    yield Metric("baton.requests", "counter", "Requests that have ended.", requests)
    errors = labelled("errors", ERROR_TYPE, codes, [*models, ""])
    yield Metric("baton.errors", "counter", "Why requests were refused or failed.", errors)
    tokens = labelled("tokens", "kind", TOKEN_KINDS, models)
    yield Metric("baton.tokens", "counter", "Tokens. Input includes cached input.", tokens)
    cached = labelled("cached", "tier", CACHE_TIERS, models)
    yield Metric("baton.cached_tokens", "counter", "Where cached input was found.", cached)
    drafted = labelled("drafted", "source", DRAFT_SOURCES, models)
    yield Metric("baton.drafted_tokens", "counter", "Draft tokens that were verified.", drafted)
    accepted = labelled("accepted", "source", DRAFT_SOURCES, models)
    yield Metric("baton.accepted_drafts", "counter", "Draft tokens that were accepted.", accepted)
    transfers = labelled("transfers", "outcome", ("completed", "failed"), models)
    yield Metric("baton.transfers", "counter", "Fetches of KV from a peer.", transfers)
    size, seconds = plain("transfer", "bytes"), plain("transfer", "seconds")
    yield Metric("baton.transferred", "counter", "KV read from peers and verified.", size, "By")
    yield Metric("baton.transfer_read", "counter", "The time of those reads.", seconds, "s")
    warm_ups = labelled("warm_ups", "outcome", WARM_UP_OUTCOMES, models)
    yield Metric("baton.warm_ups", "counter", "Prefills of chats' next turns.", warm_ups)
    for name, count in by_label(counts, "", "events", _EVENTS).items():
        yield Metric(f"baton.{name}", "counter", _EVENTS[name], [({}, count)])
    for key, (name, description) in _HISTOGRAMS.items():
        points = [({_MODEL: model}, histogram_of(counts, model, key)) for model in models]
        yield Metric(name, "histogram", description, points, "s")


def fleet_metrics(
    workers: list[WorkerView], loading: list[Listing], models: list[str], routers: int
) -> Iterator[Metric]:
    states = Counter(
        (w.info.model, str(w.role), "draining" if w.load.is_draining else "ready") for w in workers
    )
    counts: list[Point] = [
        ({_MODEL: model, "role": role, "state": state}, states[model, role, state])
        for model in models
        for role in ("prefill", "decode")
        for state in ("ready", "draining")
    ]
    failed = sum(listing.error is not None for listing in loading)
    counts += [({"state": "loading"}, len(loading) - failed), ({"state": "failed"}, failed)]
    yield Metric("baton.workers", "gauge", "Workers, and replicas that are none yet.", counts)
    changes = [(_identity(w), w.load.role_changes) for w in workers if w.info.role == "auto"]
    yield Metric("baton.role_changes", "counter", "Each auto worker's changes of role.", changes)
    yield Metric("baton.routers", "gauge", "Routers that are alive.", [({}, routers)])
    blocks = [point for worker in workers for point in _blocks(worker)]
    yield Metric("baton.kv.blocks", "gauge", "Blocks of each worker's pool and tiers.", blocks)
    slots = [point for worker in workers for point in _slots(worker)]
    yield Metric("baton.state.slots", "gauge", "Slots of each worker's pool of states.", slots)
    sequences = [point for worker in workers for point in _sequences(worker)]
    yield Metric("baton.sequences", "gauge", "Sequences in and before each batch.", sequences)


def queue_metrics(backlogs: list[Backlog] | None, models: list[str]) -> Iterator[Metric]:
    """`backlogs` is None if the database cannot be read."""
    is_up = int(backlogs is not None)
    yield Metric("baton.database.up", "gauge", "1 if the database answers.", [({}, is_up)])
    if backlogs is None:
        return
    depths, ages = dict.fromkeys(models, 0), dict.fromkeys(models, 0.0)
    for each in backlogs:
        depths[each.model] = depths.get(each.model, 0) + each.requests
        ages[each.model] = max(ages.get(each.model, 0), each.oldest_seconds)
    items: list[Point] = [({_MODEL: model}, depth) for model, depth in depths.items()]
    yield Metric("baton.queue.items", "gauge", "Batch items that have no result yet.", items)
    oldest: list[Point] = [({_MODEL: model}, age) for model, age in ages.items()]
    yield Metric("baton.queue.age", "gauge", "The age of the oldest of those.", oldest, "s")


def _identity(worker: WorkerView) -> dict[str, str]:
    """Has the group's role, so that an auto worker's series go on when its own role changes."""
    info = worker.info
    return {_MODEL: info.model, "group": info.group, "role": info.role, "worker": worker.id}


def _blocks(worker: WorkerView) -> Iterator[Point]:
    load, info = worker.load, worker.info
    tiers = {"device": (info.blocks_total, load.blocks_in_use, load.blocks_cached)}
    for name, total in info.tier_blocks.items():
        tiers[name] = total, 0, len(worker.cached.get(name, ()))
    for tier, counts in tiers.items():
        yield from _occupancy(_identity(worker) | {"tier": tier}, *counts)


def _slots(worker: WorkerView) -> Iterator[Point]:
    load, total = worker.load, worker.info.states_total
    return _occupancy(_identity(worker), total, load.states_in_use, load.states_cached)


def _occupancy(labels: dict[str, str], total: int, in_use: int, cached: int) -> Iterator[Point]:
    states = {"in_use": in_use, "cached": cached, "free": max(total - in_use - cached, 0)}
    for state, count in states.items():
        yield labels | {"state": state}, count


def _sequences(worker: WorkerView) -> Iterator[Point]:
    load, background = worker.load, worker.load.background
    batch = background.running + background.waiting if background else 0
    for state, count in {"running": load.running, "waiting": load.waiting, "batch": batch}.items():
        yield _identity(worker) | {"state": state}, count
