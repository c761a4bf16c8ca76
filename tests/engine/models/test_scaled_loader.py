"""Shards of single quantized matrices: their values, their size and their checksums."""

from itertools import pairwise, product

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from baton.errors import SetupError
from baton.models.families import parse_architecture
from bench.gpu.shapes import TINY_LLAMA
from bench.quantize import FORMATS
from engine.kernels.interface.weights import Scaled, dense, join_rows, take_rows
from engine.models.loader.checkpoint import Checkpoint
from engine.models.loader.random_weights import RandomWeights
from engine.models.loader.weights import Region, Weights

MODULE, OUTPUTS, INPUTS = "model.layers.0.mlp.up_proj", 200, 320
# Edges of rows, and of columns. Some shards are empty, and some cut blocks, groups and words.
CUTS = [
    ((0, 200), (0, 320)),
    ((0, 0, 3, 100, 131, 200, 200), (0, 320)),
    ((0, 200), (0, 0, 32, 64, 192, 192, 320, 320)),
    ((0, 200), (0, 5, 6, 48, 133, 320)),
]


def architecture(format):
    return parse_architecture(
        TINY_LLAMA | {"quantization_config": FORMATS[format].config([MODULE], [])}
    )


def weights_of(source, format):
    quantization = architecture(format).quantization
    return Weights(source, torch.float32, torch.device("cpu"), quantization=quantization)


def encode(format, seed=0):
    generator = torch.Generator().manual_seed(seed)
    weight = torch.randn(OUTPUTS, INPUTS, generator=generator) * torch.linspace(0.1, 2, INPUTS)
    weight *= torch.linspace(3, 0.2, OUTPUTS)[:, None]
    parts, rounded = FORMATS[format].encoder(MODULE).encode(weight)
    assert (rounded - weight).norm() / weight.norm() < 0.25
    names = {key: MODULE + (key if key[:1] == "." else f".weight{key}") for key in parts}
    return {names[key]: part.contiguous() for key, part in parts.items()}, rounded


def checkpoint(folder, tensors):
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors")
    return Checkpoint(folder)


def load(folder, format, tensors):
    return weights_of(checkpoint(folder, tensors), format).matrix(MODULE, OUTPUTS, INPUTS)


@pytest.mark.parametrize("format", FORMATS)
def test_shards_hold_the_rounded_weights_and_their_checksums_add_up_alike(format, tmp_path):
    tensors, rounded = encode(format)
    sums = set()
    for row_edges, column_edges in CUTS:
        weights = weights_of(checkpoint(tmp_path, tensors), format)
        for (top, bottom), (left, right) in product(pairwise(row_edges), pairwise(column_edges)):
            rows, columns = range(top, bottom), range(left, right)
            shard = weights.matrix(MODULE, OUTPUTS, INPUTS, Region(rows, columns))
            torch.testing.assert_close(dense(shard), rounded[top:bottom, left:right])
            assert isinstance(shard, Scaled) or left % 32 or right % 32
            held = None
            if isinstance(shard, Scaled):
                held = sum(tensor.nbytes for tensor in shard[2:] if tensor is not None)
            assert weights.quantization.matrix_bytes(MODULE, len(rows), columns) == held
        weights.source.check_all_used(architecture(format))
        sums.add(sum(weights.source.weight_checksums.values()) % 2**64)
    assert len(sums) == 1


@pytest.mark.parametrize("format", ["fp8-block", "awq", "w4a16-asymmetric", "modelopt-nvfp4"])
def test_every_tensor_is_in_the_checksum_which_a_gpu_sums_alike(format, tmp_path, monkeypatch):
    def checksum(tensors):
        source = checkpoint(tmp_path, tensors)
        weights_of(source, format).matrix(MODULE, OUTPUTS, INPUTS)
        return sum(source.weight_checksums.values()) % 2**64

    tensors, _ = encode(format)
    for name in (name for name in tensors if not name.endswith(("_shape", "input_scale"))):
        changed = tensors[name].clone()
        changed.view(-1).view(torch.uint8)[-1] ^= 1
        assert checksum(tensors | {name: changed}) != checksum(tensors)
    in_numpy = checksum(tensors)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    assert checksum(tensors) == in_numpy


