"""One real cluster, shared: two models, two routers, and workers of both roles."""

import json
import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import openai
import pytest
import yaml
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton.v1 import inference_pb2, inference_pb2_grpc
from cluster.config import DEFAULT_MODEL
from router.limits import MAX_BODY_BYTES
from tests.support.http import cached, events, streamed_text, wait_for
from tests.support.paths import ROOT
from tests.support.server import PATIENT, Server, run_baton
from tests.support.submits import prompt

DOCUMENT = " ".join((ROOT / "LICENSE").read_text().split())


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, tiny_folder, smol):
    folder = tmp_path_factory.mktemp("cluster")
    # Workers must not import from the directory that the operator happens to be in.
    (folder / "engine.py").write_text("raise SystemExit('imported from the caller')")
    decode = {"role": "decode", "replicas": 2, "transfer_timeout": 3, "kv_disk": "8MiB"}
    groups = [{"role": "prefill"}, decode]
    tiny = {
        "name": "@cf/test/tiny",
        "aliases": ["tiny"],
        "source": str(tiny_folder),
        "groups": groups,
        "targets": {"ttft": PATIENT},
    }
    config = {"routers": 2, "log_level": "debug", "models": [{"source": DEFAULT_MODEL}, tiny]}
    (folder / "cluster.yaml").write_text(yaml.safe_dump(config))
    with Server(folder, "--config", "cluster.yaml", "--kv-memory", "256MiB") as server:
        yield server


@pytest.fixture(autouse=True)
def nothing_is_left_held(cluster):
    yield
    cluster.wait_until_drained()


def complete(cluster, tokens, **fields):
    body = {"model": "tiny", "prompt": tokens, "max_tokens": 8, "temperature": 0, "logprobs": 1}
    reply = cluster.http.post("/v1/completions", json=body | {"ignore_eos": True} | fields)
    assert reply.status_code == 200, reply.text
    return reply


def test_a_decision_is_logged_and_its_blocks_reach_the_disk(cluster):
    reply = complete(cluster, prompt(200, "disk")).json()
    log = (cluster.folder / f"cluster-{cluster.port}.log").read_text()
    decision = json.loads(log.rsplit("Placed ", 1)[1].splitlines()[0])
    assert decision["request"] in reply["id"]
    assert len(decision["candidates"]) == 4
    workers = partial(cluster.workers, "decode", "@cf/test/tiny")
    wait_for(lambda: any(worker["tiers"]["disk"]["blocks_cached"] for worker in workers()))
    assert len(list(cluster.folder.glob("kv-1/*/decode/heads-0-2/*.blocks"))) == 2


def test_a_long_prompt_crosses_over_nixl_and_the_next_turn_is_cached(cluster):
    def turn(messages):
        body = {"messages": messages, "stream": True, "temperature": 0, "max_tokens": 40}
        reply = cluster.http.post(
            f"/client/v4/accounts/me/ai/run/{DEFAULT_MODEL}",
            json=body | {"ignore_eos": True},
            headers={"x-session-affinity": "ses_1"},
        )
        return reply.headers, events(reply.text)

    question = [{"role": "user", "content": f"{DOCUMENT[:2500]}\n\nWhich licence is this?"}]
    headers, frames = turn(question)
    (prefill,), (decode,) = (cluster.workers(role, DEFAULT_MODEL) for role in ("prefill", "decode"))
    assert (headers["x-baton-prefill"], headers["x-baton-decode"]) == (prefill["id"], decode["id"])
    assert headers["x-request-id"]
    length = frames[-2]["usage"]["prompt_tokens"]
    assert decode["kv_bytes_received"] == length // 16 * decode["block_bytes"]
    assert (cached(frames[-2]), "Apache" in streamed_text(frames)) == (0, True)

    answer = {"role": "assistant", "content": streamed_text(frames)}
    headers, frames = turn([*question, answer, {"role": "user", "content": "Thanks."}])
    assert headers["x-baton-prefill"] == "local"
    assert cached(frames[-2]) >= length // 16 * 16


def test_the_openai_client_works(cluster):
    client = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="none", max_retries=0)
    assert [model.id for model in client.models.list()] == [DEFAULT_MODEL, "@cf/test/tiny"]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    ask = {"model": DEFAULT_MODEL, "messages": question, "temperature": 0, "max_tokens": 100}
    whole = client.chat.completions.create(**ask).choices[0]
    assert ("Paris" in whole.message.content, whole.finish_reason) == (True, "stop")
    with client.chat.completions.stream(**ask) as stream:
        assert stream.get_final_completion().choices[0].message.content == whole.message.content
    counting = client.completions.create(
        model=DEFAULT_MODEL, prompt="1, 2, 3,", temperature=0, stop="6"
    )
    assert counting.choices[0].text == " 4, 5, "
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.chat.completions.create(**ask | {"temperature": 9})


