"""Divides a workload's prompts into segments, so that a shared prefix is counted once."""

from bisect import bisect_left

import numpy as np

from baton.blocks import BLOCK_TOKENS
from bench.simulator.jobs import OUTPUT_TOKEN, Job


class PrefixTree:
    """`jobs` are sorted by prompt, so a segment's are those from its `first` up to its `last`.

    Each segment has `tokens`, of which `computed` must be computed, which takes `seconds`.
    """

    def __init__(self, jobs: list[Job], seconds: np.ndarray) -> None:
        """`seconds` is the cost of a simulated token at each position."""
        self.jobs = sorted(jobs, key=lambda job: job.tokens)
        segments: list[tuple[int, int, int, int, float]] = []
        branches = [(0, 0)]  # the depth and first prompt of each that is open, shallowest first
        for index, job in enumerate(self.jobs):
            following = self.jobs[index + 1 : index + 2]
            shared = _common_prefix(job, following[0]) if following else 0
            # An earlier reply costs nothing, since its decodes have left its KV.
            is_new = np.array(job.tokens) != OUTPUT_TOKEN
            branches.append((len(job.tokens), index))
            while branches[-1][0] > shared:
                end, first = branches.pop()
                if branches[-1][0] < shared:
                    branches.append((shared, first))
                start = branches[-1][0]
                new = is_new[start:end]
                segments.append((first, index + 1, len(new), new.sum(), seconds[start:end] @ new))
        columns = map(np.array, zip(*segments, strict=True))
        self.first, self.last, self.tokens, self.computed, self.seconds = columns

    def least(self, values: np.ndarray) -> np.ndarray:
        """For each segment, the least of `values` among the prompts that contain it."""
        edges = np.column_stack((self.first, self.last)).ravel()
        return np.minimum.reduceat(np.append(values, 0), edges)[::2]

    def shares(self, amounts: np.ndarray, among: np.ndarray) -> np.ndarray:
        """Divides each segment's amount evenly among those prompts in a mask that contain it."""
        counts, size = np.append(0, np.cumsum(among)), len(among) + 1
        each = amounts / np.maximum(counts[self.last] - counts[self.first], 1)
        changes = np.bincount(self.first, each, size) - np.bincount(self.last, each, size)
        return np.cumsum(changes)[:-1] * among


def _common_prefix(a: Job, b: Job) -> int:
    blocks = range(min(len(a.hashes), len(b.hashes)))
    shared = bisect_left(blocks, True, key=lambda n: a.hashes[n] != b.hashes[n]) * BLOCK_TOKENS
    while shared < min(len(a.tokens), len(b.tokens)) and a.tokens[shared] == b.tokens[shared]:
        shared += 1
    return shared
