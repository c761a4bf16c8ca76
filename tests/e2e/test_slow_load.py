"""Weights that take half an hour to arrive, and processes that are slow to start."""

import os
import time

import pytest

from tests.support.http import wait_for
from tests.support.server import Server

SECONDS = 30 * 60
# Python runs this first in every process. The first rank to ask for its weights is held up.
HOLD_UP = """
import os, sys, time
if "default_worker" in " ".join(sys.orig_argv):
    from baton.hub import fetch
    fetch_model = fetch.fetch_model
    def slowly(model, on_progress):
        try:
            os.mkdir({claim!r})
        except FileExistsError:
            return fetch_model(model, on_progress)
        for second in range({seconds}):
            on_progress(second, {seconds})
            time.sleep(1)
    fetch.fetch_model = slowly
"""
DAWDLE = """
import os, sys, time
script = next((word for word in sys.orig_argv if word.endswith(".py")), "")
if script.endswith(("default_worker.py", "agent.py", "agent/main.py")):
    open(os.path.join(os.path.dirname(__file__), f"late-{os.getpid()}"), "w").close()
    time.sleep(62)
"""


@pytest.mark.long
@pytest.mark.timeout(SECONDS + 600)
def test_a_thirty_minute_load_shows_its_progress_and_trips_no_time_out(tiny_folder, tmp_path):
    claim = tmp_path / "claim"
    (tmp_path / "sitecustomize.py").write_text(HOLD_UP.format(claim=str(claim), seconds=SECONDS))
    flags = ("--tp", 2, "--prefill", 0)
    server = Server(tmp_path, tiny_folder, *flags, env={"PYTHONPATH": str(tmp_path)})
    try:
        wait_for(claim.exists, 240)
        seen = []
        for _ in range(3):
            time.sleep(SECONDS / 4)
            (loading,) = server.http.get("/admin/status").json()["loading"]
            seen.append(loading)
        assert seen[0]["progress"] < seen[1]["progress"] < seen[2]["progress"] < 1
        wait_for(lambda: "Ready at" in server.output, SECONDS / 4 + 240)
        assert [worker["id"].startswith(seen[0]["id"]) for worker in server.workers()] == [True]
        assert server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 2}).is_success
    finally:
        server.__exit__()


@pytest.mark.long
@pytest.mark.timeout(900)
def test_no_time_out_fails_a_start_in_which_each_of_rays_processes_takes_over_a_minute(
    tiny_folder, tmp_path
):
    (tmp_path / "sitecustomize.py").write_text(DAWDLE)
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    server = Server(tmp_path, tiny_folder, "--prefill", 0, env={"PYTHONPATH": path})
    try:
        wait_for(lambda: "Ready at" in server.output or server.process.poll() is not None, 800)
        assert "Ready at" in server.output
        assert len(list(tmp_path.glob("late-*"))) == 6  # two agents, and four actors
    finally:
        server.__exit__()
