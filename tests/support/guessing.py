"""Runs a target and its draft model directly, with no runner, and chains the draft's guesses."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from baton.blocks import blocks_for
from baton.models.layout import Layout
from engine.distributed.groups import ParallelGroups
from engine.kernels.batch import Batch
from engine.kernels.cpu.backend import CpuKernels
from engine.models.builder import LayerBuilder
from engine.models.decoder import Decoder
from engine.models.drafts.load import load_draft
from engine.models.loader.checkpoint import Checkpoint
from engine.models.loader.random_weights import RandomWeights
from engine.models.loader.weights import Weights
from tests.support.ranks import MemoryStore

GUESSES = 3
UNSCORED = 20  # the prompt's first tokens, for which both models only write their KV
MAX_TOKENS = 32


class Pair:
    """One rank of a target and its draft."""

    def __init__(self, spec, kernels=None, groups=None, source=None):
        self.spec, self.kernels = spec, kernels or CpuKernels(1)
        self.groups = groups or ParallelGroups()

        def weights_in(folder):
            own = source or (RandomWeights() if spec.random_weights else Checkpoint(Path(folder)))
            return Weights(own, getattr(torch, spec.dtype), self.kernels.device)

        weights = weights_in(spec.folder)
        builder = LayerBuilder(
            spec.architecture, weights, self.kernels, self.groups, spec.int8, spec.fp8_kv
        )
        self.target = Decoder(builder, lambda fraction: None)
        if spec.draft.architecture.kind != "mtp":
            weights = weights_in(spec.draft.folder)
        self.source = weights.source
        builder = replace(builder, weights=weights, int8=spec.draft.int8)
        self.draft = load_draft(spec.draft, builder, self.target)

    def pools(self, blocks):
        """The target's and the draft's."""
        pools = {}, {}
        for part in self.spec.kv.shard(self.groups.layout).parts:
            options = {"dtype": getattr(torch, part.dtype), "device": self.kernels.device}
            pools[bool(part.draft)][part.kind] = torch.zeros(blocks, *part.block_shape, **options)
        return pools

    def guess(self, tokens, *, compiled=False, idle=False):
        """Returns the draft's logits after each token from `UNSCORED` on.

        The target reads all but the last `GUESSES` tokens. So the last two rows come from the
        draft's own states. An `idle` worker runs empty batches in their place.
        """
        draft, known, dcp = self.draft, len(tokens) - GUESSES, self.groups.layout.dcp
        count, hidden = blocks_for(len(tokens)), self.target.arch.hidden_size
        table = [(count - i // dcp) * dcp + i % dcp for i in range(count)]
        pools = self.pools(count + 1)
        states = torch.zeros(MAX_TOKENS, draft.state_width, dtype=self.kernels.dtype)

        def passes(forward):
            both = (partial(forward, kv_only=kv_only) for kv_only in (False, True))
            return [self.kernels.compile(own, MAX_TOKENS) if compiled else own for own in both]

        run_target = passes(partial(draft.run_target, cache=pools[0]))
        run_draft = passes(partial(draft.forward, cache=pools[1], states=states))

        def batch(start, end):
            return Batch.of([] if idle else [(tokens[start:end], start, table)])

        def step(start, end, given):
            states[: len(given)] = given
            out = run_draft[start < UNSCORED](batch(start, end)).clone()
            assert torch.equal(states[: len(given)], given)
            return out

        first = run_target[True](batch(0, UNSCORED))[:, hidden:].clone()
        second = run_target[False](batch(UNSCORED, known))[:, hidden:]
        # Slot 0 has no state, and what it gets instead must not matter.
        before = torch.cat([torch.full_like(first[:1], 3), first, second])
        step(0, UNSCORED, before[:UNSCORED])
        outputs = [step(UNSCORED, known + 1, before[UNSCORED:])]
        for position in range(known + 1, len(tokens)):
            outputs.append(step(position, position + 1, outputs[-1][-1:, : draft.state_width]))
        return None if idle else draft.logits(torch.cat(outputs))


def guess_on_ranks(spec, tokens, layout: Layout):
    """Returns the first rank's logits. Only the first worker has tokens."""
    store = MemoryStore()

    def run(rank):
        pair = Pair(spec, groups=ParallelGroups(layout, rank))
        pair.groups.connect(store, "127.0.0.1", 60, pair.kernels.device)
        return pair.guess(tokens, idle=rank >= layout.shards)

    with ThreadPoolExecutor(layout.ranks) as threads:
        logits, *_ = threads.map(run, range(layout.ranks))
    return logits
