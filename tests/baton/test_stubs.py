import re
import tomllib
from pathlib import Path

from baton.v1 import inference_pb2, inference_pb2_grpc
from baton.v1._generate import generate
from tests.support.paths import ROOT

PACKAGE = Path(inference_pb2.__file__).parent


def stubs(folder):
    return {path.name: path.read_text() for path in folder.glob("*_pb2*")}


def test_the_stubs_are_current(tmp_path):
    generate(tmp_path)
    fresh = stubs(tmp_path / "baton" / "v1")
    assert len(fresh) >= 3
    assert stubs(PACKAGE) == fresh, "run `python -m baton.v1._generate`"


def test_the_dependencies_are_what_the_stubs_demand_at_import():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    protobuf = re.search(r"Protobuf Python Version: (\S+)", stubs(PACKAGE)["inference_pb2.py"])[1]
    assert f"protobuf>={protobuf}" in project["dependencies"]
    assert f"grpcio>={inference_pb2_grpc.GRPC_GENERATED_VERSION}" in project["dependencies"]
