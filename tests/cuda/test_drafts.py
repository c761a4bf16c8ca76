"""Draft models on the Triton kernels, in the interpreter, against the reference kernels."""

import pytest
import torch

from cluster.config import Draft, Model
from cluster.planning.models import resolve_model
from engine.kernels.batch import BatchShape
from engine.kernels.reference import ReferenceKernels
from tests.support import drafts
from tests.support.guessing import Pair
from tests.support.kimi import write_tiny_kimi
from tests.support.models import write_tiny_model
from tests.support.submits import prompt

pytestmark = pytest.mark.cuda


def spec_of(kind, folder):
    target, draft = folder / "target", folder / "draft"
    target.mkdir()
    if kind == "MTP":
        target, draft = drafts.write_deepseek_with_mtp(target), "mtp"
    elif kind == "MLA":
        write_tiny_kimi(target)
        drafts.write_mla_eagle(draft, target)
    elif kind == "EAGLE":
        drafts.write_eagle(draft, write_tiny_model(target))
    else:
        write_tiny_model(target)
        drafts.write_whole_draft(draft)
    return resolve_model(Model(source=str(target), draft=Draft(source=str(draft), quantize="none")))


@pytest.mark.parametrize("kind", ["EAGLE", "MLA", "MTP", "whole"])
def test_guesses_through_graphs_match_the_reference(interpreted, monkeypatch, tmp_path, kind):
    """The interpreter is slow, so there are graphs only for a guess and for a padded prompt."""
    from engine.kernels.cuda import graphs

    monkeypatch.setattr(graphs, "BUCKETS", (1, 32))
    spec, tokens = spec_of(kind, tmp_path), prompt(40)
    found = Pair(spec, interpreted(torch.float32)).guess(tokens, compiled=True)
    assert (found - Pair(spec, ReferenceKernels()).guess(tokens)).abs().max() < 5e-4


def test_only_the_target_leaves_its_graphs_for_a_long_prompt(interpreted, monkeypatch, tmp_path):
    """The target then expands its latents, which the draft never does."""
    from engine.kernels.cuda import graphs

    monkeypatch.setattr(graphs, "BUCKETS", (1,))
    pair = Pair(spec_of("MLA", tmp_path), interpreted(torch.float32))
    pools, states, compile_ = pair.pools(1), torch.zeros(1, 64), pair.kernels.compile
    target = compile_(lambda batch: pair.draft.run_target(batch, pools[0]), 1)
    draft = compile_(lambda batch: pair.draft.forward(batch, pools[1], states), 1)
    long_prompt = BatchShape(700, 700, 9000, False, max_pairs=10**8)
    assert target._prefers_eager(long_prompt)
    assert not draft._prefers_eager(long_prompt)
