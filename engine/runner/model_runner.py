"""Runs the scheduler's spans through a rank's part of the model. All tensors live behind `step`."""

import math
import time
from array import array
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from baton.blocks import blocks_for
from baton.fingerprint import kv_fingerprint
from baton.messages import Image, Sampling
from baton.specs import DraftSpec, ModelSpec
from engine.distributed.groups import ParallelGroups
from engine.kernels.batch import Batch
from engine.kernels.device import DeviceEvent
from engine.kernels.interface import Kernels
from engine.kernels.interface.base import Forward
from engine.models.builder import LayerBuilder
from engine.models.decoder import Decoder
from engine.models.drafts.load import load_draft
from engine.models.loader.checkpoint import Checkpoint
from engine.models.loader.random_weights import RandomWeights
from engine.models.loader.weights import Source, Weights
from engine.models.vision.moonvit import MoonVit
from engine.models.vision.siglip import Siglip
from engine.runner.batches import batch_of, complete_batch, select_rows
from engine.runner.drafting import DraftRunner
from engine.runner.images import ImageEncoder
from engine.runner.pool import Pools, allocate_pools
from engine.runner.sampler import PendingSample, wait_for_masks
from engine.runner.scoring import SCORED_ROWS, PendingScores
from engine.scheduler.plan import DraftRequest, Sampled, SampleRequest, Scoring, Span, StepOutput
from engine.scheduler.speculation import verify_drafts
from kvtransfer.memory.pool import Memory

_PROFILED_TURN = 1024
_TIMED_GUESSES = 4
_EAGER_TOKENS = 768  # a larger step gains nothing from being compiled
_TOWERS: dict[str, Callable[..., Callable[[Image], Tensor]]] = {
    "moonvit": MoonVit,
    "siglip": Siglip,
}


class _InFlight(NamedTuple):
    spans: list[Span]
    sample: PendingSample | None
    scores: PendingScores
    start: DeviceEvent
    end: DeviceEvent
    launch_seconds: float

    def results(self) -> list[Sampled]:
        sampled = self.sample.results() if self.sample else []
        return self.scores.add_to(verify_drafts(self.spans, sampled))


