"""What `baton serve` and `baton check` decide about GPUs, with a stand-in for NVML."""

import math
import subprocess
import sys
from functools import partial

import pynvml
import pytest
import torch
import yaml
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from baton.errors import SetupError
from cluster import cli
from cluster.config.group import Group
from cluster.hardware.gpus import survey_gpus
from cluster.launcher.environment import local_environment
from cluster.planning import devices, planner
from cluster.planning.gpu_sharing import gpu_shares
from tests.support import nvml
from tests.support.nvml import GIB, Card

T4 = partial(Card, "Tesla T4", (7, 5), 16 * GIB)
A100 = partial(Card, "NVIDIA A100-SXM4-40GB", (8, 0), 40 * GIB)


class Planned(Exception):
    def __init__(self, config, flags, plan, *listeners):
        self.groups, self.gpus = plan.groups, plan.gpus


@pytest.fixture
def machine(monkeypatch):
    return partial(nvml.install, monkeypatch)


@pytest.fixture
def baton(monkeypatch, tiny_folder, tmp_path):
    """Runs a command up to where it would start Ray. Keywords make a cluster file's model."""

    def stop(*arguments):
        raise Planned(*arguments)

    monkeypatch.setattr(cli, "start_local", stop)
    monkeypatch.setattr(cli, "check_listen", lambda listen: ())
    monkeypatch.setattr(planner, "free_memory", lambda: 16 * GIB)
    monkeypatch.setattr(cli, "_STOP_SIGNALS", ())

    def run(line, **model):
        file, arguments = tmp_path / "cluster.yaml", line.split()
        file.write_text(yaml.safe_dump({"models": [{"source": str(tiny_folder)} | model]}))
        if line == "check":
            arguments += [str(file)]
        else:
            arguments += ["--config", str(file)] if model else [str(tiny_folder)]
        result = CliRunner().invoke(cli.app, arguments)
        if result.exception and not isinstance(result.exception, Planned):
            raise result.exception
        return result.exception, result.output

    return run


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("2,0", [2, 0]),
        ("GPU-11-card, GPU-2", [1, 2]),
        ("", []),
        ("-1", []),
        ("GPU-", []),
        ("1,7,0", [1]),
        ("0,0", [0]),
    ],
)
def test_cuda_visible_devices_is_honoured(machine, monkeypatch, setting, expected):
    machine(cards := [Card(), Card(), Card()])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert [gpu.uuid for gpu in survey_gpus().visible] == [cards[i].uuid for i in expected]


def test_only_usable_gpus_go_to_the_cluster(machine, baton):
    machine([T4(), Card(lost=True), Card(), Card(instances=[Card(uuid="MIG-a", memory=10 * GIB)])])
    assert [gpu.uuid for gpu in baton("serve")[0].gpus] == ["GPU-22-card", "MIG-a"]


