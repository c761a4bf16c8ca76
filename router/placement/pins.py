"""Pins: request headers by which an operator chooses the workers, overriding the cost model."""

from collections.abc import Mapping
from dataclasses import dataclass

from baton.specs import Role
from router.errors import Problem, RequestError, invalid
from router.placement.view import WorkerView

LOCAL = "local"
DECODE_HEADER, PREFILL_HEADER = "x-baton-decode", "x-baton-prefill"


@dataclass(frozen=True)
class Pin:
    """Worker ids. None leaves that choice to the cost model."""

    decode: str | None = None
    prefill: str | None = None  # or `LOCAL`. Either way, no prefix is fetched from a peer

    def __bool__(self) -> bool:
        return bool(self.decode or self.prefill)

    @property
    def is_remote(self) -> bool:
        return self.prefill not in (None, LOCAL)

    def groups(self, workers: Mapping[str, WorkerView], model: str) -> frozenset[str]:
        """Returns the pinned workers' groups, or raises if a worker cannot take its role."""
        found = [_find(workers, self.decode, "decode", model)] if self.decode else []
        if self.prefill and self.is_remote:
            if self.prefill == self.decode and found[0].info.role == "auto":
                raise invalid(PREFILL_HEADER, f"{self.decode} also decodes, so send `{LOCAL}`")
            found.append(_find(workers, self.prefill, "prefill", model))
        return frozenset(worker.info.group for worker in found)


NO_PIN = Pin()


def read_pin(headers: Mapping[str, str], *, is_admin: bool) -> Pin:
    pin = Pin(headers.get(DECODE_HEADER) or None, headers.get(PREFILL_HEADER) or None)
    if pin and not is_admin:
        header = DECODE_HEADER if pin.decode else PREFILL_HEADER
        raise RequestError(Problem.FORBIDDEN, f"Only an admin key may send `{header}`.", header)
    return pin


def unusable_pin(pin: Pin) -> RequestError:
    complaint = (
        "the pinned workers cannot serve this request: one has left, has too small a pool, "
        "or has other weights than the rest"
    )
    return invalid(DECODE_HEADER if pin.decode else PREFILL_HEADER, complaint)


def _find(workers: Mapping[str, WorkerView], name: str, role: Role, model: str) -> WorkerView:
    header = DECODE_HEADER if role == "decode" else PREFILL_HEADER
    if not (worker := workers.get(name)):
        raise invalid(header, f"there is no worker {name[:100]!r}; /admin/status lists them")
    if worker.info.role not in (role, "auto"):
        raise invalid(header, f"{name} is a {worker.role} worker")
    if worker.info.model != model:
        raise invalid(header, f"{name} serves {worker.info.model}, not {model}")
    if worker.load.is_draining:
        raise invalid(header, f"{name} is draining")
    return worker
