"""The Ray Serve deployment of routers."""

import asyncio

from ray import serve
from starlette.applications import Starlette

from baton.directory import Directory
from baton.specs import GroupSpec
from router.api.grpc.server import start_grpc
from router.api.routes import build_app
from router.service import Service


@serve.deployment
@serve.ingress()
class Router:
    async def __init__(  # type: ignore[misc]
        self,
        groups: list[GroupSpec],
        directory: Directory,
        grpc_address: tuple[str, int],
        workers: object,  # only makes Serve deploy them with the router; requests go over links
    ) -> None:
        self._service = Service(groups, directory)
        self._watcher = asyncio.create_task(self._service.watch())
        self._grpc = await start_grpc(self._service, *grpc_address)

    def __serve_build_asgi_app__(self) -> Starlette:
        return build_app(self._service)

    async def check_health(self) -> None:
        if self._watcher.done():
            raise RuntimeError("the router no longer follows the workers")
