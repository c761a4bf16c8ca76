import json
from dataclasses import fields

import pytest
from typer.testing import CliRunner

from baton.errors import SetupError
from bench.cli import app
from bench.simulator.cluster import Outcome
from bench.simulator.search import Search, Setup

BLANK = dict.fromkeys((field.name for field in fields(Outcome)), 0)


def searched(workers, prompt, decode, mixed, first):
    """Searches a cluster whose goodput is known. Returns that of the setup found, and the best."""

    def limits(setup):
        weight = dict(setup.settings)["weight"]
        if not setup.prefill:  # here the other setting is the better one
            return (mixed * workers / (prompt + decode) / weight,) * 2
        return setup.prefill / prompt * weight, (workers - setup.prefill) / decode

    def run(rate, setup):
        late, slow = (
            min(0.1 * (rate / limit) ** 6, rate / (rate + limit)) for limit in limits(setup)
        )
        misses = {"missed_ttft": late, "missed_inter_token": slow}
        return Outcome(**BLANK | misses | {"rate": rate, "attainment": 1 - max(late, slow)})

    search = Search(run, list(range(workers)), {"weight": (1, 1.2)})
    found = search.best(Setup(first, (("weight", 1),)), 10)
    setups = [Setup(n, (("weight", w),)) for n in range(workers) for w in (1, 1.2)]
    passed = max(run.rate for run in search.runs(found) if run.attainment >= 0.9)
    return passed, max(min(limits(setup)) for setup in setups)


@pytest.mark.parametrize("workers", [2, 8, 64])
@pytest.mark.parametrize(("prompt", "decode"), [(1, 1), (3, 0.2), (0.1, 6)])
@pytest.mark.parametrize("mixed", [0.5, 1.3])
def test_a_search_finds_the_best_split_and_setting_from_any_guess(workers, prompt, decode, mixed):
    for first in (1, workers - 1):
        found, best = searched(workers, prompt, decode, mixed, first)
        assert best / 1.03 <= found <= best * 1.0001


def test_a_search_climbs_again_with_a_split_that_first_passed_at_the_lowest_rate():
    def run(rate, setup):
        late, slow = 0.11 * (setup.prefill < 3), min(0.1 * rate / 4, 0.5)
        misses = {"missed_ttft": late, "missed_inter_token": slow + 0.2 * (not setup.prefill)}
        attainment = 1 - max(misses.values())
        return Outcome(**BLANK | misses | {"rate": rate, "attainment": attainment})

    search = Search(run, list(range(4)), {})
    runs = search.runs(search.best(Setup(2, ()), 8))
    assert 4 / 1.03 <= max(run.rate for run in runs if run.attainment >= 0.9) <= 4


@pytest.mark.parametrize("power", [1, 4, 12, 30])
@pytest.mark.parametrize("first", [0.8, 1.1, 3])
def test_a_search_needs_few_runs_however_steep_the_curve(power, first):
    def run(rate, setup):
        return Outcome(**BLANK | {"rate": rate, "attainment": 1 / (1 + rate**power / 9)})

    search = Search(run, [], {})
    assert len(search.runs(search.best(Setup(None, ()), first))) <= 7


def sweep(*flags):
    return CliRunner().invoke(app, ["sweep", *map(str, flags)], catch_exceptions=False).stdout


def test_a_sweep_reuses_saved_peers_unless_the_workload_has_changed(tmp_path):
    lines = [
        {"timestamp": n, "input_length": 4000, "output_length": 3, "hash_ids": []}
        for n in range(30)
    ]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--trace", trace, "--workers", 1, "--scale", 0.6, "--json"]
    (row,) = json.loads(sweep(*flags))
    assert row["ratio"] == row["ours"]["goodput"] / row["best_peer"]["goodput"]
    assert 0.5 < row["ours"]["share_of_bound_with_shedding"] <= 1
    stale = row | {"peer": "stale", "best_peer": row["best_peer"] | {"steady_rate": 1}}
    (saved := tmp_path / "saved.json").write_text(json.dumps([stale, row | {"peer": "saved"}]))
    assert "saved" in sweep(*flags[:-1], "--peers", saved)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        (["nothing"], "no workload 'nothing'"),
        (["day", "--profile", "smollm-cpu"], "pool holds 2,560"),
        (["--peers", __file__], "not the output"),
    ],
)
def test_a_sweep_refuses_what_it_cannot_run(flags, complaint):
    with pytest.raises(SetupError, match=complaint):
        sweep(*flags)
