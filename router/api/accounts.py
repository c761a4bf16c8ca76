"""The handlers that show an account its own limits and usage."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.accounts.budgets import BudgetStatus
from router.accounts.quotas import NO_QUOTA
from router.accounts.report import Report, UsageQuery, as_csv, count_rows, make_report, read_rows
from router.api.http.delivery import json_response
from router.api.http.parsing import read_query
from router.api.openai.reply_types import Envelope
from router.batch.staged_batches import staged_bytes
from router.batch.submissions import batch_bytes, batch_items
from router.errors import Problem, RequestError
from router.memory import Reservation
from router.service import Service
from router.store.database import Unavailable

_ROW_BYTES = 2048  # a row of the usage tables, its line in a report, and that line's JSON


class Account(Struct, kw_only=True):
    """A limit of 0 means unlimited. The `key_` fields are the key's own, which also apply."""

    account: str
    key_id: str | None
    is_admin: bool
    is_read_only: bool
    requests_per_minute: int
    tokens_per_minute: int
    budget: BudgetStatus | None
    key_requests_per_minute: int
    key_tokens_per_minute: int
    key_budget: BudgetStatus | None
    max_batch_items: int
    max_batch_bytes: int
    max_file_bytes: int  # of the input of an OpenAI or Anthropic batch


class UsageEnvelope(Envelope):
    result: Report


async def get_account(service: Service, http: HttpRequest) -> Account:
    """The key's account, and the limits and budgets of both."""
    caller, queue = http.state.caller, service.settings.queue
    quotas = service.authenticator.quotas.of(caller)
    shared, own = quotas[None], quotas.get(caller.key, NO_QUOTA)
    budgets = await service.budgets.statuses(caller)
    return Account(
        account=caller.account,
        key_id=caller.key or None,
        is_admin=caller.is_admin,
        is_read_only=caller.is_read_only,
        requests_per_minute=shared.requests_per_minute or 0,
        tokens_per_minute=shared.tokens_per_minute or 0,
        budget=budgets.get(None),
        key_requests_per_minute=own.requests_per_minute or 0,
        key_tokens_per_minute=own.tokens_per_minute or 0,
        key_budget=budgets.get(caller.key),
        max_batch_items=batch_items(queue),
        max_batch_bytes=batch_bytes(queue),
        max_file_bytes=staged_bytes(queue),
    )


async def get_usage(service: Service, http: HttpRequest) -> Response:
    """The account's usage and cost, by model and day."""
    query, account = read_query(http, UsageQuery), http.state.caller.account
    if query.account not in (None, account):
        message = "Another account's usage is at /admin/usage, for admin keys."
        raise RequestError(Problem.FORBIDDEN, message, "account")
    query.account = account
    return await usage_reply(service, http, query, UsageEnvelope.of)


async def usage_reply(
    service: Service, http: HttpRequest, query: UsageQuery, wrap: Callable[[Report], Any]
) -> Response:
    """A report by key can be long. So it takes turns at the database, and is made on a thread."""
    with suppress(RequestError):  # a model that is no longer served still has usage records
        query.model = query.model and service.model(query.model).spec.name
    with suppress(Unavailable):  # a database on a full disk can still be read
        await service.ledger.flush()
    account = http.state.caller.account
    await _reserve(http.state.call.memory, await service.queue.read_for(account, count_rows, query))
    rows = await service.queue.read_for(account, read_rows, query)

    def render() -> Response:
        report = make_report(rows, query)
        if query.format == "csv":
            return Response(as_csv(report, query), media_type="text/csv")
        return json_response(wrap(report))

    return await service.thread_pools.background.run(render, account, may_refuse=False)


async def _reserve(memory: Reservation, rows: int) -> None:
    try:
        await memory.resize(memory.size + rows * _ROW_BYTES)
    except RequestError as error:
        if error.problem is not Problem.TOO_LARGE:
            raise
        message = "The report is too long for the router's memory. Give `since` and `until`."
        raise RequestError(error.problem, message, "since") from None
