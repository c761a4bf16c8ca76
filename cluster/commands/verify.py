"""`baton verify`: tests a running cluster's output through its public API."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated

from typer import Argument, Exit, Option

from baton.errors import SetupError
from cluster.checks.findings import Finding, quoted, report
from cluster.checks.subject import Caller, Subject, find_subjects
from cluster.checks.verify.answers import check_answers, check_reasoning
from cluster.checks.verify.drafts import check_drafts
from cluster.checks.verify.formats import check_structure, check_tools
from cluster.checks.verify.images import check_images
from cluster.checks.verify.recall import SHORTEST, check_recall
from cluster.checks.verify.reuse import check_cache, check_remote_prefill
from cluster.commands.options import ApiKey, AsJson
from cluster.output.printing import note

_Check = Callable[[Subject], Iterator[Finding]]


def _checks(context: int | None) -> dict[str, _Check]:
    """The quick ones come first."""
    return {
        "answers": check_answers,
        "reasoning": check_reasoning,
        "tools": check_tools,
        "structured": check_structure,
        "images": check_images,
        "cache": check_cache,
        "prefill": check_remote_prefill,
        "drafts": check_drafts,
        "recall": partial(check_recall, context=context, progress=note),
    }


def verify(
    url: Annotated[str, Argument(help="The cluster's URL.", envvar="BATON_URL")],
    model: Annotated[str | None, Option(help="Needed if the cluster has several.")] = None,
    api_key: ApiKey = None,
    context: Annotated[
        int | None,
        Option(help="Tokens to test recall up to.", show_default="as time allows", min=SHORTEST),
    ] = None,
    only: Annotated[
        list[str] | None, Option(help=f"Some of: {', '.join(_checks(None))}.", metavar="A,B")
    ] = None,
    strict: Annotated[
        bool,
        Option("--strict", help="Also fail checks that small models miss. Always on for Kimi."),
    ] = False,
    timeout: Annotated[int, Option(help="Seconds per request.", min=1, max=86_400)] = 1800,
    as_json: AsJson = False,
) -> None:
    """Test that a deployment answers correctly. Exits with 1 if it does not."""
    checks = _chosen(_checks(context), only)
    subject, *others = find_subjects(Caller(url, api_key, timeout), model, is_strict=strict)
    if others:
        names = ", ".join(quoted(each.name) for each in (subject, *others))
        raise SetupError(f"The cluster has {names}. Choose one with --model.")
    if (context or 0) > subject.context:
        raise SetupError(f"--context is {context}, but the model is served with {subject.context}.")
    note(f"Verifying {subject.name}{', strictly' * subject.is_strict}.")
    if not report(_run(checks, subject), as_json=as_json):
        raise Exit(1)


def _chosen(checks: dict[str, _Check], only: list[str] | None) -> dict[str, _Check]:
    names = [name.strip() for given in only or checks for name in given.split(",")]
    if unknown := [name for name in names if name not in checks]:
        raise SetupError(f"--only has no check {unknown[0]!r}. It takes {', '.join(checks)}.")
    return {name: check for name, check in checks.items() if name in names}


def _run(checks: dict[str, _Check], subject: Subject) -> Iterator[Finding]:
    for name, check in checks.items():
        try:
            yield from check(subject)
        except SetupError as error:
            cause = "See `baton status` and the cluster's log, and the limits of any proxy."
            yield Finding(name, "fail", f"A request failed: {error}", cause)
