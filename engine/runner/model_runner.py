"""Runs the scheduler's spans through a rank's part of the model. All tensors live behind `run`."""

import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from baton.fingerprint import kv_fingerprint
from baton.messages import Image, Sampling
from baton.specs import ModelSpec, blocks_for
from engine.distributed.groups import ParallelGroups
from engine.kernels.device import DeviceEvent, upload
from engine.kernels.interface import Batch, Extent, Forward, Kernels
from engine.models.builder import LayerBuilder
from engine.models.decoder import Decoder
from engine.models.loader.checkpoint import Checkpoint
from engine.models.loader.random_weights import RandomWeights
from engine.models.loader.weights import Source, Weights
from engine.models.vision.moonvit import MoonVit
from engine.models.vision.siglip import Siglip
from engine.runner.images import ImageRows
from engine.runner.sampler import PendingSample
from engine.scheduler.plan import AWAITED, Sampled, SampleRequest, Span
from engine.scheduler.speculation import answers
from kvtransfer.memory.pool import Memory, PoolMemory

_TOWERS: dict[str, Callable[..., Callable[[Image], Tensor]]] = {
    "moonvit": MoonVit,
    "siglip": Siglip,
}


class ModelRunner:
    """A worker's first shard encodes images and samples. The others only `compute`.

    It loads the weights, and runs steps once `reserve` has given it a pool.
    """

    memory: Memory
    _forward: Forward

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels,
        *,
        groups: ParallelGroups | None = None,
        source: Source | None = None,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self._spec, self.kernels, self._device = spec, kernels, kernels.device
        self._groups = groups = groups or ParallelGroups()
        shape, dtype = spec.architecture, getattr(torch, spec.dtype)
        source = source or (
            RandomWeights(kernels.device) if spec.random_weights else Checkpoint(Path(spec.folder))
        )
        builder = LayerBuilder(
            shape, Weights(source, dtype, kernels.device), kernels, groups, spec.int8
        )
        self.images: ImageRows | None = None
        if shape.vision and groups.shards.leads:
            # Kernels take one call at a time, and the tower runs beside the steps.
            tower = _TOWERS[shape.vision.kind](
                replace(builder, kernels=kernels.twin()), shape.vision
            )
            self.images = ImageRows(tower, shape.hidden_size, kernels.device)
        self._model = Decoder(builder, on_progress)
        if groups.rank == 0 and isinstance(source, Checkpoint):
            source.check_all_used(shape)
        self.weight_checksums = source.weight_checksums
        # Tells the worker's other shards to `compute` the same.
        self.announce: Callable[[Batch, list[int]], None] = lambda batch, rows: None

    def reserve(self, kv_blocks: int, step_tokens: int) -> None:
        """On GPUs, the ranks of a replica must be connected, and call it together."""
        self.attach_pool(kv_blocks)
        if self._groups.is_alone or self.kernels.is_deferred:
            self._forward = self.kernels.compile(self._forward, step_tokens)

    def attach_pool(self, kv_blocks: int) -> None:
        """Steps then run kernel by kernel, with nothing compiled."""
        kv = self._spec.kv.shard(self._groups.layout)
        if self._device.type == "cuda":
            from kvtransfer.memory.gpu import DeviceMemory  # which needs CuPy

            self.memory = DeviceMemory(kv, kv_blocks + 1)
        else:
            self.memory = PoolMemory(kv, kv_blocks + 1)
        pool = torch.from_dlpack(self.memory.blocks).view(getattr(torch, kv.dtype))
        self._forward = partial(self._model.forward, pool=pool.view(-1, *kv.block_shape))

    def rehearse(self, step_tokens: int, streams: int) -> None:
        """Runs made-up steps of all sizes, so that every kernel they need is compiled."""
        self.attach_pool(0)
        for rows in (step_tokens, *(1 << power for power in range((step_tokens - 1).bit_length()))):
            pick = SampleRequest(Sampling(logprobs=1), 0, rows, rows, None)
            picks = [pick] * min(rows, streams)
            logits = self.compute(self._batch([_made_up(rows)]), list(range(len(picks))))
            assert logits is not None
            PendingSample(self.kernels, logits, picks).results()

    def fingerprint(self, weights: int) -> bytes:
        """`weights` is the sum of all ranks' weight checksums."""
        return kv_fingerprint(self._spec, weights, self.kernels.kv_format)

    def run(self, spans: list[Span]) -> list[Sampled]:
        drawing = self.draw(spans, self.start(spans))
        DeviceEvent(self._device).wait()
        return answers(spans, drawing.results() if drawing else [])

    def start(self, spans: list[Span], awaited: Tensor | None = None) -> Tensor | None:
        """Gives logits for the spans' picks. `awaited` has a token for each that awaits one."""
        batch = self._batch(spans)
        ends = zip(spans, batch.starts[1:], strict=True)
        rows = [row for span, end in ends for row in range(end - len(span.picks), end)]
        self.announce(batch, rows)
        return self.compute(batch, rows, awaited)

    def draw(self, spans: list[Span], logits: Tensor | None) -> PendingSample | None:
        return None if logits is None else PendingSample(self.kernels, logits, picks_of(spans))

    def compute(
        self, batch: Batch, rows: list[int], awaited: Tensor | None = None
    ) -> Tensor | None:
        """Fills the pool, and gives the logits that follow `rows`, if there are any."""
        if AWAITED in batch.tokens:
            batch = self._with_awaited(batch, awaited)
        if self.kernels.is_deferred and self._groups.peers.size > 1:
            batch = replace(batch, agreed=Extent(*self._groups.peers.most(batch.extent)))
        hidden = self._forward(batch)
        if not rows:
            return None
        if len(rows) < len(hidden):
            hidden = hidden[upload(torch.tensor(rows), self._device)]
        return self._model.logits(hidden)

    def logits(self, span: Span) -> Tensor | None:
        """The logits that follow each token of `span`."""
        batch, rows = self._batch([span]), list(range(len(span.tokens)))
        self.announce(batch, rows)
        return self.compute(batch, rows)

    def time_step(self, tokens: int) -> float:
        """Runs a made-up step that writes only to the padding block, and returns its seconds."""
        start = time.perf_counter()
        self.run([_made_up(tokens)])
        return time.perf_counter() - start

    def _with_awaited(self, batch: Batch, tokens: Tensor | None) -> Batch:
        """Only the first shard has drawn the tokens, so a sum gives them to the others."""
        rows = torch.from_numpy(np.flatnonzero(np.array(batch.tokens) == AWAITED))
        if tokens is None:
            tokens = torch.zeros(len(rows), dtype=torch.int32, device=self._device)
        tokens = self._groups.shards.all_reduce(tokens)
        if self.kernels.is_deferred:
            return replace(batch, carried=(upload(rows, self._device), tokens))
        known = torch.tensor(batch.tokens, dtype=torch.int32).index_copy_(0, rows, tokens)
        return replace(batch, tokens=array("i", known.tolist()))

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


def picks_of(spans: list[Span]) -> list[SampleRequest]:
    return [pick for span in spans for pick in span.picks]


def _made_up(tokens: int) -> Span:
    pick = SampleRequest(Sampling(), 0, tokens, tokens, None)
    return Span(array("i", [0] * tokens), 0, array("i", [0] * blocks_for(tokens)), pick)
