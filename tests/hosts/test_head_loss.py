"""A cluster with PostgreSQL loses its head, and parts of it, under load. In order."""

import json
import re
import shlex
import shutil
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support.databases import _programs
from tests.support.hosts import HOME
from tests.support.http import events, wait_for
from tests.support.models import write_tiny_model
from tests.support.ray_up import URL, new_operator

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1200)]

NODES = {"head": URL, "first": "http://10.0.0.2:8000", "second": "http://10.0.0.3:8000"}
OTHERS = [NODES["first"], NODES["second"]]
ROUTER, WORKER = "ServeReplica:baton:router", "ServeReplica:baton:(prefill|decode)|_RankActor"
EVERYTHING = "^(?!.*sshd)"
STATE = f"{HOME}/.local/state/baton"
LONG = 6000  # tokens, which take the tiny model some seconds


@pytest.fixture(scope="module")
def operator(tmp_path_factory):
    model = write_tiny_model(tmp_path_factory.mktemp("tiny"), max_position_embeddings=8192)
    with new_operator(tmp_path_factory.mktemp("hosts")) as operator:
        for host in operator.hosts.values():
            shutil.copytree(model, host.home / "tiny")
        start_postgres(operator.laptop)
        operator.hosts["head"].run(f"mkdir -p {STATE} && mount -t tmpfs -o size=600m none {STATE}")
        operator.file["database"] = f"postgresql://baton@{operator.laptop.address}/postgres"
        small = {"threads": 1, "kv_memory": "64MiB"}
        groups = [{"role": "prefill", "tp": 2} | small, {"role": "decode"} | small]
        operator.file["models"] = [{"source": f"{HOME}/tiny", "groups": groups}]
        yield operator


def start_postgres(host):
    run = f"setpriv --reuid nobody {_programs()}"
    host.run(
        f"{run}/initdb -D pg --no-sync --auth=trust --username=baton --encoding=UTF8"
        " && echo 'host all all 10.0.0.0/24 trust' >> pg/pg_hba.conf"
        f" && {run}/pg_ctl -D pg start --wait -l pg/log -o \"-h {host.address} -k ''\"",
        "/tmp",
    )


def completion(operator, url, tokens, **more):
    body = {"prompt": "Once upon a time " * 8, "max_tokens": tokens, "ignore_eos": True} | more
    key = f"authorization: Bearer {operator.key}"
    return shlex.join(["curl", "-sSN", "-H", key, "-d", json.dumps(body), f"{url}/v1/completions"])


def pids(operator, pattern, nodes=("first", "second")):
    return {process.pid for node in nodes for process in operator.hosts[node].processes(pattern)}


def kill(operator, node, pattern):
    processes = operator.hosts[node].processes(pattern)
    assert processes
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return processes


def identities(operator, url=OTHERS[0]):
    ids = {worker["id"] for worker in operator.status(url)["workers"]}
    return ids, pids(operator, WORKER), pids(operator, ROUTER)


def await_whole(operator):
    """Waits until Serve has every replica running, and all three addresses are ready."""
    head = operator.hosts["head"]
    wait_for(lambda: all(operator.call(f"{url}/health")[0] == 200 for url in NODES.values()), 400)
    wait_for(lambda: "status: RUNNING" in head.run("serve status", status=None), 400)
    wait_for(lambda: [len(pids(operator, ROUTER, [node])) for node in NODES] == [1, 1, 1], 120)


@contextmanager
def load(operator, urls):
    """Sends requests to each URL in turn, and fails if any does. Yields a wait for more of them."""
    log, running = operator.laptop.home / "codes", operator.laptop.home / "running"
    log.write_text("")
    running.touch()
    calls = (
        rf"{completion(operator, url, 4)} -m 60 -o /dev/null -w '%{{http_code}}\n'" for url in urls
    )
    loop = f"while [ -e running ]; do {'; '.join(calls)}; sleep 0.5; done >> codes 2>&1"
    client = operator.laptop.start(loop)

    def await_more(count=3):
        wanted = len(log.read_text().splitlines()) + count * len(urls)
        wait_for(lambda: len(log.read_text().splitlines()) >= wanted, 120)

    try:
        await_more(1)
        yield await_more
        await_more(1)
    finally:
        running.unlink()
        client.communicate(timeout=200)
    assert set(log.read_text().splitlines()) == {"200"}


