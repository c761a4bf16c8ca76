"""`python -m bench.gpu.race`, on the CPU. A second Baton stands in for vLLM."""

import json
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from baton.errors import SetupError
from bench.gpu.race.__main__ import main
from bench.gpu.race.checkpoint import ensure_checkpoint
from bench.gpu.race.checks import agreement
from bench.gpu.race.client import client_of
from bench.gpu.race.models import SETUPS
from bench.gpu.race.rounds import line, race, summarize
from bench.gpu.race.rows import Work, parse_row
from bench.gpu.race.servers import Command, as_ready, baton_command, started, vllm_command
from bench.gpu.race.weights import write_weights
from cluster.config import load_config
from cluster.hardware.machine import reserve_ports
from tests.support.paths import ROOT
from tests.support.rig import Rig, group
from tests.support.server import Server

TINY = SETUPS["tiny-kimi"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--rows", "fast:1"], "no known kind"),
        (["--rows", "turn:100"], "must be turn:CONTEXT:NEW"),
        (["--rows", "one:0"], "above 0"),
        (["--rounds", "0"], "--rounds must be at least 1"),
        (["--only", "baton", "--set", "deterministic"], "KEY=VALUE"),
        (["--baton", "1", "--set", "kv_dtype=fp8"], "already running"),
        (["--vllm-python", "/no/python"], "/no/python finds no vLLM"),
    ],
)
def test_a_mistake_is_named_before_a_checkpoint_is_written(tmp_path, arguments, message):
    with pytest.raises(SetupError, match=message):
        main(["tiny-kimi", "--folder", str(tmp_path), *arguments])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model", ["kimi-tp8", "kimi-dp8", "llama-8b"])
def test_the_default_rows_fit_the_context_and_the_kv_memory(model):
    setup, config = SETUPS[model], SETUPS[model].config
    values = 576 if "kv_lora_rank" in config else 2 * 128 * config["num_key_value_heads"]
    pool = setup.kv_gib * 2**30 / (2 * values * config["num_hidden_layers"])
    assert setup.max_context <= pool  # or vLLM refuses to start
    for row in map(parse_row, setup.rows.split()):
        assert sum(row.sizes) + 300 <= setup.max_context
        if row.kind == "streams":
            assert row.sizes[0] * (row.sizes[1] + 320) < 0.9 * pool


def test_both_servers_get_the_same_limits_and_baton_its_extra_keys(tmp_path):
    (package := tmp_path / "vllm-0.26.0.dist-info").mkdir()
    (package / "METADATA").write_text("Name: vllm\nVersion: 0.26.0\n")
    setup = replace(TINY, kv_gib=3, device="cuda")
    peer = vllm_command(setup, tmp_path, 2, sys.executable, tmp_path, "-O3")
    baton_command(setup, tmp_path, 1, tmp_path, ["kv_dtype=fp8", "group.max_queued=7"])
    (model,) = load_config(tmp_path / "cluster.json").models
    (decode,) = model.groups
    assert (model.kv_dtype, decode.max_queued) == ("fp8", 7)
    assert {
        f"--kv-cache-memory-bytes={decode.kv_memory}",
        f"--max-model-len={model.max_context}",
        f"--max-num-seqs={decode.max_running}",
        f"--max-num-batched-tokens={decode.step_tokens}",
        "-O3",
    } <= set(peer.arguments)
    assert "0.26.0" in peer.note


def test_a_server_that_stops_or_a_taken_port_is_reported_at_once(tmp_path):
    (port,) = reserve_ports(1)
    command = Command([sys.executable, "-c", "exit('out of memory')"], {}, port)
    with (
        started("vLLM", command, tmp_path / "log") as server,
        pytest.raises(SetupError, match=r"(?s)vLLM has stopped.*out of memory"),
    ):
        list(as_ready([server], 60))
    with socket.create_server(("127.0.0.1", port)), pytest.raises(SetupError, match="is taken"):
        started("vLLM", command, tmp_path / "log").__enter__()


def test_int4_levels_are_even_around_zero(tmp_path):
    write_weights(TINY.config, tmp_path)
    tensors = load_file(tmp_path / "model-00002.safetensors")
    pairs = torch.cat([t.flatten() for name, t in tensors.items() if "packed" in name])
    pairs = pairs.view(torch.uint8)
    for levels in (pairs & 15, pairs >> 4):
        assert levels.unique().tolist() == list(range(1, 16))
        assert levels.float().mean() == pytest.approx(8, abs=0.1)


def test_a_checkpoint_is_reused_and_another_model_is_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY.config))
    assert not ensure_checkpoint(TINY.config, tmp_path)
    with pytest.raises(SetupError, match="holds another model"):
        ensure_checkpoint(TINY.config | {"vocab_size": 400}, tmp_path)


def test_the_ratio_is_taken_round_by_round():
    rates = [(100, 50), (900, 300), (400, 100)]
    result = summarize([{"Baton": ours, "vLLM": theirs} for ours, theirs in rates])
    words = line({"row": "one:1"} | result).split()
    assert " ".join(words) == "one:1 Baton 400 (100-900) vLLM 100 (50-300) 3.00x (2.00-4.00)"


def test_logprobs_are_compared_only_until_two_replies_part():
    ours = [[("a", -1), ("b", -2)], [("a", -1), ("b", -1)], [("a", -1), ("b", -1)]]
    theirs = [[("a", -1.5), ("b", -2)], [("a", -1.25), ("c", -9)], [("c", -9), ("b", -9)]]
    assert agreement(ours, theirs) == {
        "prompts": 3,
        "same_first_token": 2,
        "same_reply": 1,
        "mean_gap": 0.25,
        "worst_gap": 0.5,
    }


async def test_a_row_fails_if_its_contexts_were_evicted_and_the_next_row_runs(kimi):
    rows = [parse_row(text) for text in ("streams:8:200", "cold:5000", "shared:2:200")]
    async with (
        Rig(group(kimi, "decode", kv_blocks=40)) as rig,
        client_of("Baton", f"127.0.0.1:{rig.port}") as one,
    ):
        work = Work(kimi.architecture.vocab_size, 4)
        evicted, refused, fitting = [result async for result in race([one], work, rows, 2)]
    assert "tokens were reported as cached" in evicted["error"]
    assert refused["error"].startswith("Baton: HTTP 4")
    assert len(fitting["tokens_per_second"]["Baton"]) == 2


@pytest.mark.slow
def test_a_whole_race_against_a_running_server(tmp_path):
    checkpoint, results = tmp_path / "tiny-kimi-2-layers", tmp_path / "results.jsonl"
    assert ensure_checkpoint(TINY.config, checkpoint)
    with Server(tmp_path, checkpoint, "--prefill", 0, "--kv-memory", "64MiB") as peer:
        flags = ["--vllm", peer.port, "--port", reserve_ports(1)[0], "--folder", tmp_path]
        flags += ["--rounds", 2, "--output-tokens", 8, "--json", results]
        command = [sys.executable, "-m", "bench.gpu.race", "tiny-kimi", *map(str, flags)]
        run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert run.returncode == 0, run.stdout + run.stderr
    assert "Wrote" not in run.stdout
    agree, *timed, seeded = map(json.loads, results.read_text().splitlines())
    assert [result["row"] for result in (agree, *timed, seeded)] == TINY.rows.split()
    assert (agree["agreement"]["same_reply"], agree["agreement"]["worst_gap"]) == (40, 0)
    assert all(result["ratio"]["min"] > 0 for result in timed)
    assert set(seeded["seeded"]["Baton"].values()) == {8}
