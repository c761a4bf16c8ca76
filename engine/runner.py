"""Runs the scheduler's spans through a rank's part of the model. All tensors live behind `run`."""

import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import msgspec
import torch
from blake3 import blake3
from torch import Tensor

from baton.messages import Image, Sampling
from baton.specs import ModelSpec, blocks_for
from engine.images import ImageRows
from engine.kernels.interface import Batch, Forward, Kernels
from engine.models.checkpoint import Checkpoint
from engine.models.decoder import Decoder
from engine.models.kit import Kit
from engine.models.moonvit import MoonVit
from engine.models.random_weights import RandomWeights
from engine.models.siglip import Siglip
from engine.models.weights import Source, Weights
from engine.parallel.teams import Teams
from engine.plan import Pick, Sampled, Span
from engine.sampler import sample
from kvtransfer.layout import PoolMemory

_TOWERS: dict[str, Callable[..., Callable[[Image], Tensor]]] = {
    "moonvit": MoonVit,
    "siglip": Siglip,
}


class ModelRunner:
    """A worker's first shard encodes images and samples. The others only `compute`."""

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels,
        *,
        kv_blocks: int,
        step_tokens: int,
        teams: Teams | None = None,
        source: Source | None = None,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self._spec, self.kernels, teams = spec, kernels, teams or Teams()
        shape, dtype = spec.architecture, getattr(torch, spec.dtype)
        source = source or (
            RandomWeights() if spec.random_weights else Checkpoint(Path(spec.folder))
        )
        kit = Kit(shape, Weights(source, dtype), kernels, teams)
        self.images: ImageRows | None = None
        if shape.vision and teams.shards.leads:
            # Kernels take one call at a time, and the tower runs beside the steps.
            tower = _TOWERS[shape.vision.kind](replace(kit, kernels=kernels.twin()), shape.vision)
            self.images = ImageRows(tower, shape.hidden_size)
        self._model = Decoder(kit, on_progress)
        if teams.rank == 0 and isinstance(source, Checkpoint):
            source.check_all_used(shape)
        self.marks = source.marks
        # Tells the worker's other shards to `compute` the same.
        self.announce: Callable[[Batch, list[int]], None] = lambda batch, rows: None

        kv = spec.kv.shard(teams.layout)
        self.memory = PoolMemory(kv, kv_blocks + 1)
        pool = torch.from_numpy(self.memory.blocks).view(dtype).view(-1, *kv.block_shape)
        self._forward: Forward = partial(self._model.forward, pool=pool)
        if teams.is_alone:  # a recording cannot hold collectives
            self._forward = kernels.compile(self._forward, step_tokens)

    def fingerprint(self, weights: int) -> bytes:
        """Takes the sum of all ranks' marks. Workers whose fingerprints are equal can share KV."""
        spec = self._spec
        identity = (weights % 2**64, spec.random_weights, spec.architecture, spec.kv)
        return blake3(msgspec.msgpack.encode((*identity, self.kernels.kv_format))).digest()

    def run(self, spans: list[Span]) -> list[Sampled]:
        batch = self._batch(spans)
        rows = [batch.starts[index + 1] - 1 for index, span in enumerate(spans) if span.pick]
        self.announce(batch, rows)
        if (logits := self.compute(batch, rows)) is None:
            return [Sampled() for _ in spans]
        sampled = iter(sample(self.kernels, logits, [span.pick for span in spans if span.pick]))
        return [next(sampled) if span.pick else Sampled() for span in spans]

    def compute(self, batch: Batch, rows: list[int]) -> Tensor | None:
        """Fills the pool, and gives the logits that follow `rows`, if there are any."""
        hidden = self._forward(batch)
        if not rows:
            return None
        return self._model.logits(hidden if len(rows) == batch.rows else hidden[rows])

    def logits(self, span: Span) -> Tensor | None:
        """The logits that follow each token of `span`."""
        batch, rows = self._batch([span]), list(range(len(span.tokens)))
        self.announce(batch, rows)
        return self.compute(batch, rows)

    def time_step(self, tokens: int) -> float:
        """Runs a made-up step that writes only to the padding block, and returns its seconds."""
        pick = Pick(Sampling(), 0, tokens, tokens, None)
        span = Span(array("i", [0] * tokens), 0, array("i", [0] * blocks_for(tokens)), pick)
        start = time.perf_counter()
        self.run([span])
        return time.perf_counter() - start

    def _batch(self, spans: list[Span]) -> Batch:
        """Turns each image's placeholders into references to its rows."""
        batch = Batch.of((span.tokens, span.start, span.table) for span in spans)
        features, count = [], 0
        for span, origin in zip(spans, batch.starts, strict=False):
            for slot in span.images:
                image, skipped = slot.image, slot.image.start + slot.first
                first = max(image.start, span.start)
                end = min(image.start + image.length, span.start + len(span.tokens))
                features.append(slot.rows[first - skipped : end - skipped])
                for row in range(origin + first - span.start, origin + end - span.start):
                    batch.tokens[row], count = ~count, count + 1
        return replace(batch, features=torch.cat(features)) if features else batch
