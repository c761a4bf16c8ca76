"""Decides from the workers' loads how much background work they have room for."""

from collections.abc import Iterable

from router.placement.view import FULL_POOL, WorkerView

_STEPS_AHEAD = 4  # steps' worth of queued prompt tokens; more would only occupy memory


def interactive_share(worker: WorkerView) -> float:
    """The largest share of batch slots, upcoming steps or KV pool that interactive requests use."""
    info, load = worker.info, worker.expected()
    shares = [
        (load.running + load.waiting) / info.max_running,
        load.queued_tokens / (_STEPS_AHEAD * info.step_tokens),
        load.blocks_in_use / info.blocks_total,
    ]
    return min(max(shares), 1)


def busy_share(worker: WorkerView) -> float:
    """The interactive share, or another process's share of the GPU if that is more.

    A single decode shows as full GPU utilization, so utilization counts only on an idle worker.
    """
    share, load = interactive_share(worker), worker.expected()
    if load.gpu and not (load.running or worker.load.background):
        return min(max(share, load.gpu.utilization), 1)
    return share


def free_slots(worker: WorkerView, threshold: float) -> int:
    """Returns how many batch items a worker could start to decode now."""
    info, load = worker.info, worker.expected(with_background=True)
    is_full = (
        load.waiting
        or load.is_draining
        or load.blocks_in_use > FULL_POOL * info.blocks_total
        or load.queued_tokens > _STEPS_AHEAD * info.step_tokens
    )
    is_busy = busy_share(worker) > threshold
    return 0 if is_full or is_busy else max(info.max_running - load.running, 0)


def for_background(workers: list[WorkerView], threshold: float) -> list[WorkerView]:
    """Drops busy workers, and prefill workers that only share a decode worker's hardware."""
    taken = {worker.info.hardware for worker in workers if worker.role == "decode"} - {""}
    useful = (w for w in workers if w.role == "decode" or w.info.hardware not in taken)
    return [worker for worker in useful if busy_share(worker) <= threshold]


def background_slots(workers: list[WorkerView], threshold: float) -> int:
    return sum(free_slots(worker, threshold) for worker in for_background(workers, threshold))


def contending_workers(workers: Iterable[WorkerView]) -> set[str]:
    """The workers whose background work would slow interactive requests on shared hardware."""
    sharing = [worker for worker in workers if worker.info.hardware]
    serving = [worker for worker in sharing if worker.load.running or worker.load.waiting]
    return {
        worker.id
        for worker in sharing
        if worker.load.background
        and any(o is not worker and o.info.hardware == worker.info.hardware for o in serving)
    }
