"""Sets a real run beside its replay."""

from collections.abc import Iterable
from statistics import mean, median

from rich.table import Table

from bench.common.figures import percentile
from bench.common.tracing import Step
from bench.fidelity.phases import Phases, Trace
from bench.fidelity.recording import Load, Recording, Round

_PROMPT_STEPS = range(1, 17), range(17, 65), range(65, 129), range(129, 257)  # by their tokens


def _figures(recording: Recording, load: Load) -> dict[str, float]:
    """Over all the compared rounds together. Those that name no percentile are means."""
    trace, rounds = Trace(recording.events), recording.compared(load)
    turns = [turn for each in rounds for turn in each.turns]
    steps, phases = trace.steps_of(turns), [trace.phases(turn) for turn in turns]
    ttfts = [1000 * (turn.first - turn.sent) for turn in turns]
    found = {"TTFT p50, ms": median(ttfts), "TTFT p90, ms": percentile(ttfts, 0.9) or 0}
    found["TTFT, ms"] = mean(ttfts)
    for name in Phases._fields:
        found[f"  {name}"] = 1000 * mean(getattr(each, name) for each in phases)
    itls = ((turn.ended - turn.first) / (len(turn.output) - 1) for turn in turns)
    workers = {(chunk.request, step.worker) for step in steps for chunk in step.chunks}
    found |= {
        "ITL p50, ms": 1000 * median(itls),
        "Output tokens/s": sum(len(turn.output) for turn in turns) / sum(map(_seconds, rounds)),
        "Computed tokens a prompt": sum(step.work.tokens for step in steps) / len(turns),
        "Workers a prompt": len(workers) / len(turns),
        "Steps a request": len(steps) / len(turns),
        "Step time a request, ms": 1000 * sum(step.seconds for step in steps) / len(turns),
        "Step without prompts, ms": _step_ms(step for step in steps if not step.work.tokens),
    }
    for tokens in _PROMPT_STEPS:
        own = (step for step in steps if step.work.tokens in tokens)
        found[f"Step with {tokens[0]}-{tokens[-1]} prompt tokens, ms"] = _step_ms(own)
    return found


def table(real: Recording, simulated: Recording, load: Load) -> Table:
    title = f"{real.label}, {load}, {sum(len(own.turns) for own in real.compared(load))} requests"
    shown, replayed = (
        Table(title, "Real", "Simulated step by step", "Error", box=None),
        _figures(simulated, load),
    )
    for name, value in _figures(real, load).items():
        error = f"{replayed[name] / value - 1:+.0%}" if value and replayed[name] else "-"
        shown.add_row(name, f"{value:.2f}", f"{replayed[name]:.2f}", error)
    return shown


def median_ttft(*rounds: Round) -> float:
    return median(turn.first - turn.sent for each in rounds for turn in each.turns)


def _seconds(own: Round) -> float:
    return max(turn.ended for turn in own.turns) - min(turn.sent for turn in own.turns)


def _step_ms(steps: Iterable[Step]) -> float:
    return 1000 * mean([step.seconds for step in steps] or [0])
