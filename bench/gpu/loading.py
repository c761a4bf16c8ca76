"""Times how fast a GPU loads a checkpoint: `PYTHONPATH=proto python -m bench.gpu.loading FOLDER`.

It loads one rank of a layout, which needs no collectives. Whether that measures the disk or the
page cache depends on what was read before.
"""

import argparse
import cProfile
import pstats
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.hub.model_dir import CONFIG, read_json
from baton.models.layout import Layout
from bench.gpu.results import Result, check, figure, line
from bench.gpu.shapes import spec_of
from engine.distributed.groups import ParallelGroups
from engine.kernels.cuda.backend import CudaKernels
from engine.models.loader.checkpoint import Checkpoint
from engine.models.loader.weights import Part
from engine.runner.model_runner import ModelRunner


class _Sampled(Checkpoint):
    """Remembers one read of each shape, for the CPU to repeat."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.samples: dict[tuple[tuple[int, ...], torch.dtype | None], Sequence[Part]] = {}

    def read(
        self,
        parts: Sequence[Part],
        shape: tuple[int, ...],
        device: torch.device,
        *,
        words: torch.dtype | None,
    ) -> Tensor:
        self.samples.setdefault((shape, words), parts)
        return super().read(parts, shape, device, words=words)


def measure(folder: Path, layout: Layout | None = None, rank: int = 0) -> Iterator[Result]:
    layout = layout or Layout()
    source, seconds, extra = _load(folder, layout, rank)
    size = source.bytes_read / 1e9
    note = f"{size:.2f} GB in {seconds:.2f} s, with {extra / 2**20:.0f} MiB of temporary GPU memory"
    yield figure(f"Loading {folder.name}, rank {rank} of {layout}", size / seconds, "GB/s", note)

    on_cpu = Checkpoint(folder)
    for (shape, words), parts in source.samples.items():
        on_cpu.read(parts, shape, torch.device("cpu"), words=words)
    agree = on_cpu.weight_checksums.items() <= source.weight_checksums.items()
    yield check(
        "the GPU's checksums are the CPU's", agree, f"{len(on_cpu.weight_checksums)} tensors"
    )


def _load(folder: Path, layout: Layout, rank: int) -> tuple[_Sampled, float, int]:
    """Also returns the seconds, and by how many bytes GPU memory peaked above the loaded model."""
    spec, kernels = spec_of(read_json(folder / CONFIG)), CudaKernels(torch.bfloat16)
    layout.check(spec.architecture)
    torch.zeros(1, device=kernels.device).item()  # creating the CUDA context is not loading
    torch.cuda.reset_peak_memory_stats()
    began = time.perf_counter()
    source = _Sampled(folder)
    runner = ModelRunner(spec, kernels, groups=ParallelGroups(layout, rank), source=source)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    del runner
    return source, seconds, extra


def main() -> int:
    parser = argparse.ArgumentParser("python -m bench.gpu.loading", description=__doc__)
    parser.add_argument("folder", type=Path)
    for name in ("tp", "dp", "ep"):
        parser.add_argument(f"--{name}", type=int, default=1)
    parser.add_argument("--rank", type=int, default=0)
    parser.add_argument("--profile", action="store_true", help="then load again, under cProfile")
    arguments = parser.parse_args()
    layout = Layout(tp=arguments.tp, dp=arguments.dp, ep=arguments.ep)
    if not 0 <= arguments.rank < layout.ranks:
        parser.error(f"--rank must be from 0 to {layout.ranks - 1}")
    if not torch.cuda.is_available():
        parser.exit(2, f"torch {torch.__version__} finds no GPU.\n")

    failed = False
    try:
        for result in measure(arguments.folder, layout, arguments.rank):
            print(line(result), flush=True)
            failed |= result.get("ok") is False
    except SetupError as error:
        parser.exit(2, f"{error}\n")
    if arguments.profile:
        with cProfile.Profile() as profile:
            _load(arguments.folder, layout, arguments.rank)
        pstats.Stats(profile).strip_dirs().sort_stats("cumulative").print_stats(30)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
