"""Runs the draft model: keeps its KV in step with the target's, and guesses draft tokens.

The draft's slot i holds token i, with the target's state at i - 1. So after each step the draft
follows the target one token further, through the token that was just sampled, and its output there
gives the next step's first guess. A guess is sampled exactly as the target will sample its place.
"""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from engine.distributed.groups import ParallelGroups
from engine.kernels.batch import Batch
from engine.kernels.interface import Kernels
from engine.kernels.interface.base import Forward
from engine.models.drafts.base import DraftModel
from engine.models.layers.base import Cache
from engine.runner.batches import complete_batch, select_rows
from engine.runner.sampler import PendingSample, wait_for_masks
from engine.scheduler.plan import PENDING_TOKEN, Sampled, Span

# `write_kv` and `follow` take their states from the target's last step, and only the second has an
# output. `extend` takes them from the last output, and returns logits. `head` only does the latter.
DraftPass = Literal["write_kv", "follow", "head", "extend"]

_PADDING_ROWS = 32  # the most by which a CUDA graph pads a batch


@dataclass
class _Input:
    """What one pass takes, as it is collected."""

    sequences: list[tuple["array[int]", int, "array[int]"]] = field(default_factory=list)
    unwritten: list[int] = field(default_factory=list)  # one for each sequence
    state_rows: list[int] = field(default_factory=list)  # one for each token
    sample_rows: list[int] = field(default_factory=list)  # one for each pending token

    def add(
        self,
        span: Span,
        start: int,
        known: Sequence[int],
        state_rows: Sequence[int],
        sample_rows: Sequence[int] = (),
    ) -> None:
        """Adds the `known` tokens from position `start` on, and then the pending ones."""
        if state_rows:
            tokens = array("i", known) + array("i", [PENDING_TOKEN] * len(sample_rows))
            self.sequences.append((tokens, start, span.block_table))
            self.unwritten.append(span.unwritten(start, len(tokens)))
            self.state_rows += state_rows
            self.sample_rows += sample_rows


@dataclass
class Guesses:
    """One pass's guesses. On a GPU, they are read only once the next pass has been launched."""

    spans: list[Span]
    sample: PendingSample

    def finish(self) -> None:
        for span, result in zip(self.spans, self.sample.results(), strict=True):
            span.add_draft(result.tokens[0])


