import pytest
import torch

from engine.kernels.interface.weights import Scaled, stack, take_rows

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize(("outputs", "inputs"), [(6, 256), (6, 160), (2, 32), (0, 64), (6, 0)])
def test_int4_matrices_pack_alike_alone_and_together(interpreted, outputs, inputs, gated):
    ops, count, panels = interpreted(torch.float16), 3, -(-inputs // 128)
    values = torch.randint(0, 256, (count * outputs, inputs // 2)).byte()
    weight = Scaled("int4", 32, values, torch.rand(count * outputs, inputs // 32))
    together = ops.pack_stack(weight, count, gated=gated)
    pack = ops.pack_gated if gated else ops.pack
    cuts = [slice(index * outputs, (index + 1) * outputs) for index in range(count)]
    alone = stack([pack(take_rows(weight, cut)) for cut in cuts])
    assert torch.equal(together.data, alone.data)
    assert torch.equal(together.scales, alone.scales)
    assert together._replace(data=None, scales=None) == alone._replace(data=None, scales=None)

    packed = together.data.view(count, panels, outputs, 32).int()
    for column in range(inputs):
        level = values[:, column // 2].view(count, outputs).int() >> 4 * (column % 2) & 15
        group = column // 32 % 4
        assert torch.equal(packed[:, column // 128, :, column % 32] >> 4 * group & 15, level)
