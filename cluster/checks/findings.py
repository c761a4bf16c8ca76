"""What a check found, and how a run of checks is reported."""

from collections import Counter
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from rich.console import Console
from rich.text import Text

from cluster.output.printing import show_json
from cluster.output.terminal import escape_controls

Outcome = Literal["pass", "warn", "fail", "skip"]

_STYLES: dict[Outcome, str] = {"pass": "green", "warn": "yellow", "fail": "bold red", "skip": "dim"}
_VERBS = {"pass": "passed", "warn": "warned", "fail": "failed", "skip": "skipped"}
_NAME_COLUMNS = 13


class Finding(Struct, frozen=True):
    check: str
    outcome: Outcome
    detail: str
    advice: str = ""  # the fix, or the likely cause


def report(findings: Iterable[Finding], *, as_json: bool) -> bool:
    """Prints findings as they come. Returns True if none failed and not all were skipped."""
    console, seen = Console(highlight=False, soft_wrap=True), []
    for finding in findings:
        seen.append(finding)
        if not as_json:
            console.print(_lines(finding))
    counts = Counter[str](finding.outcome for finding in seen)
    is_empty = counts["skip"] == len(seen)
    is_ok = not counts["fail"] and not is_empty
    if as_json:
        show_json({"ok": is_ok, "findings": seen})
    else:
        sums = ", ".join(f"{counts[kind]} {verb}" for kind, verb in _VERBS.items() if counts[kind])
        console.print(Text(f"\n{sums}{', so nothing was checked' * is_empty}."))
    return is_ok


def quoted(text: object, most: int = 160) -> str:
    """Quotes text from a model or a server, shortened and on one line."""
    whole = str(text)
    return repr(whole[:most]) + "..." * (len(whole) > most)


def _lines(finding: Finding) -> Text:
    lines = Text.assemble(
        (finding.outcome.upper(), _STYLES[finding.outcome]),
        f"  {finding.check:<{_NAME_COLUMNS}} {_one_line(finding.detail)}",
    )
    if finding.advice:
        lines.append(f"\n{'':<{_NAME_COLUMNS + 7}}{_one_line(finding.advice)}")
    return lines


def _one_line(text: str) -> str:
    return escape_controls(" ".join(text.split()))
