"""Compares the GPU kernels with the reference when a worker starts, at its model's shapes.

Kernels are compiled for whichever GPU and Triton a node has, and most such pairs have never been
tested. A wrong kernel must stop the worker, or it would give wrong tokens silently.

Only a checkpoint's tensors tell which formats its layers have. So the kernels for experts and for
`Scaled` weights are checked during loading, when the first matrix of each kind is packed.
"""

import logging
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from functools import partial

import torch
from msgspec import structs
from torch import Tensor

from baton.blocks import BLOCK_TOKENS
from baton.errors import SetupError
from baton.models.architecture import Architecture
from baton.models.quantization import COLUMN_UNIT
from baton.specs import GroupSpec
from engine.kernels import comparison
from engine.kernels.batch import MIN_SHARED_BLOCKS
from engine.kernels.comparison import TOLERANCES, Attention, Case, WeightFormat, error_of
from engine.kernels.cuda import scaled
from engine.kernels.cuda.attention import dispatch, unpaged
from engine.kernels.cuda.backend import CudaKernels
from engine.kernels.cuda.launch import Gpu, cdiv
from engine.kernels.delta_comparison import GatedDelta
from engine.kernels.interface.attention import Heads
from engine.kernels.interface.weights import Matrix, Scaled, Weight
from engine.kernels.sparse_comparison import SparseAttention
from engine.kernels.window_cases import AttentionWithSinks, Window

logger = logging.getLogger(__name__)

_FP8_TOLERANCE = 0.06  # the two sides may round a key that is near a tie in opposite directions
_EXPERT_TOKENS = 1, 9, 40, 100, 400, 1000  # which reach every tile
_DRAFTS = "the draft model's "


def checked_kernels(group: GroupSpec, gpu: Gpu) -> CudaKernels:
    began, dtype = time.monotonic(), getattr(torch, group.model.dtype)
    plain = replace(gpu, has_cudnn=False)
    kernels = _CheckingKernels(group, plain)
    tolerance = _FP8_TOLERANCE if group.model.fp8_kv else TOLERANCES[dtype]
    for name, case in _cases(group):
        _require(name, case, kernels.clone(), tolerance)
    if gpu.has_cudnn and not group.deterministic and (cases := list(_cudnn_cases(group, gpu))):
        try:
            faster = _CheckingKernels(group, gpu)
            error = max(error_of(case, faster) for case in cases)
            failure = "" if error <= tolerance else f"it is off by {error:.1e}"
        except RuntimeError as refusal:
            failure = str(refusal).partition("\n")[0]
        if failure:
            logger.warning("Long prompts will be slower, without cuDNN's attention: %s", failure)
        else:
            kernels = faster
    logger.info("The GPU kernels agree with the reference (%.0f s).", time.monotonic() - began)
    return kernels


def _require(name: str, case: Case, kernels: CudaKernels, tolerance: float) -> None:
    if (error := error_of(case, kernels)) > tolerance:
        raise SetupError(
            f"The kernels for {name} are wrong on this GPU ({kernels.name}): they differ from "
            f"the reference by {error:.1e}. Install the versions in constraints.txt, and if "
            "that does not help, report it."
        )


