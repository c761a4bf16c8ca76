"""A client of the asynchronous API, and a receiver of its webhooks."""

import asyncio
import base64
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import standardwebhooks

from router.accounts.keys import id_of
from router.settings import Webhook
from tests.support.databases import make_key

SECRET = base64.b64encode(b"s" * 32).decode()


def item(text, max_tokens=4, **fields):
    sampling = {"max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}
    return {"prompt": text, "raw": True} | sampling | fields


def items_running(service):
    states = (generation.state for generation in service.fleet.generations.values())
    return [state for state in states if state.submit.is_background]


def text_of(response):
    return response["result"]["choices"][0]["message"]["content"]


class Account:
    def __init__(self, http, model="tiny", name="default", key=None):
        self.http, self.model, self.name = http, model, name
        self.headers = {"authorization": f"Bearer {key}"} if key else {}
        self.key_id = key and id_of(key)
        self.base = f"/client/v4/accounts/{name}/ai"

    @classmethod
    def new(cls, rig, name, **options):
        key = make_key(rig.settings.database, name, **options)
        return cls(rig.http, rig.groups[0].model.name, name, key)

    def get(self, path, **query):
        return self.http.get(self.base + path, params=query, headers=self.headers)

    def run(self, body, query="", **headers):
        given = {"content": body} if isinstance(body, bytes) else {"json": body}
        headers = {name.replace("_", "-"): value for name, value in headers.items()} | self.headers
        return self.http.post(f"{self.base}/run/{self.model}{query}", headers=headers, **given)

    def offer(self, requests, **headers):
        body = requests if isinstance(requests, bytes) else {"requests": requests}
        return self.run(body, "?queueRequest=true", **headers)

    def cancel(self, batch):
        return self.http.post(f"{self.base}/batches/{batch}/cancel", headers=self.headers)

    async def submit(self, requests, **headers):
        reply = await self.offer(requests, **headers)
        assert reply.status_code == 202, reply.text
        return reply.json()["result"]["request_id"]

    async def progress(self, batch):
        return (await self.get(f"/batches/{batch}")).json()["result"]

    async def results(self, batch):
        deadline = time.monotonic() + 90
        while (reply := await self.run({"request_id": batch})).status_code == 202:
            assert time.monotonic() < deadline, reply.text
            await asyncio.sleep(0.03)
        assert reply.status_code == 200, reply.text
        return reply.json()["result"]

    async def responses(self, requests):
        return (await self.results(await self.submit(requests)))["responses"]

    async def total(self):
        return (await self.get("/usage")).json()["result"]["total"]


class Receiver(ThreadingHTTPServer):
    """Records the events with a valid signature. Its first replies have the statuses `refusals`."""

    def __init__(self, *refusals):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.refusals, self.events, self.offered = list(refusals), {}, []
        self.url = f"http://127.0.0.1:{self.server_port}/events"
        self.webhook = Webhook(url=self.url, secret=SECRET)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def kinds(self, batch):
        own = (e for e in list(self.events.values()) if e["payload"]["requestId"] == batch)
        return [event["type"].removeprefix("cf.workersAi.model.batch.") for event in own]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        standardwebhooks.Webhook(f"whsec_{SECRET}").verify(body, dict(self.headers))
        self.server.offered.append(name := self.headers["webhook-id"])
        status = self.server.refusals.pop(0) if self.server.refusals else 204
        if status == 204:
            self.server.events[name] = json.loads(body)
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass
