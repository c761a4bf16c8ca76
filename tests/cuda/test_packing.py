import pytest
import torch

from engine.kernels.interface.weights import Int4, stack

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(6, 256), (6, 160), (2, 32), (0, 64), (6, 0)])
def test_int4_matrices_pack_alike_alone_and_together(interpreted, outputs, inputs, gated):
    ops, count, panels = interpreted(torch.float16), 3, -(-inputs // 128)
    words = torch.randint(-(2**31), 2**31, (count, outputs, inputs // 8)).int()
    scales = torch.rand(count, outputs, inputs // 32)
    together = ops.pack_stack(Int4(words.flatten(0, 1), scales.flatten(0, 1)), count, gated=gated)
    pack = ops.pack_gated if gated else ops.pack
    alone = stack([pack(Int4(*pair)) for pair in zip(words, scales, strict=True)])
    assert torch.equal(together.data, alone.data)
    assert torch.equal(together.scales, alone.scales)
    assert together._replace(data=None, scales=None) == alone._replace(data=None, scales=None)

    packed = together.data.view(count, panels, outputs, 32).int()
    for column in range(inputs):
        level = words[:, :, column // 8] >> 4 * (column % 8) & 15
        group = column // 32 % 4
        assert torch.equal(packed[:, column // 128, :, column % 32] >> 4 * group & 15, level)
