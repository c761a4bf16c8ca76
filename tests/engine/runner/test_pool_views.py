import pytest
import torch
from msgspec.structs import replace

from baton.models.layout import Layout
from engine.runner.pool import allocate_pools
from tests.support.kv_parts import drafted, gqa, mla


@pytest.mark.parametrize("fp8_kv", [False, True])
@pytest.mark.parametrize("blocks", [0, 3])
@pytest.mark.parametrize(
    ("target", "draft", "shapes"),
    [
        (gqa(8, 8, layers=3), gqa(9, 3, head_dim=24), [(4, 3, 2, 16, 16), (3, 1, 2, 16, 32)]),
        (mla(layers=3), gqa(8, 4), [(1, 3, 1, 16, 48), (2, 1, 2, 16, 16)]),
        (mla(layers=3), None, [(1, 3, 1, 16, 48)]),
    ],
)
def test_each_view_is_its_part_of_the_pools_blocks(target, draft, shapes, blocks, fp8_kv):
    spec = replace(drafted(target, draft), fp8_kv=fp8_kv)
    memory, _, _, *caches = allocate_pools(spec, Layout(tp=2), blocks, 0, torch.device("cpu"))
    views = [view for cache in caches for view in cache.values()]
    assert [view.shape for view in views] == [(blocks + 1, *shape) for shape in shapes]
    assert sum(view.nbytes for view in views) == memory.blocks.nbytes
    for part, view in enumerate(views):
        assert view.dtype == (torch.float8_e4m3fn if fp8_kv else torch.bfloat16)
        assert view.data_ptr() % 256 == view.stride(0) % 256 == view.stride(1) % 256 == 0
        written = torch.randint(256, memory.part(part).shape, dtype=torch.uint8)
        view.copy_(written.view(view.dtype).view(view.shape))
        assert (memory.part(part) == written.numpy()).all()
