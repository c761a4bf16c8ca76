"""Keeps the workers of a replica in step when they hold each other's experts.

They run in waves. A worker with work calls the others to a wave. Then all run every step, the idle
ones with no rows, until a step that none has work for. So a busy replica sends no calls, and an
idle one runs no steps.
"""

from collections.abc import Callable


class Lockstep:
    def __init__(self, call: Callable[[int], None], vote: Callable[[bool], bool]) -> None:
        """`call` sends a wave's number to the others. `vote` waits for them: has any work?"""
        self._call, self._vote = call, vote
        self._wave = 0  # the one that is running, or else the next
        self._called = -1

    def hear(self, wave: int) -> None:
        """A call may come after its wave has ended, or before the last one has ended here."""
        self._called = max(self._called, wave)

    def is_due(self, has_work: bool) -> bool:
        """Whether to go to `agree` now."""
        if has_work and self._called < self._wave:
            self._called = self._wave
            self._call(self._wave)
        return self._called >= self._wave

    def agree(self, has_work: bool) -> bool:
        """Whether the step is to run. It blocks, so it belongs on the engine thread."""
        if self._vote(has_work):
            return True
        self._wave += 1
        return False
