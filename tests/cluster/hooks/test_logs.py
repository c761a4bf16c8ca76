import os
import subprocess
import sys

import pytest

from cluster.hooks import logs
from tests.support.paths import ROOT

PRELUDE = """
import logging, sys, time
from pathlib import Path
from cluster.hooks import logs
logs.MAX_BYTES, logs._CHECK_SECONDS = 2000, 0.005
logs.log_to(Path(sys.argv[1]))
"""


def start(code, path, **options):
    return subprocess.Popen([sys.executable, "-c", PRELUDE + code, path], cwd=ROOT, **options)


def test_rotation_keeps_the_newest_files_and_no_more(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "MAX_BYTES", 2)
    log = tmp_path / "log"
    for text in ("a", "bb", "cc", "dd", "ee", "ff", "g"):
        log.write_text(text)
        logs.rotate(log)
    found = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert found == {"log": "g", "log.1": "ff", "log.2": "ee", "log.3": "dd", "log.4": "cc"}


def test_processes_that_share_a_log_rotate_it_and_lose_no_line(tmp_path):
    code = "for n in range(100): sys.stderr.write(f'{n:19}\\n'); time.sleep(0.002)"
    assert [p.wait() for p in [start(code, tmp_path / "log") for _ in range(3)]] == [0] * 3
    lines = [int(line) for path in tmp_path.iterdir() for line in path.read_text().splitlines()]
    assert sorted(lines) == sorted([*range(100)] * 3)
    assert (tmp_path / "log.1").exists()


@pytest.mark.parametrize("path", ["/dev/full", "/proc/self/fd/1", "/absent/log"])
def test_printing_neither_raises_nor_waits(path):
    code = "print('x' * (1 << 20), file=sys.stderr, flush=True); logging.error('lost')"
    with start(code, path, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.wait(60) == 0  # nothing reads the pipe


def test_rays_oldest_logs_go_unless_they_are_open(tmp_path, monkeypatch):
    monkeypatch.setattr(logs, "RAY_MAX_FILES", 2)
    for age in range(5):
        (tmp_path / str(age)).write_text("x")
        os.utime(tmp_path / str(age), (100 - age, 100 - age))
    with (tmp_path / "4").open():
        logs.prune_ray_logs(tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["0", "1", "4"]
