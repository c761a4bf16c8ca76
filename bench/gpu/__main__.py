"""`python -m bench.gpu`: checks the CUDA path on this machine's first GPU, and then times it."""

import argparse
import json
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

_PARTS = (
    *("checks", "handover", "llama", "drafts", "attention", "windows", "sparse", "delta"),
    *("dense", "experts", "kimi"),
)


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=_PARTS, default=_PARTS, help="parts to run")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write JSON Lines there")
    arguments = parser.parse_args()
    # A checkout then needs no install step. Child processes inherit the path.
    sys.path.append(str(Path(__file__).parents[2] / "proto"))
    try:
        log = open(arguments.json or os.devnull, "w", buffering=1)  # noqa: PTH123, SIM115
        results = _results(arguments.only)
        print(_describe_machine(), flush=True)
    except (OSError, ImportError) as error:
        parser.exit(2, f"{error}. See docs/gpu.md for what this needs.\n")

    from bench.gpu.results import line

    began, failures = time.monotonic(), 0
    with log:
        for result in results:
            print(line(result), flush=True)
            print(json.dumps(result), file=log)
            failures += result.get("ok") is False
    print(f"{failures} checks failed, in {time.monotonic() - began:.0f} s.")
    return 1 if failures else 0


def _describe_machine() -> str:
    import torch

    if not torch.cuda.is_available():
        raise OSError(f"torch {torch.__version__} finds no GPU")
    import cupy
    import triton

    versions = ", ".join(f"{m.__name__} {m.__version__}" for m in (torch, triton, cupy))
    return f"{torch.cuda.get_device_name()}; {versions}"


def _results(parts: list[str]) -> Iterator[dict]:
    import torch

    from bench.gpu import (
        attention,
        checks,
        delta,
        dense,
        experts,
        kimi,
        kv_transfer,
        llama,
        sparse,
        window_timing,
    )
    from bench.gpu.results import check
    from bench.gpu.timing import Limits

    limits = cache(Limits.measure)
    runs: dict[str, Callable[[], Iterator[dict]]] = {
        "checks": checks.measure,
        "handover": kv_transfer.measure,
        "llama": lambda: llama.measure(limits()),
        "drafts": llama.measure_drafts,
        "attention": lambda: attention.measure(limits()),
        "windows": lambda: window_timing.measure(limits()),
        "sparse": lambda: sparse.measure(limits()),
        "delta": lambda: delta.measure(limits()),
        "dense": lambda: dense.measure(limits()),
        "experts": lambda: experts.measure(limits()),
        "kimi": lambda: kimi.measure(limits()),
    }
    yield from limits().figures()
    for part in parts:
        torch.cuda.empty_cache()
        try:
            yield from runs[part]()
        except Exception as error:
            traceback.print_exc()
            yield check(f"the part {part} runs to its end", False, repr(error)[:200])


if __name__ == "__main__":
    sys.exit(main())
