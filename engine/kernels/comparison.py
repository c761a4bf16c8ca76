"""Runs the same seeded inputs through a back end and through the reference, and compares them.

A case is a function that yields one side's results. Workers run some when they start, and the
tests and the GPU benchmark run many more.
"""

import math
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from baton.blocks import BLOCK_TOKENS, blocks_for
from baton.models.moe import ClampedSwiglu, MoEConfig
from baton.models.quantization import FOUR_BIT, Format
from engine.kernels.batch import Batch
from engine.kernels.interface import Kernels
from engine.kernels.interface.attention import ContextGroup, Heads, MLAInputs, UpProjections
from engine.kernels.interface.base import Norm, Rope
from engine.kernels.interface.matmul import Experts, MoEGate
from engine.kernels.interface.weights import Scaled, Weight, stack
from engine.kernels.reference import ReferenceKernels

# Relative to a row's norm: about eight rounding errors. A wrong index or mask gives 0.1 or more.
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}

# For `Side.weight`: each name's format, group and whether it has zero points.
FORMATS: dict[str, tuple[Format, int, bool]] = {
    "int4": ("int4", 32, False),
    "int4-128": ("int4", 128, False),
    "int4-zeros": ("int4", 64, True),
    "fp8": ("fp8", 128, False),
    "fp8-32": ("fp8", 32, False),
    "mxfp8": ("mxfp8", 32, False),
    "mxfp4": ("mxfp4", 32, False),
    "nvfp4": ("nvfp4", 16, False),
}
WeightFormat: TypeAlias = str | tuple[Format, int, bool] | None


