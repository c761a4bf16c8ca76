"""Checks that a draft model's tokens are accepted. A broken one changes no text, only the speed."""

import math
from collections import defaultdict
from collections.abc import Iterator

from cluster.checks.findings import Finding
from cluster.checks.subject import Subject
from cluster.checks.transfers import Drafts, Status, read_status

# Each asks for a long reply with nothing to copy, since a copy is drafted from the context.
_PROMPTS = (
    "Explain in detail how a rainbow forms.",
    "Write a Python class for a bank account, with deposits, withdrawals and a history.",
    "Describe the water cycle to a student, step by step.",
    "Write a long story about a lighthouse keeper.",
    "Write a JavaScript function that merges two sorted arrays, and explain how it works.",
    "Compare trains, cars and planes as ways to travel, with the merits of each.",
    "Give a complete recipe for vegetable soup.",
    "Write an essay on why the printing press mattered.",
)
_MIN_REQUESTS, _MAX_TOKENS = 3, 256
_MIN_RATE = 0.1  # working drafts are far above this
# The scheduler tries a bad draft only now and then, so a verdict may rest on a few dozen tokens.
# It takes a one-sided confidence of 95%, and enough tokens for the normal approximation.
_Z, _MIN_DRAFTED = 1.645, 20
_BROKEN = (
    "The output is right, but the draft only costs time and memory. Check that it was trained for "
    "this very model, and that `baton check` shows the layers that it was trained on. A large "
    "`fixed_tokens` lowers the share too."
)
_UNUSED = "A full batch drafts little, and `draft_tokens: 0` nothing. Try the cluster idle."

_BySource = dict[str, Drafts]


def check_drafts(subject: Subject) -> Iterator[Finding]:
    if not subject.is_admin:
        yield Finding("drafts", "skip", "Reading the workers' counters needs an admin key.")
        return
    before = read_status(subject)
    if not any(group.draft for group in before.groups):
        yield Finding("drafts", "skip", "The model has no draft model.")
        return
    for requests, prompt in enumerate(_PROMPTS, 1):
        subject.chat(prompt, min(_MAX_TOKENS, subject.context // 2))
        during = _counts(after := read_status(subject), since=before)
        if requests >= _MIN_REQUESTS and _is_working(during) is not None:
            break
    detail, is_working = f"During {requests} requests, {_describe(during)}.", _is_working(during)
    if is_working is None and (totals := _counts(after)) != during:
        detail += f" Since the workers started, {_describe(totals)}."
        is_working = _is_working(totals)
    if is_working is None:
        yield Finding("drafts", "skip", f"{detail} That is too few to judge the draft by.", _UNUSED)
    elif is_working:
        yield Finding("drafts", "pass", detail)
    else:
        verdict = f"The draft model is not working: its acceptance is under {_MIN_RATE:.0%}."
        yield Finding("drafts", "warn", f"{verdict} {detail}", _BROKEN)


def _counts(status: Status, since: Status | None = None) -> _BySource:
    """Sums over workers. Each is compared with itself, since workers may come and go."""
    earlier = {worker.id: worker.drafts for worker in since.workers} if since else {}
    sums: _BySource = defaultdict(Drafts)
    for worker in status.workers:
        for source, now in worker.drafts.items():
            then = earlier.get(worker.id, {}).get(source, Drafts())
            sums[source].drafted += now.drafted - then.drafted
            sums[source].accepted += now.accepted - then.accepted
    return sums


def _is_working(counts: _BySource) -> bool | None:
    """Returns None while a draft with `_MIN_RATE` could have given these counts by chance."""
    model = counts.get("model", Drafts())
    excess = model.accepted - _MIN_RATE * model.drafted
    margin = _Z * math.sqrt(model.drafted * _MIN_RATE * (1 - _MIN_RATE))
    return excess > 0 if model.drafted >= _MIN_DRAFTED and abs(excess) > margin else None


def _describe(counts: _BySource) -> str:
    shares = [
        f"{own.accepted:,} of {own.drafted:,} from the {source} ({own.accepted / own.drafted:.0%})"
        for source, own in sorted(counts.items(), reverse=True)
        if own.drafted
    ]
    return f"the tokens accepted were {', '.join(shares)}" if shares else "nothing was drafted"
