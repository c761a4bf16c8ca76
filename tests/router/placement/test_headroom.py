import pytest
from msgspec.structs import replace

from baton.messages import GpuUse, Load
from router.placement.headroom import contending_workers, for_background, free_slots
from tests.support.views import view

BUSY_GPU = GpuUse(0.95, 1, 2)


@pytest.mark.parametrize(
    ("load", "free"),
    [
        ({}, 64),
        ({"decodes": 32}, 32),
        ({"decodes": 52}, 0),
        ({"decodes": 1, "queued_tokens": 900}, 0),
        ({"decodes": 1, "blocks_in_use": 850}, 0),
        ({"gpu": BUSY_GPU}, 0),
        ({"gpu": BUSY_GPU, "decodes": 1}, 63),
        ({"gpu": BUSY_GPU, "background": Load(running=60)}, 4),
        ({"blocks_in_use": 850, "background": Load(running=4, blocks_in_use=850)}, 60),
        ({"blocks_in_use": 950, "background": Load(running=4, blocks_in_use=950)}, 0),
    ],
)
def test_a_worker_has_free_slots_only_with_headroom(load, free):
    assert free_slots(view("d", **load), 0.8) == free


def test_no_item_is_placed_on_a_worker_over_the_threshold():
    workers = [view("d1", decodes=16), view("d2", decodes=4)]
    assert for_background(workers, 0.1) == workers[1:]


def test_batch_items_yield_to_interactive_requests_on_a_worker_that_shares_their_cores():
    bulk, near, far = view("d", background=Load(running=1)), view("p1"), view("p2", running=1)
    for worker, hardware in ((bulk, "a"), (near, "a"), (far, "b")):
        worker.info = replace(worker.info, hardware=hardware)
    assert contending_workers([bulk, near, far]) == set()
    near.load = far.load
    assert contending_workers([bulk, near, far]) == {"d"}
