"""The files in deploy/ that cannot run here, each against the schema of what would read it."""

import json
import re
import shlex
import subprocess
from functools import partial
from importlib import metadata
from importlib.resources import files

import pytest
import yaml

from baton.errors import SetupError
from baton.models.layout import Layout
from cluster.commands.serve_config import config_for_serve
from cluster.config import load_config
from cluster.serve.application import _group_options
from engine.executor.actors import bundles
from tests.support.paths import ROOT
from tests.support.rig import group

pytestmark = pytest.mark.ops

DEPLOY = ROOT / "deploy"
WEIGHTS_GB = 595


def launch_file(name):
    return yaml.safe_load((DEPLOY / "ray" / f"{name}.yaml").read_text())


def workers(name):
    kinds = launch_file(name)["available_node_types"]
    assert {k: kinds[k]["labels"]["baton/name"] for k in ("prefill", "decode")} == {
        "prefill": "prefill",
        "decode": "decode",
    }
    return [kinds[kind]["node_config"] for kind in ("prefill", "decode")]


@pytest.mark.parametrize("name", ["machines", "aws", "gcp"])
def test_ray_takes_the_launch_file_and_adds_no_default_command(name):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(launch_file(name))
    validate_config(config)
    assert config["auth_mode"] == "token"
    commands = [c for key in config if key.endswith("_commands") for c in config[key]]
    starts = [command for command in commands if "ray start" in command]
    assert [("baton node" in c, "--dashboard-host=127.0.0.1" in c) for c in starts] == [
        (True, "--head" in c) for c in starts
    ]
    assert len(starts) == 2
    assert not [command for command in commands if "pip install" in command]  # a nightly Ray


def nodes_launched_for(name, spec, head_resources=None):
    """Asks Ray's own scheduler, with every running worker node full and both types free to grow."""
    from ray.autoscaler._private.resource_demand_scheduler import (
        _default_utilization_scorer,
        get_nodes_for,
    )

    kinds = launch_file(name)["available_node_types"]
    head = {"node:__internal_head__": 1} | (head_resources or kinds["head"]["resources"])
    options = _group_options(spec, [{"Alive": True, "Resources": head}])
    actor = options["ray_actor_options"]
    alone = [{"GPU": actor.get("num_gpus")} | actor.get("resources", {})]
    for kind in ("prefill", "decode"):
        kinds[kind]["max_workers"] = 4
    scorer = partial(_default_utilization_scorer, node_availability_summary=None)
    demand = options.get("placement_group_bundles", alone)
    launched, left = get_nodes_for(kinds, dict.fromkeys(kinds, 1), "head", 8, demand, scorer)
    assert not left
    return dict(launched), demand


@pytest.mark.parametrize("name", ["aws", "gcp"])
@pytest.mark.parametrize("role", ["prefill", "decode"])
@pytest.mark.parametrize(("ranks", "nodes"), [(1, 1), (8, 1), (16, 2)])
def test_a_new_replica_makes_ray_launch_its_own_type_of_node(tiny, name, role, ranks, nodes):
    spec = group(tiny, role, device="cuda", nodes=role, layout=Layout(dp=ranks, ep=ranks))
    assert nodes_launched_for(name, spec)[0] == {role: nodes}


def test_a_cluster_that_was_started_without_name_resources_is_asked_for_none(tiny):
    spec = group(tiny, "decode", device="cuda", nodes="decode", layout=Layout(dp=8, ep=8))
    _, demand = nodes_launched_for("aws", spec, head_resources={"CPU": 16})
    assert demand == bundles(spec)


def test_gcps_workers_let_ucx_cross_rails():
    (start,) = (c for c in launch_file("gcp")["worker_start_ray_commands"] if "baton node" in c)
    variables = start.rpartition("baton node")[0].rpartition(";")[2]
    show = f"{variables} printenv UCX_IB_ROCE_REACHABILITY_MODE"
    assert subprocess.check_output(["sh", "-c", show], text=True) == "all\n"


@pytest.mark.parametrize("has_headers", [True, False])
def test_the_installer_adds_pythons_headers_if_only_they_are_missing(tmp_path, has_headers):
    programs = {
        "make": "",
        "cc": "",
        "sudo": 'exec "$@"',
        "apt-get": f'echo "$@" >> {tmp_path}/apt',
    }
    programs["python3"] = f'case "$2" in *sysconfig*) echo {tmp_path};; esac'
    for program, script in programs.items():
        (tmp_path / program).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / program).chmod(0o755)
    (tmp_path / "apt").touch()
    if has_headers:
        (tmp_path / "Python.h").touch()
    env = {"HOME": str(tmp_path), "PATH": f"{tmp_path}:/usr/bin:/bin"}
    subprocess.run([DEPLOY / "ray/install.sh"], env=env, check=True)
    assert ("python3-dev" in (tmp_path / "apt").read_text()) != has_headers


def test_the_efa_script_looks_for_the_libfabric_that_nixls_wheel_needs():
    subprocess.run(["bash", "-n", DEPLOY / "efa.sh"], check=True)
    (plugin,) = (
        file for file in metadata.files("nixl-cu12") if file.match("plugins/*LIBFABRIC.so")
    )
    needs = plugin.read_binary()
    newest = max(map(int, re.findall(rb"\0FABRIC_1\.(\d+)\0", needs)))
    script = (DEPLOY / "efa.sh").read_text()
    assert f"FABRIC_1.{newest} " in script
    assert re.search(rb"libhwloc\.so\.\d+", needs)[0].decode() in script


