"""`ray up`, deploys and `ray down` on simulated hosts, as an operator runs them. In order."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.support.http import wait_for
from tests.support.paths import ROOT
from tests.support.ray_up import TOKEN, URL, new_operator

pytestmark = [pytest.mark.hosts, pytest.mark.timeout(1200)]

STORY = " ".join(f"Fact {n}: the box numbered {n} holds {n * 7} pebbles." for n in range(40))


@pytest.fixture(scope="module")
def operator(smol, tmp_path_factory):
    with new_operator(tmp_path_factory.mktemp("hosts")) as operator:
        place = f"--host {operator.laptop.address} --port 8080 --token {TOKEN}"
        hub = f"python -m tests.support.hub {smol.folder} --repo {smol.name} {place}"
        operator.laptop.start(hub, ROOT).stdout.readline()
        yield operator


def test_ray_up_starts_the_head(operator):
    output = operator.ray("up")
    assert "Starting the node head at 10.0.0.1" in output


def test_fetch_downloads_once_to_each_worker_and_not_to_the_head(operator, smol):
    size = Path(smol.folder, "model.safetensors").stat().st_size
    for _ in range(2):
        assert "on each node that may run it" in operator.run("fetch")
        assert operator.downloaded() == {"10.0.0.2": size, "10.0.0.3": size}


def test_a_file_that_cannot_run_here_is_refused(operator):
    group = operator.file["models"][0]["groups"][1]
    mistakes = {
        "restricted to the nodes named fast, and none has joined": {"nodes": "fast"},
        "needs GPUs, and no node for it has": {"device": "cuda"},
        "The nodes named decode have 0 GPUs and": {"kv_memory": "900GiB"},
    }
    for complaint, mistake in mistakes.items():
        operator.file["models"][0]["groups"][1] = group | mistake
        assert complaint in operator.run("deploy", status=1)
    operator.file["models"][0]["groups"][1] = group
    operator.file["router_nodes"] = ["decode"]
    assert "a SQLite database is a file on the head" in operator.run("deploy", status=1)
    del operator.file["router_nodes"]


def test_the_first_deploy_gives_a_key(operator):
    said = operator.run("deploy")
    (operator.key,) = re.findall(r"baton_\w{61}", said)
    assert f"It answers at {URL}" in said
    assert operator.call(f"{URL}/v1/models", key="")[0] == 401
    assert {role: worker["node"] for role, worker in operator.workers().items()} == {
        "prefill": "10.0.0.2",
        "decode": "10.0.0.3",
    }


def test_a_chats_kv_crosses_between_two_hosts(operator):
    def received():
        return int(operator.hosts["second"].run("grep eth0 /proc/net/dev").split()[1])

    before = received()
    headers, text = operator.chat(f"{STORY}\nWhat is the capital of France?")
    assert headers["x-baton-prefill"] == [operator.workers()["prefill"]["id"]]
    assert "Paris" in text
    decode = operator.workers()["decode"]
    assert received() - before > decode["kv_bytes_received"] > 10 << 20
    assert decode["failed_transfers"] == 0


def test_doctor_and_verify_pass(operator):
    baton = f"BATON_API_KEY={operator.key} UCX_NET_DEVICES=lo baton"
    assert re.search(r"prefill.*decode.*B/s", operator.laptop.run(f"{baton} doctor --url {URL}"))
    operator.laptop.run(f"{baton} verify {URL} --context 1024")


def test_rays_ports_are_closed_or_need_the_token(operator):
    assert operator.call("http://10.0.0.1:8265/api/version")[0] == 0
    ask = "curl -s -o /dev/null -w %{http_code} http://127.0.0.1:8265/api/jobs/"
    assert operator.hosts["head"].run(ask) == "401"
    for place in ("1:9101/metrics", "1:44217/metrics", "1:44227/metrics", "2:52365/logs"):
        assert operator.call(f"http://10.0.0.{place}", key="wrong")[0] == 403
    assert operator.call("http://10.0.0.1:30000/health")[0] == 0
    assert operator.call("http://10.0.0.3:8000/health")[0] == 0  # SQLite keeps routers on the head
    assert operator.hosts["head"].run("ss -Hlun") == ""
    wrong = "RAY_AUTH_MODE=token RAY_AUTH_TOKEN=wrong timeout 60 ray status --address 10.0.0.1:6379"
    assert "token" in operator.laptop.run(wrong, status=None).lower()


def roll(operator, *flags):
    with ThreadPoolExecutor() as pool:
        deploy = pool.submit(operator.run, "deploy", *flags)
        while not deploy.done():
            assert "Paris" in operator.chat("What is the capital of France?")[1]
            time.sleep(1)
    assert "admin key" not in deploy.result()
    return operator.workers()


def test_a_rolling_update_fails_no_request_and_shows_no_key(operator):
    old = operator.workers()
    operator.file["models"][0]["groups"][1]["max_running"] = 32
    new = roll(operator)
    assert new["prefill"]["id"] == old["prefill"]["id"]
    assert (new["decode"]["id"] != old["decode"]["id"], new["decode"]["node"]) == (True, "10.0.0.3")
    assert "Nothing has changed" in operator.run("deploy")


def test_new_code_reaches_every_node_while_requests_go_on(operator):
    old = operator.workers()
    operator.send_new_code()
    assert [w["id"] for w in operator.workers().values()] == [w["id"] for w in old.values()]
    new = roll(operator, "--restart")
    assert [new[role]["id"] != old[role]["id"] for role in old] == [True, True]


def test_a_deploy_after_serve_was_shut_down_starts_afresh(operator):
    operator.shut_serve_down()
    assert "admin key" not in operator.run("deploy")
    assert "Paris" in operator.chat("What is the capital of France?")[1]


def test_the_serve_config_deploys_the_same_cluster(operator):
    """As KubeRay would, through the dashboard."""
    head = operator.hosts["head"]
    operator.shut_serve_down()
    head.run("baton serve-config .baton/cluster.yaml > serve.yaml && serve deploy serve.yaml")
    wait_for(lambda: len(operator.workers()) == 2, 600)
    headers, text = operator.chat(f"{STORY}\nWhat is the capital of France?")
    assert (headers["x-baton-prefill"] != ["local"], "Paris" in text) == (True, True)
    assert operator.call("http://10.0.0.3:8000/v1/models")[0] == 200


def test_ray_down_leaves_no_process(operator):
    nodes = ("head", "first", "second")
    assert all(map(operator.runs_ray, nodes))
    operator.ray("down")
    wait_for(lambda: not any(map(operator.runs_ray, nodes)), 300)
