"""Each variant of the C kernels against the torch reference."""

import random
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.build import compile_library
from engine.kernels.cpu.library import runnable_variants
from engine.kernels.interface import Batch, Draw, Heads, Norm, Rope
from engine.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
# The AVX-512 code paths, with their instructions spelled out, so that any machine covers them.
EMULATED = "emulated_avx512_bf16"


@pytest.fixture(scope="module", params=[*(path.stem for path in runnable_variants()), EMULATED])
def variant(request, tmp_path_factory):
    if request.param == EMULATED:
        target = tmp_path_factory.mktemp("kernels") / f"{EMULATED}.so"
        return compile_library(target, ["-O1", "-DLANES=16", "-DEMULATE_BF16"])
    return next(path for path in runnable_variants() if path.stem == request.param)


@pytest.fixture
def kernels(variant):
    torch.manual_seed(0)
    return CpuKernels(3, variant)


def as_multiplied(x, kernels, dtype):
    """The BF16 instructions round activations before they multiply."""
    return x.bfloat16().float() if "bf16" in kernels.name and dtype == torch.bfloat16 else x


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 64), (37, 70), (576, 200), (1, 1)])
def test_products_match_and_do_not_depend_on_other_rows(kernels, dtype, inputs, outputs):
    weight = (torch.randn(2 * outputs, inputs) * inputs**-0.5).to(dtype)
    bias, x, residual = (
        torch.randn(2 * outputs),
        torch.randn(101, inputs),
        torch.randn(101, outputs),
    )

    def products(ops, x):
        plain = ops.linear(x, ops.pack(weight[:outputs], bias[:outputs]), residual[: len(x)])
        gated = ops.gated_linear(x, ops.pack_gated(weight, bias))
        return torch.cat([plain, gated, ops.linear(x, ops.pack(weight))], dim=1)

    whole = products(kernels, x)
    assert_close(whole, products(REFERENCE, as_multiplied(x, kernels, dtype)), atol=3e-5, rtol=1e-5)
    for rows in range(1, 9):
        assert torch.equal(products(kernels, x[:rows]), whole[:rows])


def test_the_gate_survives_extreme_values(kernels):
    x = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4]])
    ours, theirs = (k.gated_linear(x, k.pack_gated(torch.ones(2, 1))) for k in (kernels, REFERENCE))
    assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_small_operations_match(kernels, dtype):
    table, norm = torch.randn(70, 37).to(dtype), Norm(torch.randn(37), 1e-5)
    batch = Batch.of([(list(range(70)), 200_000, [0])])
    rope = Rope(torch.rand(12), 1.2)
    rows = kernels.embed(kernels.pack(table), batch)
    assert torch.equal(rows, REFERENCE.embed(REFERENCE.pack(table), batch))
    assert_close(kernels.rms_norm(rows, norm), REFERENCE.rms_norm(rows, norm))
    assert_close(kernels.rotations(rope, batch), REFERENCE.rotations(rope, batch))


