"""The gated delta rule on CPUs: its values, and the state that it leaves."""

import pytest
import torch

from engine.kernels.cpu.backend import CpuKernels
from engine.kernels.cpu.library import runnable_variants
from engine.kernels.reference import ReferenceKernels
from tests.support.delta import DeltaRig, Piece, small

DTYPES = ("float32", "bfloat16", "float16")
# Drafts are rejected wholly, partly and not at all. Twice, a span begins past `settled`.
REWOUND = [
    Piece(1, 0, 5, settled=0, guessed=0),
    Piece(1, 0, 2),
    Piece(1, 1, 30, settled=14, guessed=14),
    Piece(1, 14, 30, settled=14, guessed=20),
    Piece(1, 20, 28, settled=14),
    Piece(1, 28, 30, settled=14, guessed=28),
    Piece(1, 28, 29, settled=25),
    Piece(1, 29, 64),
    Piece(1, 63, 64),
]


def run_rewound(rig):
    out = torch.empty(64, rig.rule.config.channels[2])
    for piece in REWOUND:
        out[piece.start : piece.end] = rig.step(piece)
    return out


@pytest.mark.parametrize("variant", runnable_variants(), ids=lambda path: path.stem)
@pytest.mark.parametrize(
    ("config", "dtype"),
    [
        (small(), "float32"),
        (small(key_heads=1, value_heads=3, key_dim=32, value_dim=128), "bfloat16"),
        (small(value_heads=2, value_dim=16, conv_width=2), "float16"),
        (small(key_dim=7, value_dim=21), "bfloat16"),
    ],
)
def test_the_c_kernel_matches_the_reference(variant, config, dtype):
    ours = DeltaRig(CpuKernels(2, variant), config, dtype)
    theirs = DeltaRig(ReferenceKernels(), config, dtype)
    for step in ([Piece(1, 0, 40, 30), Piece(2, 0, 1)], [Piece(2, 1, 25), Piece(1, 35, 36)]):
        torch.testing.assert_close(ours.step(*step), theirs.step(*step), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(tuple(ours.state), tuple(theirs.state), equal_nan=True)


@pytest.mark.parametrize("dtype", DTYPES)
def test_rejected_tokens_leave_no_trace_in_the_outputs_or_in_a_checkpoint(dtype):
    straight, rewound = (DeltaRig(CpuKernels(threads), small(), dtype) for threads in (1, 2))
    expected = straight.step(Piece(2, 0, 7), Piece(1, 0, 64))[7:]
    assert torch.equal(run_rewound(rewound), expected)
    assert torch.equal(rewound.pool[1].view(torch.int32), straight.pool[1].view(torch.int32))


def test_the_reference_rewinds_too():
    straight, rewound = (DeltaRig(ReferenceKernels(), small(), "bfloat16") for _ in range(2))
    torch.testing.assert_close(run_rewound(rewound), straight.step(Piece(1, 0, 64)))


def test_a_step_writes_only_its_own_layer_of_its_own_slots():
    rig = DeltaRig(CpuKernels(1), small())
    before = rig.pool.view(torch.int32).clone()
    rig.step(Piece(2, 0, 30))
    changed = (rig.pool.view(torch.int32) != before).any(3)
    assert changed.nonzero().tolist() == [[2, 0, 1], [2, 1, 1]]


@pytest.mark.parametrize("position", [-(2**31), 3, 2**31 - 1])
def test_slot_0_takes_several_sequences_at_any_positions(position):
    for kernels in (CpuKernels(2), ReferenceKernels()):
        rig = DeltaRig(kernels, small(), "bfloat16")
        rig.state.position[0] = position
        assert rig.step(Piece(0, 200, 203), Piece(0, 1, 30), Piece(0, 0, 1)).isfinite().all()
