"""A replica's ranks as threads of this process, with real collectives."""

from array import array
from concurrent.futures import ThreadPoolExecutor
from queue import Queue

import torch

from baton.models.layout import Layout
from engine.distributed.groups import ParallelGroups
from engine.kernels.batch import Batch
from engine.kernels.cpu.backend import CpuKernels
from engine.runner.model_runner import ModelRunner
from engine.scheduler.plan import ImageSlot, Span

STEP = 100


class MemoryStore(dict):
    put = dict.__setitem__


def load_ranks(spec, layout, blocks=40):
    store = MemoryStore()

    def load(rank):
        groups = ParallelGroups(layout, rank)
        runner = ModelRunner(spec, CpuKernels(1), groups=groups)
        groups.connect(store, "127.0.0.1", 60, runner.kernels.device)
        runner.reserve(blocks, STEP, state_slots=1)
        return runner

    with ThreadPoolExecutor(layout.ranks) as threads:
        return list(threads.map(load, range(layout.ranks)))


def teacher_force(runners, layout, prompts):
    """Gives each worker its prompt of (tokens, images), and returns the logits of each.

    A worker with a shorter prompt runs empty steps until all have ended.
    """
    starts = range(0, max(len(tokens) for tokens, _ in prompts), STEP)
    queues = [Queue() for _ in runners]

    def run(rank):
        runner = runners[rank]
        if rank % layout.shards:
            return [runner.compute(*queues[rank].get(timeout=60)) for _ in starts] and None
        followers = queues[rank + 1 : rank + layout.shards]
        runner.broadcast = lambda batch, rows: [
            q.put((Batch(*batch.arrays), rows)) for q in followers
        ]
        tokens, images = prompts[rank // layout.shards]
        indices, parts = range(len(runner.memory.blocks) - 1, 0, -1), []
        table = array("i", [i * layout.dcp + shard for i in indices for shard in range(layout.dcp)])
        for start in starts:
            if start >= len(tokens):
                runner.run([])
                continue
            inside = [
                ImageSlot("", i, 0) for i in images if start - i.length < i.start < start + STEP
            ]
            for encoding in filter(None, map(runner.images.submit, inside) if inside else ()):
                encoding.result()
            span = Span(
                array("i", tokens[start : start + STEP]), start, table, None, inside, slot=1
            )
            parts.append(runner.logits(span))
        return torch.cat(parts)

    with ThreadPoolExecutor(layout.ranks) as threads:
        return list(threads.map(run, range(layout.ranks)))[:: layout.shards]


def logits_of(spec, tokens, images=(), layout=None):
    layout = layout or Layout()
    runners = load_ranks(spec, layout, -(-len(tokens) // 16))
    return teacher_force(runners, layout, [(tokens, images)] * layout.dp)[0]