def test_real_weights_give_the_same_bits_remote_cached_and_batched(cluster):
    def ask(text):
        fields = {"model": DEFAULT_MODEL, "temperature": 0.9, "seed": 11, "max_tokens": 24}
        return complete(cluster, text, **fields)

    texts = [DOCUMENT[3000:4200], "One", "Two", DOCUMENT[5000:5200]]
    with ThreadPoolExecutor(4) as threads:
        together = list(threads.map(ask, texts))
    assert together[0].headers["x-baton-prefill"] != "local"
    assert [ask(text).json()["choices"] for text in texts] == [
        r.json()["choices"] for r in together
    ]


def test_model_names_may_be_escaped_and_bodies_are_limited(cluster):
    path = "/client/v4/accounts/me/ai/run/@cf%2Ftest%2Ftiny"
    assert cluster.http.post(path, json={"prompt": "hi", "max_tokens": 1}).json()["success"]
    assert cluster.http.post(path, content=b" " * (MAX_BODY_BYTES + 1)).status_code == 413


@pytest.mark.parametrize("extra", ["", "x-request-disconnect-disabled: ?1\r\n"])
def test_a_client_that_disconnects_frees_its_blocks(cluster, extra):
    body = json.dumps({"model": DEFAULT_MODEL, "prompt": "Hi", "ignore_eos": True, "n": 4})
    head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
    head += f"{extra}content-length: {len(body)}\r\n\r\n"
    with socket.create_connection(("127.0.0.1", cluster.port)) as client:
        client.sendall((head + body).encode())
        wait_for(lambda: cluster.workers("decode", DEFAULT_MODEL)[0]["running"])
    # Left alone, it would run for many minutes.
    wait_for(lambda: not cluster.workers("decode", DEFAULT_MODEL)[0]["blocks_in_use"], 15)


def test_every_listener_is_on_loopback(cluster):
    sockets = cluster.sockets()
    assert {s.laddr.ip for s in sockets} <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert cluster.port in {s.laddr.port for s in sockets}


def test_a_chat_streams_over_grpc(cluster):
    question = {"role": "ROLE_USER", "content": [{"text": "What is the capital of France?"}]}
    ask = inference_pb2.ChatRequest(
        model=DEFAULT_MODEL, messages=[question], temperature=0, max_tokens=20
    )
    with grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel:
        call = inference_pb2_grpc.InferenceStub(channel).StreamChat(ask)
        assert "Paris" in "".join(delta.text for chunk in call for delta in chunk.choices)
        (decode,) = cluster.workers("decode", DEFAULT_MODEL)
        assert dict(call.initial_metadata())["x-baton-decode"] == decode["id"]


def test_grpc_health_and_the_status_and_bench_commands_work(cluster):
    with grpc.insecure_channel(f"127.0.0.1:{cluster.grpc_port}") as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert answer.status == health_pb2.HealthCheckResponse.SERVING
    listing = run_baton("status", "--url", cluster.url, env=os.environ | {"COLUMNS": "200"}).stdout
    assert all(worker["id"] in listing for worker in cluster.workers())
    flags = ["--url", cluster.url, "--against", cluster.url, "--runs", 2, "--output-tokens", 4]
    result = json.loads(run_baton("bench", *flags, "--prompt-tokens", 40, "--json").stdout)
    first, second = (server["summary"] for server in result["servers"])
    assert (first["prompt_tokens"]["median"], first["cached_share"]["max"]) == (40, 0)
    assert second["cached_share"]["min"] == 0.8  # it was given the same prompts


def test_a_taken_port_is_one_clear_message(cluster, tiny_folder):
    result = run_baton("serve", tiny_folder, "--port", cluster.port)
    assert result.returncode == 1
    assert result.stderr.startswith(f"Error: Cannot listen on 127.0.0.1:{cluster.port}")
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize("fault", [signal.SIGSTOP, signal.SIGKILL], ids=["frozen", "killed"])
def test_without_its_prefill_worker_a_prompt_is_computed_locally(cluster, fault):
    (prefill,) = cluster.workers("prefill", "@cf/test/tiny")
    os.kill(prefill["pid"], fault)
    try:
        local = complete(cluster, prompt(3000, fault)).json()
    finally:
        if fault == signal.SIGSTOP:
            os.kill(prefill["pid"], signal.SIGCONT)
    assert (local["usage"]["completion_tokens"], cached(local)) == (8, 0)
    if fault == signal.SIGKILL:
        prompts = (prompt(3000, seed) for seed in range(100, 10_000))

        def a_replacement_prefills():
            worker = complete(cluster, next(prompts)).headers["x-baton-prefill"]
            return worker not in ("local", prefill["id"])

        wait_for(a_replacement_prefills, 120)
