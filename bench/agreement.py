"""Compares two runs of lm-evaluation-harness, sample by sample.

python -m bench.agreement REFERENCE OTHER
"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import typer


@dataclass
class Agreement:
    """Of one task."""

    scores: dict[str, tuple[float, float]]  # by metric, the reference's and the other's
    errors: list[float] = field(default_factory=list)  # of each log-likelihood
    # For each sample, whether both chose the same answer, or generated the same text.
    matches: list[bool] = field(default_factory=list)

    def add(self, kind: str, reference: list[Any], other: list[Any]) -> None:
        """Takes the task's `output_type`, and a sample's responses."""
        if kind == "generate_until":
            self.matches.append(reference == other)
        elif kind == "loglikelihood_rolling":  # of a whole document, for its perplexity
            self.errors.append(abs(float(reference[0][0]) - float(other[0][0])))
        else:  # each choice has its log-likelihood, and whether it is the greedy one
            ours, theirs = ([float(each[0][0]) for each in own] for own in (reference, other))
            self.errors += [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
            if len(ours) > 1:
                self.matches.append(ours.index(max(ours)) == theirs.index(max(theirs)))

    def lines(self) -> Iterator[str]:
        for metric, (reference, other) in self.scores.items():
            yield f"{metric}: {reference:.4f} and {other:.4f}"
        if self.matches:
            yield f"the same answer in {sum(self.matches)} of {len(self.matches)} samples"
        if errors := self.errors:
            mean, most = fmean(errors), max(errors)
            yield f"log-likelihoods differ by {mean:.1e} on average, and {most:.1e} at most"


def compare(reference: Path, other: Path) -> dict[str, Agreement]:
    """Takes the `--output_path` of two runs with `--log_samples`."""
    ours, theirs = (json.loads(_latest(folder, "results_*.json")) for folder in (reference, other))
    if ours["n-samples"] != theirs["n-samples"]:
        raise typer.BadParameter("the runs differ in their samples; use one --tasks and --limit")
    found = {}
    for task, metrics in ours["results"].items():
        # A metric's name ends with its filter's. A group of tasks has no samples of its own.
        names = [name for name in metrics if "," in name and "_stderr" not in name]
        scores = {name: (metrics[name], theirs["results"][task][name]) for name in names}
        found[task] = agreement = Agreement(scores)
        if any(reference.rglob(pattern := f"samples_{task}_????-??-??T*.jsonl")):
            expected, responses = (_responses(folder, pattern) for folder in (reference, other))
            for sample, own in expected.items():
                agreement.add(ours["configs"][task]["output_type"], own, responses[sample])
    return found


def _responses(folder: Path, pattern: str) -> dict[int, list[Any]]:
    samples = map(json.loads, _latest(folder, pattern).splitlines())
    return {sample["doc_id"]: sample["resps"] for sample in samples}


def _latest(folder: Path, pattern: str) -> bytes:
    if not (paths := list(folder.rglob(pattern))):
        raise typer.BadParameter(f"{folder} has no {pattern}; run lm_eval with --log_samples")
    return max(paths, key=lambda path: path.name).read_bytes()


def main(reference: Path, other: Path) -> None:
    for task, agreement in compare(reference, other).items():
        print(task, *agreement.lines(), sep="\n  ")


if __name__ == "__main__":
    typer.run(main)
