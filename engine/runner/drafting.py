"""Runs the draft model: keeps its KV in step with the target's, and guesses draft tokens.

The draft's slot i holds token i, with the target's state at i - 1. So after each step the draft
follows the target one token further, through the token that was just sampled, and its output there
gives the next step's first guess. A guess is sampled exactly as the target will sample its place.
"""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from engine.distributed.groups import ParallelGroups
from engine.kernels.batch import Batch
from engine.kernels.interface import Forward, Kernels
from engine.models.drafts.base import DraftModel
from engine.runner.batches import complete_batch, select_rows
from engine.runner.sampler import PendingSample, wait_for_masks
from engine.scheduler.plan import PENDING_TOKEN, Sampled, Span

# `write_kv` and `follow` take their states from the target's last step, and only the second has an
# output. `extend` takes them from the last output, and returns logits. `head` only does the latter.
DraftPass = Literal["write_kv", "follow", "head", "extend"]

_PADDING_ROWS = 32  # the most by which a CUDA graph pads a batch


@dataclass
class _Rows:
    """The input of one pass, as it is collected."""

    sequences: list[tuple["array[int]", int, "array[int]"]] = field(default_factory=list)
    states: list[int] = field(default_factory=list)  # for each token, the row of its state
    samples: list[int] = field(default_factory=list)  # for each pending token, that of its sample

    def add(self, span: Span, start: int, known: "array[int]", states: list[int]) -> None:
        """The tokens after those that are `known` are pending."""
        if states:
            pending = array("i", [PENDING_TOKEN] * (len(states) - len(known)))
            self.sequences.append((known + pending, start, span.block_table))
            self.states += states


@dataclass
class Guesses:
    """One pass's guesses. They are read only once the next pass has been launched."""

    spans: list[Span]
    sample: PendingSample

    def finish(self) -> None:
        pairs = zip(self.spans, self.sample.read_tokens(), self.sample.results(), strict=True)
        for span, token, result in pairs:
            span.add_draft(token, is_allowed=bool(result.tokens) and result.failure is None)


