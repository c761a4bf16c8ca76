import asyncio
import io
import json
from unittest.mock import Mock

import pytest
from rich.console import Console
from typer.testing import CliRunner

from baton.errors import SetupError
from cluster.cli import app
from cluster.client import Denied, TryAgain
from cluster.commands.status.screen import screen
from cluster.commands.status.traffic import History
from tests.support.rig import Rig, group
from tests.support.statuses import KIMI, large_queue, large_status, large_usage, totals, worker


def shown(report, history=None, width=80):
    console = Console(width=width, file=io.StringIO())
    if history is None:
        (history := History()).add(0, report)
    console.print(screen(report, history))
    return console.file.getvalue()


def large_report():
    return large_status() | {"queue": large_queue(), "usage": large_usage()}


def test_a_large_cluster_fits_80_columns_with_nothing_folded():
    narrow, wide = shown(large_report()), shown(large_report(), width=200)
    assert narrow == wide
    assert "\x1b" not in narrow
    for fact in [
        "decode-p0p0p0p0 is loading ████······ 37%",
        r"failed to load: <b>out of [red]memory\u001b[2J",
        "since start 20 9,000 75% 500 ms / 1.85 s 30 ms / 39 ms",
        "Drafts accepted: model 66% of 3,000, context 40% of 500",
        "900.0 GiB read at 30.0 GiB/s, 2 failed",
        "prefill: 1 replica, tp 8, dcp 8, cuda",
        "decode: 1 to 4 replicas, dp 8, ep 8, cuda",
        "█████▒▒▒·· 50% of 64.0 GiB 41 3 0 900.0 GiB on 10.0.0.2",
        "███▒▒····· 30% of 200 slots host tier 25% full",
        "GPU 42%, 3.0/80.0 GiB",
        "on 10.0.0.1 draining",
        "night: decode, 0 to 2 replicas, cuda Asleep",
        "old-5t5t5t5t",
        "auto: 2 replicas, cuda",
        "now prefill auto-2b2b2b2b",
        "1,200 items, paused",
        "acme kimi-k2.5 1,200 10 min",
        "acme kimi-k2.5 120,000 1,800,000,000 90% 40,000,000 $390.00",
    ]:
        assert fact in " ".join(narrow.split())


def test_gpus_and_nodes_are_left_out_where_they_tell_nothing():
    plain = shown(large_report() | {"workers": [worker("a", "decode")]})
    assert "GPU" not in plain and "10.0.0.1" not in plain and "No worker is ready" in plain


def test_recent_figures_cover_the_window_and_start_again_after_a_reset():
    history = History()

    def recent_after(now, output, *received):
        workers = [worker(f"w{i}", "decode", kv_bytes_received=n) for i, n in enumerate(received)]
        history.add(now, {"totals": {KIMI: totals(output=output)}, "workers": workers})
        recent = history.recent(KIMI)
        return recent and (recent.seconds, recent.totals["tokens"]["output"], recent.kv_bytes)

    assert recent_after(0, 1000, 5) is None
    assert recent_after(15, 1300, 7) == (15, 300, 2)
    assert recent_after(30, 1400, 10, 999) == (15, 100, 3)
    assert recent_after(32, 10) is None
    assert recent_after(34, 50) == (2, 40, 0)


async def test_status_of_a_real_cluster_and_a_watch_that_outlives_it(tiny, monkeypatch):
    def run(*arguments):
        given = ["status", "--url", f"127.0.0.1:{rig.port}", *arguments]
        return CliRunner().invoke(app, given, catch_exceptions=False).stdout

    async with Rig(group(tiny, "decode")) as rig:
        for _ in range(2):
            await rig.post([7] * 100, max_tokens=5)
        text = " ".join((await asyncio.to_thread(run)).split())
        assert "since start 2 10 48%" in text and "default tiny 2 200 48% 10" in text
        report = json.loads(await asyncio.to_thread(run, "--json"))
        assert [entry["id"] for entry in report["workers"]] == ["decode-0"]
        assert (report["queue"]["backlogs"], report["usage"]["total"]["requests"]) == ([], 2)
    with pytest.raises(SetupError, match="No Baton cluster answers"):
        run()

    def watch(*arguments, last=KeyboardInterrupt):
        fetch = Mock(side_effect=[report, TryAgain("Gone."), report, last])
        monkeypatch.setattr("cluster.commands.status.command._fetch", fetch)
        return run("--watch", "--interval", "0.1", *arguments)

    assert list(map(json.loads, watch("--json").splitlines())) == [
        report,
        {"error": "Gone."},
        report,
    ]
    before, after = watch().split("Gone. Trying again.")
    assert "decode-0" in before and "0.0/s" in after
    with pytest.raises(Denied):
        watch(last=Denied("Revoked."))
