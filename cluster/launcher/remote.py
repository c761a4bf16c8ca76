"""Runs a `baton` command on the head of a cluster that `ray up` has launched."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from baton.errors import SetupError
from cluster.config import load_config

_FOLDER = "~/.baton"  # on the head


def run_on_head(launch_file: Path, command: str, file: Path, flags: list[str]) -> None:
    """Also copies the cluster file, and the environment variables for secrets and telemetry."""
    secrets = {webhook.secret_env for webhook in load_config(file).webhooks} | {"HF_TOKEN"}
    names = [name for name in os.environ if name in secrets or name.startswith("OTEL_")]
    if not launch_file.is_file():
        raise SetupError(f"--on takes the file that was given to `ray up`, not {launch_file}.")
    with tempfile.TemporaryDirectory() as folder:  # private, and rsync keeps it so
        shutil.copyfile(file, Path(folder, "next.yaml"))
        # Secrets go in a file, because any user of either machine can read a command line.
        exports = (f"export {shlex.quote(f'{name}={os.environ[name]}')}\n" for name in names)
        Path(folder, "variables").write_text("".join(exports))
        sent = _ray("rsync-up", launch_file, f"{folder}/", f"{_FOLDER}/", capture_output=True)
    if sent.returncode:
        lines = (sent.stdout + sent.stderr).decode(errors="replace").strip().splitlines()
        raise SetupError(
            f"Cannot reach the head of {launch_file}. If it is up, and `ray up` ran on another "
            f"computer or before a reboot, run this on the head without --on. Ray says: {lines[-1]}"
        )
    own = shlex.join(["baton", command, "next.yaml", *flags])
    own += " && mv next.yaml cluster.yaml" if command == "deploy" else ""
    script = f"cd {_FOLDER} && . ./variables && rm variables && {own}"
    if status := _ray("exec", launch_file, script).returncode:
        raise SystemExit(status)


def _ray(*arguments: object, capture_output: bool = False) -> subprocess.CompletedProcess:
    command = [sys.executable, "-m", "ray.scripts.scripts", *map(str, arguments)]
    quiet = {"RAY_USAGE_STATS_ENABLED": "0"}
    return subprocess.run(command, capture_output=capture_output, env=os.environ | quiet)
