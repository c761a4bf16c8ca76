"""Runs the scheduler's spans through a rank's part of the model. All tensors live behind `step`."""

import math
import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from baton.fingerprint import kv_fingerprint
from baton.messages import Image, Sampling
from baton.specs import ModelSpec, blocks_for
from engine.distributed.groups import ParallelGroups
from engine.kernels.batch import Batch, BatchShape
from engine.kernels.device import DeviceEvent, upload
from engine.kernels.interface import Forward, Kernels
from engine.models.builder import LayerBuilder
from engine.models.decoder import Decoder
from engine.models.loader.checkpoint import Checkpoint
from engine.models.loader.random_weights import RandomWeights
from engine.models.loader.weights import Source, Weights
from engine.models.vision.moonvit import MoonVit
from engine.models.vision.siglip import Siglip
from engine.runner.images import ImageEncoder
from engine.runner.pool import allocate_pool
from engine.runner.sampler import PendingSample, wait_for_masks
from engine.scheduler.plan import PENDING_TOKEN, Sampled, SampleRequest, Span, StepOutput
from engine.scheduler.speculation import verify_drafts
from kvtransfer.memory.pool import Memory

_PROFILED_TURN = 1024
_EAGER_TOKENS = 768  # a larger step gains nothing from being compiled
_TOWERS: dict[str, Callable[..., Callable[[Image], Tensor]]] = {
    "moonvit": MoonVit,
    "siglip": Siglip,
}


class _InFlight(NamedTuple):
    spans: list[Span]
    sample: PendingSample | None
    start: DeviceEvent
    end: DeviceEvent


