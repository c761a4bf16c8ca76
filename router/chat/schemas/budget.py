"""Bounds the work that one schema can cause, since combinators can make it exponential."""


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