class ModelRunner:
    """A worker's first shard encodes images and samples. The others only `compute`.

    The constructor loads the weights. Steps can run once `reserve` has allocated the KV pool.
    """

    pools: Pools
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
        self.spec, self.kernels, self._device = spec, kernels, kernels.device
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
        self.weight_checksums = source.weight_checksums
        self.draft = self._load_draft(spec.draft, builder) if spec.draft else None
        if isinstance(source, Checkpoint):
            if groups.rank == 0:
                source.check_all_used(shape)
            source.log_speed(groups.rank)
        # Sends each batch to the worker's other shards, which `compute` it too.
        self.broadcast: Callable[[Batch, list[int]], None] = lambda batch, rows: None

    @property
    def memory(self) -> Memory:
        return self.pools.memory

    def reserve(
        self, kv_blocks: int, step_tokens: int, max_running: int | None = None, state_slots: int = 0
    ) -> None:
        """On GPUs, the ranks of a replica must be connected, and call this together."""
        self.attach_pool(kv_blocks, state_slots)
        if not (self._groups.is_single_rank or self.kernels.is_async):
            return
        if self._generates:
            self._forward = self.kernels.compile(self._forward, step_tokens)
        else:
            self._write_kv = self.kernels.compile(self._write_kv, step_tokens)
        if self.draft:
            self.draft.compile(step_tokens, max_running or step_tokens, generates=self._generates)

    def attach_pool(self, kv_blocks: int, state_slots: int = 0) -> None:
        """Allocates the KV pool. Steps then run eagerly, with nothing compiled."""
        layout = self._groups.layout
        self.pools = allocate_pools(self.spec, layout, kv_blocks, state_slots, self._device)
        forward = self.draft.model.run_target if self.draft else self._model.forward
        self._forward = partial(forward, cache=self.pools.target)
        self._write_kv = partial(self._forward, kv_only=True)
        if self.draft:
            self.draft.attach_pool(self.pools.draft)

    def profile_run(self, step_tokens: int, max_running: int) -> None:
        """Runs dummy steps of all sizes, so that every kernel they need is compiled."""
        self.attach_pool(0)
        for size in (step_tokens, *(1 << power for power in range((step_tokens - 1).bit_length()))):
            sample = SampleRequest(Sampling(logprobs=1), 0, size, size, None)
            samples = [sample] * min(size, max_running)
            span = _dummy_span(size)
            span.scoring = Scoring(0, span.tokens[: 2 * SCORED_ROWS], 1)  # two slices overlap
            rows, scores = list(range(len(samples))), PendingScores([span])
            logits = self.compute(batch_of([span]), rows, scores=scores)
            assert logits is not None
            PendingSample(self.kernels, logits, samples).results()
            if self.draft:
                self.draft.follow([replace(_dummy_span(size), sample=None)], None)
            if self.draft and self._generates:
                self.time_draft_pass(len(samples))
        # On a long context, attention is split and needs its workspace.
        size = min(step_tokens, _PROFILED_TURN, self.spec.max_context)
        self.run([_dummy_span(size, self.spec.max_context - size)])

    def fingerprint(self, weights: int) -> bytes:
        """`weights` is the sum of all ranks' weight checksums."""
        return kv_fingerprint(self.spec, weights, self.kernels.kv_format)

    def step(self, spans: list[Span] | None, *, overlaps: bool) -> StepOutput | None:
        """Runs a step, unless `spans` is None. With overlap, returns the previous step's output."""
        if overlaps:
            return self._step_overlapped(spans)
        if spans is None:
            return None
        start = time.perf_counter()
        return StepOutput(spans, self.run(spans), time.perf_counter() - start)

    def run(self, spans: list[Span]) -> list[Sampled]:
        guesses = self.draft.guess(spans, self.mask_seconds) if self.draft else None
        if guesses:
            guesses.finish()
        scores = PendingScores(spans)
        sample = self.sample(spans, self.start(spans, scores=scores))
        results = scores.add_to(verify_drafts(spans, sample.results() if sample else []))
        if self.draft:
            self.draft.follow(spans, sample, results)
        DeviceEvent(self._device).wait()
        return results

    def start(
        self,
        spans: list[Span],
        pending_tokens: Tensor | None = None,
        scores: PendingScores | None = None,
    ) -> Tensor | None:
        """Launches the forward pass. `pending_tokens` has a token for each `PENDING_TOKEN`."""
        batch = batch_of(spans)
        ends = zip(spans, batch.starts[1:], strict=True)
        rows = [row for span, end in ends for row in range(end - span.num_samples, end)]
        self.broadcast(batch, rows)
        return self.compute(batch, rows, pending_tokens, scores)

    def sample(self, spans: list[Span], logits: Tensor | None) -> PendingSample | None:
        if logits is None:
            return None
        wait_for_masks(samples := samples_of(spans), self._device, self.mask_seconds)
        return PendingSample(self.kernels, logits, samples)

    def compute(
        self,
        batch: Batch,
        rows: list[int],
        pending_tokens: Tensor | None = None,
        scores: PendingScores | None = None,
    ) -> Tensor | None:
        """Writes the batch's KV, and returns the logits after the tokens at `rows`, if any.

        Every shard has a part in the logits of `batch.scored`, and the first has their `scores`.
        """
        batch = complete_batch(batch, pending_tokens, self.kernels, self._groups)
        is_kv_only = not (rows or batch.scored) and self._skips_last_layer(batch)
        self.pools.copy_states(batch.restores)
        hidden = (self._write_kv if is_kv_only else self._forward)(batch)
        if batch.saves:
            self.pools.copy_states(batch.saves)
            # A barrier. The first shard publishes the checkpoints when its own step ends.
            self._groups.shards.all_reduce(hidden.new_zeros(1, hidden.shape[1]))
        if self.draft:
            width = self._model.arch.hidden_size
            hidden, self.draft.target_states = hidden[:, :width], hidden[:, width:]
        for first in range(0, len(batch.scored), SCORED_ROWS):
            scored = batch.scored[first : first + SCORED_ROWS].tolist()
            logits = self._model.logits(select_rows(hidden, scored))
            if scores:
                scores.take(logits)
        if not rows:
            return None
        hidden = select_rows(hidden, rows) if len(rows) < len(hidden) else hidden.contiguous()
        return self._model.logits(hidden)

    def logits(self, span: Span) -> Tensor | None:
        """The logits that follow each token of `span`."""
        batch, rows = batch_of([span]), list(range(len(span.tokens)))
        self.broadcast(batch, rows)
        return self.compute(batch, rows)

    def time_step(self, tokens: int) -> float:
        """Runs a dummy step that writes only to the padding block, and returns its seconds."""
        start = time.perf_counter()
        span = _dummy_span(tokens)
        self.run([span if self._generates else replace(span, sample=None)])
        return time.perf_counter() - start

    def time_draft_pass(self, streams: int = 1) -> float:
        """Like `time_step`, for a pass in which the draft model guesses a token for each stream."""
        assert self.draft
        self.run([replace(_dummy_span(1), sequence=n, may_draft=True) for n in range(streams)])
        spans = [replace(_dummy_span(1, 1, _TIMED_GUESSES), sequence=n) for n in range(streams)]
        for span in spans:
            span.draft = DraftRequest("model", _TIMED_GUESSES)
        start = time.perf_counter()
        if guesses := self.draft.guess(spans, 0):
            guesses.finish()
        return (time.perf_counter() - start) / _TIMED_GUESSES

    def _load_draft(self, spec: DraftSpec, target: LayerBuilder) -> DraftRunner:
        weights = target.weights
        has_own_files = spec.architecture.kind != "mtp" and not self.spec.random_weights
        if has_own_files:
            weights = replace(weights, source=Checkpoint(Path(spec.folder)))
        model = load_draft(spec, replace(target, weights=weights, int8=spec.int8), self._model)
        if has_own_files:  # its tensors may be named as the target's are, so they get other keys
            own = weights.source.weight_checksums.items()
            self.weight_checksums = self.weight_checksums | {key ^ 1: value for key, value in own}
        return DraftRunner(model, self.kernels, self._groups)

    def _skips_last_layer(self, batch: Batch) -> bool:
        """For a step that samples nothing. A peer that samples needs this rank's last experts."""
        if not self._generates:
            return True
        return self._groups.peers.size == 1 and batch.num_tokens > _EAGER_TOKENS

    def _step_overlapped(self, spans: list[Span] | None) -> StepOutput | None:
        """Launches a step before reading the previous step's tokens, so the GPU never idles.

        A decode's input goes from the sampler to the embedding on the device. Grammar masks and
        penalties need that token on the host, so they are prepared while the forward pass runs.

        With drafts, a span's position depends on what was accepted, so the launch waits for those
        tokens. The plan is ready by then, and the GPU is still busy with the draft model's KV.
        """
        last, self._in_flight = self._in_flight, None
        waiting = [span for span in spans or () if span.awaited]
        results, pending_tokens, guesses, logits = None, None, None, None
        if last and waiting and any(span.draft for span in (*last.spans, *(spans or ()))):
            _resolve(waiting, last.spans, results := last.results())
        elif last and last.sample and waiting:
            row_of = {id(span): row for row, span in enumerate(s for s in last.spans if s.sample)}
            rows = [row_of[id(span.awaited)] for span in waiting]
            pending_tokens = select_rows(last.sample.tokens, rows)

        start, scores = DeviceEvent(self._device), PendingScores(spans or [])
        if spans is not None and self.draft:
            guesses = self.draft.guess(spans, self.mask_seconds)
        began = time.thread_time()  # which leaves out the wait for peers
        if spans is not None:
            logits = self.start(spans, guesses.sample.tokens if guesses else pending_tokens, scores)
        launch_seconds = (time.thread_time() - began) * self.kernels.is_async

        output = None
        if last:
            if results is None:
                _resolve(waiting, last.spans, results := last.results())
            last.end.wait()
            seconds = last.end.seconds_since(last.start)
            output = StepOutput(last.spans, results, seconds, last.launch_seconds)
        if guesses:
            guesses.finish()
        sample = self.sample(spans or [], logits)
        if spans is not None and self.draft:
            self.draft.follow(spans, sample)
        if spans:
            self._in_flight = _InFlight(
                spans, sample, scores, start, DeviceEvent(self._device), launch_seconds
            )
        return output


def _resolve(waiting: list[Span], spans: list[Span], results: list[Sampled]) -> None:
    result_of = dict(zip(map(id, spans), results, strict=True))
    for span in waiting:
        span.resolve(result_of[id(span.awaited)].tokens)


def samples_of(spans: list[Span]) -> list[SampleRequest]:
    return [sample for span in spans for sample in span.samples]


def _dummy_span(tokens: int, start: int = 0, spare: int = 1) -> Span:
    """`spare` slots follow it, for the draft model."""
    end = start + tokens
    sample = SampleRequest(Sampling(), 0, end, end, None)
    return Span(array("i", [0] * tokens), start, array("i", [0] * blocks_for(end + spare)), sample)