class ModelRunner:
    """A worker's first shard encodes images and samples. The others only `compute`.

    The constructor loads the weights. Steps can run once `reserve` has allocated the KV pool.
    """

    memory: Memory
    _forward: Forward
    _write_kv: Forward  # for steps that sample nothing
    _in_flight: _InFlight | None = None
    mask_seconds = math.inf  # how long a step may wait for grammars' masks

    def __init__(
        self,
        spec: ModelSpec,
        kernels: Kernels,
        *,
        groups: ParallelGroups | None = None,
        source: Source | None = None,
        generates: bool = True,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> None:
        self._spec, self.kernels, self._device = spec, kernels, kernels.device
        self._generates = generates
        self._groups = groups = groups or ParallelGroups()
        shape, dtype = spec.architecture, getattr(torch, spec.dtype)
        source = source or (
            RandomWeights(kernels.device) if spec.random_weights else Checkpoint(Path(spec.folder))
        )
        weights = Weights(source, dtype, kernels.device)
        builder = LayerBuilder(shape, weights, kernels, groups, spec.int8, spec.fp8_kv)
        self.images: ImageEncoder | None = None
        if shape.vision and groups.shards.is_leader:
            # Kernels take one call at a time, and the tower runs beside the steps.
            tower_builder = replace(builder, kernels=kernels.clone())
            make_tower = partial(_TOWERS[shape.vision.kind], tower_builder, shape.vision)
            self.images = ImageEncoder(make_tower, shape.hidden_size, kernels.device)
        self._model = Decoder(builder, on_progress)
        if isinstance(source, Checkpoint):
            if groups.rank == 0:
                source.check_all_used(shape)
            source.log_speed(groups.rank)
        self.weight_checksums = source.weight_checksums
        # Sends each batch to the worker's other shards, which `compute` it too.
        self.broadcast: Callable[[Batch, list[int]], None] = lambda batch, rows: None

    def reserve(self, kv_blocks: int, step_tokens: int) -> None:
        """On GPUs, the ranks of a replica must be connected, and call this together."""
        self.attach_pool(kv_blocks)
        if not (self._groups.is_single_rank or self.kernels.is_async):
            return
        if self._generates:
            self._forward = self.kernels.compile(self._forward, step_tokens)
        else:
            self._write_kv = self.kernels.compile(self._write_kv, step_tokens)

    def attach_pool(self, kv_blocks: int) -> None:
        """Allocates the KV pool. Steps then run eagerly, with nothing compiled."""
        self.memory, pools = allocate_pool(self._spec, self._groups.layout, kv_blocks, self._device)
        self._forward = partial(self._model.forward, pool=pools[0])
        self._write_kv = partial(self._forward, kv_only=True)

    def profile_run(self, step_tokens: int, max_running: int) -> None:
        """Runs dummy steps of all sizes, so that every kernel they need is compiled."""
        self.attach_pool(0)
        for size in (step_tokens, *(1 << power for power in range((step_tokens - 1).bit_length()))):
            sample = SampleRequest(Sampling(logprobs=1), 0, size, size, None)
            samples = [sample] * min(size, max_running)
            logits = self.compute(self._batch([_dummy_span(size)]), list(range(len(samples))))
            assert logits is not None
            PendingSample(self.kernels, logits, samples).results()
        # On a long context, attention is split and needs its workspace.
        size = min(step_tokens, _PROFILED_TURN, self._spec.max_context)
        self.run([_dummy_span(size, self._spec.max_context - size)])

    def fingerprint(self, weights: int) -> bytes:
        """`weights` is the sum of all ranks' weight checksums."""
        return kv_fingerprint(self._spec, weights, self.kernels.kv_format)

    def step(self, spans: list[Span] | None, *, overlaps: bool) -> StepOutput | None:
        """Runs a step, unless `spans` is None. With overlap, returns the previous step's output."""
        if overlaps:
            return self._step_overlapped(spans)
        if spans is None:
            return None
        start = time.perf_counter()
        return StepOutput(spans, self.run(spans), time.perf_counter() - start)

    def run(self, spans: list[Span]) -> list[Sampled]:
        pending = self.sample(spans, self.start(spans))
        DeviceEvent(self._device).wait()
        return verify_drafts(spans, pending.results() if pending else [])

    def start(self, spans: list[Span], pending_tokens: Tensor | None = None) -> Tensor | None:
        """Launches the forward pass. `pending_tokens` has a token for each `PENDING_TOKEN`."""
        batch = self._batch(spans)
        ends = zip(spans, batch.starts[1:], strict=True)
        rows = [row for span, end in ends for row in range(end - len(span.samples), end)]
        self.broadcast(batch, rows)
        return self.compute(batch, rows, pending_tokens)

    def sample(self, spans: list[Span], logits: Tensor | None) -> PendingSample | None:
        if logits is None:
            return None
        wait_for_masks(samples := samples_of(spans), self._device, self.mask_seconds)
        return PendingSample(self.kernels, logits, samples)

    def compute(
        self, batch: Batch, rows: list[int], pending_tokens: Tensor | None = None
    ) -> Tensor | None:
        """Writes the batch's KV, and returns the logits after the tokens at `rows`, if any."""
        if PENDING_TOKEN in batch.tokens:
            batch = self._fill_pending(batch, pending_tokens)
        if self.kernels.is_async and self._groups.peers.size > 1:
            largest = self._groups.peers.all_reduce_max(batch.shape)
            batch = replace(batch, common_shape=BatchShape(*largest))
        if not rows:
            (self._write_kv if self._skips_last_layer(batch) else self._forward)(batch)
            return None
        hidden = self._forward(batch)
        if len(rows) < len(hidden):
            hidden = hidden[upload(torch.tensor(rows), self._device)]
        return self._model.logits(hidden)

    def logits(self, span: Span) -> Tensor | None:
        """The logits that follow each token of `span`."""
        batch, rows = self._batch([span]), list(range(len(span.tokens)))
        self.broadcast(batch, rows)
        return self.compute(batch, rows)

    def time_step(self, tokens: int) -> float:
        """Runs a dummy step that writes only to the padding block, and returns its seconds."""
        start = time.perf_counter()
        span = _dummy_span(tokens)
        self.run([span if self._generates else replace(span, sample=None)])
        return time.perf_counter() - start

    def _skips_last_layer(self, batch: Batch) -> bool:
        """For a step that samples nothing. A peer that samples needs this rank's last experts."""
        if not self._generates:
            return True
        return self._groups.peers.size == 1 and batch.num_tokens > _EAGER_TOKENS

    def _step_overlapped(self, spans: list[Span] | None) -> StepOutput | None:
        """Launches a step before reading the previous step's tokens, so the GPU never idles.

        A decode's input goes from the sampler to the embedding on the device. Grammar masks and
        penalties need that token on the host, so they are prepared while the forward pass runs.
        """
        last, self._in_flight = self._in_flight, None
        row_of = {id(s): row for row, s in enumerate(samples_of(last.spans))} if last else {}
        waiting = [(span, row_of[id(span.awaited)]) for span in spans or () if span.awaited]
        start, logits, pending_tokens = DeviceEvent(self._device), None, None
        if waiting:
            assert last and last.sample
            rows = upload(torch.tensor([row for _, row in waiting]), self._device)
            pending_tokens = last.sample.tokens[rows]
        if spans is not None:
            logits = self.start(spans, pending_tokens)

        output, sampled = None, []
        if last:
            last.end.wait()
            sampled = last.sample.results() if last.sample else []
            seconds = last.end.seconds_since(last.start)
            output = StepOutput(last.spans, verify_drafts(last.spans, sampled), seconds)
        for span, row in waiting:
            if span.sample and sampled[row].tokens:  # otherwise the scheduler voids this span
                span.sample.append(sampled[row].tokens[0])
        if spans:
            sample = self.sample(spans, logits)
            self._in_flight = _InFlight(spans, sample, start, DeviceEvent(self._device))
        return output

    def _fill_pending(self, batch: Batch, tokens: Tensor | None) -> Batch:
        """Only the first shard has sampled the tokens. An all-reduce gives them to the others."""
        rows = torch.from_numpy(np.flatnonzero(np.array(batch.tokens) == PENDING_TOKEN))
        if tokens is None:
            tokens = torch.zeros(len(rows), dtype=torch.int32, device=self._device)
        tokens = self._groups.shards.all_reduce(tokens)
        if self.kernels.is_async:
            return replace(batch, pending_tokens=(upload(rows, self._device), tokens))
        known = torch.tensor(batch.tokens, dtype=torch.int32).index_copy_(0, rows, tokens)
        return replace(batch, tokens=array("i", known.tolist()))

    def _batch(self, spans: list[Span]) -> Batch:
        """Replaces each image placeholder with the complement of its index in `features`."""
        batch = Batch.of((span.tokens, span.start, span.block_table) for span in spans)
        batch.unwritten[:] = array("i", (span.is_cached for span in spans))
        features, count = [], 0
        for span, origin in zip(spans, batch.starts, strict=False):
            for slot in span.images:
                image, skipped = slot.image, slot.image.start + slot.first
                first = max(image.start, span.start)
                end = min(image.start + image.length, span.start + len(span.tokens))
                features.append(slot.embeddings[first - skipped : end - skipped])
                for row in range(origin + first - span.start, origin + end - span.start):
                    batch.tokens[row], count = ~count, count + 1
        return replace(batch, features=torch.cat(features)) if features else batch


def samples_of(spans: list[Span]) -> list[SampleRequest]:
    return [sample for span in spans for sample in span.samples]


def _dummy_span(tokens: int, start: int = 0) -> Span:
    end = start + tokens
    sample = SampleRequest(Sampling(), 0, end, end, None)
    return Span(array("i", [0] * tokens), start, array("i", [0] * blocks_for(end)), sample)
