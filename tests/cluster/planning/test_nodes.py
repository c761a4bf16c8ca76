"""A cluster of several machines, as far as it can be planned without one."""

import json
import sys
from pathlib import Path

import pytest
from msgspec.structs import replace

from baton.errors import SetupError
from cluster.commands.node import choose_name
from cluster.config import parse_config
from cluster.hardware.network import rdma_ports
from cluster.hardware.nodes import Node, read_labels
from cluster.launcher.settings import first_key, router_environment
from cluster.planning.node_plan import assign_nodes, capacity_of, check_capacity, size_groups
from cluster.planning.rolling_update import GroupVersion, plan_update
from router.settings import Settings
from tests.support.server import run_baton

GIB = 1 << 30
HEAD = Node(address="10.0.0.1", name="head", cores=4, memory=16 * GIB)
CPU = Node(address="10.0.0.2", cores=32, memory=100 * GIB)
GPU = replace(CPU, gpus=2, gpu_kind="H100-80GB-HBM3", gpu_memory=80 * GIB)


def pair(node):
    return [HEAD, replace(node, name="prefill"), replace(node, name="decode")]


def plan(tiny, nodes, /, **decode):
    groups = [{"role": "prefill"}, {"role": "decode"} | decode]
    config = parse_config({"models": [{"source": tiny.folder, "groups": groups}]})
    assign_nodes(config, nodes, may_grow=False)
    return size_groups(config, [tiny], nodes)


def test_groups_go_to_the_nodes_of_their_role_and_take_their_hardware(tiny):
    found = [(g.nodes, g.device, g.threads, g.default_pool) for g in plan(tiny, pair(CPU))]
    assert found == [("prefill", "cpu", 32, 8 * GIB), ("decode", "cpu", 32, 8 * GIB)]
    found = [(g.accelerator, g.gpus, g.gpu_bytes) for g in plan(tiny, pair(GPU))]
    assert found == [("H100-80GB-HBM3", 1, 72 * GIB)] * 2
    assert [(g.nodes, g.device) for g in plan(tiny, [HEAD, GPU])] == [(None, "cuda")] * 2
    assert [g.device for g in plan(tiny, pair(GPU), device="cpu")] == ["cpu"] * 2


@pytest.mark.parametrize(
    ("node", "group", "complaint"),
    [
        (
            CPU,
            {"nodes": "fast"},
            "named fast, and none has joined. The names .*: decode, head, pre",
        ),
        (CPU, {"device": "cuda"}, "needs GPUs, and no node for it has a usable one"),
        (GPU, {"replicas": 3}, "The nodes named decode have 2 GPUs .* their groups need 3 "),
        (CPU, {"kv_memory": "101GiB"}, "named decode have 0 GPUs and 100.0 GiB .* need 0 and 101"),
    ],
)
def test_what_the_nodes_cannot_run_is_refused(tiny, node, group, complaint):
    with pytest.raises(SetupError, match=complaint):
        check_capacity(plan(tiny, pair(node), **group), pair(node), 1)


def test_an_accelerator_must_be_the_nodes_own_unless_they_have_yet_to_join(tiny):
    groups = [{"role": "decode", "nodes": "decode", "accelerator": "H200"}]
    config = parse_config({"models": [{"source": tiny.folder, "groups": groups}]})
    with pytest.raises(SetupError, match=r"accelerator H200, but 10.0.0.2 has the H100"):
        assign_nodes(config, pair(GPU), may_grow=True)
    assign_nodes(config, [HEAD], may_grow=True)
    assert size_groups(config, [tiny], [HEAD])[0].gpu_bytes == 126 * GIB


@pytest.mark.parametrize(("gpus", "has_outage"), [(1, True), (2, False)])
def test_an_update_does_not_count_on_the_capacity_of_other_nodes(tiny, gpus, has_outage):
    nodes = [HEAD, replace(GPU, name="prefill", gpus=8), replace(GPU, name="decode", gpus=gpus)]
    groups = plan(tiny, nodes)
    old = {GroupVersion(group.name, group): 1 for group in groups}
    new = {GroupVersion("prefill", groups[0]): 1, GroupVersion("changed", groups[1]): 1}
    stages = plan_update(old, groups, new, capacity_of(nodes, 2))
    assert any(stage.outage for stage in stages) == has_outage


def test_a_node_takes_the_first_name_that_is_for_it():
    assert choose_name(["prefill=192.0.2.7, 192.0.2.8", "decode"]) == "decode"
    assert choose_name(["prefill=192.0.2.7, 127.0.0.1", "decode"]) == "prefill"
    assert choose_name(["prefill=192.0.2.7"]) == ""
    with pytest.raises(SetupError, match="'a b' cannot be a node's name"):
        choose_name(["decode", "a b"])


def test_only_rdma_ports_that_are_up_are_offered(tmp_path):
    for port, state in {"mlx5_0/ports/1": "4: ACTIVE", "mlx5_1/ports/1": "1: DOWN"}.items():
        (tmp_path / port).mkdir(parents=True)
        (tmp_path / port / "state").write_text(state)
    assert rdma_ports(tmp_path) == ["mlx5_0:1"]


def test_baton_node_runs_its_command_with_the_settings(tmp_path):
    show = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
    given = {"HOME": str(tmp_path), "NCCL_SOCKET_IFNAME": "mine", "RAY_AUTH_MODE": "disabled"}
    given["RAY_OVERRIDE_LABELS"] = json.dumps({"baton/name": "decode", "zone": "a"})
    result = run_baton("node", "--address", "127.0.0.1", "--", *show, env=given)
    found = json.loads(result.stdout.splitlines()[-1])
    assert (found["RAY_AUTH_MODE"], found["NCCL_SOCKET_IFNAME"]) == ("token", "mine")
    assert found["UCX_NET_DEVICES"].split(",")[-1] == "lo"
    labels = json.loads(found["RAY_OVERRIDE_LABELS"])
    assert (read_labels("", "", labels).name, labels["zone"]) == ("decode", "a")
    assert Path(tmp_path, "ray_bootstrap_config.yaml").read_text() == "{}\n"


def test_only_the_first_deploy_makes_a_key(tmp_path):
    settings = Settings(database=str(tmp_path / "baton.db"), is_loopback=False)
    assert first_key(replace(settings, is_open=True)) is None
    assert first_key(settings).startswith("baton_")
    assert first_key(settings) is None


def test_a_deploy_without_telemetry_settings_keeps_the_last(monkeypatch):
    config = parse_config({"models": [{"source": "a"}], "log_level": "debug"})
    last = {"OTEL_SERVICE_NAME": "old", "BATON_LOG_LEVEL": "INFO"}
    assert router_environment(config, last) == last | {"BATON_LOG_LEVEL": "DEBUG"}
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert set(router_environment(config, last)) == {"OTEL_SDK_DISABLED", "BATON_LOG_LEVEL"}
