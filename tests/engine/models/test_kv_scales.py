"""An FP8 cache's scales come from the weights, and must suit whatever those weights give."""

from array import array

import pytest
import torch

from baton.models.layout import Layout
from bench.gpu.shapes import TINY_KIMI, TINY_LLAMA, spec_of
from engine.distributed.groups import ParallelGroups
from engine.kernels.interface.base import Norm
from engine.kernels.reference import ReferenceKernels
from engine.models.layers.kv_scales import projection_bound
from engine.models.loader.random_weights import RandomWeights
from engine.runner.model_runner import ModelRunner
from engine.scheduler.plan import Span


class Rescaled(RandomWeights):
    """The same model, but with KV that is `factor` times as large."""

    def __init__(self, config, factor):
        super().__init__()
        is_gqa = config is TINY_LLAMA
        raised = ["k_proj", "v_proj"] if is_gqa else ["kv_a_layernorm"]
        lowered = ["q_proj", "o_proj"] if is_gqa else ["kv_b_proj"]
        self.factors = dict.fromkeys(raised, factor) | dict.fromkeys(lowered, 1 / factor)

    def read(self, parts, shape, device, *, words):
        values = super().read(parts, shape, device, words=words)
        return values * self.factors.get(parts[0].name.split(".")[-2], 1)


def logits(config, source, *, fp8):
    runner = ModelRunner(spec_of(config, "float32", fp8), ReferenceKernels(), source=source)
    runner.attach_pool(3)
    return runner.logits(Span(array("i", range(40)), 0, array("i", [1, 2, 3]), None))


@pytest.mark.parametrize("factor", [2.0**-14, 2.0**14])
@pytest.mark.parametrize("config", [TINY_LLAMA, TINY_KIMI], ids=["llama", "kimi"])
def test_fp8_is_as_accurate_for_very_small_and_very_large_kv(config, factor):
    """Without scales, the small values would all round to zero, and the large ones saturate."""
    exact, usual = (logits(config, RandomWeights(), fp8=fp8) for fp8 in (False, True))
    errors = (usual - exact).norm(dim=1) / exact.norm(dim=1)
    assert 0 < errors.median() < 0.1  # in a few rows, rounding changes the choice of experts
    assert torch.allclose(logits(config, Rescaled(config, factor), fp8=True), usual, atol=1e-4)


def test_the_bound_is_reached_by_the_worst_input():
    torch.manual_seed(0)
    norm, weight, bias = Norm(torch.rand(64) + 0.5, 0), torch.randn(8, 64), torch.rand(8)
    worst = ReferenceKernels().rms_norm(weight * norm.weight, norm)
    reached = (worst @ weight.T + bias).abs().amax(0).view(2, 4).amax(1)
    assert torch.allclose(projection_bound(norm, weight, bias, 2).float(), reached)


def test_a_head_has_the_same_scales_in_every_layout():
    def scales(layout, rank):
        spec, groups = spec_of(TINY_LLAMA, fp8_kv=True), ParallelGroups(layout, rank)
        runner = ModelRunner(spec, ReferenceKernels(), groups=groups, source=Uneven())
        return runner._model.layers[0].attention.heads.kv_scales

    class Uneven(RandomWeights):
        def read(self, parts, shape, device, *, words):
            values = super().read(parts, shape, device, words=words)
            if "k_proj" not in parts[0].name:
                return values
            return values * (1 + torch.tensor(parts[0].region.rows)[:, None]) ** 2

    whole = scales(Layout(), 0)
    assert whole[0, 0] < whole[1, 0]
    assert torch.equal(whole, torch.cat([scales(Layout(tp=4), rank) for rank in (1, 2)]))
