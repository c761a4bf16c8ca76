"""A client for the batch API that waits out a full queue or a cluster's restart."""

from typing import Any
from urllib.parse import quote, urlencode

import msgspec

from baton.errors import SetupError
from cluster.client import Client, Retry, account_path
from cluster.output.printing import note

_RETRY = Retry(None, max_wait=5, outage_seconds=600, on_first_wait=lambda e: note(f"{e} Waiting."))


class _Responses(msgspec.Struct):
    responses: list[dict[str, msgspec.Raw]]  # raw, so that numbers are not reformatted


class _Results(msgspec.Struct):
    result: _Responses


class BatchClient:
    def __init__(self, url: str, key: str | None) -> None:
        self._client, self._retrying = Client(url, key), Client(url, key, retry=_RETRY)
        self.account = self._client.call("/account")
        self._base = account_path(self.account["account"])

    def only_model(self) -> str:
        names = [model["id"] for model in self._client.call("/v1/models")["data"]]
        if len(names) > 1:
            raise SetupError(f"Choose with --model: this cluster has {', '.join(names)}.")
        return names[0]

    def submit(self, model: str, body: bytes, key: str) -> str:
        path = f"{self._run_path(model)}?queueRequest=true"
        return self._retrying.call(path, body, idempotency_key=key)["result"]["request_id"]

    def progress(self, batch: str) -> dict[str, Any]:
        return self._retrying.call(self._batch_path(batch))["result"]

    def find(self, batch: str) -> dict[str, Any]:
        """Like `cancel` and `newest`, this reaches every account's batches with an admin key."""
        if self.account["is_admin"]:
            return self._retrying.call(self._batch_path(batch, "/admin"))
        return self.progress(batch)

    def cancel(self, batch: str) -> dict[str, Any]:
        if self.account["is_admin"]:
            return self._client.call(self._batch_path(batch, "/admin") + "/cancel", b"")
        return self._client.call(self._batch_path(batch) + "/cancel", b"")["result"]

    def newest(self, limit: int, before: str | None, account: str | None) -> list[dict[str, Any]]:
        query = urlencode({"limit": limit, "before": before or "", "account": account or ""})
        if self.account["is_admin"] or account not in (None, self.account["account"]):
            return self._client.call(f"/admin/batches?{query}")["batches"]
        return self._client.call(f"{self._base}/batches?{query}")["result"]

    def responses(self, ended: dict[str, Any]) -> list[dict[str, Any]]:
        poll = {"request_id": ended["request_id"]}
        data = self._retrying.request(self._run_path(ended["model"]), poll).content
        return msgspec.json.decode(data, type=_Results).result.responses

    def _run_path(self, model: str) -> str:
        return f"{self._base}/run/{quote(model, safe='', errors='replace')}"

    def _batch_path(self, batch: str, base: str | None = None) -> str:
        return f"{base or self._base}/batches/{quote(batch.strip(), safe='', errors='replace')}"
