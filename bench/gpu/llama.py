"""Times a whole Llama-8B-shaped model through the scheduler, and compares transformers."""

import time
from array import array
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import msgspec
import torch

from baton.blocks import blocks_for
from baton.messages import Sampling
from baton.specs import ModelSpec
from bench.gpu.drive import outputs, random_request, steps
from bench.gpu.results import Result, figure
from bench.gpu.shapes import LLAMA_8B, eagle_for, spec_of, with_draft
from bench.gpu.timing import Limits, Seconds, queued_seconds, wall_seconds
from decode.policy import DecodePolicy
from engine.kernels.cuda.backend import CudaKernels
from engine.runner.model_runner import ModelRunner
from engine.scheduler.plan import SampleRequest, Span
from prefill.policy import PrefillPolicy

_SPEC = spec_of(LLAMA_8B)
_ARCH = _SPEC.architecture
_CONTEXT, _OUTPUT, _DECODES, _PROMPT = 1024, 48, 128, 8192
_DRAFTS = 3
_SAMPLING = Sampling(temperature=0.8, top_p=0.95)

_LAYER_WEIGHTS = _ARCH.hidden_size * (
    2 * (_ARCH.heads + _ARCH.kv_heads) * _ARCH.head_dim + 3 * _ARCH.mlp_size
)
_WEIGHT_BYTES = 2 * (_ARCH.layers * _LAYER_WEIGHTS + _ARCH.vocab_size * _ARCH.hidden_size)


def measure(limits: Limits) -> Iterator[Result]:
    peers = _time_transformers() if find_spec("transformers") else {}
    torch.cuda.empty_cache()
    runner = _load(_SPEC)
    for decodes in (1, _DECODES):
        seconds = _time_decodes(runner, decodes, overlaps=True)
        size = _WEIGHT_BYTES + decodes * blocks_for(_CONTEXT) * _SPEC.kv.block_bytes
        name = f"Llama-8B decode step, {decodes} x {_CONTEXT} tokens"
        yield limits.compare(name, seconds, size=size, peer=peers.get(decodes))
    yield _host_time(runner, seconds)

    # Causal attention needs half of the square.
    attention = 2 * _PROMPT * _ARCH.heads * _ARCH.head_dim
    flops = _PROMPT * _ARCH.layers * (2 * _LAYER_WEIGHTS + attention)
    policy, requests = PrefillPolicy(_PROMPT, 1, 1), [random_request(0, _PROMPT, 1, _SAMPLING)]
    seconds = wall_seconds(lambda: outputs(steps(runner, policy, requests, overlaps=True)))
    name = f"Llama-8B prefill, {_PROMPT} tokens"
    yield limits.compare(name, seconds, flops=flops, peer=peers.get(_PROMPT))


def measure_drafts() -> Iterator[Result]:
    """Times a step with three EAGLE-3 drafts for each stream, and one of a model without a draft.

    Random weights accept almost nothing, so the ratio is the tokens a step at which drafts pay.
    """
    plain = _load(_SPEC)
    drafting = _load(with_draft(_SPEC, eagle_for(LLAMA_8B, head_size=32_000), _DRAFTS))
    for decodes in (1, _DECODES // (1 + _DRAFTS)):
        without = _time_decodes(plain, decodes, overlaps=True).median
        for drafts in (0, _DRAFTS):
            seconds = _time_decodes(drafting, decodes, overlaps=True, drafts=drafts).median
            name = f"Llama-8B step with {drafts} EAGLE-3 drafts, {decodes} x {_CONTEXT} tokens"
            note = f"{seconds / without:.2f} times the {without * 1e3:.2f} ms without a draft model"
            yield figure(name, seconds * 1e3, "ms", note)


def _load(spec: ModelSpec) -> ModelRunner:
    runner = ModelRunner(spec, CudaKernels(torch.bfloat16))
    runner.reserve(_DECODES * blocks_for(_CONTEXT + 4 * _OUTPUT), _DECODES)
    return runner


def _time_decodes(runner: ModelRunner, decodes: int, *, overlaps: bool, drafts: int = 0) -> Seconds:
    """Times the steps once all sequences are decoding, after a real prefill of their context."""
    policy = DecodePolicy(2 * _PROMPT, decodes * (1 + drafts), decodes, draft_tokens=drafts)
    ends = []
    length = _CONTEXT - _OUTPUT // 2
    requests = [random_request(seed, length, _OUTPUT, _SAMPLING) for seed in range(decodes)]
    for tokens in steps(runner, policy, requests, overlaps=overlaps):
        msgspec.msgpack.encode(tokens)  # as a worker does for its router
        if len(tokens) == decodes:
            ends.append(time.perf_counter())
    stride = (len(ends) - 1) // 5
    return Seconds.of([(end - start) / stride for start, end in pairwise(ends[::stride])])


def _host_time(runner: ModelRunner, overlapped: Seconds) -> Result:
    """Host time that overlap does not hide. Queuing many steps at once gives the GPU's time."""
    blocks, sample = blocks_for(_CONTEXT), SampleRequest(_SAMPLING, 0, _CONTEXT, _CONTEXT, None)
    tables = (array("i", range(1 + i * blocks, 1 + (i + 1) * blocks)) for i in range(_DECODES))
    spans = [Span(array("i", [i]), _CONTEXT - 1, table, sample) for i, table in enumerate(tables)]
    alone = queued_seconds(lambda: runner.sample(spans, runner.start(spans)), 10).median
    serial = _time_decodes(runner, _DECODES, overlaps=False).median
    note = f"the GPU alone takes {alone * 1e3:.2f} ms, and without overlap {serial * 1e3:.2f}"
    name = f"host time that shows in a step of {_DECODES} decodes"
    shares = [alone / seconds for seconds in overlapped]
    return figure(name, (overlapped.median - alone) * 1e3, "ms", note, shares)


@torch.inference_mode()
def _time_transformers() -> dict[int, tuple[str, float]]:
    """Times transformers' forward pass alone, with fused attention. Keyed by tokens per step."""
    import transformers

    library: Any = transformers
    config = library.AutoConfig.for_model(**LLAMA_8B)
    with torch.device("cuda"):
        model = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def time_step(decodes: int, length: int, context: int) -> tuple[str, float]:
        tokens, cache = torch.randint(256, (decodes, length), device="cuda"), library.DynamicCache()
        for layer in range(_ARCH.layers if context else 0):
            shape = 2, decodes, _ARCH.kv_heads, context, _ARCH.head_dim
            cache.update(*torch.randn(shape, device="cuda", dtype=torch.bfloat16), layer)

        def step() -> None:
            model(tokens, past_key_values=cache if context else None, logits_to_keep=1)
            if context:  # at each new length, cuDNN would take 80 ms to plan its attention again
                cache.crop(-1)

        return f"transformers {library.__version__}", wall_seconds(step).median

    sizes = (1, 1, _CONTEXT), (_DECODES, 1, _CONTEXT), (1, _PROMPT, 0)
    return {size[0] * size[1]: time_step(*size) for size in sizes}
