from baton.models.cache import KVPart, KVSpec
from kvtransfer.hello import Shard
from kvtransfer.memory.pool import CpuMemory

PART = KVPart(heads=2, layers=1, pages=2, width=16, dtype="bfloat16")


def test_extents_name_the_gpu_by_the_number_that_its_own_process_gives_it():
    theirs, size = Shard(b"", 1 << 40, ((4, 8),), gpu=3), PART.head_bytes
    extents = CpuMemory(KVSpec((PART,)), 1).extents(theirs, [(2 * size, 2 * size)], [5])
    assert extents.tolist() == [[(1 << 40) + (5 * 4 + 2) * size, 2 * size, 3]]
