"""The C kernels' products with FP8 and 4-bit weights."""

import pytest
import torch
from torch.testing import assert_close

from engine.kernels.comparison import FORMATS
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.interface.weights import E2M1, Scaled, dense
from tests.engine.kernels.test_cpu import DTYPES, REFERENCE, random_weight


def every_byte():
    return torch.arange(256, dtype=torch.uint8)


@pytest.mark.parametrize("rows", [1, 2, 32])
def test_every_element_has_its_exact_value(kernels, rows):
    def values(weight):
        matrix = kernels.pack(weight)
        return torch.cat([kernels.linear(x, matrix) for x in torch.eye(32).split(rows)]).T

    nibbles, ones = every_byte().view(16, 16), torch.ones(16, 1)
    levels = torch.tensor([[n for low in range(16) for n in (low, high)] for high in range(16)])
    assert torch.equal(values(Scaled("int4", 32, nibbles, ones)), levels - 8.0)
    zeros = every_byte()[:16, None]
    assert torch.equal(values(Scaled("int4", 32, nibbles, ones, zeros)), levels - zeros.float())
    twos = torch.full((16, 1), 128, dtype=torch.uint8)
    assert torch.equal(values(Scaled("mxfp4", 32, nibbles, twos)), torch.tensor(E2M1)[levels] * 2)

    numbers = every_byte().where(every_byte() & 127 != 127, 0)  # without the two NaNs
    e4m3 = numbers.view(torch.float8_e4m3fn).float()
    assert torch.equal(values(Scaled("fp8", 32, numbers.view(8, 32), ones[:8])), e4m3.view(8, 32))
    units = torch.full((128, 16), 0x22, dtype=torch.uint8)
    weight = Scaled("nvfp4", 16, units, numbers.view(128, 2), None, torch.full((128,), 0.5))
    assert torch.equal(values(weight)[:, ::16], e4m3.view(128, 2) / 2)


@pytest.mark.parametrize(
    ("format", "dtype"),
    [*((name, torch.bfloat16) for name in FORMATS), ("int4", DTYPES[0]), ("int4", DTYPES[1])],
)
def test_scaled_matmuls_match_and_do_not_depend_on_other_tokens_or_threads(
    kernels, variant, format, dtype
):
    inputs = 176 if format == "nvfp4" else 160  # the last group of 64 or 128 is short
    weight = random_weight(140, inputs, format, dtype)
    bias, x, residual = torch.randn(140), torch.randn(101, 2 * inputs), torch.randn(101, 140)

    def matmuls(ops, x):
        half = x[:, :inputs].contiguous()
        plain = ops.linear(half, ops.pack(weight, bias), residual[: len(x)], 0.5)
        gated = ops.gated_linear(half, ops.pack_gated(weight, bias))
        stacked = ops.linear(x, ops.pack_stack(weight, 2, gated=False, bias=bias))
        return torch.cat([plain, gated, stacked], dim=1)

    whole, alone = matmuls(kernels, x), CpuKernels(1, variant)
    assert_close(whole, matmuls(REFERENCE, x), atol=3e-5, rtol=1e-5)
    for rows in (*range(1, 10), 13, 17):
        assert torch.equal(matmuls(alone, x[:rows]), whole[:rows])


@pytest.mark.parametrize("format", FORMATS)
def test_scaled_matrices_stay_packed(format):
    weight = random_weight(128, 256, format, torch.bfloat16)
    matrix = CpuKernels(1).pack(weight)
    packed, given = (sum(t.nbytes for t in w if torch.is_tensor(t)) for w in (matrix, weight))
    assert packed == given


@pytest.mark.parametrize("format", ["int4-zeros", "nvfp4", "fp8"])
@pytest.mark.parametrize("size", [1e-12, 1, 1e7])
def test_scaled_matmuls_are_accurate_on_deep_rows_of_one_sign(kernels, format, size):
    """Such rows are the worst for the cancellation of the nibbles' offset."""
    weight, x = random_weight(64, 8192, format), torch.rand(70, 8192) * size
    expected = x.double() @ dense(weight).double().T
    assert (kernels.linear(x, kernels.pack(weight)) - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(("format", "group", "byte"), [("int4", 128, 0xFF), ("mxfp4", 32, 0x77)])
def test_the_largest_nibbles_times_the_largest_digits_do_not_overflow(kernels, format, group, byte):
    scales = torch.ones(1, 1) if format == "int4" else torch.full((1, 4), 127, dtype=torch.uint8)
    weight = Scaled(format, group, torch.full((1, 64), byte, dtype=torch.uint8), scales)
    digits = torch.tensor([[64, 0, -1], [-64, 0, 1], [63, 63, 63], [-63, -64, -64]])
    x = (digits * torch.tensor([2.0**14, 2.0**7, 1])).sum(1, keepdim=True).repeat(1, 128)
    assert_close(kernels.linear(x, kernels.pack(weight)), x @ dense(weight).T, atol=0, rtol=1e-5)


@pytest.mark.parametrize("format", ["int4-zeros", "nvfp4", "fp8"])
def test_scaled_matmuls_keep_zeros_and_do_not_hide_broken_activations(kernels, format):
    x = torch.zeros(3, 64)
    x[1, 5], x[2, 40] = torch.nan, torch.inf
    out = kernels.linear(x, kernels.pack(random_weight(20, 64, format)))
    assert not out[0].any()
    assert not out[1:].isfinite().any()


def test_mxfp4_in_longer_groups_is_refused():
    nibbles, scales = torch.zeros(1, 32, dtype=torch.uint8), torch.zeros(1, 1, dtype=torch.uint8)
    with pytest.raises(ValueError, match="cannot be in groups of 64"):
        CpuKernels(1).pack(Scaled("mxfp4", 64, nibbles, scales))


def test_kimis_experts_keep_the_bits_of_their_dequantized_weights(kernels):
    """Disk tiers hold KV that was computed so."""
    weight, x = random_weight(140, 96, "int4", torch.bfloat16), torch.randn(13, 192)
    packed, plain = (kernels.pack_stack(w, 2, gated=False) for w in (weight, dense(weight)))
    assert torch.equal(kernels.linear(x, packed), kernels.linear(x, plain))
