"""The files in deploy/ that cannot run here, each against the schema of what would read it."""

import json
import shlex
from importlib.resources import files

import pytest
import yaml

from baton.errors import SetupError
from cluster.commands.serve_config import config_for_serve
from cluster.config import load_config
from tests.support.paths import ROOT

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

    claim, service = yaml.safe_load_all((DEPLOY / "kubernetes/rayservice.yaml").read_text())
    cluster, file = service["spec"]["rayClusterConfig"], DEPLOY / "kubernetes/cluster.yaml"
    assert (cluster["rayVersion"], cluster["authOptions"]) == (ray.__version__, {"mode": "token"})
    kubernetes_validate.validate(claim, "1.33", strict=True)
    names = set()
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}} | group["template"]
        kubernetes_validate.validate(pod, "1.33", strict=True)
        names.add(pod["spec"]["containers"][0]["command"][3])
    assert names == {"head", *(group.nodes for group in load_config(file).models[0].groups)}
    config = yaml.safe_load(service["spec"]["serveConfigV2"])
    assert config == config_for_serve(file)
    assert ServeDeploySchema.model_validate(config).applications[0].external_scaler_enabled


def test_a_serve_config_needs_a_public_host():
    with pytest.raises(SetupError, match=r"should have `listen: \{host: 0.0.0.0\}`"):
        config_for_serve(DEPLOY / "two-models.yaml")


def test_dockers_parser_and_the_shell_take_the_dockerfile():
    import subprocess

    import dockerfile

    steps = dockerfile.parse_file(str(DEPLOY / "Dockerfile"))
    assert {step.cmd.lower() for step in steps} <= set(dockerfile.all_cmds())
    for step in (step for step in steps if step.cmd.lower() == "run"):
        subprocess.run(["sh", "-n", "-c", step.value[0]], check=True)
    assert shlex.join(steps[-1].value) == "baton serve --host 0.0.0.0"
