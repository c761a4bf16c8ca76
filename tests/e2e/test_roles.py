"""A real cluster whose auto workers change role as its load shifts."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count

import pytest
import yaml

from tests.support.http import cached, events, streamed_text, wait_for
from tests.support.server import PATIENT, Server
from tests.support.submits import prompt

pytestmark = pytest.mark.slow

WORKERS, MAX_RUNNING = 3, 4
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def cluster(tmp_path, tiny_folder):
    group = {"role": "auto", "replicas": WORKERS, "max_running": MAX_RUNNING, "threads": 1}
    # Roles follow the load within a few TTFT targets. However slow the machine, none is refused.
    targets = {"ttft": 1, "deadline": PATIENT}
    model = {"source": str(tiny_folder), "groups": [group], "targets": targets}
    (tmp_path / "cluster.yaml").write_text(yaml.safe_dump({"models": [model]}))
    with Server(tmp_path, "--config", "cluster.yaml", "--kv-memory", "256MiB") as server:
        yield server


def complete(cluster, tokens, headers=None, **fields):
    body = GREEDY | {"prompt": tokens} | fields
    reply = cluster.http.post("/v1/completions", json=body, headers=headers)
    assert reply.status_code == 200, reply.text
    return reply


def stream(cluster, seed):
    frames = events(complete(cluster, prompt(40, seed), max_tokens=300, stream=True).text)
    assert frames[-1] == "[DONE]" and not any("error" in frame for frame in frames), frames[-2:]
    return streamed_text(frames)


def cached_on(cluster, worker):
    pins = {"x-baton-decode": worker, "x-baton-prefill": "local"}
    return cached(complete(cluster, prompt(200, worker), pins, max_tokens=1).json())


@contextmanager
def clients(number, send):
    """Each client calls `send` again and again. A failed call fails the test."""
    stop = threading.Event()

    def repeat(client):
        while not stop.is_set():
            send(client)

    with ThreadPoolExecutor(number) as threads:
        running = [threads.submit(repeat, client) for client in range(number)]
        try:
            yield
        finally:
            stop.set()
            for each in running:
                each.result()


def test_roles_follow_the_load_and_workers_keep_their_streams_and_caches(cluster):
    pids, seeds = {worker["id"]: worker["pid"] for worker in cluster.workers()}, count(2)
    expected = [stream(cluster, seed) for seed in range(2)]
    assert [cached_on(cluster, worker) for worker in pids] == [0] * WORKERS

    def generate(client):
        assert stream(cluster, client % 2) == expected[client % 2] != ""

    def read(_):
        complete(cluster, prompt(1500, next(seeds)), max_tokens=1)

    def wait_for_decoders(number):
        wait_for(lambda: len(cluster.workers("decode")) == number, 120)

    wait_for_decoders(2)
    with clients(1, generate):
        with clients(WORKERS * MAX_RUNNING, generate):
            wait_for_decoders(WORKERS)
        with clients(6, read):
            wait_for_decoders(1)
    cluster.wait_until_drained()

    workers = cluster.workers()
    assert {worker["id"]: worker["pid"] for worker in workers} == pids
    assert sum(worker["role_changes"] for worker in workers) >= 4
    assert [cached_on(cluster, worker) for worker in pids] == [192] * WORKERS
    assert cluster.http.get("/admin/status").json()["failovers"] == 0