@contextmanager
def streams(operator, urls):
    """Each stream must be running before and after the block, and then give all its tokens."""
    options = {"stream": True, "stream_options": {"include_usage": True}}
    files = {url: operator.laptop.home / f"stream-{index}" for index, url in enumerate(urls)}
    clients = []
    for url, file in files.items():
        file.write_text("")
        command = f"{completion(operator, url, LONG, **options)} > {file.name}"
        clients.append(operator.laptop.start(command))
    wait_for(lambda: all(file.read_text() for file in files.values()))
    yield clients
    for client, file in zip(clients, files.values(), strict=True):
        assert client.communicate(timeout=400)[0] == ""
        *_, last, end = events(file.read_text())
        assert (last["usage"]["completion_tokens"], end) == (LONG, "[DONE]")


def test_with_postgresql_each_named_node_gets_a_router(operator):
    operator.ray("up")
    said = operator.run("deploy")
    (operator.key,) = re.findall(r"baton_\w{61}", said)
    assert f"It answers at {' and '.join(NODES.values())}." in " ".join(said.split())
    for node, url in NODES.items():
        host = operator.hosts[node]
        assert operator.call(f"{url}/v1/models", key="")[0] == 401
        assert len(pids(operator, ROUTER, [node])) == 1
        assert host.run("ss -Hltn sport = 9000")
        assert host.run("ss -Hltn sport = 30000").split()[3] == f"{host.address}:30000"


def test_the_others_serve_without_the_head_which_then_takes_its_workers_back(operator):
    before, head = identities(operator), operator.hosts["head"]
    with load(operator, OTHERS) as await_more:
        with streams(operator, OTHERS) as clients:
            kill(operator, "head", EVERYTHING)
            assert [client.poll() for client in clients] == [None, None]
        head.run("rm -rf /tmp/ray /tmp/baton-0 /tmp/haproxy-serve")  # as a reboot would
        assert not operator.runs_ray("head")
        await_more()

        # A link that closes meanwhile is opened again, though nothing can list its worker.
        prefill = operator.hosts["first"].processes(WORKER)
        for process in prefill:
            process.suspend()
        wait_for(lambda: "prefill" not in operator.workers(OTHERS[1]))
        for process in prefill:
            process.resume()
        wait_for(lambda: all("prefill" in operator.workers(url) for url in OTHERS))
        assert [operator.call(f"{url}/health")[0] for url in NODES.values()] == [0, 200, 200]

        operator.ray("exec", "baton node --resume")
        await_whole(operator)
    assert identities(operator, URL) == before
    assert "The head is running" in head.run("baton node --resume")


def test_the_control_store_and_the_controller_come_back_under_all_the_routers(operator):
    before, parts = identities(operator), "gcs_server |ray::ServeController"
    router, old = pids(operator, ROUTER, ["head"]), pids(operator, parts, ["head"])
    with load(operator, NODES.values()):
        kill(operator, "head", "^[^ ]*gcs_server |^ray::ServeController")
        wait_for(lambda: pids(operator, "^ray::ServeController", ["head"]) - old, 300)
        await_whole(operator)
    assert (identities(operator), pids(operator, ROUTER, ["head"])) == (before, router)


@pytest.mark.parametrize("part", ["^[^ ]*gcs_server ", "^ray::ServeController"])
def test_a_frozen_control_store_or_controller_is_replaced(operator, part):
    before = identities(operator)
    with load(operator, NODES.values()):
        (frozen,) = operator.hosts["head"].processes(part)
        frozen.suspend()
        assert not psutil.wait_procs([frozen], 300)[1]
        await_whole(operator)
    assert identities(operator) == before


