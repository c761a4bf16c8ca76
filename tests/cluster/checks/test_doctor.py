import asyncio
import json
import os
import resource
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
import torch
from msgspec.structs import replace

from baton.models.layout import Layout
from cluster.checks.doctor import compute, fabric, resources
from cluster.checks.doctor.links import check_links, judge_link
from cluster.checks.doctor.probes.kernels import compare
from cluster.checks.doctor.probes.run import KernelResult, ProbeFailed, TransferResult, run_probe
from cluster.checks.subject import Caller
from cluster.checks.transfers import Pair, Transfer, Worker, all_pairs, bounded, with_every_reader
from cluster.config import parse_config
from cluster.hardware.gpus import survey_gpus
from cluster.hardware.machine import reserve_ports
from cluster.planning import sources
from engine.executor.rank import Rank
from engine.kernels.cpu.backend import CpuKernels
from tests.support import nvml
from tests.support.databases import make_key
from tests.support.http import eventually, wait_for
from tests.support.ranks import MemoryStore
from tests.support.rig import Rig, group
from tests.support.server import run_baton

GIB = 1 << 30


def outcomes(findings):
    return [finding.outcome for finding in findings]


def config_of(source, **settings):
    return parse_config({"models": [{"source": str(source)}]} | settings)


def worker(role, name, node, kernels="cpu/avx2"):
    return Worker(f"{name}@{node}", role, "ready", "m", name, node, kernels, 1, 0, 0, 0)


@pytest.mark.ops
def test_the_command_runs_its_probes_and_fails_only_on_a_failure(tmp_path, tiny_folder):
    def doctor(port, **env):
        listen = {"port": port, "grpc_port": reserve_ports(1)[0]}
        file = tmp_path / "cluster.yaml"
        file.write_text(json.dumps({"listen": listen, "models": [{"source": str(tiny_folder)}]}))
        env = os.environ | {"CUDA_VISIBLE_DEVICES": ""} | env
        done = run_baton("doctor", "--json", "--config", file, env=env)
        return done.returncode, {f["check"]: f for f in json.loads(done.stdout)["findings"]}

    status, found = doctor(reserve_ports(1)[0], UCX_TLS="tcp")
    assert (status, found["kernels"]["outcome"], found["nixl"]["outcome"]) == (0, "pass", "warn")
    assert "over tcp/lo" in found["nixl"]["detail"]
    status, found = doctor(reserve_ports(1)[0], UCX_NET_DEVICES="lo", UCX_TLS="rc")
    assert (status, found["nixl"]["outcome"]) == (1, "fail")
    assert "UCX_TLS is 'rc'" in found["nixl"]["detail"]


@pytest.mark.ops
def test_the_command_starts_without_torch():
    code = "import sys, cluster.commands.doctor, cluster.commands.verify as v; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "cluster.checks.doctor.links" in loaded.split() and "torch" not in loaded.split()


@pytest.mark.parametrize(
    ("code", "complaint"),
    [
        ("import os; os.kill(os.getpid(), 4)", r"crashed \(Illegal instruction\)"),
        ("raise OSError('no driver')", r"failed \(OSError: no driver\)"),
        ("pass", r"failed \(no output\)"),
    ],
)
def test_a_probe_that_ends_badly_says_how(code, complaint):
    with pytest.raises(ProbeFailed, match=complaint):
        run_probe([sys.executable, "-S", "-c", code], int, 30)


def test_a_probe_that_hangs_is_ended_with_its_children(tmp_path):
    with pytest.raises(ProbeFailed, match=r"did not end in 0\.5 s"):
        run_probe(["sh", "-c", f"sleep 100 & echo $! > {tmp_path}/pid; wait"], int, 0.5)
    pid = int((tmp_path / "pid").read_text())

    def has_ended():
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_for(has_ended, 5)


@pytest.mark.parametrize(("scale", "outcome"), [(1, "pass"), (1.1, "fail"), (torch.nan, "fail")])
def test_wrong_attention_is_found(monkeypatch, scale, outcome):
    kernels = CpuKernels(1)
    attend, kernels.name = kernels.attend, "cpu/avx2"
    kernels.attend = lambda *arguments: attend(*arguments) * scale
    monkeypatch.setattr(compute, "_compute", lambda *_: [compare(kernels, torch.bfloat16)])
    assert compute.check_cpu_kernels().outcome == outcome


@pytest.mark.cuda
def test_the_gpu_probe_agrees_with_the_reference_in_the_interpreter():
    code = (
        "import torch; from cluster.checks.doctor.probes.kernels import *;"
        "from engine.kernels.cuda.backend import CudaKernels;"
        "answer(compare(CudaKernels(torch.float16), torch.float16))"
    )
    found = run_probe([sys.executable, "-c", code], KernelResult, 300, {"TRITON_INTERPRET": "1"})
    assert found.kernels == "cuda/interpreter" and found.error < 0.005


