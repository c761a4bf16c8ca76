"""Bounds the work that one schema can cause, since combinators can make it exponential."""

from collections.abc import Callable

CHECK_STEPS = 100_000  # the most for one final check
STEP_SECONDS = 3e-6
_FIRST_STEPS, _STEPS_PER_CHARACTER = 10_000, 16


class TooCostly(Exception):
    """A step budget or a size limit has run out."""


class Budget:
    """A step is a few microseconds. Counting steps, not time, makes all routers agree."""

    def __init__(self, steps: float) -> None:
        self.left = self._steps = steps
        self._paid: set[object] = set()

    @property
    def is_spent(self) -> bool:
        return self.left < 0

    @property
    def is_half_spent(self) -> bool:
        return self.left < self._steps / 2

    def charge(self, steps: float = 1) -> None:
        """Like `spend`, but never raises `TooCostly`."""
        self.left -= steps

    def spend(self, steps: float = 1) -> None:
        self.left -= steps
        if self.left < 0:
            raise TooCostly

    def spend_once(self, cause: object, steps: float) -> None:
        if cause not in self._paid:
            self._paid.add(cause)
            self.spend(steps)


class FinalChecks:
    """One request's checks. They block the event loop, so their steps are earned by its output."""

    def __init__(self, choices: int) -> None:
        self._budget = Budget(_FIRST_STEPS)
        self._rate = 1 + _STEPS_PER_CHARACTER / choices  # all choices may end in one frame

    def run(self, check: Callable[[str, Budget], str | None], text: str) -> str | None:
        budget = self._budget
        budget.left = min(max(budget.left, 0) + self._rate * len(text), CHECK_STEPS)
        return check(text, budget)
