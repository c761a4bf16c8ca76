"""One real cluster, shared: a tiny Kimi whose ranks are Ray actors, and real SmolVLM."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import yaml
from PIL import Image

from router.chat.prompt_encoder import PromptEncoder
from router.request import Chat, ImagePart
from tests.support.http import cached, wait_for
from tests.support.images import data_url, image_part, noise, saved, user
from tests.support.kimi import oracle_logits
from tests.support.server import PATIENT, Server, survivors

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, kimi, smolvlm):
    folder = tmp_path_factory.mktemp("ranks")
    groups = [{"role": "prefill", "tp": 2}, {"role": "decode", "dp": 2, "ep": 2}]
    short_steps = [{"role": "prefill"}, {"role": "decode", "step_tokens": 32}]
    models = [
        {"name": "kimi", "source": kimi.folder, "groups": groups, "targets": {"ttft": PATIENT}},
        {"name": "vlm", "source": smolvlm.name, "groups": short_steps},
    ]
    (folder / "cluster.yaml").write_text(yaml.safe_dump({"models": models}))
    with Server(folder, "--config", "cluster.yaml", "--kv-memory", "256MiB") as server:
        yield server


def ask(cluster, model, *parts, **fields):
    body = {"model": model, "messages": [user(*parts)], "temperature": 0, "max_tokens": 12}
    return cluster.http.post("/v1/chat/completions", json=body | fields)


def test_an_image_crosses_from_tensor_to_data_parallel_ranks(cluster, kimi_and_oracle):
    spec, oracle = kimi_and_oracle
    picture = noise(420, 336)
    reply = ask(cluster, "kimi", "Look: ", image_part(picture), logprobs=True, top_logprobs=5)
    prefill, *decodes = (*cluster.workers("prefill", "kimi"), *cluster.workers("decode", "kimi"))
    assert reply.headers["x-baton-prefill"] == prefill["id"]
    assert len({*prefill["shard_pids"], *(worker["pid"] for worker in decodes)}) == 4
    assert [worker["images_encoded"] for worker in (prefill, *decodes)] == [1, 0, 0]
    assert sum(worker["kv_bytes_received"] for worker in decodes) == 12 * spec.kv.block_bytes

    chat = Chat([{"role": "user", "content": ["Look: ", ImagePart(data_url(picture))]}])
    prompt = PromptEncoder(spec).encode(chat, "messages")
    expected = oracle_logits(oracle, prompt.tokens, prompt.images)[-1].log_softmax(0).topk(5).values
    first = reply.json()["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    assert [entry["logprob"] for entry in first] == pytest.approx(expected.tolist(), abs=1e-4)


def test_smolvlm_names_the_colour_of_a_picture(cluster):
    def name(colour, kind):
        picture = image_part(saved(Image.new("RGB", (300, 200), colour), kind), detail="low")
        reply = ask(cluster, "vlm", picture, "What colour is this image? Answer in one word.")
        assert colour in reply.json()["choices"][0]["message"]["content"].lower()
        return reply.headers["x-baton-prefill"] != "local", cached(reply.json())

    assert [name("red", "PNG"), name("blue", "JPEG")] == [(True, 0), (True, 0)]
    assert name("red", "GIF") == (False, 80)  # the same pixels
    assert sum(worker["images_encoded"] for worker in cluster.workers(model="vlm")) == 2


def test_the_ranks_listen_only_on_loopback(cluster):
    sockets = cluster.sockets()
    assert {s.laddr.ip for s in sockets} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["dead", "hung"])
def test_a_lost_rank_ends_its_whole_replica_which_is_replaced(cluster, fault):
    old, fields = cluster.workers("decode", "kimi"), {"max_tokens": 400, "ignore_eos": True}
    ranks = [psutil.Process(worker["pid"]) for worker in old]

    def failovers():
        return cluster.http.get("/admin/status").json()["failovers"]

    before = failovers()
    with ThreadPoolExecutor() as threads:
        pending = threads.submit(ask, cluster, "kimi", "Hi", **fields)
        # The idle rank is the victim: the busy one cannot step without its experts.
        idle = wait_for(
            lambda: (
                (w := cluster.workers("decode", "kimi"))
                and any(worker["running"] for worker in w)
                and min(w, key=lambda worker: worker["running"])
            )
        )
        os.kill(idle["pid"], fault)
        wait_for(lambda: not survivors(ranks))  # well before the 120 s of step_timeout
        reply = pending.result()

    def replaced():
        workers = cluster.workers("decode", "kimi")
        return len(workers) == 2 and not {w["id"] for w in workers} & {w["id"] for w in old}

    wait_for(replaced, 120)
    assert failovers() > before
    assert reply.json()["choices"] == ask(cluster, "kimi", "Hi", **fields).json()["choices"]
    assert ask(cluster, "kimi", fault.name * 40).headers["x-baton-prefill"] != "local"
