"""The points at which a job pauses for others, or is stopped. Pure code may have them."""

import threading
from collections.abc import Iterable, Iterator
from typing import Protocol, TypeVar

_Item = TypeVar("_Item")


class _Pausable(Protocol):
    must_yield: bool

    def give_way(self) -> None: ...


class _Current(threading.local):
    job: _Pausable | None = None


current = _Current()


def checkpoint() -> None:
    """Pauses the calling job while it is another's turn, and stops it if its client has left.

    A job may also be stopped here to run again from its start, so it must have no side effects. It
    must hold no lock, as `cached_property` does in Python 3.11. Outside a job this does nothing.
    """
    if (job := current.job) and job.must_yield:
        job.give_way()


def checked(items: Iterable[_Item]) -> Iterator[_Item]:
    """Iterates with a checkpoint before each item."""
    for item in items:
        checkpoint()
        yield item