def test_on_a_full_disk_the_control_store_restarts_and_a_worker_is_replaced(operator):
    head, old = operator.hosts["head"], operator.workers()["decode"]["id"]
    head.run(f"head -c 601M /dev/zero > {STATE}/filler", status=1)
    kill(operator, "head", "^[^ ]*gcs_server ")
    kill(operator, "second", WORKER)
    wait_for(lambda: operator.workers().get("decode", {"id": old})["id"] != old, 300)
    await_whole(operator)
    head.run(f"test -L {STATE}/head/store && rm {STATE}/filler")


def test_a_head_that_loses_its_raylet_restarts_by_itself(operator):
    before, router = identities(operator), pids(operator, ROUTER, ["head"])
    with load(operator, OTHERS):
        kill(operator, "head", "^[^ ]*/raylet ")
        wait_for(lambda: pids(operator, ROUTER, ["head"]) - router, 400)
        await_whole(operator)
    assert identities(operator) == before


def test_the_restarted_head_upgrades_and_deploys_without_restarting_workers(operator):
    ids, workers, routers = identities(operator)
    with load(operator, NODES.values()):
        operator.send_new_code()
        operator.file["models"][0]["price"] = {"input": 1, "output": 2}
        operator.run("deploy")
        await_whole(operator)
    assert identities(operator)[:2] == (ids, workers)
    assert not routers & pids(operator, ROUTER)


def test_the_restarted_head_replaces_a_worker_and_a_router(operator):
    old, router = operator.workers()["prefill"]["id"], pids(operator, ROUTER, ["first"])
    assert not psutil.wait_procs(kill(operator, "first", f"{WORKER}|{ROUTER}"), 60)[1]
    with load(operator, NODES.values()):  # the node's proxy falls back on the other routers
        wait_for(lambda: operator.workers().get("prefill", {"id": old})["id"] != old, 300)
        wait_for(lambda: pids(operator, ROUTER, ["first"]) - router, 300)
        await_whole(operator)


def test_a_replica_that_loses_a_rank_without_the_head_ends_and_is_replaced_later(operator):
    ranks = operator.hosts["first"].processes("_RankActor")
    with load(operator, OTHERS) as await_more:
        kill(operator, "head", EVERYTHING)
        ranks[1].kill()
        assert not psutil.wait_procs(ranks, 60)[1]
        await_more()
        operator.hosts["head"].run("baton node --resume")
        await_whole(operator)
        wait_for(lambda: len(operator.workers()) == 2, 300)


def test_a_node_that_loses_its_raylet_stops_answering_and_is_restarted(operator):
    old = operator.hosts["first"].processes(f"{WORKER}|{ROUTER}|haproxy")
    with load(operator, [URL, NODES["second"]]):
        kill(operator, "first", "^[^ ]*/raylet ")
        assert not psutil.wait_procs(old, 20)[1]  # sooner than the autoscaler would stop them
        await_whole(operator)
        wait_for(lambda: len(operator.workers()) == 2, 300)


def test_a_node_that_drains_finishes_its_streams_and_says_that_it_is_not_ready(operator):
    with streams(operator, [NODES["second"]]):
        assert "Draining 1 requests" in operator.hosts["second"].run("baton node --drain")
        assert operator.call(f"{NODES['second']}/health")[0] == 503


def test_ray_up_starts_a_new_cluster(operator):
    old = pids(operator, "^ray::|raylet ")
    operator.ray("up")
    assert "admin key" not in operator.run("deploy")
    await_whole(operator)
    assert not old & pids(operator, "^ray::|raylet ")
    assert len(operator.status()["workers"]) == 2


def test_ray_down_does_not_leave_the_others_waiting_for_the_head(operator):
    operator.ray("down")
    wait_for(lambda: not any(map(operator.runs_ray, NODES)), 120)
    assert "has no head to resume" in operator.hosts["head"].run("baton node --resume", status=1)
