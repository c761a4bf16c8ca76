"""The GPU that kernels are shaped for, and how they are started on it."""

from dataclasses import dataclass
from typing import Any, Self

import torch
import triton
import triton.language as tl


@dataclass(frozen=True)
class Gpu:
    device: torch.device
    capability: int  # 90 for sm_90; 0 for Triton's interpreter, which runs no PTX
    multiprocessors: int
    shared_bytes: int  # the most that one program may have

    @classmethod
    def current(cls) -> Self:
        if triton.knobs.runtime.interpret:
            return cls(torch.device("cpu"), 0, 8, 227 << 10)
        device = torch.device("cuda", torch.cuda.current_device())
        found: Any = torch.cuda.get_device_properties(device)
        capability, shared = 10 * found.major + found.minor, found.shared_memory_per_block_optin
        return cls(device, capability, found.multi_processor_count, shared)

    @property
    def has_fp8(self) -> bool:
        return not 0 < self.capability < 89

    @property
    def launch_options(self) -> dict[str, bool]:
        return dict.fromkeys(("EARLY", "launch_pdl"), self.capability >= 90)

    def launch(self, kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        if all(grid):
            kernel[grid](*arguments, **self.launch_options, **options)


@triton.jit
def take_turn(EARLY: tl.constexpr):
    """Every kernel's first line. From sm_90 on, a kernel is set up while the one before it runs.

    That hides most of a small kernel's cost. It must wait here before it touches any memory.
    """
    if EARLY:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()


def padded(size: int, least: int = 1) -> int:
    """Triton's tiles have sides that are powers of two."""
    return max(least, 1 << max(size - 1, 0).bit_length())


def count_of(size: int, step: int) -> int:
    return -(-size // step)
