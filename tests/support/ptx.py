"""Runs the few PTX instructions that widen weights, which Triton's interpreter cannot."""

import numpy as np
import torch

_KINDS = {"bf16x2": torch.bfloat16, "f16x2": torch.float16}
_INTEGER = {
    "mov.b32": lambda a: a,
    "shl.b32": lambda a, count: a << count,
    "shr.b32": lambda a, count: a >> count,
    "and.b32": lambda a, b: a & b,
    "mul.lo.u32": lambda a, b: a * b,
}


def inline_asm(code, constraints, operands, dtype, is_pure, pack):
    """Stands in for `tl.inline_asm_elementwise`, with two 16-bit elements in each register."""
    import triton.language as tl
    from triton.runtime.interpreter import TensorHandle

    assert (constraints, pack) == ("=r" + ",r" * len(operands), 2)
    arrays = np.broadcast_arrays(*(operand.handle.data for operand in operands))
    inputs = [np.ascontiguousarray(array).view(np.uint32) for array in arrays]
    halves = _run(code, inputs).view(operands[-1].handle.data.dtype)
    return tl.tensor(TensorHandle(halves, dtype), tl.block_type(dtype, list(halves.shape)))


def _run(code, inputs):
    registers = {f"${index}": values for index, values in enumerate(inputs, 1)}
    for line in code.strip("{}; ").split("; ")[1:]:  # the first declares registers
        name, target, *sources = line.replace(",", "").split()
        values = [
            registers[own] if own in registers else np.full_like(inputs[0], int(own, 0))
            for own in sources
        ]
        if name == "lop3.b32":
            registers[target] = _look_up(*values)
        elif name.startswith("fma.rn."):
            registers[target] = _fma(_KINDS[name.removeprefix("fma.rn.")], values)
        else:
            registers[target] = _INTEGER[name](*values)
    return registers["$0"]


def _look_up(a, b, c, table):
    """Each bit of the result is the table's bit number 4a + 2b + c."""
    rows = ((a >> bit & 1) * 4 + (b >> bit & 1) * 2 + (c >> bit & 1) for bit in range(32))
    return sum((table >> row & 1) << bit for bit, row in enumerate(rows))


def _fma(dtype, values):
    a, b, c = (torch.from_numpy(own.view(np.int16)).view(dtype).double() for own in values)
    return (a * b + c).to(dtype).view(torch.int16).numpy().view(np.uint32)
