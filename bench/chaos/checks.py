"""Turns what each part of `baton bench chaos` found into checks that pass or fail."""

from collections.abc import Iterator
from statistics import median
from typing import NamedTuple

from bench.chaos.clients import Beside
from bench.chaos.distinct import Distinct
from bench.chaos.faults import Survival
from bench.chaos.overload import FACTOR, Round
from bench.chaos.soak import Soak
from bench.common.figures import percentile
from router.settings import DEFAULT_MEMORY

_RESUME_SECONDS, _MIN_THROUGHPUT, _GROWTH = 2, 0.9, 0.01
_SLOWDOWN = 2


class Check(NamedTuple):
    name: str
    found: str
    is_met: bool | None = None  # None if it does not affect the exit status


def judge_faults(run: Survival) -> Iterator[Check]:
    yield Check("Faults", ", ".join(f"{name} {count}" for name, count in run.faults.items()))
    yield Check("Damaged transfers", str(run.damaged_transfers), run.damaged_transfers > 0)
    yield _none_failed("among faults", run.failed, run.requests)
    yield Check("Outputs unlike the undisturbed run's", str(run.different), not run.different)
    if pauses := run.resume_seconds:
        found = f"median {median(pauses):.2f} s, longest {pauses[-1]:.2f} s, of {len(pauses)}"
        yield Check("A stream's pause after a kill", found, pauses[-1] <= _RESUME_SECONDS)
    else:
        yield Check("A stream's pause after a kill", "none was caught; raise --requests", False)


def judge_overload(rounds: list[Round]) -> Iterator[Check]:
    ratios = sorted(each.overloaded / each.peak for each in rounds)
    found = f"{median(ratios):.2f} of its peak ({ratios[0]:.2f}-{ratios[-1]:.2f})"
    yield Check(f"Throughput at {FACTOR} x", found, median(ratios) >= _MIN_THROUGHPUT)
    yield Check("Refused with 429", f"{median(each.refused for each in rounds):.0%}")
    yield _none_failed("in overload", [error for each in rounds for error in each.failed])
    yield _is_flat("MiB in each overload", [each.mebibytes for each in rounds])


def judge_soak(run: Soak) -> Iterator[Check]:
    yield _none_failed("in the soak", run.failed, run.requests)
    yield Check("Clients that hung up", str(run.hang_ups))
    names = "MiB", "Threads", "File descriptors"
    for name, values in zip(names, zip(*run.quarters, strict=True), strict=True):
        yield _is_flat(f"{name} in each quarter", list(values))


def judge_clients(
    runs: list[Beside], budget: int = DEFAULT_MEMORY, *, is_timed: bool = True
) -> Iterator[Check]:
    """The quiet value is over all the quiet stretches, which alternate with the clients."""
    ttft = _p99([each for run in runs for each in run.quiet.ttfts])
    gap = _p99([each for run in runs for each in run.quiet.gaps])
    yield Check("Quiet p99", f"TTFT {1000 * ttft:.0f} ms, gap between tokens {1000 * gap:.0f} ms")
    for run in runs:
        slowdown, faults = _p99(run.beside.ttfts) / ttft, run.quiet.failed + run.beside.failed
        faults += [f"it got {reply}" for reply in run.unexpected]
        found = f"TTFT {slowdown:.2f}x, gap {_p99(run.beside.gaps) / gap:.2f}x"
        found = ", ".join([found, f"router {run.router_growth >> 20:+} MiB", *faults[:1]])
        is_fast = slowdown <= _SLOWDOWN or not is_timed
        yield Check(run.client, found, is_fast and not faults and run.router_growth <= budget)


def judge_distinct(run: Distinct) -> Iterator[Check]:
    yield _none_failed("of the distinct requests", run.failed, run.requests)
    half, last = run.mebibytes[len(run.mebibytes) // 2 - 1], run.mebibytes[-1]
    found = ", ".join(f"{value:.0f}" for value in run.mebibytes)
    yield Check("The router's MiB after each tenth", found, last <= half * (1 + _GROWTH))


def _p99(values: list[float]) -> float:
    return percentile(values, 0.99) or float("nan")


def _none_failed(when: str, errors: list[str], total: int | None = None) -> Check:
    found = f"{len(errors)} of {total}" if total else str(len(errors))
    return Check(f"Failed {when}", f"{found}: {errors[0]}" if errors else found, not errors)


def _is_flat(name: str, values: list[float]) -> Check:
    """Ignores the first value, since pools and caches are still filling then."""
    is_flat = values[-1] <= values[1] * (1 + _GROWTH)
    return Check(name, ", ".join(f"{value:.0f}" for value in values), is_flat)