class DraftRunner:
    """A worker's first shard decides on the passes. The others only `compute`."""

    target_states: Tensor  # [tokens, state_width], of the target's last step
    _outputs: Tensor
    _states: Tensor  # the static input of both compiled passes
    _forward: Forward
    _write_kv: Forward

    def __init__(self, model: DraftModel, kernels: Kernels, groups: ParallelGroups) -> None:
        self.model, self._kernels, self._groups = model, kernels, groups
        self._is_in_lockstep = model.has_experts and groups.peers.size > 1
        self._output_rows: dict[tuple[int, int], int] = {}  # by sequence and position
        self.broadcast: Callable[[Batch, list[int], DraftPass], None] = lambda *step: None

    def attach_pool(self, pool: Tensor) -> None:
        self._pool = pool
        self._allocate_states(0)

    def compile(self, step_tokens: int, max_running: int, *, generates: bool) -> None:
        """A new sequence has one more token in the draft than in the target."""
        self._allocate_states(step_tokens + max_running)
        self._write_kv = self._kernels.compile(self._write_kv, step_tokens + max_running)
        if generates:
            self._forward = self._kernels.compile(self._forward, max_running)

    def guess(self, spans: list[Span], mask_seconds: float) -> Guesses | None:
        """Adds the draft tokens that the spans want, but for the last pass's, which it returns."""
        live, rows = self._resume(spans)
        logits = self._launch("head", Batch.of([]), rows) if live else None
        while True:
            guesses, following = None, _Rows()
            if logits is not None:
                samples = [span.samples[-1] for span in live]
                wait_for_masks(samples, self._kernels.device, mask_seconds)
                sample = PendingSample(self._kernels, logits, samples, is_draft=True)
                guesses = Guesses(live, sample)
            for row, span in enumerate(live):
                if len(span.tokens) < span.num_drafts:
                    following.add(span, span.start + len(span.tokens), array("i"), [rows[row]])
                    following.samples.append(row)
            if not self._has_rows(following):
                return guesses
            logits = self._run("extend", following, guesses.sample if guesses else None)
            if guesses:
                guesses.finish()
            live, rows = [live[row] for row in following.samples], [*range(len(following.samples))]

    def follow(
        self, spans: list[Span], sample: PendingSample | None, results: list[Sampled] | None = None
    ) -> None:
        """Writes the draft's KV for a step. Without `results`, for rejected tokens too."""
        silent, heard, origin, first_sample = _Rows(), _Rows(), 0, 0
        self._output_rows = {}
        for index, span in enumerate(spans):
            known, start, states = _known_rows(span, origin)
            num_sampled = len(results[index].tokens) if results else len(span.samples)
            first = origin + len(span.tokens) - len(span.samples)
            new_states = [*range(first, first + num_sampled)]
            if span.may_draft:
                silent.add(span, start, known, states)
                for offset in range(num_sampled):
                    position = start + len(known) + offset
                    self._output_rows[span.sequence, position] = len(heard.states) + offset
                heard.add(span, start + len(known), array("i"), new_states)
            else:
                silent.add(span, start, known, states + new_states)
            samples = range(first_sample, first_sample + num_sampled)
            (heard if span.may_draft else silent).samples.extend(samples)
            origin, first_sample = origin + len(span.tokens), first_sample + len(span.samples)
        if self._has_rows(silent):
            self._run("write_kv", silent, sample)
        if self._has_rows(heard):
            self._run("follow", heard, sample)

    def compute(
        self, batch: Batch, rows: list[int], kind: DraftPass, pending_tokens: Tensor | None = None
    ) -> Tensor | None:
        """`rows` index the states that the pass takes. Returns logits, if that kind has any."""
        if kind == "head":
            return self.model.logits(select_rows(self._outputs, rows))
        batch = complete_batch(
            batch, pending_tokens, self._kernels, self._groups, has_experts=self.model.has_experts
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

    def _has_rows(self, rows: _Rows) -> bool:
        """Workers that share the draft's experts must all run a pass if any has rows for it."""
        count = len(rows.states)
        return bool(
            self._groups.peers.all_reduce_max([count])[0] if self._is_in_lockstep else count
        )

    def _run(self, kind: DraftPass, rows: _Rows, sample: PendingSample | None) -> Tensor | None:
        tokens = select_rows(sample.tokens, rows.samples) if sample and rows.samples else None
        return self._launch(kind, Batch.of(rows.sequences), rows.states, tokens)

    def _launch(
        self, kind: DraftPass, batch: Batch, rows: list[int], pending_tokens: Tensor | None = None
    ) -> Tensor | None:
        self.broadcast(batch, rows, kind)
        return self.compute(batch, rows, kind, pending_tokens)

    def _allocate_states(self, rows: int) -> None:
        """The passes are then eager, until they are compiled."""
        kernels, size = self._kernels, (rows + _PADDING_ROWS, self.model.state_width)
        self._states = torch.zeros(size, dtype=kernels.dtype, device=kernels.device)
        self._forward = partial(self.model.forward, pool=self._pool, states=self._states)
        self._write_kv = partial(self._forward, kv_only=True)


def _known_rows(span: Span, origin: int) -> tuple["array[int]", int, list[int]]:
    """The draft's tokens that need no sample, the position of the first, and their states' rows."""
    tokens = span.tokens[1 : len(span.tokens) - len(span.draft_samples)]
    if span.next_token is not None:
        tokens.append(span.next_token)
    states = [*range(origin, origin + len(tokens))]
    if span.start:
        return tokens, span.start + 1, states
    # Nothing precedes slot 0. A draft that reads states hides it, so any state will do.
    return span.tokens[:1] + tokens, 0, [origin, *states]