def test_gpus_that_cannot_be_used_come_with_the_reason(monkeypatch):
    def check(cards, are_needed=False, **software):
        nvml.install(monkeypatch, cards, **software)
        return list(compute.check_gpus(survey_gpus(), are_needed=are_needed, is_serving=False))

    assert outcomes(check([])) == ["skip"]
    assert outcomes(check([], are_needed=True)) == ["fail"]
    (old,) = check([nvml.Card()], driver=12_040)
    assert (old.outcome, old.advice) == ("warn", "Update the driver.")
    results = [KernelResult("cuda/sm_90", 0.001), KernelResult("cuda/sm_90", 0.7)]
    monkeypatch.setattr(compute, "_compute", lambda *_: results)
    found = check([nvml.Card(used=40 * GIB), nvml.Card(), nvml.Card(lost=True)])
    assert outcomes(found) == ["pass", "fail", "warn", "fail"]
    assert "GPU-00" in found[2].detail and "GPU-11" in found[3].detail


def test_rdma_devices_are_compared_with_nixls_transports(tmp_path):
    def judge(offered, has_gpus=True, fault=""):
        transfer = (
            None if offered is None else TransferResult(1, 1, True, [], offered, False, fault)
        )
        return fabric.judge_rdma(fabric.rdma_devices(tmp_path), transfer, has_gpus=has_gpus)

    assert outcomes([judge([]), judge([], has_gpus=False)]) == ["warn", "skip"]
    for folder in ("ports/1", "device"):
        (tmp_path / "rdmap0" / folder).mkdir(parents=True)
    (tmp_path / "rdmap0/device/driver").symlink_to("../../bus/pci/drivers/efa")
    (tmp_path / "rdmap0/ports/1/state").write_text("1: DOWN\n")
    assert "No port of rdmap0 (EFA) is active" in judge(["srd/rdmap0:1"]).detail
    (tmp_path / "rdmap0/ports/1/state").write_text("4: ACTIVE\n")
    broken = judge(["tcp/eth0", "srd/rdmap0:1"], fault="libhwloc.so.15 is missing")
    assert broken.outcome == "warn" and "libhwloc.so.15 is missing" in broken.detail
    cases = ["tcp/eth0", "libfabric/efa"], ["libfabric/tcp"], None
    assert outcomes(map(judge, cases)) == ["pass", "warn", "skip"]
    (tmp_path / "rdmap0/device/driver").unlink()
    assert outcomes(map(judge, (["tcp/eth0"], ["rc_mlx5/rdmap0:1"]))) == ["warn", "pass"]


def test_changed_bytes_fail_and_a_memlock_limit_matters_only_with_rdma():
    moved = TransferResult(GIB, 1, True, ["cma/memory"], [])
    transfers = moved, replace(moved, is_intact=False)
    assert [fabric.judge_transfer(m, on_gpu=False).outcome for m in transfers] == ["pass", "fail"]
    cases = (resource.RLIM_INFINITY, True), (GIB, True), (GIB, False)
    found = [fabric.judge_memlock(limit, has_rdma=rdma) for limit, rdma in cases]
    assert outcomes(found) == ["pass", "warn", "skip"]


def test_a_taken_port_fails_only_if_nothing_explains_it(tiny_folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = {"port": taken.getsockname()[1], "grpc_port": reserve_ports(1)[0]}
        config = config_of(tiny_folder, listen=listen)
        assert outcomes(resources.check_ports(config, is_serving=False)) == ["fail", "pass"]
        assert outcomes(resources.check_ports(config, is_serving=True)) == ["skip"]


def test_a_plan_that_does_not_fit_fails_and_prints_nothing(tiny_folder, capsys):
    def check(size):
        groups = [{"role": "decode", "kv_memory": size, "device": "cpu"}]
        config = parse_config({"models": [{"source": str(tiny_folder), "groups": groups}]})
        return resources.check_memory(config, is_serving=False)

    assert outcomes([check("1MiB"), check("1000TiB")]) == ["pass", "fail"]
    assert not capsys.readouterr().out


def test_the_disk_must_hold_only_the_weights_that_are_missing(monkeypatch, tmp_path, tiny_folder):
    folder = tmp_path / "snapshot"
    folder.mkdir()
    for name in ("config.json", "tokenizer.json"):
        (folder / name).symlink_to(tiny_folder / name)
    assert outcomes(resources.check_disk(config_of(folder))) == ["fail"]
    monkeypatch.setattr(sources, "find_snapshot", lambda *_: folder)
    for free, outcome in ((GIB, "pass"), (1000, "fail")):
        monkeypatch.setattr(
            resources.shutil, "disk_usage", lambda _, n=free: SimpleNamespace(free=n)
        )
        assert outcomes(resources.check_disk(config_of("a/b"))) == [outcome]
    (folder / "model.safetensors").symlink_to(tiny_folder / "model.safetensors")
    assert outcomes(resources.check_disk(config_of("a/b"))) == ["pass"]


def test_low_limits_warn(monkeypatch):
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: SimpleNamespace(free=GIB // 2))
    found = [resources.check_shared_memory(has_gpus=gpus) for gpus in (False, True)]
    assert outcomes(found) == ["pass", "warn"]
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 524_288))
    assert resources.check_open_files().outcome == "pass"
    monkeypatch.setattr(resource, "getrlimit", lambda _: (1024, 4096))
    short = resources.check_open_files()
    assert (short.outcome, "room for 3,158 idle connections" in short.detail) == ("warn", True)


