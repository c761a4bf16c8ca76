"""The real lm-evaluation-harness scores `baton serve` as it scores transformers."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench.agreement import compare
from tests.support.needs import need
from tests.support.server import Server

pytestmark = pytest.mark.slow

HARNESS, TASKS = Path(sys.prefix) / "harness", Path(__file__).with_name("tasks")


def run_harness(output, back_end, settings):
    command = [sys.executable, "-m", "lm_eval", "--model", back_end, "--model_args", settings]
    command += ["--tasks", "baton_choices,baton_answers", "--include_path", ".", "--device", "cpu"]
    command += ["--batch_size", "16", "--log_samples", "--output_path", output]
    env = {"PYTHONPATH": str(HARNESS), "HF_HUB_OFFLINE": "1", "HF_HOME": str(output.parent / "hf")}
    run = subprocess.run(command, cwd=TASKS, env=os.environ | env, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-5000:]
    return output


def test_scores_log_likelihoods_and_texts_agree_with_transformers(smol, tmp_path):
    need((HARNESS / "lm_eval").is_dir(), "`make test-slow` installs lm-evaluation-harness")
    expected = run_harness(tmp_path / "reference", "hf", f"pretrained={smol.folder},dtype=float32")
    with Server(tmp_path, smol.name, "--dtype", "float32") as server:
        settings = f"model={smol.name},base_url={server.url}/v1/completions"
        settings += ",tokenizer_backend=remote,max_retries=1"
        found = run_harness(tmp_path / "baton", "local-completions", settings)
        server.wait_until_drained()
    agreements = compare(expected, found)
    choices, answers = agreements["baton_choices"], agreements["baton_answers"]
    assert (choices.matches, answers.matches) == ([True] * 24, [True] * 12)
    assert len(choices.errors) == 96
    assert max(choices.errors) < 1e-3
    for reference, own in (*choices.scores.values(), *answers.scores.values()):
        assert own == reference > 0.3
