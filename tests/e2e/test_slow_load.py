"""Weights that take half an hour to arrive."""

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