@pytest.mark.parametrize(("holders", "readers"), [(3, 9), (9, 3), (4, 4)])
def test_a_bounded_choice_of_pairs_has_every_group_and_node(holders, readers):
    workers = [worker("prefill", "p", f"p{n}") for n in range(holders)]
    workers += [worker("decode", "d", f"d{n}") for n in range(readers) for _ in range(2)]
    workers += [worker("decode", "own", "d0")]
    pairs = all_pairs(workers)
    assert len({str(pair) for pair in pairs}) == len(pairs) == holders * (readers + 1)
    chosen = bounded(pairs)
    assert len(chosen) == 16
    assert {end.id for p in chosen for end in (p.prefill, p.decode)} == {w.id for w in workers}


@pytest.mark.parametrize("nodes", ["a", "aa", "aaa", "ab", "aab"])
def test_every_auto_worker_reads_from_another(nodes):
    found = (worker("decode", "auto", node) for node in nodes)
    workers = [replace(each, id=str(index), is_auto=True) for index, each in enumerate(found)]
    pairs = with_every_reader(all_pairs(workers), workers)
    assert all(len(pair.ends) == 2 for pair in pairs)
    assert len({pair.decode.id for pair in pairs}) == (len(nodes) if len(nodes) > 1 else 0)


def test_every_decode_worker_of_a_node_is_timed():
    workers = [worker("prefill", "p", node) for node in "ab"]
    readers = [replace(worker("decode", "d", "c"), id=f"d{index}") for index in range(8)]
    workers += [*readers, replace(worker("decode", "d", "c"), state="draining")]
    pairs = with_every_reader(all_pairs(workers), workers)
    assert {pair.decode.id for pair in pairs} == {reader.id for reader in readers}
    assert len(pairs) == 9
    assert with_every_reader([], readers) == []


@pytest.mark.parametrize(
    ("kernels", "size", "seconds", "outcome"),
    [
        ("cuda/sm_90", GIB, 1, "warn"),
        ("cuda/sm_90", GIB, 0.05, "pass"),
        ("cpu/avx2", GIB, 1, "pass"),
    ],
)
def test_a_link_is_slow_only_for_gpus(kernels, size, seconds, outcome):
    pair = Pair(worker("prefill", "p", "a", kernels), worker("decode", "d", "b", kernels))
    assert judge_link("m", pair, Transfer(None, size, seconds)).outcome == outcome


async def test_links_are_measured_for_each_group_and_a_bad_one_is_named(tiny):
    own = group(tiny, "decode", name="own", accounts=["acme"])
    async with Rig(group(tiny, "prefill", step_tokens=256), group(tiny, "decode"), own) as rig:

        async def links(key=None):
            caller = Caller(f"127.0.0.1:{rig.port}", key, 60)
            found = await asyncio.to_thread(list, check_links(caller))
            return [finding for finding in found if finding.check == "links"]

        found = await links()
        assert outcomes(found) == ["pass", "pass"]
        size = f"{32 * tiny.kv.block_bytes / 1024:.1f} KiB at"
        assert all(size in finding.detail for finding in found)
        rig.workers["own-0"].runner.memory.checksums = lambda blocks, _: [b"bad"] * len(blocks)
        good, bad = await links()
        assert outcomes([good, bad]) == ["pass", "fail"]
        assert "own on 127.0.0.1 (own-0): a transfer failed" in bad.detail
        assert outcomes(await links()) == ["warn", "pass", "fail"]
        await rig.stop("own-0")
        await eventually(lambda: "own-0" not in rig.service.fleet.workers)
        assert outcomes(await links()) == ["skip", "pass"]
        key = make_key(rig.settings.database, "acme")
        await rig.service.authenticator.refresh()
        (refused,) = await links(key)
        assert refused.outcome == "fail" and "admin key" in refused.detail


async def test_a_slow_transport_on_any_rank_reaches_doctor(tiny):
    def on_own_addresses(name, spec, policy):
        options = {"store": MemoryStore(), "on_progress": lambda fraction: None}
        ranks = range(spec.layout.ranks)
        return [Rank(name, spec, policy, i, host=f"127.0.0.{i + 1}", **options) for i in ranks]

    async with Rig(group(tiny, "decode", layout=Layout(tp=2)), make=on_own_addresses) as rig:
        rig.shards["decode-0"][1].agent.transports.efa_failed("it is broken")
        await eventually(
            lambda: len(rig.service.fleet.workers["decode-0"].load.slow_transports) > 1
        )
        found = await asyncio.to_thread(
            list, check_links(Caller(f"127.0.0.1:{rig.port}", None, 60))
        )
    collectives, kv = (finding for finding in found if finding.check == "transports")
    assert outcomes([collectives, kv]) == ["warn", "warn"]
    assert (
        "ranks 0 to 1 of decode-0" in collectives.detail and "between nodes" in collectives.detail
    )
    assert "decode-0/1 cannot move KV over EFA" in kv.detail
