"""One real cluster on two Ray nodes, shared: faults first, then an update to autoscaling."""

import asyncio
import json
import shutil
from contextlib import asynccontextmanager
from itertools import count, takewhile

import pytest
import yaml

from bench.chaos.faults import run_faults
from bench.chaos.requests import draw_request
from bench.chaos.serve import COMMAND
from bench.chaos.subject import Subject, model_entry
from bench.common.load import Target, send_all
from tests.support.batches import item
from tests.support.http import eventually, wait_for
from tests.support.server import Server, run_baton, survivors

pytestmark = pytest.mark.slow

RUN = "/client/v4/accounts/me/ai/run/tiny"
PAUSE = 0.5  # a pause between requests leaves the cores to workers that are starting
LONG = {"prompt": "Hi", "max_tokens": 3900, "temperature": 0, "ignore_eos": True, "n": 3}


@pytest.fixture(scope="module")
def model(tiny_folder):
    return model_entry(str(tiny_folder), "2MiB") | {"name": "tiny", "max_context": 4000}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, model):
    folder = tmp_path_factory.mktemp("survival")
    (folder / "cluster.yaml").write_text(yaml.safe_dump({"routers": 2, "models": [model]}))
    with Server(folder, "--config", "cluster.yaml", command=COMMAND) as server:
        yield server


@pytest.fixture
def subject(cluster):
    return Subject(cluster.url, cluster.process.pid, cluster.folder)


@asynccontextmanager
async def steady_load(cluster, streams, pause=PAUSE):
    """Sends requests in the background. None may fail, and repeats must give the same output."""
    bodies, going = [draw_request(str(n)) | {"max_tokens": 200} for n in range(3)], True
    again = (bodies[number % 3] for number in takewhile(lambda _: going, count()))
    sending = asyncio.create_task(
        send_all(Target(cluster.url, "chat"), again, streams, pause=pause)
    )
    try:
        yield
    finally:
        going = False
    samples = await sending
    assert [sample.error for sample in samples if sample.error] == []
    assert len(samples) > 3
    assert all(sample.choices == samples[n % 3].choices for n, sample in enumerate(samples))


async def deploy(cluster, model, *flags, **config):
    (file := cluster.folder / "next.yaml").write_text(yaml.safe_dump({"models": [model]} | config))
    flags += "--port", cluster.port, "--state-dir", cluster.folder
    return await asyncio.to_thread(run_baton, "deploy", file, *flags)


def ids(workers):
    return {worker["id"] for worker in workers}


async def test_no_request_notices_kills_freezes_a_lost_node_or_flipped_bytes(subject):
    survival = await run_faults(subject, requests=100, seed="short", pause=PAUSE)
    assert (survival.failed, survival.different) == ([], 0)
    assert (len(survival.faults), min(survival.faults.values())) == (6, 1)
    assert survival.damaged_transfers > 0


async def test_a_killed_router_breaks_only_its_own_streams_and_their_work_is_freed(
    cluster, subject
):
    def sequences(workers):
        return sum(w["running"] + w["waiting"] for w in workers if w["role"] == "decode")

    def begin(count):
        return [asyncio.create_task(send_all(Target(cluster.url), [LONG], 1)) for _ in range(count)]

    streams = begin(2)
    await subject.until(lambda workers: sequences(workers) == 6, "taken the first streams")
    # A router that lacks some of these requests proves that both routers are in service.
    await eventually(lambda: cluster.http.get("/admin/status").json()["requests"] < 2)
    streams += begin(6)
    await subject.until(lambda workers: sequences(workers) == 24, "taken every stream")
    (victim := cluster.routers()[0]).kill()
    await eventually(lambda: any(stream.done() for stream in streams) and not survivors([victim]))
    await asyncio.sleep(0.2)  # its last thread closes its listener
    assert [cluster.http.get("/health").status_code for _ in range(10)] == [200] * 10
    broken = [stream.result()[0] for stream in streams if stream.done()]
    assert 0 < len(broken) < 8
    assert all(sample.error for sample in broken)
    others = 8 - len(broken)
    await subject.until(lambda workers: sequences(workers) == 3 * others, "freed their work")
    assert sum(not stream.done() for stream in streams) == others
    for stream in streams:
        stream.cancel()
    await subject.idle()


async def test_losing_the_serve_controller_breaks_nothing(cluster, subject):
    def controllers():
        return cluster.titled("ray::ServeContr")

    before, (controller,) = await subject.workers(), controllers()
    async with steady_load(cluster, 2):
        await asyncio.sleep(1)
        controller.kill()
        await subject.until(lambda _: set(controllers()) - {controller}, "a new controller")
        await asyncio.sleep(3)
    assert ids(await subject.workers()) == ids(before)


async def test_a_deploy_that_cannot_load_is_rolled_back(cluster, subject, model, tmp_path):
    broken = shutil.copytree(model["source"], tmp_path / "broken")
    config = json.loads((broken / "config.json").read_text())
    (broken / "config.json").write_text(json.dumps(config | {"intermediate_size": 48}))
    before = await subject.workers()
    async with steady_load(cluster, 1):
        changed = model | {"source": str(broken), "groups": [{"role": "decode"}]}
        result = await deploy(cluster, changed, routers=2)
    assert (result.returncode, "The cluster was rolled back." in result.stderr) == (1, True)
    assert ids(await subject.workers()) == ids(before)


async def test_a_deploy_rolls_and_load_then_raises_and_lowers_the_replicas(cluster, subject, model):
    decode = {"role": "decode", "replicas": {"min": 0, "max": 2}, "max_running": 4}
    scaled = model | {"groups": [decode], "scaling": {"up_seconds": 1, "down_seconds": 3}}
    scaled["targets"] = {"inter_token": 1}
    before = await subject.workers()
    async with steady_load(cluster, 1):
        result = await deploy(cluster, scaled)
        assert result.returncode == 0, result.stderr
        assert not ids(await subject.workers()) & ids(before)
        await subject.until(lambda workers: len(workers) == 1, "scaled down")
        async with steady_load(cluster, 6, pause=0):
            await subject.until(lambda w: sum(bool(x["running"]) for x in w) == 2, "scaled up")
        await subject.until(lambda workers: len(workers) == 1, "scaled down again")
    assert "Nothing has changed" in (await deploy(cluster, scaled)).stdout

    await subject.until(lambda workers: not workers, "scaled to zero")
    assert cluster.http.get("/health").status_code == 200
    assert cluster.http.post(RUN, json={"prompt": "Hi", "max_tokens": 2}).status_code == 200
    await subject.until(lambda workers: not workers, "scaled to zero")
    queued = cluster.http.post(RUN + "?queueRequest=true", json={"requests": [item("Hi", 2)]})
    poll = {"request_id": queued.json()["result"]["request_id"]}
    done = wait_for(lambda: cluster.http.post(RUN, json=poll).json()["result"].get("responses"))
    assert done[0]["success"]
