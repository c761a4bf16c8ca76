"""Gated DeltaNet's Triton kernels, in the interpreter and compiled for real GPUs."""

from dataclasses import replace
from functools import partial

import pytest
import torch

from bench.gpu.delta import CASES, QWEN_27B, QWEN_397B_TP8, heads
from cluster.config import Model
from cluster.planning.models import resolve_model
from engine.kernels.batch import Batch
from engine.kernels.comparison import TOLERANCES, error_of
from engine.kernels.delta_comparison import state_pool
from engine.kernels.interface.base import Norm
from engine.kernels.interface.delta import DeltaRule, DeltaState
from engine.kernels.reference import ReferenceKernels
from engine.runner.model_runner import ModelRunner
from tests.support.compiling import CAPABILITIES, compiled_kernels
from tests.support.delta import DeltaRig, Piece
from tests.support.qwen3_5 import log_probs, run_span, write_qwen3_5
from tests.support.submits import prompt

pytestmark = pytest.mark.cuda
ONE_HEAD = heads(1, 1, 16, 16)
assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_kernels_match_the_reference(interpreted, name, dtype):
    assert error_of(CASES[name], interpreted(dtype)) <= TOLERANCES[dtype]


def test_the_scan_takes_wider_tiles_if_its_programs_would_not_all_run_at_once(interpreted):
    from engine.kernels.cuda.launch import Gpu

    kernels = interpreted(torch.float32, gpu=replace(Gpu.current(), multiprocessors=1))
    assert error_of(CASES["delta rule, prompts with drafts"], kernels) <= TOLERANCES[torch.float32]


def test_a_chunk_of_one_repeated_token_is_solved_accurately(interpreted):
    """Equal keys, a beta of 1 and no decay make the worst triangular system."""
    outputs = []
    for kernels in (interpreted(torch.float32), ReferenceKernels()):
        rig = DeltaRig(kernels, ONE_HEAD)
        rig.inputs[1, :, :32], rig.inputs[1, :, -2:] = rig.inputs[1, 0, :32].clone(), 20
        rig.inputs[1, :, -1] = -20
        outputs.append(rig.step(Piece(1, 0, 64)))
    torch.testing.assert_close(*outputs, atol=1e-3, rtol=1e-3)


def test_deterministic_bits_do_not_depend_on_the_spans(interpreted):
    kernels = interpreted(torch.float16, deterministic=True)
    whole, cut = (DeltaRig(kernels, ONE_HEAD, "float16") for _ in range(2))
    expected = whole.step(Piece(1, 0, 36))
    first = cut.step(Piece(2, 0, 2), Piece(1, 0, 12, settled=7, guessed=10))[2:12]
    assert torch.equal(torch.cat([first, cut.step(Piece(1, 10, 36))]), expected)


def test_launches_in_a_graph_depend_only_on_its_rows(interpreted, monkeypatch):
    from engine.kernels.cuda.delta import backend, chunked
    from engine.kernels.cuda.launch import Gpu
    from engine.kernels.cuda.stage import DeviceBatch, FixedBuffers

    # So that a few sequences are enough to go round these kernels' loops.
    monkeypatch.setattr(backend, "_SEQUENCES_AT_ONCE", 2)
    monkeypatch.setattr(chunked, "_SEARCHED", type(chunked._SEARCHED)(2))
    launches, launch = [], Gpu.launch

    def recording(gpu, kernel, grid, *arguments, **options):
        plain = [x for x in arguments if not isinstance(x, torch.Tensor)]
        launches[-1].append((kernel, grid, plain))
        launch(gpu, kernel, grid, *arguments, **options)

    monkeypatch.setattr(Gpu, "launch", recording)
    kernels, fixed = interpreted(torch.float32), FixedBuffers(torch.device("cpu"))
    ours, theirs = DeltaRig(kernels, ONE_HEAD), DeltaRig(ReferenceKernels(), ONE_HEAD)
    for pieces in (
        [Piece(1, 0, 33), Piece(2, 0, 2), Piece(3, 0, 40)],
        [Piece(3, 40, 41), Piece(1, 33, 34), Piece(2, 2, 3)],
    ):
        launches.append([])
        batch, rows = ours.batch(pieces), torch.full((80, sum(ours.widths)), torch.nan)
        rows[: batch.num_tokens] = ours.rows(pieces)
        with kernels._staged(DeviceBatch(batch, 80, kernels.device, fixed)):
            real, padding = ours.forward(rows, batch).tensor_split([batch.num_tokens])
        assert_close(real, theirs.step(*pieces))
        assert not padding.any()
    assert launches[0] == launches[1]
    assert not ours.pool[0].any()


@pytest.mark.parametrize("position", [-(2**31), 2**31 - 1])
def test_slot_0_takes_several_sequences_at_any_positions(interpreted, position):
    rig = DeltaRig(interpreted(torch.float16), ONE_HEAD, "float16")
    rig.state.position[0] = position
    assert rig.step(Piece(0, 200, 202), Piece(0, 1, 40), Piece(0, 0, 1)).isfinite().all()


def test_qwen3_5_matches_transformers_through_fixed_buffers(interpreted, tmp_path):
    write_qwen3_5(
        tmp_path, moe=True, num_hidden_layers=2, layer_types=["full_attention", "linear_attention"],
        num_attention_heads=2, num_key_value_heads=1, moe_intermediate_size=32,
        shared_expert_intermediate_size=32, linear_num_key_heads=1, linear_num_value_heads=2,
        linear_value_head_dim=16,
    )  # fmt: skip
    runner = ModelRunner(resolve_model(Model(source=str(tmp_path))), interpreted(torch.float32))
    runner.reserve(3, 32, state_slots=1)
    tokens = prompt(35)
    run_span(runner, tokens, 0, 2, logits=False)
    found = [run_span(runner, [*tokens[:33], 7], 2, 34, settled=31)[:-1]]
    found.append(run_span(runner, tokens, 33, 35))
    assert (torch.cat(found).log_softmax(1) - log_probs(tmp_path, tokens)[2:]).abs().max() < 5e-4


def launch_layers(gpu):
    from engine.kernels.cuda.backend import CudaKernels

    batch, floats = Batch.of([([0] * 512, 0, [0] * 32)]), partial(torch.empty, device="meta")
    for config in (QWEN_27B, QWEN_397B_TP8):
        channels, count = sum(config.channels), config.value_heads
        vectors = floats(count), floats(count), Norm(floats(128), 1e-6)
        rule = DeltaRule(config, torch.bfloat16, floats(4, channels), *vectors)
        state = DeltaState.of(state_pool(rule, 2, 48)[:, :, 1], rule)
        widths = channels + config.channels[2], 2 * count
        inputs = (floats(512, width, dtype=torch.bfloat16) for width in widths)
        CudaKernels(torch.bfloat16, gpu).gated_delta(*inputs, rule, state, batch)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_kernels_compile(capability):
    names = compiled_kernels(capability, "tests.cuda.test_delta:launch_layers", only=["delta"])
    assert names == {"delta_recurrent", "delta_prepare", "delta_scan", "delta_finish"}
