"""Times a running cluster's KV transfers, and shows the slow transports that its workers report."""

from collections.abc import Iterator

from baton.errors import SetupError
from cluster.checks.filler import filler_tokens
from cluster.checks.findings import Finding
from cluster.checks.subject import Caller, Subject, find_subjects
from cluster.checks.transfers import (
    Pair,
    Transfer,
    TransferError,
    Worker,
    all_pairs,
    bounded,
    measure_transfer,
    read_status,
    with_every_reader,
)
from cluster.config.sizes import show_size

_WARM_UP_TOKENS = 100  # enough to hand over a checkpoint, if the model has a state
_CPU_TOKENS, _GPU_TOKENS = 512, 8192
_SLOW_FOR_GPUS = 2e9  # bytes a second: about what TCP reaches, and a sixth of 100 Gbit/s RDMA
_MIN_BYTES = 64 << 20  # a smaller transfer measures latency rather than bandwidth
_CHECK = "links"
_TRANSPORT_ADVICE = "Run `baton doctor` on that node, and see Networks in docs/operations.md."


def check_links(caller: Caller) -> Iterator[Finding]:
    try:
        for subject in find_subjects(caller, None):
            yield from _check_model(subject)
    except SetupError as error:
        hint = "Give the cluster's address and an admin key, and see its log."
        yield Finding(_CHECK, "fail", str(error), hint)


def judge_link(title: str, pair: Pair, transfer: Transfer) -> Finding:
    rate = transfer.size / max(transfer.seconds, 1e-9)
    detail = f"{title}: {show_size(transfer.size)} at {rate / 1e9:.2f} GB/s."
    if not (pair.decode.is_on_gpu and rate < _SLOW_FOR_GPUS):
        return Finding(_CHECK, "pass", detail)
    if transfer.size < _MIN_BYTES:
        return Finding(_CHECK, "pass", f"{detail} That is too little to show the link's speed.")
    wanted = "CUDA IPC" if pair.prefill.node == pair.decode.node else "RDMA"
    hint = f"It is likely on TCP and not {wanted}. Run `baton doctor` on each end, and see the log."
    return Finding(_CHECK, "warn", f"{detail} That is slow for GPUs.", hint)


def judge_transports(model: str, workers: list[Worker]) -> Iterator[Finding]:
    """Workers time their collectives when they start, and see which transport each read takes."""
    reporters: dict[str, list[Worker]] = {}
    for worker in workers:
        for warning in worker.slow_transports:
            reporters.setdefault(warning, []).append(worker)
    for warning, (first, *others) in reporters.items():
        who = f"{first.id} on {first.node}" + f" and {len(others)} more" * bool(others)
        yield Finding("transports", "warn", f"{who}: {warning}", _TRANSPORT_ADVICE)
    if workers and not reporters:
        detail = f"No worker of {model} has found its KV reads or its collectives on a slow one."
        yield Finding("transports", "pass", detail)


def _check_model(subject: Subject) -> Iterator[Finding]:
    status = read_status(subject)
    yield from _earlier_failures(status.workers)
    if not (pairs := all_pairs(status.workers)):
        detail = f"{subject.name} has no pair of a prefill and a decode worker."
        yield Finding(_CHECK, "skip", detail)
    for name in status.absent:
        detail = f"The group {name} of {subject.name} has no worker at present."
        yield Finding(_CHECK, "skip", detail)
    for pair in with_every_reader(chosen := bounded(pairs), status.workers):
        yield _measure(subject, pair)
    if left := len(pairs) - len(chosen):
        yield Finding(_CHECK, "skip", f"{subject.name} has {left} more pairs of nodes.")
    # Last, since a worker learns of a slow route by reading over it.
    yield from judge_transports(subject.name, read_status(subject).workers)


def _earlier_failures(workers: list[Worker]) -> Iterator[Finding]:
    counts = [f"{w.id}: {w.failed_transfers}" for w in workers if w.failed_transfers]
    if counts:
        hint = (
            "A lost worker explains a few. For others, see `was to fetch` in these workers' logs."
        )
        yield Finding(_CHECK, "warn", f"Transfers have failed before ({', '.join(counts)}).", hint)


def _measure(subject: Subject, pair: Pair) -> Finding:
    title = f"{subject.name}, {pair} ({pair.decode.id})"
    length = min(_GPU_TOKENS if pair.decode.is_on_gpu else _CPU_TOKENS, subject.context - 2)
    try:
        tokens = filler_tokens(subject, length)
        measure_transfer(subject, pair, tokens[:_WARM_UP_TOKENS], 1)  # opens the connection
        return judge_link(title, pair, measure_transfer(subject, pair, tokens, 1))
    except TransferError as error:
        return Finding(_CHECK, "fail", f"{title}: {error}.", error.advice)
    except SetupError as error:
        return Finding(_CHECK, "fail", f"{title}: {error}", "See `baton status` and the log.")
