from concurrent.futures import ThreadPoolExecutor

import torch
from torch.testing import assert_close

from baton.models.layout import Layout
from engine.distributed.expert_parallel import all_gather_moe
from engine.distributed.groups import ParallelGroups
from tests.support.ranks import MemoryStore


def test_tokens_come_back_to_their_worker_with_every_ranks_part():
    """The exchange that GPUs use, over gloo. Rank i holds the expert that multiplies by i + 1."""
    store, rows = MemoryStore(), torch.randn(3, 5, 4)
    routes = torch.randint(2, (3, 5, 3)).float()

    def run(rank):
        groups = ParallelGroups(Layout(dp=3, ep=3), rank)
        groups.connect(store, "127.0.0.1", 60, torch.device("cpu"))
        return all_gather_moe(
            groups.peers, rows[rank], routes[rank], lambda x, r: x * r[:, rank, None] * (rank + 1)
        )

    with ThreadPoolExecutor(3) as threads:
        combined = torch.stack(list(threads.map(run, range(3))))
    assert_close(combined, rows * (routes @ torch.tensor([1.0, 2, 3]))[..., None])
