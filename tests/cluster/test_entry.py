import subprocess
import sys
from importlib.metadata import version

from typer.testing import CliRunner

from cluster.cli import app


def test_the_version_is_printed_without_importing_the_commands():
    script = "import sys, cluster.entry as e; e.main(); assert 'typer' not in sys.modules"
    run = subprocess.run(
        [sys.executable, "-c", script, "--version"], capture_output=True, text=True
    )
    assert (run.returncode, run.stdout) == (0, f"baton {version('baton-serve')}\n")
    assert CliRunner().invoke(app, ["--version", "status"]).output == run.stdout
    assert "Commands" in CliRunner().invoke(app, []).output