class _CheckingKernels(CudaKernels):
    """Checks the kernels for each new kind of matrix that it packs. Its clones check nothing."""

    def __init__(self, group: GroupSpec, gpu: Gpu) -> None:
        super().__init__(getattr(torch, group.model.dtype), gpu, deterministic=group.deterministic)
        self._arch, self._checked = group.model.architecture, set[Hashable]()

    def pack(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        self._check_dense(weight)
        return super().pack(weight, bias)

    def pack_gated(self, weight: Weight, bias: Tensor | None = None) -> Matrix:
        self._check_dense(weight)
        return super().pack_gated(weight, bias)

    def pack_stack(
        self, weight: Weight, count: int, *, gated: bool, bias: Tensor | None = None
    ) -> Matrix:
        matrix = super().pack_stack(weight, count, gated=gated, bias=bias)
        width, inner = (matrix.inputs, matrix.outputs) if gated else (matrix.outputs, matrix.inputs)
        if format := _format_of(weight):  # the case gives both projections this format
            width, inner = (cdiv(size, COLUMN_UNIT) * COLUMN_UNIT for size in (width, inner))
        moe = self._arch.experts
        biased, swiglu = (moe.expert_bias, moe.swiglu) if moe else (False, None)
        case = partial(
            comparison.experts, width=width, inner=inner, format=format,
            counts=_EXPERT_TOKENS, biased=biased, swiglu=swiglu,
        )  # fmt: skip
        self._check_once((format, width, inner), f"{matrix.format or 'unquantized'} experts", case)
        return matrix

    def _check_dense(self, weight: Weight) -> None:
        if isinstance(weight, Scaled):
            # With the larger sizes, K is split, and plain and gated matrices take different tiles.
            inputs, outputs = (4096, 6144) if self._arch.hidden_size >= 512 else (160, 32)
            format, counts = _format_of(weight), (1, 100, scaled.MAX_FUSED_ROWS + 1)
            case = partial(
                comparison.matmuls, inputs=inputs, outputs=outputs, counts=counts, format=format
            )
            self._check_once(format, f"{weight.format} matmuls", case)

    def _check_once(self, key: Hashable, name: str, case: Case) -> None:
        if key not in self._checked:
            began = time.monotonic()
            _require(name, case, self.clone(), TOLERANCES[self.dtype])
            self._checked.add(key)
            seconds = time.monotonic() - began
            logger.info("The GPU kernels for %s agree with the reference (%.0f s).", name, seconds)


def _format_of(weight: Weight) -> WeightFormat:
    if not isinstance(weight, Scaled):
        return None
    return weight.format, weight.group, weight.zeros is not None


def _cases(group: GroupSpec) -> Iterator[tuple[str, Case]]:
    for owner, layer in _attention_layers(group).items():
        for name, case in _attention_cases(layer):
            yield owner + name, case
    arch, draft = group.model.architecture, group.model.draft
    if arch.window:
        heads, tokens = _attention(group, arch).heads, arch.window.tokens
        steps = (tokens + 70, 40, 1), (1, 5, 1), (-16, 0, 0), (40, 0, 0)
        window = Window(heads._replace(window=tokens), steps, arch.qk_norm, arch.sinks)
        yield "sliding windows", window
    if delta := arch.delta:
        keys = len(group.layout.heads(0, delta.key_heads))
        own = structs.replace(delta, key_heads=keys, value_heads=keys * delta.group)
        steps = (150, 40, 3), (1, 4, 70), (1, 0, 0)
        yield "the delta rule", GatedDelta(own, steps, unsettled=3, rejected=1)
    # Each count of tokens, and each width, takes another tile. Other counts go to cuBLAS.
    counts = (1, 5, 100, 200, 600) if group.deterministic else (1, 5)
    for outputs in (512, 6144) if arch.hidden_size >= 512 else (64,):
        yield "matmuls", partial(comparison.matmuls, inputs=1024, outputs=outputs, counts=counts)
    yield from _routing_cases(arch, "")
    if draft and draft.architecture.kind != "mtp":  # whose experts have the target's shape
        yield from _routing_cases(draft.architecture.shape, _DRAFTS)


def _attention_cases(layer: Attention) -> Iterator[tuple[str, Case]]:
    if isinstance(layer, SparseAttention):
        # The first prompt crosses top_k. The long context is both thinned and split.
        whole = layer.top_k // BLOCK_TOKENS * BLOCK_TOKENS
        steps = [(150, 3, 1), (1, 1, 1)]
        yield "sparse attention", replace(layer, steps=steps, prefix=max(whole - 64, 0))
        yield "long sparse contexts", replace(layer, steps=[(70, 1), (1, 1)], prefix=36 * whole)
        return
    prompt = dispatch.MIN_TOKENS_MLA if layer.heads.latent else dispatch.MIN_TOKENS_GQA
    yield "attention", replace(layer, steps=[(prompt + 7, 40, 1), (1, 1, 1), (1, 0, 0)])
    prefix = (MIN_SHARED_BLOCKS * layer.heads.dcp + 1) * BLOCK_TOKENS
    yield "shared prefixes", replace(layer, steps=[(3, 1, 1)], prefix=prefix)


def _routing_cases(arch: Architecture, owner: str) -> Iterator[tuple[str, Case]]:
    if moe := arch.experts:
        yield f"{owner}routing", partial(comparison.routing, config=moe, width=1024, counts=(1, 3))


def _cudnn_cases(group: GroupSpec, gpu: Gpu) -> Iterator[Case]:
    """Covers every shape that cuDNN will get, so that it has also made its plans."""
    prefix = sum(keys for keys in unpaged.LIBRARY_KEYS if keys < group.model.max_context)
    if group.model.dtype == "float32" or not prefix:
        return
    for layer in _attention_layers(group).values():
        rows = unpaged.library_rows(gpu, layer.heads.queries)
        is_dense = not isinstance(layer, SparseAttention)
        if is_dense and rows <= group.step_tokens and dispatch.may_leave_pool(layer.heads):
            heads, rows = layer.heads._replace(dcp=1), max(rows, dispatch.MIN_TOKENS_GQA)
            yield replace(layer, heads=heads, steps=[(rows,)], prefix=prefix)


def _attention_layers(group: GroupSpec) -> dict[str, Attention]:
    """The model's layer and its draft's, each under the words that an error names it with."""
    layers = {"": _attention(group, group.model.architecture)}
    if draft := group.model.draft and group.model.draft.architecture:
        replicated = not draft.splits_heads(group.layout)
        layers[_DRAFTS] = _attention(group, draft.shape, replicated, bool(draft.state_layers))
    return layers


def _attention(
    group: GroupSpec, arch: Architecture, replicated: bool = False, hides_first: bool = False
) -> Attention:
    layout, counts = group.layout, (arch.heads, arch.kv_heads)
    queries, keys = counts if replicated else (len(layout.heads(0, count)) for count in counts)
    latent, head_dim = (arch.latent.rank, arch.latent.plain_dim) if arch.latent else (0, 0)
    width = latent + arch.head_dim
    heads = Heads(queries, keys, width, 2 * width**-0.5, latent=latent, dcp=layout.dcp)
    heads = heads._replace(
        replicated=replicated, hides_first=hides_first, rotary_dim=arch.rotary_dim
    )
    kind: Callable[..., Attention] = AttentionWithSinks if arch.sinks else Attention
    if own := arch.indexer:
        kind = partial(
            SparseAttention, index_heads=own.heads, index_width=own.width, top_k=own.top_k
        )
    return kind(heads, [], head_dim, normed=arch.qk_norm, fp8=group.model.fp8_kv)
