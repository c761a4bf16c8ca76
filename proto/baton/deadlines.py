"""The order in which a worker computes prompts. Routers run the same code to predict it."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence

from msgspec import Struct

OVERDUE_SHARE = 0.25  # of the time that requests compete for, while any is overdue


class Deadline(Struct, frozen=True, array_like=True):
    """When a prompt should be computed, in seconds from now, as clocks differ between machines."""

    due: float  # what its uncached tokens warrant, which orders it while there is time for all
    limit: float  # after this it has missed its TTFT target
    overdue: float  # after this it gets a share of the steps, however late it is

    def shifted(self, seconds: float) -> "Deadline":
        return Deadline(self.due + seconds, self.limit + seconds, self.overdue + seconds)


class QueuedPrompt(Struct, array_like=True):
    seconds: float  # of compute that no step has begun
    due: float
    limit: float
    owner: bytes  # its account


class PromptQueue(Struct, array_like=True):
    """A worker's prompts that have deadlines."""

    on_time: list[QueuedPrompt] = []
    late_seconds: float = 0.0  # of compute, for the others
    longest_late: float = 0.0  # the largest part of that
    late_waiting: int = 0  # the late sequences that wait for blocks or a batch slot
    # What each request would add to a step, whose prompt is done but whose stream does not fit yet.
    ready: list[float] = []
    late_ready: list[float] = []
    elapsed: float = 0.0  # the part of the step in flight's compute that is done


def on_time(prompts: Sequence[QueuedPrompt], start: float, stretch: float = 1) -> list[int]:
    """Returns the indices of the prompts that can meet their limits, in the order to compute them.

    The worker is free after `start` seconds, and takes `stretch` seconds for each one of compute.
    If not all fit, this is Moore and Hodgson's rule, which leaves out the fewest: go by earliest
    limit, and whenever a prompt would be late, give up the longest so far. It is taken from the
    account with most work, so that one account's flood makes only its own prompts late.
    """
    by_due = sorted(range(len(prompts)), key=lambda index: prompts[index].due)
    if _all_fit((prompts[index] for index in by_due), start, stretch):
        return by_due
    kept: dict[int, None] = {}
    longest: defaultdict[bytes, list[tuple[float, int]]] = defaultdict(list)
    totals, end = defaultdict[bytes, float](float), start
    for index in sorted(by_due, key=lambda index: prompts[index].limit):
        prompt = prompts[index]
        if start + prompt.seconds * stretch > prompt.limit:
            continue
        kept[index], end = None, end + prompt.seconds * stretch
        totals[prompt.owner] += prompt.seconds
        heapq.heappush(longest[prompt.owner], (-prompt.seconds, -index))  # the newest of equals
        while index in kept and end > prompt.limit:
            owner = max((each for each in totals if longest[each]), key=totals.__getitem__)
            del kept[dropped := -heapq.heappop(longest[owner])[1]]
            totals[owner] -= prompts[dropped].seconds
            end -= prompts[dropped].seconds * stretch
    by_due = [index for index in by_due if index in kept]
    return by_due if _all_fit((prompts[index] for index in by_due), start, stretch) else list(kept)


def _all_fit(prompts: Iterable[QueuedPrompt], end: float, stretch: float) -> bool:
    for prompt in prompts:
        end += prompt.seconds * stretch
        if end > prompt.limit:
            return False
    return True
