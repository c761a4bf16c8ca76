"""The arithmetic of the benchmarks that trace real workers."""

import random

import pytest

from bench.common.load import Sample
from bench.common.tracing import Chunk, Step
from bench.fidelity.fit import fit_steps
from bench.fidelity.recording import Turn
from bench.fidelity.replay import jobs_of
from bench.history import history_tokens, recomputed
from bench.roles import Phase, Poll, timeline
from bench.simulator.jobs import OUTPUT_TOKEN
from engine.scheduler.calibration import Work


def test_a_fit_tells_the_rates_from_the_other_workers_slowdown():
    draw, steps, rates = random.Random(0), [], [0.01, 1e-3, 2e-6, 8e-4, 1e-7]
    for began in range(60):
        amounts = [1, *(draw.randrange(most) for most in (8, 4000, 256, 100_000))]
        workers = "ab" if began % 2 else "a"
        seconds = sum(r * n for r, n in zip(rates, amounts, strict=True)) * 1.3 ** (began % 2)
        steps += [Step(name, began, began + seconds, Work(*amounts), [], []) for name in workers]
    assert fit_steps(steps) == (pytest.approx(rates), pytest.approx(0.3))


def test_a_replayed_prompt_shares_only_as_much_of_the_reply_as_the_real_one_did():
    turns = [Turn("", 0, 1, 2, [1, 2], [3, 4, 5]), Turn("", 2.5, 3, 4, [1, 2, 3, 45, 6], [7, 8])]
    second = jobs_of(turns)[1]
    assert (second.tokens, second.pause) == ([1, 2, OUTPUT_TOKEN, 45, 6], 0.5)


def test_history_is_the_full_blocks_with_kv_and_counts_on_every_worker():
    tokens = list(range(100))
    previous = Sample(0, prompt_ids=tokens[:40], output_ids=tokens[40:48])
    assert history_tokens(previous, Sample(0, prompt_ids=tokens)) == 32
    chunks = {"p": Chunk("r", 16, 96), "d": Chunk("r", 96, 100), "e": Chunk("other", 0, 32)}
    steps = [Step(worker, 0, 1, Work(), [chunk], []) for worker, chunk in chunks.items()]
    assert recomputed("r", 32, [*steps]) == {"p": 16}


def test_a_change_of_role_is_complete_once_its_streams_have_left():
    split = "prefill", "decode"
    polls = [Poll(0, ("decode",) * 2, 0), Poll(11, split, 2), Poll(11.5, split, 0)]
    lines = list(timeline(polls, [Phase(name, 1, 1, 1, 1) for name in ("first", "second")], 10))
    assert lines[1].endswith("prefill + decode, 1.0 s into the second, complete in 0.5 s")
