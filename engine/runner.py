"""Runs the scheduler's spans through the model. All tensors live behind `run`."""

import time
from array import array
from collections.abc import Callable
from pathlib import Path

import msgspec
import torch
from blake3 import blake3
from torch import Tensor

from baton.messages import Sampling
from baton.specs import ModelSpec, blocks_for
from engine.kernels.interface import Batch, Kernels
from engine.models.llama import Llama
from engine.models.weights import Checkpoint, RandomWeights
from engine.plan import Pick, Sampled, Span
from engine.sampler import sample
from kvtransfer.layout import PoolMemory


class ModelRunner:
    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels,
        *,
        kv_blocks: int,
        step_tokens: int,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self.kernels = kernels
        dtype = getattr(torch, spec.dtype)
        weights = (
            RandomWeights(dtype) if spec.random_weights else Checkpoint(Path(spec.folder), dtype)
        )
        self._model = model = Llama(spec.architecture, weights, kernels, on_progress)
        identity = (weights.digest(), spec.architecture, spec.kv, kernels.kv_format)
        self.fingerprint = blake3(msgspec.msgpack.encode(identity)).digest()

        self.memory = PoolMemory(spec.kv, kv_blocks + 1)
        pool = torch.from_numpy(self.memory.blocks).view(dtype).view(-1, *spec.kv.block_shape)
        self._forward = kernels.compile(lambda batch: model.forward(batch, pool), step_tokens)

    def run(self, spans: list[Span]) -> list[Sampled]:
        batch = Batch.of((span.tokens, span.start, span.table) for span in spans)
        hidden = self._forward(batch)
        picks = [span.pick for span in spans if span.pick]
        if not picks:
            return [Sampled() for _ in spans]
        if len(picks) < batch.rows:
            hidden = hidden[[batch.starts[i + 1] - 1 for i, span in enumerate(spans) if span.pick]]
        sampled = iter(sample(self.kernels, self._model.logits(hidden), picks))
        return [next(sampled) if span.pick else Sampled() for span in spans]

    def logits(self, span: Span) -> Tensor:
        """The logits that follow each token of `span`."""
        return self._model.logits(self._forward(Batch.of([(span.tokens, span.start, span.table)])))

    def time_step(self, tokens: int) -> float:
        """Runs a made-up step that writes only to the padding block, and returns its seconds."""
        pick = Pick(Sampling(), 0, tokens, tokens, None)
        span = Span(array("i", [0] * tokens), 0, array("i", [0] * blocks_for(tokens)), pick)
        start = time.perf_counter()
        self.run([span])
        return time.perf_counter() - start
