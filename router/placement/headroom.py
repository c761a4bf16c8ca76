"""How much background work the workers have room for. Pure: their loads in, counts out."""

from collections.abc import Iterable

from router.placement.view import FULL_POOL, WorkerView

_STEPS_AHEAD = 4  # of prompts; more would only sit in the worker's memory


def busy_share(worker: WorkerView) -> float:
    """The largest share that people take of its batch, its next steps or its pool.

    One stream keeps a GPU fully in use, so that says something only of a worker with none: then
    another process has the GPU.
    """
    info, load = worker.info, worker.expected()
    shares = [
        (load.running + load.waiting) / info.max_running,
        load.queued_tokens / (_STEPS_AHEAD * info.step_tokens),
        load.blocks_in_use / info.blocks_total,
    ]
    if load.gpu and not (load.running or worker.load.background):
        shares.append(load.gpu.utilization)
    return min(max(shares), 1)


def seats(worker: WorkerView, threshold: float) -> int:
    """How many items a decode worker could start now."""
    info, load = worker.info, worker.expected(with_background=True)
    is_full = (
        load.waiting
        or load.is_draining
        or load.blocks_in_use > FULL_POOL * info.blocks_total
        or load.queued_tokens > _STEPS_AHEAD * info.step_tokens
    )
    return (
        0 if is_full or busy_share(worker) > threshold else max(info.max_running - load.running, 0)
    )


def for_background(workers: list[WorkerView], threshold: float) -> list[WorkerView]:
    """A prefill worker on a decode worker's own cores would add a transfer, and no compute."""
    taken = {worker.info.hardware for worker in workers if worker.info.role == "decode"} - {""}
    useful = (w for w in workers if w.info.role == "decode" or w.info.hardware not in taken)
    return [worker for worker in useful if busy_share(worker) <= threshold]


def crowded(workers: Iterable[WorkerView]) -> set[str]:
    """Those whose background work would slow people on another worker of the same hardware."""
    sharing = [worker for worker in workers if worker.info.hardware]
    serving = [worker for worker in sharing if worker.load.running or worker.load.waiting]
    return {
        worker.id
        for worker in sharing
        if worker.load.background
        and any(o is not worker and o.info.hardware == worker.info.hardware for o in serving)
    }
