"""A client for the batch API that waits out a full queue or a cluster's restart."""

from contextlib import suppress
from typing import Any
from urllib.parse import quote, urlencode

import httpx
import msgspec

from baton.errors import SetupError
from cluster.client import Client, Retry, account_path
from cluster.commands.batch.request_file import Part
from cluster.output.printing import note
from router.batch.formats import ID_PREFIXES, MESSAGES

_RETRY = Retry(None, max_wait=5, outage_seconds=600, on_first_wait=lambda e: note(f"{e} Waiting."))
_SUBMIT_SECONDS = 600  # a large file is checked and queued before the reply
_FORM = {"purpose": "batch"}  # with no early expiry, since a queue may be full for days


class _Responses(msgspec.Struct):
    responses: list[dict[str, msgspec.Raw]]  # raw, so that numbers are not reformatted


class _Results(msgspec.Struct):
    result: _Responses


class _Line(msgspec.Struct):
    id: str


class BatchClient:
    def __init__(self, url: str, key: str | None) -> None:
        self._client, self._retrying = Client(url, key), Client(url, key, retry=_RETRY)
        self._submitting = Client(url, key, _SUBMIT_SECONDS, _RETRY)
        self.account = self._client.call("/account")
        self._base = account_path(self.account["account"])
        self._sees_all = self.account["is_admin"] or self.account["is_read_only"]

    def only_model(self) -> str:
        names = [model["id"] for model in self._client.call("/v1/models")["data"]]
        if len(names) > 1:
            raise SetupError(f"Choose with --model: this cluster has {', '.join(names)}.")
        return names[0]

    def submit(self, model: str, part: Part, key: str) -> str:
        call = self._submitting.call
        if part.endpoint == MESSAGES:
            return call("/v1/messages/batches", part.body, idempotency_key=key)["id"]
        if part.endpoint:
            return self._submit_file(part, key)
        path = f"{self._run_path(model)}?queueRequest=true"
        return call(path, part.body, idempotency_key=key)["result"]["request_id"]

    def progress(self, batch: str) -> dict[str, Any]:
        return self._retrying.call(self._batch_path(batch))["result"]

    def find(self, batch: str) -> dict[str, Any]:
        """Like `cancel` and `newest`, this reaches every account's batches with an admin key."""
        if self._sees_all:
            return self._retrying.call(self._batch_path(batch, "/admin"))
        return self.progress(batch)

    def cancel(self, batch: str) -> dict[str, Any]:
        if self.account["is_admin"]:
            return self._client.call(self._batch_path(batch, "/admin") + "/cancel", b"")
        return self._client.call(self._batch_path(batch) + "/cancel", b"")["result"]

    def newest(self, limit: int, before: str | None, account: str | None) -> list[dict[str, Any]]:
        query = urlencode({"limit": limit, "before": before or "", "account": account or ""})
        if self._sees_all or account not in (None, self.account["account"]):
            return self._client.call(f"/admin/batches?{query}")["batches"]
        return self._client.call(f"{self._base}/batches?{query}")["result"]

    def result_lines(self, ended: dict[str, Any], first: int) -> list[bytes]:
        """In the shape of the batch's API, and in order. Workers AI's are numbered from `first`."""
        batch, request = ended["request_id"], self._retrying.request
        if batch.startswith(ID_PREFIXES["anthropic"]):
            return request(f"/v1/messages/batches/{batch}/results").content.splitlines()
        if batch.startswith(ID_PREFIXES["openai"]):
            found = _checked(self._retrying.call(f"/v1/batches/{batch}"))
            files = filter(None, (found["output_file_id"], found["error_file_id"]))
            lines = b"".join(request(f"/v1/files/{file}/content").content for file in files)
            return sorted(lines.splitlines(), key=lambda x: msgspec.json.decode(x, type=_Line).id)
        data = request(self._run_path(ended["model"]), {"request_id": batch}).content
        responses = enumerate(msgspec.json.decode(data, type=_Results).result.responses, first)
        encoded = (msgspec.json.encode(entry | {"id": number}) for number, entry in responses)
        return [msgspec.json.format(line, indent=-1) for line in encoded]

    def _submit_file(self, part: Part, key: str) -> str:
        call = self._submitting.call
        form = httpx.Request("POST", "", data=_FORM, files={"file": ("requests.jsonl", part.body)})
        file = call("/v1/files", form.read(), content_type=form.headers["content-type"])["id"]
        try:
            body = {"input_file_id": file, "endpoint": part.endpoint, "completion_window": "24h"}
            return _checked(call("/v1/batches", body, idempotency_key=key))["id"]
        finally:
            with suppress(SetupError):  # it expires in any case
                self._client.call(f"/v1/files/{file}", method="DELETE")

    def _run_path(self, model: str) -> str:
        return f"{self._base}/run/{quote(model, safe='', errors='replace')}"

    def _batch_path(self, batch: str, base: str | None = None) -> str:
        return f"{base or self._base}/batches/{quote(batch.strip(), safe='', errors='replace')}"


def _checked(batch: dict[str, Any]) -> dict[str, Any]:
    if batch["errors"]:
        raise SetupError(f"The batch {batch['id']} failed. {batch['errors']['data'][0]['message']}")
    return batch
