"""Each variant of the C kernels against the torch reference."""

import math
import random
from collections import Counter

import pytest
import torch
from torch.testing import assert_close

from baton.blocks import blocks_for
from baton.models.moe import ClampedSwiglu, MoEConfig
from engine.kernels.batch import Batch
from engine.kernels.comparison import Side
from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.interface import SampleParams
from engine.kernels.interface.attention import Heads, MLAInputs
from engine.kernels.interface.base import Norm, Rope
from engine.kernels.interface.matmul import Experts, MoEGate
from engine.kernels.interface.weights import Int8, stack
from engine.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels()
DTYPES = [torch.float32, torch.float16, torch.bfloat16]


def as_multiplied(x, kernels, dtype):
    """The BF16 instructions round activations before they multiply."""
    return x.bfloat16().float() if "bf16" in kernels.name and dtype == torch.bfloat16 else x


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("inputs", "outputs"), [(64, 64), (37, 70), (576, 200), (1, 1)])
def test_matmuls_match_and_do_not_depend_on_other_tokens(kernels, dtype, inputs, outputs):
    weight = (torch.randn(2 * outputs, inputs) * inputs**-0.5).to(dtype)
    bias, x = torch.randn(2 * outputs), torch.randn(101, inputs)
    residual = torch.randn(101, outputs)

    def matmuls(ops, x):
        plain = ops.linear(x, ops.pack(weight[:outputs], bias[:outputs]), residual[: len(x)])
        gated = ops.gated_linear(x, ops.pack_gated(weight, bias))
        return torch.cat([plain, gated, ops.linear(x, ops.pack(weight))], dim=1)

    whole = matmuls(kernels, x)
    assert_close(whole, matmuls(REFERENCE, as_multiplied(x, kernels, dtype)), atol=3e-5, rtol=1e-5)
    for rows in range(1, 9):
        assert torch.equal(matmuls(kernels, x[:rows]), whole[:rows])


def random_weight(outputs, inputs, format, dtype=torch.float32):
    side = Side(REFERENCE, dtype, torch.device("cpu"))
    return side.weight(outputs, inputs, format)


