"""Starting, failing to start, and stopping."""

import ipaddress
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from cluster.hardware.machine import reserve_ports
from tests.support.http import events, wait_for
from tests.support.needs import need, need_program
from tests.support.paths import ROOT
from tests.support.server import BATON, PATIENT, Server, run_baton, survivors
from tests.support.submits import prompt


def ask(server):
    reply = server.http.post("/v1/completions", json={"prompt": prompt(1500), "max_tokens": 2})
    assert reply.status_code == 200, reply.text
    return reply


def scratch_of(server):
    return Path(psutil.Process(server.process.pid).children()[0].cwd())


@pytest.mark.ops
def test_two_clusters_share_a_machine_and_each_stops_whole(tiny_folder, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("state") for _ in range(2)]
    with (
        Server(folders[0], tiny_folder, "--prefill", 0) as first,
        Server(
            folders[1], tiny_folder, "--prefill", 0, "--random-weights", host="127.0.0.2"
        ) as second,
    ):
        assert f"curl {first.url}/client/v4/accounts/me/ai/run/" in first.output
        assert ask(first).headers["x-baton-decode"] != ask(second).headers["x-baton-decode"]

        processes, scratch = first.descendants(), scratch_of(first)
        first.process.send_signal(signal.SIGINT)
        assert first.process.wait(10) == 0
        assert (survivors(processes), scratch.exists()) == ([], False)
        ask(second)

        processes, scratch = second.descendants(), scratch_of(second)
        second.process.kill()
        wait_for(lambda: not survivors(processes) and not scratch.exists(), 30)


@pytest.mark.ops
@pytest.mark.parametrize("case", ["the cached default model", "ranks"])
def test_a_cluster_starts_with_no_outside_traffic_and_sigterm_stops_it(
    case, smol, tiny_folder, tmp_path
):
    arguments = [tiny_folder, "--prefill", 0, "--tp", 2] if case == "ranks" else []
    for program in ("strace", "unshare", "ip"):
        need_program(program)
    private = ["unshare", "--net"] + ["--map-root-user"] * (os.geteuid() != 0)
    allowed = subprocess.run([*private, "true"], capture_output=True).returncode == 0
    need(allowed, "making a network namespace needs a privilege that this user lacks")
    # In a namespace with only loopback, an attempt is seen and can reach nothing.
    trace, calls = tmp_path / "trace", "trace=connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-e", calls, "-o", str(trace)]
    command = [*private, "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *strace, BATON]
    with Server(tmp_path, *arguments, command=command, env={"HF_HUB_OFFLINE": "0"}) as server:
        launcher = psutil.Process(server.process.pid).children()[0]
        load = [BATON, "bench", "--url", server.url, "--runs", "1", "--prompt-tokens", "300"]
        enter = ["nsenter", "--target", str(launcher.pid), "--net"]
        enter += ["--user", "--preserve-credentials"] * (os.geteuid() != 0)
        subprocess.run([*enter, *load, "--output-tokens", "4"], check=True)
        processes = server.descendants()
        launcher.terminate()
        assert server.process.wait(10) == 0
        assert survivors(processes) == []
    text = trace.read_text()
    addresses = set(re.findall(r'(?:inet_addr\(|AF_INET6, )"([^"]+)"', text))
    assert "127.0.0.1" in addresses
    plain = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in addresses]
    assert [address for address in plain if not address.is_loopback] == []
    assert "htons(53)" not in text


@pytest.mark.ops
def test_a_wheel_installed_elsewhere_serves(tiny_folder, tmp_path):
    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "lib", "__pycache__"))
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", source], check=True)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", environment], check=True)
    python, (wheel,) = environment / "bin/python", source.glob("dist/*.whl")
    pip = [sys.executable, "-m", "pip", "--python", python]
    subprocess.run([*pip, "install", "--no-deps", "--no-index", wheel], check=True)
    shutil.rmtree(source)
    # A plain path lends the dependencies, but not the editable install's own .pth file.
    (packages,) = environment.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    command = [str(environment / "bin/baton")]
    with Server(tmp_path, tiny_folder, "--ttft-target", PATIENT, command=command) as server:
        assert ask(server).headers["x-baton-prefill"] != "local"
        mapped = psutil.Process(server.workers("decode")[0]["pid"]).memory_maps()
        kernels = [region.path for region in mapped if "kernels/cpu/lib" in region.path]
        assert kernels
        assert all(path.startswith(str(environment)) for path in kernels)
        console = ROOT / "router/console"
        for file in filter(Path.is_file, console.rglob("*")):
            path = "/" if file.name == "index.html" else f"/console/{file.relative_to(console)}"
            assert server.http.get(path).content == file.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["folder", "hub", "memory", "key", "checkpoint"])
def test_a_failed_start_is_one_clear_message(case, tiny_folder, tmp_path):
    broken = shutil.copytree(tiny_folder, tmp_path / "broken")
    os.truncate(broken / "model.safetensors", 5000)
    (tmp_path / "cluster.yaml").write_text("modles: []")
    arguments, complaint = {
        "folder": (["./absent"], "./absent is neither a folder nor a hub id"),
        "hub": (["nobody/nothing"], "Cannot get the model nobody/nothing"),
        "memory": ([tiny_folder, "--kv-memory", "900TiB"], "Too little memory"),
        "key": (["--config", "cluster.yaml"], "unknown key `modles`. Did you mean `models`?"),
        "checkpoint": ([broken], "model.safetensors is damaged or cut short"),
    }[case]
    flags = ["--port", reserve_ports(1)[0], "--state-dir", tmp_path, "--device", "cpu"]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = run_baton("serve", *arguments, *flags, cwd=tmp_path, env=offline)
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1), result.stderr
    assert complaint in result.stderr


def test_make_names_a_missing_compiler_before_it_downloads(tmp_path):
    need_program("make")
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "engine/kernels/cpu").mkdir(parents=True)
    (tmp_path / "engine/kernels/cpu/build.py").touch()
    command = ["make", "serve", "CC=no-such-compiler"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode != 0, "build-essential" in result.stderr) == (True, True)
    assert not (tmp_path / ".venv").exists()


@pytest.mark.long
@pytest.mark.timeout(1800)
def test_no_time_out_cuts_a_five_minute_prefill(smol, tmp_path):
    """A real prefill is slowed by stopping its worker for all but a moment in every few seconds."""
    # Its steps become so slow that the decode worker would otherwise take over.
    groups = [{"role": role, "transfer_timeout": 900} for role in ("prefill", "decode")]
    config = {"models": [{"source": smol.name, "groups": groups}]}
    (tmp_path / "cluster.yaml").write_text(json.dumps(config))
    with Server(tmp_path, "--config", "cluster.yaml") as server, ThreadPoolExecutor() as threads:
        worker = psutil.Process(server.workers("prefill")[0]["pid"])
        body = {"prompt": prompt(8000), "max_tokens": 4, "ignore_eos": True}
        streamed, whole = (
            threads.submit(server.http.post, "/v1/completions", json=body | {"stream": stream})
            for stream in (True, False)
        )
        wait_for(lambda: server.workers("prefill")[0]["running"])
        until = time.monotonic() + 310
        while time.monotonic() < until:
            worker.suspend()
            time.sleep(3)
            worker.resume()
            time.sleep(0.05)
        assert not streamed.done(), streamed.result().text
        assert streamed.result().text.count(": keep-alive") >= 30
        assert events(streamed.result().text)[-1] == "[DONE]"
        assert whole.result().json()["usage"]["completion_tokens"] == 4
