"""Measures the CPU time that placement costs a router: `python -m bench.placement`."""

import random
import time
from itertools import count
from statistics import median

import msgspec

from baton.blocks import BLOCK_TOKENS
from baton.hashing import block_hashes
from baton.messages import Changes, KVEvents, Submit
from bench.simulator.cluster import Cluster
from bench.simulator.jobs import ROOT
from bench.simulator.profiles import PROFILES
from bench.simulator.worker import FINGERPRINT
from router.placement.cost import CostModel
from router.placement.decisions import Decisions
from router.placement.plans import PlacementRequest
from router.placement.view import WorkerView

_WORKERS, _BLOCKS, _PROMPTS = 64, 1_000_000, 200
_TRACE_PROMPT, _TRACE_OUTPUT = 12_035, 343  # the means of Mooncake's conversation trace
_DAILY_TOKENS = 7e9


def main() -> None:
    source, views = random.Random(0), _busy_workers()
    times = []
    for _ in range(_PROMPTS):
        hashes = [source.randbytes(16) for _ in range(100_000 // BLOCK_TOKENS)]
        # Every worker has a system prompt, and two have most of the rest.
        for view in views:
            view.cached["device"].update(hashes[:100])
        for view, tier in zip(source.sample(views, 2), ("device", "host"), strict=True):
            view.cached[tier].update(hashes[: source.randrange(2000, 6000)])  # type: ignore[index]
        request, began = PlacementRequest(100_000, {FINGERPRINT: hashes}), time.perf_counter()
        CostModel().estimates(request, views, 0)
        times.append(time.perf_counter() - began)
    print(f"A decision for 100,000 tokens and {_WORKERS} workers: {median(times) * 1e3:.2f} ms")
    numbers = {view: count(1) for view in views[::8]}  # each worker's next event number
    seconds = median(_serve_one(source, numbers) for _ in range(_PROMPTS))
    share = seconds * _DAILY_TOKENS / 86_400 / (_TRACE_PROMPT + _TRACE_OUTPUT)
    print(f"Hashing, placing and indexing a mean request: {seconds * 1e3:.2f} ms")
    print(f"At 7 billion tokens a day: {share:.1%} of a core")


def _busy_workers() -> list[WorkerView]:
    profile, source = PROFILES["kimi-h200"], random.Random(1)
    views = Cluster(profile, _WORKERS, _WORKERS * 5 // 8, CostModel(profile.targets)).views
    for view in views:
        view.info = msgspec.structs.replace(view.info, blocks_total=100_000)
        view.load.rates, view.load.queued_tokens = profile.rates, source.randrange(9000)
        view.load.decodes = source.randrange(50) * (view.info.role == "decode")
        view.measured_at = 0
        for tier in view.cached:
            view.cached[tier] = {source.randbytes(16) for _ in range(_BLOCKS // _WORKERS // 2)}
        view.promised.update(source.randbytes(16) for _ in range(500))
    return views


def _serve_one(source: random.Random, numbers: dict[WorkerView, count]) -> float:
    """A cold prompt, whose blocks two workers each store in two tiers, and later evict."""
    tokens, began = source.choices(range(160_000), k=_TRACE_PROMPT), time.process_time()
    hashes, views = block_hashes(ROOT, tokens), list(numbers)
    request = PlacementRequest(len(tokens), {FINGERPRINT: hashes})
    estimates = CostModel().estimates(request, views, 0)
    Decisions().add("", "", len(tokens), None, estimates)
    submit = Submit(request="", tokens=tokens, root=ROOT, hashes=hashes, max_tokens=1)
    for view, command in estimates[0].placement.commands(submit):
        view.sent(command)
        view.answered(command.request)
        for changes in (Changes(hashes, []), Changes([], hashes)):
            events = KVEvents(next(numbers[view]), {"device": changes, "host": changes})
            view.apply_events(msgspec.msgpack.decode(msgspec.msgpack.encode(events), type=KVEvents))
    return time.process_time() - began


if __name__ == "__main__":
    main()