def test_ec2_takes_each_kind_of_node():
    import botocore.session
    from botocore.validate import validate_parameters

    request = (
        botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances")
    )
    for kind in launch_file("aws")["available_node_types"].values():
        node = kind["node_config"]
        validate_parameters(node | {"MinCount": 1, "MaxCount": 1}, request.input_shape)
        assert node["InstanceType"] in request.input_shape.members["InstanceType"].enum
    for node in workers("aws"):
        cards = {
            i["NetworkCardIndex"] for i in node["NetworkInterfaces"] if "efa" in i["InterfaceType"]
        }
        assert cards == set(range(16))
        assert node["BlockDeviceMappings"][0]["Ebs"]["VolumeSize"] > 2 * WEIGHTS_GB


def check_google(value, schema, schemas, path="instance"):
    schema = schemas[schema["$ref"]] if "$ref" in schema else schema
    kinds = {"object": dict, "array": list, "string": str, "boolean": bool, "integer": int}
    assert isinstance(value, kinds[schema["type"]]), path
    assert value in schema.get("enum", [value]), path
    if schema["type"] == "array":
        for item in value:
            check_google(item, schema["items"], schemas, path)
    elif schema["type"] == "object":
        for key, item in value.items():
            check_google(item, schema["properties"][key], schemas, f"{path}.{key}")


def test_compute_engine_takes_each_kind_of_node():
    discovery = files("googleapiclient") / "discovery_cache/documents/compute.v1.json"
    schemas = json.loads(discovery.read_text())["schemas"]
    for kind in launch_file("gcp")["available_node_types"].values():
        check_google(kind["node_config"], schemas["Instance"], schemas)
    with pytest.raises(AssertionError, match="nicType"):
        check_google({"networkInterfaces": [{"nicType": "EFA"}]}, schemas["Instance"], schemas)
    for node in workers("gcp"):
        assert [each["nicType"] for each in node["networkInterfaces"]].count("MRDMA") == 8
        assert int(node["disks"][0]["initializeParams"]["diskSizeGb"]) > 2 * WEIGHTS_GB


def test_the_ray_service_has_valid_pods_and_the_serve_config_of_its_cluster_file():
    import kubernetes_validate
    import ray
    from ray.serve.schema import ServeDeploySchema

    *others, service = yaml.safe_load_all((DEPLOY / "kubernetes/rayservice.yaml").read_text())
    cluster, file = service["spec"]["rayClusterConfig"], DEPLOY / "kubernetes/cluster.yaml"
    assert (cluster["rayVersion"], cluster["authOptions"]) == (ray.__version__, {"mode": "token"})
    for other in others:
        kubernetes_validate.validate(other, "1.33", strict=True)
    names = set()
    for pods in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}} | pods["template"]
        kubernetes_validate.validate(pod, "1.33", strict=True)
        names.add(pod["spec"]["containers"][0]["command"][3])
    assert names == {"head", *(group.nodes for group in load_config(file).models[0].groups)}
    config = yaml.safe_load(service["spec"]["serveConfigV2"])
    assert config == config_for_serve(file)
    assert ServeDeploySchema.model_validate(config).applications[0].external_scaler_enabled


def test_the_ray_service_keeps_its_control_store_in_its_redis_and_drains_each_pod():
    _, redis, pods, service = yaml.safe_load_all(
        (DEPLOY / "kubernetes/rayservice.yaml").read_text()
    )
    cluster, template = service["spec"]["rayClusterConfig"], pods["spec"]["template"]
    (server,) = template["spec"]["containers"]
    assert redis["spec"]["selector"] == template["metadata"]["labels"]
    assert cluster["gcsFaultToleranceOptions"] == {
        "redisAddress": f"{redis['metadata']['name']}:{redis['spec']['ports'][0]['port']}",
        "redisPassword": {"valueFrom": server["env"][0]["valueFrom"]},
    }
    assert (
        f"--dir {server['volumeMounts'][0]['mountPath']} --appendonly yes" in server["command"][2]
    )
    drain_seconds = load_config(DEPLOY / "kubernetes/cluster.yaml").drain_seconds
    for kind in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = kind["template"]["spec"]
        assert pod["containers"][0]["lifecycle"]["preStop"]["exec"]["command"][1:] == [
            "node",
            "--drain",
        ]
        assert pod["terminationGracePeriodSeconds"] > drain_seconds


@pytest.mark.parametrize("name", ["machines", "aws", "gcp"])
@pytest.mark.parametrize("has_joined", [True, False])
def test_a_worker_node_drains_and_restarts_only_if_it_is_not_in_the_cluster(name, has_joined):
    answer = str(has_joined).lower()
    fakes = f"baton() {{ echo $2; [ $2 != --joined ] || {answer}; }}; ray() {{ echo $1; }}; "
    (command,) = launch_file(name)["worker_start_ray_commands"]
    said = subprocess.check_output(["bash", "-c", fakes + command], text=True).split()
    assert said[:3] == (["--joined"] if has_joined else ["--joined", "--drain", "stop"])


def test_a_serve_config_needs_a_public_host():
    with pytest.raises(SetupError, match=r"should have `listen: \{host: 0.0.0.0\}`"):
        config_for_serve(DEPLOY / "two-models.yaml")


def test_dockers_parser_and_the_shell_take_the_dockerfile():
    import dockerfile

    steps = dockerfile.parse_file(str(DEPLOY / "Dockerfile"))
    assert {step.cmd.lower() for step in steps} <= set(dockerfile.all_cmds())
    for step in (step for step in steps if step.cmd.lower() == "run"):
        subprocess.run(["sh", "-n", "-c", step.value[0]], check=True)
    variables = [word for step in steps if step.cmd.lower() == "env" for word in step.value]
    assert "/usr/local/nvidia/lib64" in variables[variables.index("LD_LIBRARY_PATH") + 1]  # for GKE
    assert shlex.join(steps[-1].value) == "baton serve --host 0.0.0.0"
