from baton.specs import KVSpec
from kvtransfer.memory.pool import CpuMemory
from kvtransfer.messages import Shard

SPEC = KVSpec(heads=2, layers=1, pages=2, width=16, dtype="bfloat16")


def test_extents_name_the_gpu_by_the_number_that_its_own_process_gives_it():
    theirs, size = Shard(b"", 1 << 40, first_head=4, end_head=8, gpu=3), SPEC.head_bytes
    extents = CpuMemory(SPEC, 1).extents(theirs, range(6, 8), [5])
    assert extents.tolist() == [[(1 << 40) + (5 * 4 + 2) * size, 2 * size, 3]]