@pytest.mark.parametrize(
    ("cards", "state", "reason"),
    [
        ([T4()], {}, "Tesla T4 has compute capability 7.5, and 8.0 is needed"),
        ([Card()], {"torch_cuda": None}, "torch has no CUDA. Replace it"),
        ([Card()], {"missing": ["cupy"]}, "extra is not installed .no cupy.. Add it: pip"),
        ([Card()], {"driver": 12_080}, "only CUDA 12. Update the driver"),
        ([], {"init_error": pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH}, "version mismatch"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_explained(machine, baton, cards, state, reason):
    machine(cards, **state)
    plan, output = baton("serve")
    assert ([group.device for group in plan.groups], plan.gpus) == (["cpu", "cpu"], [])
    with pytest.raises(SetupError, match=f"asks for device cuda, but .*{reason}") as error:
        baton("serve --device cuda")
    assert f"Running on the CPU, because {str(error.value).split(', but ')[1]}\n" in output


def test_no_reason_is_printed_for_the_cpu_without_a_gpu_or_when_asked_for(machine, baton):
    machine([], init_error=pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    runs = [baton("serve")]
    machine([Card()])
    for plan, output in (*runs, baton("serve --device cpu")):
        assert ("CPU" in output, "estimate" in output, plan.gpus) == (False, False, [])
        assert [(g.step_tokens, g.max_running, g.backlog_pace) for g in plan.groups] == [
            (256, 64, 12)
        ] * 2


def test_torchs_cuda_is_read_without_importing_torch():
    assert devices._torch_cuda() == (torch.version.cuda and int(torch.version.cuda.split(".")[0]))
    code = "import sys, cluster.cli; cluster.planning.devices._torch_cuda()"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_with_a_gpu_each_workers_get_the_gpu_defaults(machine, baton):
    machine([Card(), Card()])
    plan, output = baton("serve")
    assert [group.step_tokens for group in plan.groups] == [8192, 1024]
    for group in plan.groups:
        assert (group.device, group.gpu_share, group.measures_pool) == ("cuda", 1, True)
        assert (group.max_running, group.max_queued, group.backlog_pace) == (256, 512, 0)
    assert "each on one H100 80GB HBM3 with" in output
    assert "66.0 GiB of KV" in output
    assert "estimate" in output


def test_auto_workers_get_a_prefill_workers_steps_and_share_a_gpu_if_they_must(machine, baton):
    machine([Card()])
    (group,) = baton("serve --workers 2")[0].groups
    assert (group.role, group.replicas) == ("auto", 2)
    assert (group.step_tokens, group.gpu_share) == (8192, 0.5)
    with pytest.raises(SetupError, match="Leave out --prefill and --decode"):
        baton("serve --workers 2 --prefill 0")


def test_given_settings_win_and_a_gpu_pool_takes_no_host_memory(machine, baton):
    machine([Card()])
    given = {"role": "decode", "step_tokens": 64, "max_queued": 0, "kv_memory": "60GiB"}
    (group,) = baton("serve", groups=[given])[0].groups
    assert (group.step_tokens, group.max_queued, group.measures_pool) == (64, 0, False)
    assert group.kv_blocks * group.model.kv.block_bytes == 60 * GIB


@pytest.mark.parametrize("model", [{}, {"name": "from-a-file"}])
def test_one_gpu_runs_no_prefill_worker_by_default(machine, baton, model):
    machine([Card()])
    plan, output = baton("serve", **model)
    assert [(g.role, g.gpu_share, g.step_tokens) for g in plan.groups] == [("decode", 1, 2048)]
    assert "without a prefill worker" in output


def test_a_prefill_worker_that_was_asked_for_shares_the_gpu(machine, baton):
    machine([Card()])
    written = [{"role": "prefill"}, {"role": "decode"}]
    for plan, output in (baton("serve --prefill 1"), baton("serve", groups=written)):
        assert [group.gpu_share for group in plan.groups] == [0.5, 0.5]
        assert "on 50% of one H100" in output
        assert "30.0 GiB of KV" in output


def test_the_plan_is_for_the_gpu_with_least_room(machine, baton):
    machine([Card(), Card(used=50 * GIB)])
    assert "24.0 GiB of KV" in baton("serve")[1]


def test_fp8_doubles_the_tokens_in_a_pool(machine, baton):
    machine([Card()])
    plain, _ = baton("serve --dtype bfloat16 --kv-memory 1GiB")
    small, output = baton("serve --dtype bfloat16 --kv-memory 1GiB --kv-dtype fp8")
    assert small.groups[0].kv_blocks == 2 * plain.groups[0].kv_blocks
    assert "1.0 GiB of FP8 KV" in output


def decode(**settings):
    return {"groups": [{"role": "decode"} | settings]}


@pytest.mark.parametrize(
    ("cards", "line", "model", "complaint"),
    [
        ([], "serve --device cuda", {}, "no NVIDIA GPU"),
        ([], "serve --kv-dtype fp8", {}, "fp8, which needs a GPU, but .* no NVIDIA GPU"),
        ([Card()], "serve --kv-dtype fp8 --device cpu", {}, "needs `device` cuda"),
        ([A100()], "serve --kv-dtype fp8", {}, "8.0, and 8.9 is needed. Use --kv-dtype auto"),
        ([], "serve", decode(accelerator="H100"), "accelerator H100, but .* no NVIDIA GPU"),
        ([A100()], "serve", decode(accelerator="A10"), "A10, but .* another kind, A100-SXM4"),
        ([Card()], "serve --tp 2", {}, "need 2 GPUs, since NCCL .* this machine has 1"),
        ([Card()], "serve --decode 8", {}, "Too little memory: the cluster needs 17.3 GiB"),
        ([Card(used=80 * GIB)], "serve", {}, "does not fit.* free the GPU's memory"),
        ([], "check", decode(device="cuda"), "give its groups an `accelerator`"),
        ([Card()], "serve",
         {"groups": [{"role": "prefill", "device": "cpu"}, {"role": "decode", "device": "cuda"}]},
         "disagree on KV format"),
    ],
)  # fmt: skip
def test_what_cannot_run_is_refused(machine, baton, cards, line, model, complaint):
    machine(cards)
    with pytest.raises(SetupError, match=complaint):
        baton(line, **model)


def test_serve_plans_an_accelerator_from_nvml_and_check_from_its_name(machine, baton):
    machine([Card(memory=40 * GIB)])
    assert "30.0 GiB of KV" in baton("serve", **decode(accelerator="h100"))[1]
    assert "66.0 GiB of KV" in baton("check", **decode(accelerator="H100", replicas=9))[1]


def test_a_group_without_a_device_follows_the_others(machine, baton):
    machine([Card()])
    plan, _ = baton("serve", groups=[{"role": "prefill"}, {"role": "decode", "device": "cpu"}])
    assert [group.device for group in plan.groups] == ["cpu", "cpu"]


def test_a_gpu_that_sharing_leaves_over_goes_to_decode():
    groups = [Group(role="prefill"), Group(role="prefill"), Group(role="decode")]
    assert gpu_shares(groups, 2) == [0.5, 0.5, 1]


@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 2)), min_size=1), st.integers(1, 16))
def test_shares_can_always_be_packed(sizes, gpus):
    groups = [Group(role="decode", replicas=replicas, tp=tp) for replicas, tp in sizes]
    try:
        shares = gpu_shares(groups, gpus)
    except SetupError:
        assert sum(g.ranks for g in groups if g.tp > 1) + any(g.tp == 1 for g in groups) > gpus
        return
    asked = [share for g, share in zip(groups, shares, strict=True) for _ in range(g.ranks)]
    fractions = [share for share in asked if share < 1]
    assert len(set(fractions)) <= 1
    assert not fractions or len(asked) > gpus
    assert all(share == 1 for g, share in zip(groups, shares, strict=True) if g.tp > 1)
    shared = math.ceil(len(fractions) / int(1 / fractions[0])) if fractions else 0
    assert asked.count(1) + shared <= gpus


def test_compiled_kernels_outlive_the_scratch_folder(monkeypatch, tmp_path):
    for name in ("TRITON_CACHE_DIR", "TRITON_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CUPY_CACHE_DIR", "mine")
    monkeypatch.chdir(tmp_path)
    environment = local_environment(tmp_path, [])
    assert environment["TRITON_CACHE_DIR"] == str(tmp_path / "home/.triton/cache")
    assert environment["CUPY_CACHE_DIR"] == str(tmp_path / "mine")
    assert environment["CUDA_VISIBLE_DEVICES"] == ""
