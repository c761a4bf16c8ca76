"""Times a whole Llama-8B-shaped model through the scheduler, beside transformers."""

import time
from array import array
from collections.abc import Iterator
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import msgspec
import torch

from baton.messages import Sampling
from baton.specs import blocks_for
from bench.gpu.drive import order, outputs, steps
from bench.gpu.results import Result, figure
from bench.gpu.shapes import LLAMA_8B, spec_of
from bench.gpu.timing import Limits, Seconds, queued_seconds, wall_seconds
from decode.policy import DecodePolicy
from engine.kernels.cuda.backend import CudaKernels
from engine.runner.model_runner import ModelRunner
from engine.scheduler.plan import SampleRequest, Span
from prefill.policy import PrefillPolicy

_SPEC = spec_of(LLAMA_8B)
_SHAPE = _SPEC.architecture
_CONTEXT, _OUTPUT, _STREAMS, _PROMPT = 1024, 48, 128, 8192
_SAMPLING = Sampling(temperature=0.8, top_p=0.95)

_LAYER_WEIGHTS = _SHAPE.hidden_size * (
    2 * (_SHAPE.heads + _SHAPE.kv_heads) * _SHAPE.head_dim + 3 * _SHAPE.mlp_size
)
_WEIGHT_BYTES = 2 * (_SHAPE.layers * _LAYER_WEIGHTS + _SHAPE.vocab_size * _SHAPE.hidden_size)


def measure(limits: Limits) -> Iterator[Result]:
    peers = _time_transformers() if find_spec("transformers") else {}
    torch.cuda.empty_cache()
    runner = ModelRunner(_SPEC, CudaKernels(torch.bfloat16))
    runner.reserve(_STREAMS * blocks_for(_CONTEXT + 4 * _OUTPUT), _STREAMS)
    for streams, target in ((1, 0.8), (_STREAMS, None)):
        seconds = _time_streams(runner, streams, overlaps=True)
        size = _WEIGHT_BYTES + streams * blocks_for(_CONTEXT) * _SPEC.kv.block_bytes
        name = f"Llama-8B decode step, {streams} x {_CONTEXT} tokens"
        yield limits.judge(name, seconds, size=size, target=target, peer=peers.get(streams))
    yield _host_time(runner, seconds)

    # Causal attention needs half of the square.
    attention = 2 * _PROMPT * _SHAPE.heads * _SHAPE.head_dim
    flops = _PROMPT * _SHAPE.layers * (2 * _LAYER_WEIGHTS + attention)
    policy, orders = PrefillPolicy(_PROMPT, 1, 1), [order(0, _PROMPT, 1, _SAMPLING)]
    seconds = wall_seconds(lambda: outputs(steps(runner, policy, orders, overlaps=True)))
    name = f"Llama-8B prefill, {_PROMPT} tokens"
    yield limits.judge(name, seconds, flops=flops, target=0.6, peer=peers.get(_PROMPT))


def _time_streams(runner: ModelRunner, streams: int, *, overlaps: bool) -> Seconds:
    """From one step's tokens to the next's, once all streams run. Their context is computed."""
    policy, ends = DecodePolicy(2 * _PROMPT, streams, streams), []
    orders = [order(seed, _CONTEXT - _OUTPUT // 2, _OUTPUT, _SAMPLING) for seed in range(streams)]
    for tokens in steps(runner, policy, orders, overlaps=overlaps):
        msgspec.msgpack.encode(tokens)  # as a worker must, for its router
        if len(tokens) == streams:
            ends.append(time.perf_counter())
    stride = (len(ends) - 1) // 5
    return Seconds.of([(end - start) / stride for start, end in pairwise(ends[::stride])])


def _host_time(runner: ModelRunner, overlapped: Seconds) -> Result:
    """The GPU's own time is that of steps which are all queued at once."""
    blocks, pick = blocks_for(_CONTEXT), SampleRequest(_SAMPLING, 0, _CONTEXT, _CONTEXT, None)
    tables = (range(1 + i * blocks, 1 + (i + 1) * blocks) for i in range(_STREAMS))
    spans = [Span(array("i", [i]), _CONTEXT - 1, array("i", t), pick) for i, t in enumerate(tables)]
    alone = queued_seconds(lambda: runner.draw(spans, runner.start(spans)), 10).median
    serial = _time_streams(runner, _STREAMS, overlaps=False).median
    note = f"the GPU alone takes {alone * 1e3:.2f} ms, and without overlap {serial * 1e3:.2f}"
    name = f"host time that shows in a step of {_STREAMS} streams"
    shares = [alone / seconds for seconds in overlapped]
    return figure(name, (overlapped.median - alone) * 1e3, "ms", note, shares, target=0.95)


@torch.inference_mode()
def _time_transformers() -> dict[int, tuple[str, float]]:
    """Its forward pass alone, with fused attention, by the number of rows."""
    import transformers

    library: Any = transformers
    config = library.AutoConfig.for_model(**LLAMA_8B)
    with torch.device("cuda"):
        model = library.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def time_rows(streams: int, length: int, context: int) -> tuple[str, float]:
        tokens, cache = torch.randint(256, (streams, length), device="cuda"), library.DynamicCache()
        for layer in range(_SHAPE.layers if context else 0):
            shape = 2, streams, _SHAPE.kv_heads, context, _SHAPE.head_dim
            cache.update(*torch.randn(shape, device="cuda", dtype=torch.bfloat16), layer)

        def step() -> None:
            model(tokens, past_key_values=cache if context else None, logits_to_keep=1)
            if context:  # at each new length, cuDNN would take 80 ms to plan its attention again
                cache.crop(-1)

        return f"transformers {library.__version__}", wall_seconds(step).median

    sizes = (1, 1, _CONTEXT), (_STREAMS, 1, _CONTEXT), (1, _PROMPT, 0)
    return {size[0] * size[1]: time_rows(*size) for size in sizes}
