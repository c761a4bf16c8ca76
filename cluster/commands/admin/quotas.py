"""Limits and budgets, as the commands take and show them."""

import re
from decimal import Decimal
from typing import Annotated, Any

import msgspec
from msgspec import UNSET
from typer import Option

from baton.errors import SetupError
from router.accounts.budgets import BudgetStatus
from router.accounts.quotas import Budget
from router.settings import MAX_COUNT

_RATE_HELP = "0 is no limit, and `default` removes this setting."
_NUMBER = r"\d{1,3}(?:[,_]\d{3})+|\d+"  # a comma groups thousands, so 1,5 is no number

Requests = Annotated[
    str | None, Option("--requests-per-minute", metavar="N", help=f"Requests. {_RATE_HELP}")
]
Tokens = Annotated[
    str | None,
    Option("--tokens-per-minute", metavar="N", help=f"Prompt and output tokens. {_RATE_HELP}"),
]
Dollars = Annotated[
    str | None, Option("--budget", metavar="USD/PERIOD", help="Such as 50/month, 2.50/day or none.")
]


def read_quota(requests: str | None, tokens: str | None, budget: str | None) -> dict[str, Any]:
    """The fields of `QuotaChanges`."""
    return {
        "requests_per_minute": UNSET if requests is None else _rate(requests, "requests"),
        "tokens_per_minute": UNSET if tokens is None else _rate(tokens, "tokens"),
        "budget": UNSET if budget is None else _budget(budget),
    }


def require_change(changes: msgspec.Struct) -> None:
    if not msgspec.to_builtins(changes):
        raise SetupError("There is nothing to change. --help lists what can be.")


def budget_cell(budget: BudgetStatus | None) -> str:
    return f"{budget.spent} of {budget.amount}/{budget.period}" if budget else ""


def _rate(text: str, unit: str) -> int | None:
    if text == "default":
        return None
    if re.fullmatch(_NUMBER, text) and (rate := Decimal(text.replace(",", ""))) <= MAX_COUNT:
        return int(rate)
    raise SetupError(
        f"--{unit}-per-minute should be a whole number such as 60000, 0 for no limit, or "
        f"`default`, not {text[:40]!r}."
    )


def _budget(text: str) -> Budget | None:
    if text == "none":
        return None
    pattern = rf"\$?((?:{_NUMBER})(?:\.\d+)?|\.\d+) */ *(day|month)"
    if not (found := re.fullmatch(pattern, text.strip().lower())):
        raise SetupError(
            "--budget should be USD for a day or a month, such as 50/month or 2.50/day, or "
            f"`none`, not {text[:40]!r}."
        )
    try:
        return msgspec.convert(
            {"amount": Decimal(found[1].replace(",", "")), "period": found[2]}, Budget
        )
    except msgspec.ValidationError as error:
        raise SetupError(f"--budget is wrong: {error}.") from None
