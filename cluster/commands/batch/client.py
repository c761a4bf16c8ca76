"""The asynchronous API as the commands use it: patient with a cluster that is restarting."""

import time
from collections.abc import Callable
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

import msgspec

from baton.errors import SetupError
from cluster.client import Client, TryAgain, account_path
from cluster.output.printing import note

_Result = TypeVar("_Result")

_OUTAGE_SECONDS = 600


class _Responses(msgspec.Struct):
    responses: list[dict[str, msgspec.Raw]]  # raw, so that numbers stay as they were written


class _Results(msgspec.Struct):
    result: _Responses


class BatchClient:
    def __init__(self, url: str, key: str | None) -> None:
        self._client = Client(url, key)
        self.account = self._client.call("/account")
        self._base = account_path(self.account["account"])

    def only_model(self) -> str:
        names = [card["id"] for card in self._client.call("/v1/models")["data"]]
        if len(names) > 1:
            raise SetupError(f"Choose with --model: this cluster has {', '.join(names)}.")
        return names[0]

    def submit(self, model: str, body: bytes, key: str) -> str:
        path = f"{self._run_path(model)}?queueRequest=true"
        reply = _patiently(lambda: self._client.call(path, body, idempotency_key=key))
        return reply["result"]["request_id"]

    def progress(self, batch: str) -> dict[str, Any]:
        return _patiently(lambda: self._client.call(self._batch_path(batch)))["result"]

    def cancel(self, batch: str) -> dict[str, Any]:
        return self._client.call(self._batch_path(batch) + "/cancel", b"")["result"]

    def newest(self, limit: int, before: str | None) -> list[dict[str, Any]]:
        query = urlencode({"limit": limit, "before": before or ""})
        return self._client.call(f"{self._base}/batches?{query}")["result"]

    def responses(self, ended: dict[str, Any]) -> list[dict[str, Any]]:
        poll = msgspec.json.encode({"request_id": ended["request_id"]})
        data = _patiently(lambda: self._client.fetch(self._run_path(ended["model"]), poll))
        return msgspec.json.decode(data, type=_Results).result.responses

    def _run_path(self, model: str) -> str:
        return f"{self._base}/run/{quote(model, safe='', errors='replace')}"

    def _batch_path(self, batch: str) -> str:
        return f"{self._base}/batches/{quote(batch.strip(), safe='', errors='replace')}"


def _patiently(call: Callable[[], _Result]) -> _Result:
    """A full queue is waited out, however long that takes."""
    deadline, said = time.monotonic() + _OUTAGE_SECONDS, False
    while True:
        try:
            return call()
        except TryAgain as error:
            if error.is_full:
                deadline = time.monotonic() + _OUTAGE_SECONDS
            elif time.monotonic() > deadline:
                raise
            if not said:
                note(f"{error} Waiting.")
            said = True
            time.sleep(min(error.seconds, 5))
