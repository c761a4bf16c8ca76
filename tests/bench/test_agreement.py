import json

import pytest
import typer

from bench.agreement import compare


def harness_run(folder, *log_likelihoods):
    """Writes a run of a perplexity task. The harness logs its numbers as strings."""
    folder.mkdir()
    results = {
        "results": {"wiki": {"perplexity,none": 9, "perplexity_stderr,none": "N/A"}},
        "configs": {"wiki": {"output_type": "loglikelihood_rolling"}},
        "n-samples": {"wiki": {"original": 62, "effective": len(log_likelihoods)}},
    }
    (folder / "results_2026-01-01T00.json").write_text(json.dumps(results))
    samples = ({"doc_id": n, "resps": [[str(x)]]} for n, x in enumerate(log_likelihoods))
    (folder / "samples_wiki_2026-01-01T00.jsonl").write_text("\n".join(map(json.dumps, samples)))
    return folder


def test_a_perplexity_task_is_compared_by_log_likelihoods_and_not_as_text(tmp_path):
    found = compare(harness_run(tmp_path / "a", -10, -20), harness_run(tmp_path / "b", -10, -20.5))
    assert [*found["wiki"].lines()][1:] == [
        "log-likelihoods differ by 2.5e-01 on average, and 5.0e-01 at most"
    ]


def test_runs_of_different_samples_are_refused(tmp_path):
    with pytest.raises(typer.BadParameter, match="--limit"):
        compare(harness_run(tmp_path / "a", -10, -20), harness_run(tmp_path / "b", -10))