class Side:
    """One side of a comparison: a back end, and seeded random inputs rounded to `dtype`."""

    def __init__(self, ops: Kernels, dtype: torch.dtype, device: torch.device) -> None:
        self.ops, self.dtype, self.device = ops, dtype, device
        self.generator = torch.Generator(device).manual_seed(0)

    def rows(self, *shape: int) -> Tensor:
        values = torch.randn(shape, generator=self.generator, device=self.device)
        return values.to(self.dtype).to(self.ops.dtype)

    def vector(self, size: int, low: float = 0.5) -> Tensor:
        return torch.rand(size, generator=self.generator, device=self.device) + low

    def weight(self, outputs: int, inputs: int, format: WeightFormat = None) -> Weight:
        """`format` is a key of `FORMATS`, or like one of its values."""
        if format:
            kind = FORMATS[format] if isinstance(format, str) else format
            return self._scaled(outputs, inputs, *kind)
        return (self.rows(outputs, inputs).float() / max(inputs, 1) ** 0.5).to(self.dtype)

    def _scaled(self, outputs: int, inputs: int, format: Format, group: int, zeros: bool) -> Scaled:
        def draw(low: int, high: int, width: int) -> Tensor:
            size, device = (outputs, width), self.device
            return torch.randint(low, high, size, generator=self.generator, device=device).byte()

        values = draw(0, 256, inputs // 2 if format in FOUR_BIT else inputs)
        if format not in FOUR_BIT:
            values[values & 127 == 127] = 0  # E4M3's NaN
        spread = {"int4": 5, "fp8": 100, "mxfp8": 100}.get(format, 3)  # of the elements
        groups, scale = -(-inputs // group), 1 / spread / max(inputs, 1) ** 0.5
        if format == "nvfp4":
            row_scales = self.vector(outputs) * scale / 128
            return Scaled(format, group, values, draw(96, 127, groups), None, row_scales)
        if format in ("mxfp4", "mxfp8"):
            exponent = 127 + round(math.log2(scale))
            return Scaled(format, group, values, draw(exponent - 2, exponent + 2, groups))
        if format == "fp8":
            scales = self.vector(outputs * groups).view(outputs, groups) * scale
            return Scaled(format, group, values, scales)
        scales = (self.rows(outputs, groups).float() * scale).to(self.dtype)
        return Scaled(format, group, values, scales, draw(0, 16, groups) if zeros else None)


Case: TypeAlias = Callable[[Side], Iterator[Tensor]]


def error_of(case: Case, kernels: Kernels) -> float:
    """The relative error of the worst row. Any wrong integer, or NaN, makes it infinite."""
    results = list(case(Side(kernels, kernels.dtype, kernels.device)))
    with kernels.device:  # the reference then computes there too
        expected = list(case(Side(ReferenceKernels(), kernels.dtype, kernels.device)))
    worst = 0.0
    for ours, theirs in zip(results, expected, strict=True):
        if theirs.is_floating_point():
            errors = (ours.float() - theirs).norm(dim=-1) / (theirs.norm(dim=-1) + 1e-6)
            worst = max(worst, float(errors.nan_to_num(torch.inf, torch.inf).max()))
        elif not torch.equal(ours, theirs):
            return torch.inf
    return worst


def matmuls(
    side: Side, inputs: int, outputs: int, counts: Sequence[int], format: WeightFormat = None
) -> Iterator[Tensor]:
    ops = side.ops
    plain, other = (ops.pack(side.weight(n, inputs, format)) for n in (outputs, outputs // 2))
    biased = ops.pack(side.weight(outputs, inputs, format), side.rows(outputs).float())
    gated = ops.pack_gated(side.weight(2 * outputs, inputs, format), side.rows(2 * outputs).float())
    by_head = stack([ops.pack(side.weight(outputs, inputs // 4)) for _ in range(4)])
    for rows in counts:
        x = side.rows(rows, inputs)
        yield ops.linear(x, plain, side.rows(rows, outputs), 0.5)
        yield ops.linear(x, biased, None, 0.5)
        yield ops.linear(x, by_head)
        yield ops.gated_linear(x, gated)
        yield from ops.linear_pair(x, plain, other)


def routing(side: Side, config: MoEConfig, width: int, counts: Sequence[int]) -> Iterator[Tensor]:
    ops = side.ops
    bias = side.vector(config.count, -0.5) / 5 if config.scoring == "sigmoid" else None
    logit_bias = side.rows(config.count).float() if config.gate_bias else None
    gate = MoEGate(config, ops.pack(side.weight(config.count, width), logit_bias), bias)
    shared = ops.pack_gated(side.weight(48, width))
    for rows in counts:
        x = side.rows(rows, width)
        routes, gated = ops.route_and_gate(x, gate, shared)
        for own in (routes, ops.select_experts(x, gate)):
            chosen, weights = own.chunk(2, dim=1)
            yield from (chosen.int(), weights, gated)


def experts(
    side: Side,
    width: int,
    inner: int,
    format: WeightFormat,
    counts: Sequence[int],
    total: int = 8,
    *,
    biased: bool = False,
    swiglu: ClampedSwiglu | None = None,
) -> Iterator[Tensor]:
    """The rank holds experts 2 to 5. Tokens choose three of the first eight, unevenly."""
    ops = side.ops

    def bias(size: int) -> Tensor | None:
        return side.rows(size).float() if biased else None

    gate_ups = [
        ops.pack_gated(side.weight(2 * inner, width, format), bias(2 * inner)) for _ in range(4)
    ]
    downs = [ops.pack(side.weight(width, inner, format), bias(width)) for _ in range(4)]
    local = Experts(stack(gate_ups, 2, total), stack(downs, 2, total), swiglu)
    for rows in counts:
        scores = side.vector(8 * rows).view(rows, 8) + torch.linspace(0, 0.5, 8, device=side.device)
        chosen = scores.topk(3).indices.sort().values.float()
        routes = torch.cat([chosen, side.vector(3 * rows).view(rows, 3)], dim=1)
        x, residual = side.rows(rows, width), side.rows(rows, width) if rows % 2 else None
        yield ops.fused_moe(x, routes, local, residual, 0.7)


@dataclass(frozen=True)
class Attention:
    """A case: one attention layer's steps, over scattered blocks."""

    heads: Heads  # of each rank
    steps: Sequence[Sequence[int]]  # for each step, every sequence's number of new tokens
    head_dim: int = 0  # MLA's nope_dim and value_dim
    prefix: int = 0  # cached tokens that all the sequences share, in whole blocks
    normed: bool = False
    fp8: bool = False
    first_element: int = 0  # where in the pool the blocks start

    def __call__(self, side: Side) -> Iterator[Tensor]:
        default_device = torch.get_default_device()  # which a new thread does not inherit

        def on_rank(group: ContextGroup, rank: int) -> list[Tensor]:
            own = Side(side.ops.clone(), side.dtype, side.device)
            with default_device:
                return list(self._steps(own, group, self.heads._replace(dcp_rank=rank)))

        for results in _Ranks(self.heads.dcp).run(on_rank):
            yield from results

    def _steps(self, side: Side, group: ContextGroup, heads: Heads) -> Iterator[Tensor]:
        ops, tail = side.ops, heads.width - heads.latent
        if heads.latent:
            heads = heads._replace(key_norm=Norm(side.vector(heads.latent), 1e-6))
            shapes = (heads.latent, self.head_dim), (self.head_dim, heads.latent)
            stacks = ([ops.pack(side.weight(*s)) for _ in range(heads.queries)] for s in shapes)
            up = UpProjections(*map(stack, stacks))
        elif self.normed:
            norms = [Norm(side.vector(heads.width), 1e-6) for _ in range(2)]
            heads = heads._replace(query_norm=norms[0], key_norm=norms[1])
        if self.fp8:
            exponents = -torch.arange(2 * heads.keys, device=side.device).view(-1, 2) % 5
            heads = heads._replace(kv_scales=0.5**exponents)
        kv, tables = self._pool(side)
        rope = Rope(side.vector((heads.rotary_dim or tail) // 2, 0) ** 4, 1)

        def own_queries(rows: int, width: int) -> Tensor:
            shift = 0 if heads.replicated else heads.dcp_rank
            return side.rows(rows, heads.queries * width).roll(shift, 1)

        def step(batch: Batch) -> Tensor:
            cos_sin, rows = ops.rope_cos_sin(rope, batch), batch.num_tokens
            if heads.latent:
                keys = side.rows(rows, heads.width)
                parts = MLAInputs(own_queries(rows, self.head_dim), own_queries(rows, tail), keys)
                return ops.mla(group, parts, up, cos_sin, heads, kv, batch)
            qkv = own_queries(rows, heads.width), side.rows(rows, 2 * heads.keys * heads.width)
            queries = ops.store_kv(torch.cat(qkv, dim=1), cos_sin, heads, kv, batch)
            return ops.attend_across(group, queries, heads, kv, batch)

        for batch in self._batches(tables):
            yield step(batch).unflatten(1, (heads.queries, -1))

    def _batches(self, tables: list[list[int]]) -> Iterator[Batch]:
        done = [self.prefix] * len(tables)
        for counts in self.steps:
            # A count of -1 repeats the last token, as for a prompt that is wholly cached.
            live = [(i, abs(n), int(n < 0)) for i, n in enumerate(counts) if n]
            batch = Batch.of(([0] * n, done[i] - again, tables[i]) for i, n, again in live)
            for index, (sequence, count, again) in enumerate(live):
                batch.unwritten[index] = again
                done[sequence] += count - again
            yield batch

    def _pool(self, side: Side) -> tuple[Tensor, list[list[int]]]:
        """Returns one layer of two, and block tables. NaN exposes reads of unwritten slots."""
        heads, dcp = self.heads, self.heads.dcp
        block = heads.keys, 2, 1 if heads.latent else 2, BLOCK_TOKENS, -(-heads.width // 16) * 16
        own = [blocks_for(sum(map(abs, counts))) for counts in zip(*self.steps, strict=True)]
        first, shared = self.first_element // torch.Size(block).numel() + 1, blocks_for(self.prefix)
        count, dtype = shared + sum(own), torch.float8_e4m3fn if self.fp8 else side.dtype
        pool = torch.empty(first + count, *block, dtype=dtype, device=side.device)
        pool[0] = pool[first:] = torch.nan
        pool[first : first + shared, :, 1] = side.rows(shared, block[0], *block[2:]).to(dtype)
        prefix = random.Random(0).sample(range(first, first + shared), shared)
        free = iter(random.Random(0).sample(range(first + shared, first + count), sum(own)))
        tables = [prefix + [next(free) for _ in range(n)] for n in own]
        return pool[:, :, 1], [[b * dcp + i % dcp for i, b in enumerate(t)] for t in tables]


class _Ranks:
    """A context group made of threads. They take turns, as Triton's interpreter needs."""

    def __init__(self, size: int) -> None:
        self.size, self._turn, self._barrier = size, threading.Lock(), threading.Barrier(size)
        self._given, self._local = dict[int, Tensor](), threading.local()

    def run(self, work: Callable[[ContextGroup, int], list[Tensor]]) -> list[list[Tensor]]:
        def on_rank(rank: int) -> list[Tensor]:
            self._local.rank = rank
            with self._turn:
                try:
                    return work(self, rank)
                except Exception:
                    self._barrier.abort()
                    raise

        with ThreadPoolExecutor(self.size) as threads:
            others = [threads.submit(on_rank, rank) for rank in range(1, self.size)]
            # The first rank stays on the caller's thread, for which cuDNN then keeps its plans.
            try:
                return [on_rank(0), *(other.result() for other in others)]
            except threading.BrokenBarrierError as broken:
                errors = (other.exception() or broken for other in others)
                raise next((e for e in errors if type(e) is not type(broken)), broken) from None

    def all_gather(self, x: Tensor) -> Tensor:
        return torch.cat(self._share(x))

    def exchange(self, x: Tensor) -> Tensor:
        return torch.cat([other.chunk(self.size)[self._local.rank] for other in self._share(x)])

    def _share(self, x: Tensor) -> list[Tensor]:
        self._given[self._local.rank] = x
        self._turn.release()
        try:
            self._barrier.wait()
            everyones = [self._given[rank] for rank in range(self.size)]
            self._barrier.wait()
        finally:
            self._turn.acquire()
        return everyones
