"""Checks that cached KV and transferred KV give the same logprobs as freshly computed KV."""

import math
from collections.abc import Iterator
from statistics import fmean

from baton.blocks import BLOCK_TOKENS, CHECKPOINT_TOKENS
from baton.errors import SetupError
from baton.hashing import reusable_blocks
from cluster.checks.filler import echoing_tokens
from cluster.checks.findings import Finding, quoted
from cluster.checks.subject import Logprobs, Subject, new_salt
from cluster.checks.transfers import (
    Pair,
    Status,
    TransferError,
    all_pairs,
    bounded,
    complete_on,
    measure_transfer,
    read_status,
)
from cluster.config.sizes import show_size

# In nats. GPU logits are bfloat16, which has steps of 0.125 above 16, and rounding sometimes routes
# a token to another expert. Wrong KV shifts the top tokens by several nats.
TOLERANCE = 0.5
_TOP_TOKENS = 5
_NEW_TOKENS = 8
_CACHED_TOKENS = 300
_CPU_LENGTHS, _GPU_LENGTHS = (100, 250, 600), (100, 1000, 3000, 10_000)


def check_cache(subject: Subject) -> Iterator[Finding]:
    tokens, salt = _prompt(subject, _CACHED_TOKENS), new_salt()
    cold, warm = (
        subject.complete(tokens, _NEW_TOKENS, salt, x_session_affinity=salt) for _ in range(2)
    )
    expected, *others = _cached_counts(subject, len(tokens))
    gap = distance(cold.logprobs, warm.logprobs)
    if cold.cached_tokens or warm.cached_tokens not in (expected, *others):
        detail = (
            f"Expected 0 and then {expected} cached tokens for a prompt sent twice, and got "
            f"{cold.cached_tokens} and {warm.cached_tokens}."
        )
        cause = "The pool may be full, or the worker so busy that the session moved. Try it idle."
        yield Finding("cache", "fail", detail, cause)
    elif gap > TOLERANCE:
        detail = f"From the cache, {_difference(cold.logprobs, warm.logprobs, gap, TOLERANCE)}"
        yield Finding("cache", "fail", detail, "Cached KV is being overwritten, or is not finite.")
    else:
        detail = (
            f"{warm.cached_tokens} of {len(tokens)} tokens were cached when a prompt came again"
        )
        yield Finding("cache", "pass", f"{detail}, and log-probabilities {_agreement(gap)}.")


def _cached_counts(subject: Subject, tokens: int) -> list[int]:
    """The cached tokens that a repeated prompt may have. The usual count is first."""
    full = reusable_blocks(tokens) * BLOCK_TOKENS
    plain = min(full, tokens - 1)
    drafted = full - 1  # a draft model may need the last cached token computed again
    checkpoint = (tokens - 1) // CHECKPOINT_TOKENS * CHECKPOINT_TOKENS
    if not subject.is_admin:  # only an admin can tell which applies
        return [plain, drafted, checkpoint]
    status = read_status(subject)
    if any(worker.slots for worker in status.workers):
        return [checkpoint]
    return [plain, drafted] if any(group.draft for group in status.groups) else [plain]


def check_remote_prefill(subject: Subject) -> Iterator[Finding]:
    if not subject.is_admin:
        yield Finding("prefill", "skip", "Choosing a request's workers needs an admin key.")
        return
    status = read_status(subject)
    if not (pairs := bounded(all_pairs(status.workers))):
        yield Finding("prefill", "skip", "The model has no pair of a prefill and a decode worker.")
    for name in status.absent:
        yield Finding("prefill", "skip", f"The group {name} has no worker at present.")
    for pair in pairs:
        try:
            yield _compare(subject, pair, 0 if _is_exact(pair, status) else TOLERANCE)
        except TransferError as error:
            yield Finding("prefill", "fail", f"From {pair}, {error}.", error.advice)
        except SetupError as error:
            yield Finding("prefill", "fail", f"From {pair}: {error}", "See the workers' logs.")


def _is_exact(pair: Pair, status: Status) -> bool:
    layouts = {group.name: (group.tp, group.dcp, group.dp, group.ep) for group in status.groups}
    ours, theirs = ((end.kernels, layouts.get(end.group)) for end in (pair.prefill, pair.decode))
    return ours == theirs and not pair.decode.is_on_gpu


def distance(expected: Logprobs, found: Logprobs) -> float:
    """The mean difference in the top tokens' logprobs, up to where the two replies diverge."""
    gaps = []
    rows = zip(expected.top_logprobs, found.top_logprobs, strict=False)
    for position, (ours, theirs) in enumerate(rows):
        gaps.append(_gap(ours, theirs))
        if expected.tokens[position] != found.tokens[position]:
            break
    return fmean(gaps) if gaps else math.inf


def _gap(expected: dict[str, float | None], found: dict[str, float | None]) -> float:
    ours, theirs = ({k: v for k, v in row.items() if v is not None} for row in (expected, found))
    if not (ours and theirs):
        return math.inf
    floor = min(theirs.values())  # a token that is not listed is at most this likely
    likeliest = sorted(ours, key=ours.__getitem__, reverse=True)[:_TOP_TOKENS]
    return fmean(abs(ours[token] - theirs.get(token, floor)) for token in likeliest)


def _compare(subject: Subject, pair: Pair, tolerance: float) -> Finding:
    runs, size = [], 0
    for length in _GPU_LENGTHS if pair.decode.is_on_gpu else _CPU_LENGTHS:
        tokens = _prompt(subject, length)
        local = complete_on(subject, pair.decode, "local", tokens, _NEW_TOKENS).logprobs
        transfer = measure_transfer(subject, pair, tokens, _NEW_TOKENS)
        remote, size = transfer.completion.logprobs, size + transfer.size
        runs.append((distance(local, remote), local, remote))
    gap, start = fmean(run[0] for run in runs), f"From {pair}, {show_size(size)} of KV crossed"
    worst, local, remote = max(runs, key=lambda run: run[0])
    # The worst case is bounded too, so that a fault in long prompts cannot hide in the mean.
    if gap <= tolerance and worst <= 2 * tolerance:
        allowed = f" ({tolerance} is allowed)" if tolerance else ""
        detail = f"{start}, and log-probabilities {_agreement(gap)}{allowed}."
        return Finding("prefill", "pass", detail)
    cause = (
        "KV passes checksums on its way, so the workers likely compute differently: compare their "
        "weights and Baton versions, and run `baton doctor` on both nodes."
    )
    detail = f"{start}, and {_difference(local, remote, worst, tolerance)}"
    return Finding("prefill", "fail", detail, cause)


def _prompt(subject: Subject, length: int) -> list[int]:
    return echoing_tokens(subject, min(length, subject.context - _NEW_TOKENS), seed=length)


def _agreement(gap: float) -> str:
    return f"differ by {gap:.2g}" if gap else "are identical"


def _difference(expected: Logprobs, found: Logprobs, gap: float, tolerance: float) -> str:
    ours, theirs = (quoted("".join(side.tokens)) for side in (expected, found))
    return (
        f"log-probabilities differ by {gap:.2g}, where {tolerance} is allowed. Expected {ours}, "
        f"and got {theirs}."
    )
