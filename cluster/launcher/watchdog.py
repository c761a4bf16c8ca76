"""Notices a part of a local cluster that no longer answers.

Time is counted in checks, one a second at most, and never read from a clock. So a machine that was
suspended, or is too busy to run the checks, uses up none of a part's patience.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from cluster.output.display import Report

CHECK_SECONDS = 1
FROZEN_CHECKS = 45  # for a process that nothing restarts
REPLACED_CHECKS = 120  # for one that Ray or Serve restarts, which may take long on a busy machine
_PROBE_SECONDS = 3


class Pulse(Report, kw_only=True):
    """The head's report to the launcher. One with no other news comes with every check."""

    drain_seconds: float | None = None  # as deployed now
    processes: dict[str, int] = {}  # the ids of those that nothing restarts, by name


class Part(NamedTuple):
    name: str
    probe: Callable[[], object]  # returns a true value if the part works. It may raise or block
    patience: int = FROZEN_CHECKS
    restart: Callable[[], None] | None = None  # tried once in each silence, after FROZEN_CHECKS


class Watchdog:
    def __init__(self) -> None:
        self._silences: dict[Part, int] = {}

    def watch(self, part: Part) -> None:
        self.hear(part)
        threading.Thread(target=self._keep_probing, args=(part,), daemon=True).start()

    def hear(self, part: Part) -> None:
        self._silences[part] = 0

    def check(self) -> str | None:
        """Returns a sentence on the first part that has been silent for too long."""
        for part in list(self._silences):
            self._silences[part] += 1
            if (silence := self._silences[part]) >= part.patience:
                return f"{part.name} has not answered for {part.patience * CHECK_SECONDS} s."
            if part.restart and silence == FROZEN_CHECKS:
                threading.Thread(target=part.restart, daemon=True).start()
        return None

    def _keep_probing(self, part: Part) -> None:
        while True:
            with suppress(Exception):
                if part.probe():
                    self.hear(part)
            time.sleep(_PROBE_SECONDS)