@pytest.mark.parametrize(
    ("format", "old", "new", "change"),
    [
        ("fp8-grid", "_scale", "_scale", lambda scales: scales[:, None, :, None]),  # ModelOpt's
        ("fp8-channel", "_scale", "_scale", lambda scales: scales[:, 0]),
        ("fp8-block-ue8m0", "_scale_inv", "_scale_inv", lambda s: s.to(torch.float8_e8m0fnu)),
        ("modelopt-mxfp8", "_scale", "_scale_inv", lambda s: s.view(torch.float8_e8m0fnu)),
    ],
)
def test_scales_are_read_in_other_producers_shapes_and_types(format, old, new, change, tmp_path):
    tensors, rounded = encode(format)
    tensors[f"{MODULE}.weight{new}"] = change(tensors.pop(f"{MODULE}.weight{old}")).contiguous()
    torch.testing.assert_close(dense(load(tmp_path, format, tensors)), rounded)


@pytest.mark.parametrize(
    ("format", "suffix", "tensor", "complaint"),
    [
        ("fp8-block", "_scale_inv", torch.ones(7, 7), r"is F32 \[7, 7\], but .* \[2, 3\]"),
        ("w4a16-asymmetric", "_zero_point", None, "has no tensor .*weight_zero_point"),
        ("modelopt-nvfp4", "_scale_2", None, "has no tensor .*weight_scale_2"),
        ("fp8-tensor", "", torch.ones(200, 320).to(torch.float8_e5m2), "is F8_E5M2"),
    ],
)
def test_a_tensor_that_does_not_suit_its_format_is_named(
    format, suffix, tensor, complaint, tmp_path
):
    tensors = encode(format)[0] | {f"{MODULE}.weight{suffix}": tensor}
    with pytest.raises(SetupError, match=complaint):
        load(tmp_path, format, {name: t for name, t in tensors.items() if t is not None})


def test_int4_needs_no_tensor_with_its_shape(tmp_path):
    tensors, rounded = encode("w4a16")
    del tensors[f"{MODULE}.weight_shape"]
    torch.testing.assert_close(dense(load(tmp_path, "w4a16", tensors)), rounded)


@pytest.mark.parametrize(
    ("wanted", "stored"),
    [
        ("model", "model.language_model"),
        ("model.language_model", "model"),
        ("language_model.model", "language_model"),
    ],
)
def test_a_decoder_is_found_and_checked_under_another_prefix(wanted, stored, tmp_path):
    source = checkpoint(
        tmp_path, {f"{stored}.layers.{n}.a.weight": torch.ones(2) * n for n in (0, 1)}
    )
    assert weights_of(source, "awq").get(f"{wanted}.layers.1.a.weight", 2).tolist() == [1, 1]
    with pytest.raises(SetupError, match=r"holds .*layers\.0\."):
        source.check_all_used(replace(architecture("awq"), prefix=wanted))


@pytest.mark.parametrize("extra", ["weight_g_idx", "pre_quant_scale"])
def test_a_tensor_that_would_change_the_product_is_refused_unless_unread(tmp_path, extra):
    tensors = encode("w4a16")[0] | {f"{MODULE}.{extra}": torch.zeros(INPUTS).int()}
    source, arch = checkpoint(tmp_path, tensors), architecture("w4a16")
    weights_of(source, "w4a16").matrix(MODULE, OUTPUTS, INPUTS)
    with pytest.raises(SetupError, match=f"holds .*{extra}"):
        source.check_all_used(arch)
    source.check_all_used(replace(arch, unread=f".*{extra}"))


@pytest.mark.parametrize(
    ("first", "second"), [("nvfp4", "modelopt-nvfp4"), ("awq", "awq"), ("awq", "fp8-block")]
)
def test_fused_and_permuted_rows_keep_their_own_scales(first, second, tmp_path):
    encoded = encode(first), encode(second, seed=1)
    parts = [load(tmp_path / str(i), f, encoded[i][0]) for i, f in enumerate((first, second))]
    order = torch.randperm(2 * OUTPUTS)
    fused = take_rows(join_rows(parts), order)
    assert isinstance(fused, Scaled) == (second != "fp8-block")
    torch.testing.assert_close(dense(fused), torch.cat([own for _, own in encoded])[order])


@pytest.mark.parametrize("format", FORMATS)
def test_a_random_matrix_keeps_the_size_of_its_input(format):
    weight = weights_of(RandomWeights(), format).matrix(MODULE, 256, 1024)
    assert isinstance(weight, Scaled)
    assert 0.4 < dense(weight).std() * 32 < 2
