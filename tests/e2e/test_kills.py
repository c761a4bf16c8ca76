"""Routers, workers and the whole cluster are SIGKILLed at random moments while batches run."""

import random
import secrets
import threading
import time
from contextlib import suppress

import httpx
import psutil
import pytest
import yaml

from tests.support.batches import SECRET, Receiver, item
from tests.support.databases import make_key, query
from tests.support.http import wait_for
from tests.support.server import Server, survivors

RUN = "/client/v4/accounts/acme/ai/run/tiny"
ITEMS, TOKENS = 6, 40


class Submitter(threading.Thread):
    """Repeats each submit until it is acknowledged, as a careful client does."""

    def __init__(self):
        super().__init__(daemon=True)
        self.http, self.batches, self.stop = None, [], threading.Event()

    def run(self):
        while not self.stop.wait(0.4):
            name = str(len(self.batches))
            body = [
                item(f"{name} {n}", TOKENS, external_reference=f"{name}/{n}") for n in range(ITEMS)
            ]
            while not (batch := self._submit(name, body)):
                time.sleep(0.2)
            self.batches.append(batch)

    def _submit(self, name, requests):
        with suppress(httpx.TransportError, RuntimeError):  # the second, from a closed client
            sent = {"json": {"requests": requests}, "headers": {"idempotency-key": name}}
            reply = self.http.post(RUN + "?queueRequest=true", timeout=5, **sent)
            return reply.status_code == 202 and reply.json()["result"]["request_id"]


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: not survivors(processes))


def kill_while_items_run(server, rng, victims):
    def running_workers():
        with suppress(httpx.TransportError, ValueError):
            return [w for w in server.workers() if w["background"]["running"]]

    for victim in victims:
        time.sleep(rng.uniform(0, 1.5))
        worker = psutil.Process(rng.choice(wait_for(running_workers, 120))["pid"])
        everything = [psutil.Process(server.process.pid), *server.descendants()]
        kill(
            {"worker": [worker], "router": rng.sample(server.routers(), 1)}.get(victim, everything)
        )


LONG = [pytest.mark.long, pytest.mark.timeout(1800)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("location", "rounds"),
    [("sqlite", 1), *(pytest.param(kind, 6, marks=LONG) for kind in ("sqlite", "postgresql"))],
    indirect=["location"],
)
def test_every_acknowledged_item_has_one_result_and_one_bill(
    tiny_folder, tmp_path, location, rounds
):
    print("seed", seed := secrets.token_hex(4))
    rng, submitter = random.Random(seed), Submitter()
    headers = {"authorization": f"Bearer {make_key(location, 'acme', is_admin=True)}"}
    groups = [{"role": "decode", "replicas": 2, "kv_memory": "16MiB", "max_running": 4}]

    def cluster(receiver):
        config = {
            "models": [{"source": str(tiny_folder), "name": "tiny", "groups": groups}],
            **{"routers": 2, "database": location, "queue": {"lease_seconds": 2, "max_tries": 20}},
            "webhooks": [{"url": receiver.url, "secret": SECRET}],
        }
        (tmp_path / "cluster.yaml").write_text(yaml.safe_dump(config))
        server = Server(tmp_path, "--config", "cluster.yaml")
        server.http.headers.update(headers)
        submitter.http = server.http
        return server

    with Receiver() as receiver:
        for number in range(rounds):
            with cluster(receiver) as server:
                if not number:
                    submitter.start()
                victims = rng.sample(["router", "worker"] * min(rounds, 2), 2 * min(rounds, 2))
                kill_while_items_run(server, rng, [*victims, "cluster"])
        submitter.stop.set()
        with cluster(receiver) as server:
            submitter.join(60)
            batches = submitter.batches
            wait_for(lambda: all(len(receiver.kinds(batch)) == 2 for batch in batches), 300)
            for number, batch in enumerate(batches):
                assert sorted(receiver.kinds(batch)) == ["queued", "succeeded"]
                responses = server.http.post(RUN, json={"request_id": batch}).json()["result"][
                    "responses"
                ]
                results = [(each["external_reference"], each["success"]) for each in responses]
                assert results == [(f"{number}/{n}", True) for n in range(ITEMS)]
            total = server.http.get("/admin/usage").json()["total"]
    count = ITEMS * len(batches)
    assert (total["requests"], total["output_tokens"]) == (count, count * TOKENS) != (0, 0)
    assert query(location, "SELECT count(*) FROM batches") == [(len(batches),)]