def attend_in_steps(ops, heads, dtype, sequences, chunks):
    """Runs all sequences together, `chunks` tokens of each a step, over scattered blocks."""
    blocks = random.Random(0).sample(range(128), 128)
    # NaN shows up any read of a slot that was never written.
    shape = (128, heads.keys, 3, 2, 16, -(-heads.width // 16) * 16)
    kv = torch.full(shape, torch.nan, dtype=dtype)[:, :, 1]
    rope = Rope(0.5 ** torch.arange(heads.width // 2).float(), 1)
    outputs, done = [[] for _ in sequences], 0
    for chunk in chunks:
        live = {i: qkv[done : done + chunk] for i, qkv in enumerate(sequences) if len(qkv) > done}
        batch = Batch.of(([0] * len(qkv), done, blocks[40 * i :][:40]) for i, qkv in live.items())
        qkv = torch.cat(list(live.values()))
        queries = ops.store_kv(qkv, ops.rotations(rope, batch), heads, kv, batch)
        parts = ops.attend(queries, heads, kv, batch).split([len(x) for x in live.values()])
        for index, part in zip(live, parts, strict=True):
            outputs[index].append(part)
        done += chunk
    return torch.cat([part for parts in outputs for part in parts])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("queries", "keys", "width", "normed"),
    [(9, 3, 64, False), (2, 2, 128, True), (7, 1, 80, False), (4, 2, 6, True)],
)
def test_attention_matches_and_does_not_depend_on_chunks_or_threads(
    kernels, variant, dtype, queries, keys, width, normed
):
    norms = tuple(Norm(torch.rand(width) + 0.5, 1e-6) for _ in range(2)) if normed else None
    heads = Heads(queries, keys, width, norms)
    sequences = [torch.randn(length, (queries + 2 * keys) * width) for length in (530, 17, 257)]
    whole = attend_in_steps(kernels, heads, dtype, sequences, [530])
    # A key that lies on a rounding boundary may be stored one step apart.
    tolerance = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}[dtype]
    expected = attend_in_steps(REFERENCE, heads, dtype, sequences, [530])
    assert_close(whole, expected, atol=tolerance, rtol=0)
    assert (whole - expected).abs().mean() < 1e-5
    chunks = [1, 1, 13, 1, 1, 233, 11, 249, 1, 1, 1, 1, 16]
    assert torch.equal(
        attend_in_steps(CpuKernels(1, variant), heads, dtype, sequences, chunks), whole
    )


def test_float16_values_round_as_torch_does_and_saturate(kernels):
    values = torch.cat([torch.randn(61) * 10.0 ** torch.linspace(-9, 4, 61), torch.zeros(3)])
    values[-2:] = torch.tensor([1e9, -1e9])
    qkv = torch.cat([torch.zeros(128), values])[None]
    out = attend_in_steps(kernels, Heads(1, 1, 64), torch.float16, [qkv], [1])
    assert torch.equal(out[0], values.clamp(-65504, 65504).half().float())


@pytest.mark.parametrize(
    "filters",  # temperature, top_k, top_p, min_p
    [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 5, 1, 0), (2, 0, 0.6, 0), (1.5, 0, 1, 0.2),
     (2, 30, 0.8, 0.01), (1, 0, 0, 0), (1, 10**6, 1, 1)],
)  # fmt: skip
def test_sampling_matches(kernels, filters):
    logits = torch.randn(50, 1003) * 3
    draws = [Draw(*filters, random.Random(row).getrandbits(64)) for row in range(50)]
    assert kernels.sample(logits.clone(), draws) == REFERENCE.sample(logits, draws)


def test_samples_follow_the_distribution(kernels):
    chances, rows, keys = torch.tensor([0.5, 0.25, 0.15, 0.09, 0.01]), 40_000, random.Random(0)
    draws = [Draw(1, 0, 1, 0, keys.getrandbits(64)) for _ in range(rows)]
    counts = Counter(kernels.sample(chances.log().repeat(rows, 1), draws))
    assert_close(torch.tensor([counts[i] / rows for i in range(5)]), chances, atol=0.008, rtol=0)


def test_a_recorded_pass_equals_a_direct_one(kernels):
    table, matrix = kernels.pack(torch.randn(50, 32)), kernels.pack(torch.randn(32, 32) / 6)

    def forward(batch):
        first = hidden = kernels.embed(table, batch)
        for _ in range(5):
            hidden = kernels.linear(kernels.linear(hidden, matrix), matrix, hidden)
        return kernels.linear(hidden, matrix, first)  # `first` must outlive the reused buffers

    replay = kernels.compile(forward, 40)
    for rows in (40, 1, 7):
        batch = Batch.of([(list(range(rows)), 0, [0])])
        assert torch.equal(replay(batch), forward(batch))
    with pytest.raises(ValueError, match="over the limit"):
        replay(Batch.of([([0] * 41, 0, [0])]))
