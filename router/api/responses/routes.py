from starlette.routing import Route

from router.service import Service


class Responses:
    def __init__(self, service: Service) -> None:
        self._service = service

    def routes(self, base: str) -> list[Route]:
        return []
