"""What the routes that change something share."""

from typing import TypeVar

from starlette.requests import Request as HttpRequest

from router.admin.actors import RemoteAdmin
from router.api.http.parsing import parse, run_parser
from router.api.http.uploads import read_bytes
from router.service import Service

_Body = TypeVar("_Body")


async def read_body(service: Service, http: HttpRequest, kind: type[_Body]) -> _Body:
    data, threads = await read_bytes(http), service.thread_pools.interactive
    return await run_parser(http, lambda: parse(data, kind), len(data), threads)


def actor_of(service: Service, http: HttpRequest) -> RemoteAdmin:
    """From here on the transaction checks the key, so a change that commits is always reported.

    Otherwise a key that revoked itself would get a 401.
    """
    http.state.call.is_revocable = False
    return RemoteAdmin(http.state.caller, service.settings)
