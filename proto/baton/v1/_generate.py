"""Regenerates the stubs: `python -m baton.v1._generate`. Needs grpcio-tools."""

import subprocess
import sys
from pathlib import Path

_ROOT = Path(__file__).parents[2]


def generate(root: Path) -> None:
    """Writes the stubs to `root`/baton/v1."""
    sources = sorted(Path(__file__).parent.glob("*.proto"))
    outputs = [f"--{kind}_out={root}" for kind in ("python", "pyi", "grpc_python")]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={_ROOT}"]
    subprocess.run([*protoc, *outputs, *sources], check=True)


if __name__ == "__main__":
    generate(_ROOT)
