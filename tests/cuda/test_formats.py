"""`Scaled` weights, and gpt-oss's experts, in Triton's interpreter."""

from dataclasses import replace

import pytest
import torch

from baton.errors import SetupError
from baton.models.moe import MoEConfig
from bench.gpu.formats import AWQ, CASES
from engine.kernels.comparison import FORMATS, TOLERANCES, Side, error_of
from engine.kernels.interface.matmul import MoEGate
from engine.kernels.interface.weights import Scaled, dense, stack, take_rows
from engine.kernels.reference import ReferenceKernels
from tests.support import ptx

pytestmark = pytest.mark.cuda
SIXTEEN_BITS = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
# Every group size, with and without zero points.
LAYOUTS = [*FORMATS, AWQ, ("int4", 32, True), ("int4", 64, False), ("fp8", 64, False)]


def draw(outputs, inputs, format, dtype=torch.float16):
    return Side(ReferenceKernels(), dtype, torch.device("cpu")).weight(outputs, inputs, format)


@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference(interpreted, name):
    assert error_of(CASES[name], interpreted(torch.float16)) <= TOLERANCES[torch.float16]


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("name", ["int4-zeros matmuls", "pairs and stacks of several formats"])
def test_kernels_match_the_reference_in_float32(interpreted, name, deterministic):
    kernels = interpreted(torch.float32, deterministic=deterministic)
    assert error_of(CASES[name], kernels) <= TOLERANCES[torch.float32]


@pytest.mark.parametrize("deterministic", [False, True])
def test_deterministic_kernels_never_split_their_sums(interpreted, deterministic):
    """The small product survives only if the two large ones have cancelled before it is added."""
    values, x = torch.zeros(16, 1024), torch.zeros(1, 1024).half()
    values[:, 0], values[:, 512], values[:, 1023] = 256, -256, 2**-9
    x[:, 0], x[:, 512], x[:, 1023] = 1024, 1024, 1
    codes = values.to(torch.float8_e4m3fn).view(torch.uint8)
    ops = interpreted(torch.float16, deterministic=deterministic)
    result = ops.linear(x, ops.pack(Scaled("fp8", 128, codes, torch.ones(16, 8))))
    assert result.unique().tolist() == [2**-9 if deterministic else 0]


def test_deterministic_results_have_the_same_bits_with_widened_weights(interpreted):
    """One input is not zero, so that the order of the interpreter's sums cannot matter."""
    ops, x = interpreted(torch.float16, deterministic=True), torch.zeros(300, 32).half()
    x[:, 5] = 1.37
    matrix = ops.pack(draw(64, 32, "nvfp4"), torch.rand(64) / 9)
    assert torch.equal(ops.linear(x[:1], matrix), ops.linear(x, matrix)[:1])


def test_a_matrix_too_large_for_the_workspace_is_never_widened(interpreted, monkeypatch):
    from engine.kernels.cuda import scaled
    from engine.kernels.cuda.launch import Gpu

    monkeypatch.delattr(scaled, "widened")
    kernels = interpreted(torch.float16, gpu=replace(Gpu.current(), workspace_bytes=999))
    assert error_of(CASES["nvfp4 matmuls"], kernels) <= TOLERANCES[torch.float16]


@pytest.fixture
def widened_by_ptx(interpreted, monkeypatch):
    """Returns a function that gives the weights that a GPU's tensor cores would get."""
    import triton.language as tl

    from engine.kernels.cuda import panels, scaled

    monkeypatch.setattr(tl, "inline_asm_elementwise", ptx.inline_asm)
    monkeypatch.setattr(scaled, "layout_of", lambda *a: panels.layout_of(*a) | {"PTX": True})

    def widened(weight, dtype):
        ops = interpreted(dtype)
        matrix = scaled.widened(ops._gpu, ops.pack(weight), keeps_row_scales=True)
        return matrix.data.float() * (
            1 if matrix.row_scales is None else matrix.row_scales[:, None]
        )

    return widened


@SIXTEEN_BITS
@pytest.mark.parametrize("format", LAYOUTS, ids=str)
def test_the_ptx_rounds_each_weight_once(widened_by_ptx, format, dtype):
    weight = draw(64, 288, format, dtype)
    ours, exact = widened_by_ptx(weight, dtype), dense(weight)
    if weight.format == "int4":
        assert torch.equal(ours, exact.to(dtype).float())
    elif (
        weight.format == "fp8"
    ):  # the scale has twice the type's digits, so ties may fall otherwise
        least_error = (exact.to(dtype) - exact).abs()
        slack = exact.abs() * torch.finfo(dtype).eps ** 2 + 2**-23 * (dtype == torch.float16)
        assert ((ours - exact).abs() <= least_error + slack).all()
    else:  # only the row scale rounds, in float32
        torch.testing.assert_close(ours, exact, rtol=2e-7, atol=0)


@SIXTEEN_BITS
@pytest.mark.parametrize(
    ("format", "group", "scales"),
    [
        ("nvfp4", 16, [[1, 126], [7, 8], [0, 1], [0, 0]]),  # E4M3's extremes and subnormals
        ("mxfp4", 32, [[107, 127], [140, 141], [240, 230], [30, 40], [0, 127], [0, 0]]),
        ("mxfp8", 32, [[117, 127], [140, 141], [240, 230], [0, 127]]),
    ],
)
def test_the_ptx_is_exact_for_extreme_scales(widened_by_ptx, format, group, scales, dtype):
    elements = torch.tensor([0x01, 0x7E, 0xF8, 0x87], dtype=torch.uint8)
    values = elements.repeat(len(scales), group // (2 if format == "mxfp8" else 4))
    weight = Scaled(format, group, values, torch.tensor(scales, dtype=torch.uint8))
    ours, exact = widened_by_ptx(weight, dtype), dense(weight)
    assert ((ours - exact).abs() <= exact.abs().amax(1, keepdim=True) * 2**-28 + 1e-30).all()


@SIXTEEN_BITS
def test_an_fp8_scale_that_would_overflow_is_refused(interpreted, dtype):
    weight = draw(2, 32, "fp8")
    interpreted(dtype).pack(weight._replace(scales=torch.full((2, 1), 255.0)))
    with pytest.raises(SetupError, match="has a scale of 256"):
        interpreted(dtype).pack(weight._replace(scales=torch.full((2, 1), 256.0)))


@pytest.mark.parametrize("format", ["int4-zeros", "fp8", "nvfp4"])
@pytest.mark.parametrize(("outputs", "inputs"), [(6, 160), (0, 64), (6, 0)])
def test_matrices_pack_alike_alone_and_together(interpreted, outputs, inputs, format):
    ops, weight = interpreted(torch.float16), draw(2 * outputs, inputs, format)
    together = ops.pack_stack(weight, 2, gated=True)
    halves = slice(outputs), slice(outputs, None)
    alone = stack([ops.pack_gated(take_rows(weight, half)) for half in halves])
    for ours, theirs in zip(together, alone, strict=True):
        assert torch.equal(ours, theirs) if torch.is_tensor(ours) else ours == theirs


def test_padding_chooses_no_expert_though_the_logits_have_a_bias(interpreted):
    ops, config = interpreted(torch.float32), MoEConfig(layers=(), count=4, chosen=2, size=1)
    x = torch.tensor([[0.0] * 16, [1.0] * 16])
    gate = MoEGate(config, ops.pack(torch.zeros(4, 16), torch.arange(4.0)), None)
    assert ops.select_experts(x, gate)[:, :2].tolist() == [[-1, -1], [2, 3]]
