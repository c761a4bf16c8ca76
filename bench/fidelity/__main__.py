"""The simulator against real CPU clusters: `python -m bench.fidelity [--replay] [FILE]`.

It runs agent sessions on two decode workers, and on a prefill and a decode worker, at a steady rate
and at saturation. A profile is fitted to the steps of separate rounds, and the simulator replays
the same tokens, starts and pauses. Exits with 1 if a median TTFT is off by over 15%.
"""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

from msgspec import DecodeError, json
from rich.console import Console

from bench.common.figures import cell, spread
from bench.fidelity.breakdown import median_ttft, table
from bench.fidelity.fit import fit_profile
from bench.fidelity.recording import RATES, Recording, record
from bench.fidelity.replay import replay
from bench.simulator.profiles import Profile

_TOLERANCE = 0.15


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("file", type=Path, nargs="?", default=Path("fidelity.json"))
    parser.add_argument("--replay", action="store_true", help="read the real runs from the file")
    parser.add_argument("--seconds", type=float, default=150, help="for each layout")
    parser.add_argument("--sessions", type=int, default=10, help="in each round")
    parser.add_argument("--prefill", type=int, nargs="+", choices=(0, 1), default=(0, 1))
    options = parser.parse_args()
    if min(options.seconds, options.sessions) <= 0:
        parser.error("--seconds and --sessions must be above 0")
    try:
        recordings = _read(options.file) if options.replay else _run(options)
    except (OSError, DecodeError) as error:
        sys.exit(f"Cannot use {options.file}: {error}.")
    profiles = [fit_profile(real) for real in recordings]
    for real, profile in zip(recordings, profiles, strict=True):
        print(profile, end="\n\n")
        simulated = replay(real, profile, coasts=False)
        for load in RATES:
            Console(width=100).print(table(real, simulated, load), "")
    errors = [e for pair in zip(recordings, profiles, strict=True) for e in _compare(*pair)]
    sys.exit(max(map(abs, errors)) > _TOLERANCE)


def _compare(real: Recording, profile: Profile) -> Iterator[float]:
    """Yields the error of the median TTFT at each load, with the simulator's defaults."""
    simulated = replay(real, profile, coasts=True)
    for load in RATES:
        ours, theirs = real.compared(load), simulated.compared(load)
        measured, predicted = median_ttft(*ours), median_ttft(*theirs)
        ratios = [median_ttft(b) / median_ttft(a) for a, b in zip(ours, theirs, strict=True)]
        print(
            f"{real.label}, {load}: TTFT p50 {1000 * measured:.0f} ms, and simulated "
            f"{1000 * predicted:.0f} ms ({predicted / measured - 1:+.0%}). "
            f"Their ratio in {len(ratios)} rounds: {cell(spread([*ratios]))}"
        )
        yield predicted / measured - 1


def _read(file: Path) -> list[Recording]:
    return json.decode(file.read_bytes(), type=list[Recording])


def _run(options: argparse.Namespace) -> list[Recording]:
    options.file.touch()  # a bad path should fail before the runs
    recordings = []
    for prefill in options.prefill:
        recordings.append(record(prefill, options.seconds, options.sessions))
        options.file.write_bytes(json.encode(recordings))
    return recordings


if __name__ == "__main__":
    main()
