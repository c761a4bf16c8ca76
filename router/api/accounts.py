"""What an account may learn of itself: its limits and its usage."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec import Struct
from starlette.requests import Request as HttpRequest
from starlette.responses import Response

from router.accounts.report import Report, UsageQuery, as_csv, read_report
from router.api.http.delivery import json_response
from router.api.http.parsing import read_query
from router.api.workers_ai.replies import envelope
from router.batch.submissions import batch_bytes, batch_items
from router.errors import Problem, RequestError
from router.service import Service
from router.store.database import Unavailable


class Account(Struct, kw_only=True):
    """A limit of 0 is none."""

    account: str
    key_id: str | None
    is_admin: bool
    requests_per_minute: int
    tokens_per_minute: int
    max_batch_items: int
    max_batch_bytes: int


class Accounts:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def own(self, http: HttpRequest) -> Response:
        caller, queue = http.state.caller, self._service.settings.queue
        requests, tokens = self._service.limiter.limits(caller.account)
        account = Account(
            account=caller.account,
            key_id=caller.key or None,
            is_admin=caller.is_admin,
            requests_per_minute=requests,
            tokens_per_minute=tokens,
            max_batch_items=batch_items(queue),
            max_batch_bytes=batch_bytes(queue),
        )
        return json_response(account)

    async def usage(self, http: HttpRequest) -> Response:
        query, account = read_query(http, UsageQuery), http.state.caller.account
        if query.account not in (None, account):
            message = "Another account's usage is at /admin/usage, for admin keys."
            raise RequestError(Problem.FORBIDDEN, message, "account")
        query.account = account
        return await usage_response(self._service, query, envelope)


async def usage_response(
    service: Service, query: UsageQuery, wrap: Callable[[Report], Any] = lambda report: report
) -> Response:
    with suppress(RequestError):  # a model that is no longer served still has its bills
        query.model = query.model and service.model(query.model).spec.name
    with suppress(Unavailable):  # a full disk can still be read
        await service.ledger.flush()
    report = await service.database.read(read_report, query)
    if query.format == "csv":
        return Response(as_csv(report), media_type="text/csv")
    return json_response(wrap(report))
