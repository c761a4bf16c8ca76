"""Turns the scheduler's spans into a batch, and completes a batch on each rank."""

from array import array
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engine.distributed.groups import ParallelGroups
from engine.kernels.batch import Batch, BatchShape
from engine.kernels.device import upload
from engine.kernels.interface import Kernels
from engine.scheduler.plan import PENDING_TOKEN, Span


def batch_of(spans: list[Span]) -> Batch:
    """Draft tokens that are not known yet are pending.

    An image's placeholder becomes the complement of its index in `features`.
    """
    batch = Batch.of((_tokens(span), span.start, span.block_table) for span in spans)
    batch.unwritten[:] = array(
        "i", (span.unwritten(span.start, len(span.tokens)) for span in spans)
    )
    for index, span in enumerate(spans):
        if scoring := span.scoring:
            first = batch.starts[index] + scoring.start - span.start
            batch.scored.extend(range(first, first + len(scoring.tokens)))
        if span.slot:
            batch.slots[index] = span.slot
            batch.settled[index] = batch.settled[index] if span.settled < 0 else span.settled
            batch.restores.extend((span.restores, span.slot) if span.restores else ())
            batch.saves.extend((span.slot, span.saves) if span.saves not in (0, span.slot) else ())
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


def complete_batch(
    batch: Batch,
    pending_tokens: Tensor | None,
    kernels: Kernels,
    groups: ParallelGroups,
    *,
    has_experts: bool = True,
) -> Batch:
    """Fills in a token for each `PENDING_TOKEN`, and agrees on the padding with the peers."""
    if PENDING_TOKEN in batch.tokens:
        batch = _fill_pending(batch, pending_tokens, kernels, groups)
    if has_experts and kernels.is_async and groups.peers.size > 1:
        batch = replace(batch, common_shape=BatchShape(*groups.peers.all_reduce_max(batch.shape)))
    return batch


def select_rows(values: Tensor, rows: list[int]) -> Tensor:
    """Always copies."""
    return values[upload(torch.tensor(rows), values.device)]


def _tokens(span: Span) -> "array[int]":
    missing = span.num_drafts - len(span.draft_samples)
    return span.tokens + array("i", [PENDING_TOKEN] * missing) if missing else span.tokens


def _fill_pending(
    batch: Batch, tokens: Tensor | None, kernels: Kernels, groups: ParallelGroups
) -> Batch:
    """Only the first shard has sampled the tokens. An all-reduce gives them to the others."""
    rows = torch.from_numpy(np.flatnonzero(np.array(batch.tokens) == PENDING_TOKEN))
    if tokens is None:
        tokens = torch.zeros(len(rows), dtype=torch.int32, device=kernels.device)
    tokens = groups.shards.all_reduce(tokens)
    if kernels.is_async:
        return replace(batch, pending_tokens=(upload(rows, kernels.device), tokens))
    known = torch.tensor(batch.tokens, dtype=torch.int32).index_copy_(0, rows, tokens)
    return replace(batch, tokens=array("i", known.tolist()))