class DraftRunner:
    """A worker's first shard decides on the passes. The others only `compute`."""

    target_states: Tensor  # [tokens, state_width], of the target's last step
    _outputs: Tensor
    _states: Tensor  # the static input of both compiled passes
    _forward: Forward
    _write_kv: Forward

    def __init__(self, model: DraftModel, kernels: Kernels, groups: ParallelGroups) -> None:
        self.model, self._kernels, self._groups = model, kernels, groups
        self._output_rows: dict[tuple[int, int], int] = {}  # by sequence and position
        self.broadcast: Callable[[Batch, list[int], DraftPass], None] = lambda *step: None

    def attach_pool(self, cache: Cache) -> None:
        self._cache = cache
        self._allocate_states(0)

    def compile(self, step_tokens: int, max_running: int, *, generates: bool) -> None:
        """A sequence's first span may have one more token in the draft than in the target."""
        self._allocate_states(step_tokens + max_running)
        self._write_kv = self._kernels.compile(self._write_kv, step_tokens + max_running)
        if generates:
            self._forward = self._kernels.compile(self._forward, max_running)

    def guess(self, spans: list[Span], mask_seconds: float) -> Guesses | None:
        """Adds the draft tokens that the spans want, but for the last pass's, which it returns."""
        live, output_rows = self._resume(spans)
        logits = self._launch("head", Batch.of([]), output_rows) if live else None
        while True:
            guesses, following = None, _Input()
            if logits is not None and (kept := self._with_masks(live, mask_seconds)):
                logits = select_rows(logits, kept) if len(kept) < len(live) else logits
                live, output_rows = [live[n] for n in kept], [output_rows[n] for n in kept]
                samples = [span.samples[-1] for span in live]
                guesses = Guesses(
                    live, PendingSample(self._kernels, logits, samples, is_draft=True)
                )
            for index, span in enumerate(live):
                if len(span.tokens) < span.num_drafts:
                    following.add(
                        span, span.start + len(span.tokens), (), [output_rows[index]], [index]
                    )
            if not self._is_due("extend", following):
                return guesses
            # A guess's mask is made while the next pass runs, which on a CPU blocks this thread.
            if guesses and not self._kernels.is_async:
                guesses.finish()
            logits = self._run("extend", following, guesses.sample if guesses else None)
            if guesses and self._kernels.is_async:
                guesses.finish()
            live = [live[index] for index in following.sample_rows]
            output_rows = [*range(len(live))]

    def follow(
        self, spans: list[Span], sample: PendingSample | None, results: list[Sampled] | None = None
    ) -> None:
        """Writes the draft's KV for a step. Without `results`, for rejected tokens too."""
        kv_only, with_output, first_token, first_sample = _Input(), _Input(), 0, 0
        self._output_rows = {}
        for index, span in enumerate(spans):
            known, start, known_states = _known_rows(span, first_token)
            count = len(results[index].tokens) if results else len(span.samples)
            first_state = first_token + len(span.tokens) - len(span.samples)
            states = range(first_state, first_state + count)
            samples = range(first_sample, first_sample + count)
            if span.may_draft:
                kv_only.add(span, start, known, known_states)
                start, row = start + len(known), len(with_output.state_rows)
                self._output_rows |= {(span.sequence, start + n): row + n for n in range(count)}
                with_output.add(span, start, (), states, samples)
            else:
                kv_only.add(span, start, known, [*known_states, *states], samples)
            first_token += len(span.tokens)
            first_sample += len(span.samples)
        if self._is_due("write_kv", kv_only):
            self._run("write_kv", kv_only, sample)
        if self._is_due("follow", with_output):
            self._run("follow", with_output, sample)

    def compute(
        self, batch: Batch, rows: list[int], kind: DraftPass, pending_tokens: Tensor | None = None
    ) -> Tensor | None:
        """`rows` index the states that the pass takes. Returns logits, if that kind has any."""
        if kind == "head":
            return self.model.logits(select_rows(self._outputs, rows))
        has_experts = self._reaches_experts(kind)
        batch = complete_batch(
            batch, pending_tokens, self._kernels, self._groups, has_experts=has_experts
        )
        if batch.shape.num_tokens + _PADDING_ROWS > len(self._states):
            self._allocate_states(batch.shape.num_tokens)
        if rows and self.model.state_width:
            source = self._outputs if kind == "extend" else self.target_states
            self._states[: len(rows)] = select_rows(source, rows)
        if kind == "write_kv":
            self._write_kv(batch)
            return None
        self._outputs = self._forward(batch)
        return self.model.logits(self._outputs) if kind == "extend" and rows else None

    def _resume(self, spans: list[Span]) -> tuple[list[Span], list[int]]:
        """Returns the spans that draft, and their rows in the last output.

        A sequence that was not in the last step has none, and gets its next drafts a step later.
        """
        live, rows = [], []
        for span in spans:
            if span.draft and span.draft.source == "model" and span.draft.count:
                if (row := self._output_rows.get((span.sequence, span.start))) is None:
                    span.draft.count = 0
                else:
                    live.append(span)
                    rows.append(row)
        return live, rows

    def _with_masks(self, spans: list[Span], seconds: float) -> list[int]:
        """Returns the indices of those that can guess. A late mask ends a span's draft."""
        wait_for_masks([span.samples[-1] for span in spans], self._kernels.device, seconds)
        kept = []
        for index, span in enumerate(spans):
            if span.samples[-1].has_mask:
                kept.append(index)
            elif span.draft:
                span.draft.count = len(span.draft_samples)
        return kept

    def _reaches_experts(self, kind: DraftPass) -> bool:
        return self.model.has_experts and (kind != "write_kv" or self.model.arch.layers > 1)

    def _is_due(self, kind: DraftPass, given: _Input) -> bool:
        """Workers that share the draft's experts must all run a pass if any has tokens for it."""
        count, peers = len(given.state_rows), self._groups.peers
        if peers.size > 1 and self._reaches_experts(kind):
            (count,) = peers.all_reduce_max([count])
        return count > 0

    def _run(self, kind: DraftPass, given: _Input, sample: PendingSample | None) -> Tensor | None:
        rows = given.sample_rows
        tokens = select_rows(sample.tokens, rows) if sample and rows else None
        batch = Batch.of(given.sequences)
        batch.unwritten[:] = array("i", given.unwritten)
        return self._launch(kind, batch, given.state_rows, tokens)

    def _launch(
        self, kind: DraftPass, batch: Batch, rows: list[int], pending_tokens: Tensor | None = None
    ) -> Tensor | None:
        self.broadcast(batch, rows, kind)
        return self.compute(batch, rows, kind, pending_tokens)

    def _allocate_states(self, rows: int) -> None:
        """The passes are then eager, until they are compiled."""
        kernels, size = self._kernels, (rows + _PADDING_ROWS, self.model.state_width)
        self._states = torch.zeros(size, dtype=kernels.dtype, device=kernels.device)
        self._forward = partial(self.model.forward, cache=self._cache, states=self._states)
        self._write_kv = partial(self._forward, kv_only=True)


def _known_rows(span: Span, origin: int) -> tuple["array[int]", int, list[int]]:
    """The draft's tokens that need no sample, the position of the first, and their states' rows."""
    tokens = span.tokens[1 : len(span.tokens) - len(span.draft_samples)]
    if span.next_token is not None:
        tokens.append(span.next_token)
    states = [*range(origin, origin + len(tokens))]
    if span.num_cached or not span.is_first:
        return tokens, span.start + 1, states
    # No step has run ahead to this slot. It takes no state, or else it is slot 0, which is hidden.
    return span.tokens[:1] + tokens, span.start, [origin, *states]
