"""Logs which UCX transport KV transfers use. A failure here never disturbs a transfer."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kvtransfer.transport import ucx

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 1.0
_ROUTES = {"self": "in this process", "intra-node": "on this node", "inter-node": "on another node"}
_RDMA = ("rc_", "dc_", "srd")


class TransportReporter:
    """`used` maps each route that reads have taken to its transport, both in UCX's names."""

    def __init__(self, *, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._log: ucx.Log | None = None
        self._peers: set[bytes] = set()
        self._drained_at = 0.0
        self.used: dict[str, str] = {}

    @contextmanager
    def starting(self) -> Iterator[None]:
        """NIXL must be loaded, and its agent created, inside this context."""
        with _best_effort():
            self._log = ucx.process_log()
        settings = self._log.environment if self._log else {}
        os.environ.update(settings)
        try:
            yield
            with _best_effort():
                log_transports(ucx.resources(), on_gpu=self._on_gpu)
        finally:
            for name in settings:  # a child process has no such log
                os.environ.pop(name, None)
            self.drain_log()

    def tick(self, now: float) -> None:
        if now - self._drained_at > _DRAIN_SECONDS:
            self._drained_at = now
            self.drain_log()

    def drain_log(self) -> None:
        """Forwards UCX's own warnings to Python's log."""
        with _best_effort():
            if self._log:
                self._log.drain()

    def read_from(self, peer: bytes) -> None:
        """UCX logs a choice of transport only once, so only the first peer to use it is named."""
        if peer in self._peers or not self._log:
            return
        self._peers.add(peer)
        self.drain_log()
        for route, transport in self._log.chosen.copy().items():
            if self.used.get(route) != transport:
                self.used[route] = transport
                level = logging.WARNING if "tcp/" in transport else logging.INFO
                name, place = peer.decode(errors="replace"), _ROUTES.get(route, route)
                logger.log(level, "KV from %s, %s, came over %s.", name, place, transport)

    def forget(self, peer: bytes) -> None:
        self._peers.discard(peer)


def log_transports(resources: Sequence[str], *, on_gpu: bool) -> None:
    """Logs UCX's best transport for each route. Only a read shows whether a peer can use it."""
    direct = _matching(resources, "cuda_ipc/" if on_gpu else "cma/")
    rdma, tcp = _matching(resources, *_RDMA), _matching(resources, "tcp/")
    within = direct or rdma or tcp or ["nothing"]
    between = rdma or [resource for resource in tcp if resource != "tcp/lo"]
    logger.info(
        "KV will move over %s within this node, and %s.",
        ", ".join(within),
        f"over {', '.join(between)} between nodes" if between else "cannot leave it",
    )
    if on_gpu and within == tcp:
        logger.warning("KV will move between this node's GPUs over TCP, as UCX has no cuda_ipc.")
    if on_gpu and between and not rdma:
        logger.warning("KV will move between nodes over TCP, as UCX has no RDMA device.")


def _matching(resources: Sequence[str], *prefixes: str) -> list[str]:
    return [resource for resource in resources if resource.startswith(prefixes)]


@contextmanager
def _best_effort() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        logger.debug("UCX could not be asked about its transports: %r", error)