@pytest.mark.parametrize(("inputs", "outputs"), [(64, 64), (37, 70), (600, 200)])
def test_int8_matmuls_match_and_do_not_depend_on_other_tokens(kernels, inputs, outputs):
    exact, x = torch.randn(2 * outputs, inputs) * inputs**-0.5, torch.randn(101, inputs)
    exact[1], x[1] = 0, 0
    weight, bias = Int8.of(exact), torch.randn(2 * outputs)
    assert ((weight.dequantized() - exact).abs() <= exact.abs().amax(1, keepdim=True) / 253).all()
    assert kernels.pack(weight).data.nbytes == -(-outputs // 32) * 64 * -(-inputs // 64) * 68

    def matmuls(ops, x):
        gated = ops.gated_linear(x, ops.pack_gated(weight, bias))
        rows = ops.embed(ops.pack(weight), Batch.of([(list(range(len(x))), 0, [0])]))
        return torch.cat([ops.linear(x, ops.pack(weight)), gated, rows], dim=1)

    whole = matmuls(kernels, x)
    assert_close(whole, matmuls(REFERENCE, x), atol=5e-4, rtol=1e-4)  # 16-bit activations
    for rows in range(1, 9):
        assert torch.equal(matmuls(kernels, x[:rows]), whole[:rows])


def test_deep_matmuls_take_fewer_rows_at_a_time(kernels):
    weight, x = (torch.randn(70, 20_000) / 140).bfloat16(), torch.randn(100, 20_000)
    expected = as_multiplied(x, kernels, weight.dtype) @ weight.float().T
    assert_close(kernels.linear(x, kernels.pack(weight)), expected, atol=1e-4, rtol=0)


def test_each_matrix_of_a_stack_takes_its_own_slice(kernels):
    weights, x = torch.randn(3, 70, 9), torch.randn(100, 27)
    expected = torch.einsum("rhi,hoi->rho", x.view(100, 3, 9), weights).flatten(1) * 0.5
    for ops in (kernels, REFERENCE):
        assert_close(ops.linear(x, stack([ops.pack(w) for w in weights]), scale=0.5), expected)


@pytest.mark.parametrize(
    "config",
    [{}, {"normalize": False}, {"scoring": "sigmoid", "scale": 2.827},
     {"scoring": "sigmoid", "normalize": False, "groups": 4, "chosen_groups": 2},
     {"gate_bias": True}],
)  # fmt: skip
def test_routing_matches(kernels, config):
    config = MoEConfig(layers=(), count=24, chosen=5, size=1, **config)
    gate, x = (torch.randn(24, 40) / 6).bfloat16(), torch.randn(200, 40)
    bias = torch.randn(24) / 10 if config.scoring == "sigmoid" else None
    logit_bias = torch.randn(24) if config.gate_bias else None
    ours, theirs = (
        k.select_experts(x, MoEGate(config, k.pack(gate, logit_bias), bias))
        for k in (kernels, REFERENCE)
    )
    assert_close(ours, theirs)
    broken = kernels.select_experts(x[:1] * torch.nan, MoEGate(config, kernels.pack(gate), bias))
    assert len(set(broken[0, :5].tolist()) & set(range(24))) == 5


@pytest.mark.parametrize(
    ("format", "inner"),
    [(None, 37), (None, 0), ("int4", 96), ("int4", 0), ("mxfp4", 96), ("fp8", 96), ("nvfp4", 0)],
)
@pytest.mark.parametrize("swiglu", [None, ClampedSwiglu(alpha=1.702, limit=0.8)])
def test_experts_match_and_do_not_depend_on_other_tokens(kernels, format, inner, swiglu):
    """The rank holds experts 2 to 5 of 8. A narrow expert may leave the rank no columns at all."""
    weights = random_weight(8 * inner, 64, format), random_weight(4 * 64, inner, format)
    biases = (torch.randn(8 * inner), torch.randn(4 * 64)) if swiglu else (None, None)
    x, residual = torch.randn(2, 300, 64)
    chosen = torch.rand(300, 8).topk(3).indices.sort().values  # over 96 rows for each expert
    routes = torch.cat([chosen.float(), torch.rand(300, 3)], dim=1)

    def moe(ops, rows):
        gate_up, down = (
            ops.pack_stack(weight, 4, gated=gated, bias=bias)._replace(first=2)
            for weight, bias, gated in zip(weights, biases, (True, False), strict=True)
        )
        experts = Experts(gate_up, down, swiglu)
        return ops.fused_moe(x[:rows], routes[:rows], experts, residual[:rows], 0.7)

    whole = moe(kernels, 300)
    assert_close(whole, moe(REFERENCE, 300), atol=1e-5, rtol=1e-5)
    for rows in (0, 1, 2, 17):
        assert torch.equal(moe(kernels, rows), whole[:rows])


def test_an_embedding_comes_from_the_table_an_image_or_another_rank(kernels):
    table, features = torch.randn(20, 8), torch.randn(2, 8)
    for ops in (kernels, REFERENCE):
        matrix = ops.pack(table)._replace(first=100)
        for given in (features, None):
            rows = ops.embed(matrix, Batch.of([([99, 100, 119, 120, ~1], 0, [0])], given), 2)
            expected = torch.zeros(5, 8)
            expected[1:3], expected[4] = table[[0, 19]] * 2, 0 if given is None else features[1]
            assert torch.equal(rows, expected)


def test_the_silu_gate_survives_extreme_values(kernels):
    x = torch.tensor([[-1e4], [-90.0], [0.0], [90.0], [1e4]])
    ours, theirs = (k.gated_linear(x, k.pack_gated(torch.ones(2, 1))) for k in (kernels, REFERENCE))
    assert_close(ours, theirs)


@pytest.mark.parametrize("columns", [1, 37])
def test_a_sigmoid_gate_has_one_logit_for_each_value_or_each_row(kernels, columns):
    x, gates = torch.randn(20, 37), torch.randn(20, columns) * 3
    gates[:4, 0] = torch.tensor([-1e4, -90, 90, 1e4])
    assert_close(kernels.sigmoid_gate(x, gates), x * gates.sigmoid())


@pytest.mark.parametrize("dtype", DTYPES)
def test_small_operations_match(kernels, dtype):
    table, norm = torch.randn(70, 37).to(dtype), Norm(torch.randn(37), 1e-5)
    batch = Batch.of([(list(range(70)), 200_000, [0] * blocks_for(200_070))])
    rope = Rope(torch.rand(12), 1.2)
    rows = kernels.embed(kernels.pack(table), batch)
    assert torch.equal(rows, REFERENCE.embed(REFERENCE.pack(table), batch))
    assert_close(kernels.rms_norm(rows, norm), REFERENCE.rms_norm(rows, norm))
    assert_close(kernels.rope_cos_sin(rope, batch), REFERENCE.rope_cos_sin(rope, batch))


class Rounding(ReferenceKernels):
    """Attention as the BF16 instructions do it, with queries and weights rounded to bfloat16."""

    def attend(self, queries, heads, kv, batch):
        scale = torch.tensor(heads.scale) * math.log2(math.e)
        queries = (queries * scale).bfloat16().float().unflatten(1, (heads.queries, -1))
        outputs = []
        for first, end, table in zip(
            batch.starts, batch.starts[1:], batch.block_table_starts, strict=False
        ):
            positions = torch.tensor(batch.positions[first:end])
            length = int(positions[-1]) + 1
            pages = kv[list(batch.block_tables[table:][: -(-length // 16)])].permute(2, 1, 0, 3, 4)
            held = pages.flatten(2, 3)[:, :, :length].float()
            held = held.repeat_interleave(heads.queries // heads.keys, dim=1)
            scores = queries[first:end].transpose(0, 1) @ held[0, :, :, : heads.width].mT
            scores[:, torch.arange(length) > positions[:, None]] = -torch.inf
            weights = (scores - scores.amax(2, keepdim=True).ceil()).exp2().bfloat16().float()
            out = weights @ held[-1, :, :, : heads.latent or heads.width]
            outputs.append((out / weights.sum(2, keepdim=True)).transpose(0, 1).flatten(1))
        return torch.cat(outputs)


def spread(indices, dcp):
    """Turns indices into the ranks' pools into a block table."""
    return [index * dcp + entry % dcp for entry, index in enumerate(indices)]


def attend_on_ranks(ops, queries, heads, pools, batch):
    if heads.dcp == 1:
        return ops.attend(queries, heads, pools[0], batch)
    ranks = [(heads._replace(dcp_rank=rank), kv) for rank, kv in enumerate(pools)]
    return ops.merge_partials(torch.stack([ops.attend_partial(queries, *r, batch) for r in ranks]))


def attend_in_steps(ops, heads, dtype, sequences, chunks):
    """Runs all sequences together, `chunks` tokens of each a step, over scattered blocks."""
    blocks = random.Random(0).sample(range(128), 128)
    tables = [spread(blocks[40 * i :][:40], heads.dcp) for i in range(len(sequences))]
    # NaN exposes any read of a slot that was never written.
    shape = (128, heads.keys, 3, 1 if heads.latent else 2, 16, -(-heads.width // 16) * 16)
    pools = torch.full((heads.dcp, *shape), torch.nan, dtype=dtype)[:, :, :, 1]
    rope = Rope(0.5 ** torch.arange((heads.width - heads.latent) // 2).float(), 1)
    outputs, done = [[] for _ in sequences], 0
    for chunk in chunks:
        live = {i: qkv[done : done + chunk] for i, qkv in enumerate(sequences) if len(qkv) > done}
        batch = Batch.of(([0] * len(qkv), done, tables[i]) for i, qkv in live.items())
        qkv = torch.cat(list(live.values()))
        store = ops.store_kv
        if heads.latent:
            ends = [heads.queries * heads.latent, heads.queries * heads.width]
            qkv = MLAInputs(*(part.contiguous() for part in qkv.tensor_split(ends, dim=1)))
            store = ops.store_mla
        cos_sin = ops.rope_cos_sin(rope, batch)
        for rank, kv in enumerate(pools):
            queries = store(qkv, cos_sin, heads._replace(dcp_rank=rank), kv, batch)
        out = attend_on_ranks(ops, queries, heads, pools, batch)
        for index, part in zip(live, out.split([len(x) for x in live.values()]), strict=True):
            outputs[index].append(part)
        done += chunk
    return torch.cat([part for parts in outputs for part in parts])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("queries", "keys", "width", "normed", "latent"),
    [(9, 3, 64, False, 0), (2, 2, 128, True, 0), (7, 1, 80, False, 0), (4, 2, 6, True, 0),
     (2, 1, 576, False, 512), (19, 1, 30, False, 22)],
)  # fmt: skip
def test_attention_matches_and_does_not_depend_on_chunks_or_threads(
    kernels, variant, dtype, queries, keys, width, normed, latent
):
    norms = tuple(Norm(torch.rand(width) + 0.5, 1e-6) for _ in range(2)) if normed else ()
    heads = Heads(queries, keys, width, 0.9 * width**-0.5, *norms)
    if latent:
        heads = heads._replace(latent=latent, key_norm=Norm(torch.rand(latent) + 0.5, 1e-6))
    inputs = (queries + (1 if latent else 2 * keys)) * width
    sequences = [torch.randn(length, inputs) for length in (530, 17, 257)]
    whole = attend_in_steps(kernels, heads, dtype, sequences, [530])
    # A key that lies on a rounding boundary may be stored one step apart.
    tolerance = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}[dtype]
    oracle = Rounding() if "bf16" in kernels.name and dtype == torch.bfloat16 else REFERENCE
    expected = attend_in_steps(oracle, heads, dtype, sequences, [530])
    assert_close(whole, expected, atol=tolerance, rtol=0)
    assert (whole - expected).abs().mean() < 1e-5
    chunks = [1, 1, 13, 1, 1, 233, 11, 249, 1, 1, 1, 1, 16]
    chunked = attend_in_steps(CpuKernels(1, variant), heads, dtype, sequences, chunks)
    assert torch.equal(chunked, whole)


@pytest.mark.parametrize(("dcp", "dtype"), [(2, torch.bfloat16), (3, torch.float32)])
@pytest.mark.parametrize("latent", [0, 22])
def test_ranks_that_divide_the_blocks_attend_as_one_and_whatever_the_chunks(
    kernels, variant, dcp, dtype, latent
):
    """The shortest sequence leaves ranks with no keys, and the longest has several splits."""
    norm = Norm(torch.rand(latent) + 0.5, 1e-6) if latent else None
    alone = Heads(19, 1, 30, 0.2, key_norm=norm, latent=latent)
    sequences = [torch.randn(length, (20 if latent else 21) * 30) for length in (600, 9, 257)]
    heads = alone._replace(dcp=dcp)
    whole = attend_in_steps(kernels, heads, dtype, sequences, [600])
    errors = (whole - attend_in_steps(kernels, alone, dtype, sequences, [600])).abs()
    # The BF16 instructions round softmax weights, and one on a boundary may land one step apart.
    assert errors.max() < (1e-3 if dtype == torch.bfloat16 else 2e-5)
    assert errors.mean() < 1e-6
    chunks = [1, 1, 13, 1, 1, 233, 11, 249, 1, 1, 1, 1, 16, 70]
    chunked = attend_in_steps(CpuKernels(1, variant), heads, dtype, sequences, chunks)
    assert torch.equal(chunked, whole)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "heads",
    [
        Heads(6, 2, 32, 0.2),
        Heads(19, 1, 48, 0.2, latent=32),
        Heads(3, 1, 32, 0.2, dcp=2),
        Heads(3, 1, 32, 0.2, dcp=2, hides_first=True),
    ],
)
def test_sequences_that_share_prefixes_get_what_each_would_alone(kernels, dtype, heads):
    """A tree of prefixes, with decodes that branch off inside them, draft tokens and prefills."""
    shape = (heads.dcp, 400, heads.keys, 1 if heads.latent else 2, 16, heads.width)
    pools = torch.randn(shape).to(dtype)
    rng, sequences = random.Random(0), []
    for index in range(60):
        branch = rng.choice([50, 70])
        common = [*range(33), *range(branch, branch + 16)][: rng.choice([0, 15, 16, 33, 49, 49])]
        table = spread([*common, *range(100 + 4 * index, 104 + 4 * index)], heads.dcp)
        count = rng.choice([1, 1, 1, 5, 16, 20])
        sequences.append(([0] * count, 16 * len(common) + rng.randrange(40), table))
    queries = [torch.randn(len(s[0]), heads.queries * heads.width) for s in sequences]
    alone = [
        attend_on_ranks(kernels, q, heads, pools, Batch.of([s]))
        for q, s in zip(queries, sequences, strict=True)
    ]
    together = attend_on_ranks(kernels, torch.cat(queries), heads, pools, Batch.of(sequences))
    assert torch.equal(together, torch.cat(alone))


@pytest.mark.parametrize("latent", [0, 16])
def test_a_token_whose_kv_is_cached_gets_its_query_and_writes_nothing(kernels, latent):
    heads = Heads(2, 1, 32, 0.2, key_norm=Norm(torch.ones(32), 1e-6))
    x, store = torch.randn(22, 128), "store_kv"
    if latent:
        heads = heads._replace(latent=latent, key_norm=Norm(torch.ones(latent), 1e-6))
        x, store = MLAInputs(*torch.randn(3, 22, 32)), "store_mla"
    batch = Batch.of([([0], 15, [0]), ([0] * 20, 15, [1, 2, 3]), ([0], 15, [4])])
    batch.unwritten[0] = batch.unwritten[1] = 1

    def run(ops):
        kv = torch.zeros(5, 1, 1 if latent else 2, 16, 32)
        cos_sin = ops.rope_cos_sin(Rope(torch.ones((32 - latent) // 2), 1), batch)
        queries = getattr(ops, store)(x, cos_sin, heads, kv, batch)
        return queries, kv.flatten(1).sort().values  # the order inside a page is the back end's

    queries, blocks = run(kernels)
    assert_close((queries, blocks), run(REFERENCE))
    assert blocks.any(1).tolist() == [False, False, True, True, True]


def test_float16_values_round_as_torch_does_and_saturate(kernels):
    values = torch.cat([torch.randn(61) * 10.0 ** torch.linspace(-9, 4, 61), torch.zeros(3)])
    values[-2:] = torch.tensor([1e9, -1e9])
    qkv = torch.cat([torch.zeros(128), values])[None]
    out = attend_in_steps(kernels, Heads(1, 1, 64, 1), torch.float16, [qkv], [1])
    assert torch.equal(out[0], values.clamp(-65504, 65504).half().float())


@pytest.mark.parametrize(
    "filters",  # temperature, top_k, top_p, min_p
    [(0, 0, 1, 0), (1, 0, 1, 0), (0.7, 5, 1, 0), (2, 0, 0.6, 0), (1.5, 0, 1, 0.2),
     (2, 30, 0.8, 0.01), (1, 0, 0, 0), (1, 10**6, 1, 1)],
)  # fmt: skip
def test_sampling_matches(kernels, filters):
    logits = torch.randn(50, 1003) * 3
    params = [SampleParams(*filters, random.Random(row).getrandbits(64)) for row in range(50)]
    assert torch.equal(kernels.sample(logits.clone(), params), REFERENCE.sample(logits, params))


def test_samples_follow_the_distribution(kernels):
    chances, rows, keys = torch.tensor([0.5, 0.25, 0.15, 0.09, 0.01]), 40_000, random.Random(0)
    params = [SampleParams(1, 0, 1, 0, keys.getrandbits(64)) for _ in range(rows)]
    counts = Counter(kernels.sample(chances.log().repeat(rows, 1), params).tolist())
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
