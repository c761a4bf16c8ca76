"""The Ray Serve deployment of routers."""

import asyncio
from contextlib import suppress

from ray import serve
from ray.serve._private import replica
from starlette.applications import Starlette

from baton.directory import Directory
from baton.specs import GroupSpec
from router.api.app import build_app
from router.api.grpc.server import start_grpc
from router.background_tasks import run_background_tasks
from router.control import control_socket
from router.service import Service
from router.settings import Settings
from router.telemetry.log import log_bare_lines

DRAIN_SECONDS = 3600  # for a router that is being replaced to finish its requests
_FIRST_LINKS_SECONDS = 2


@serve.deployment
@serve.ingress()
class Router:
    async def __init__(  # type: ignore[misc]
        self,
        groups: list[GroupSpec],
        directory: Directory,
        settings: Settings,
        grpc_address: tuple[str, int],
        others: object,  # makes Serve deploy the workers too; requests reach them over links
    ) -> None:
        log_bare_lines()
        _leave_requests_to_the_router()
        self._service = Service(groups, directory, settings)
        self._tasks = asyncio.create_task(self._run())
        await self._service.fleet.await_links(_FIRST_LINKS_SECONDS)
        self._grpc = await start_grpc(self._service, *grpc_address)

    async def _run(self) -> None:
        async with control_socket(self._service):
            await run_background_tasks(self._service)

    def __serve_build_asgi_app__(self) -> Starlette:
        return build_app(self._service)

    async def __del__(self) -> None:
        """Serve awaits this once the router has answered its HTTP requests."""
        with suppress(AttributeError):  # if `__init__` failed
            self._service.is_stopping = True
            await self._grpc.stop(DRAIN_SECONDS)
            await self._service.drain()
            self._tasks.cancel()
            await asyncio.wait([self._tasks])
            await self._service.observer.close()

    async def check_health(self) -> None:
        if self._tasks.done():
            raise RuntimeError("a background task has failed") from self._tasks.exception()


def _leave_requests_to_the_router() -> None:
    """To notice a disconnect, Serve would read every body into memory, with no key or limit.

    It would also answer a time-out in plain text. Only each request's headers can turn these off.
    """
    replica.parse_disconnect_disabled_header = lambda headers: True
    replica.parse_request_timeout_header = lambda headers, default_timeout_s: None
