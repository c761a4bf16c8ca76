"""A rank's GPU: how much of its memory the pools may take, and how busy it is."""

import logging
from contextlib import suppress

import pynvml
import torch

from baton.blocks import BLOCK_TOKENS
from baton.errors import SetupError
from baton.messages import GpuUse
from baton.pools import PoolSizes, divide_pool
from baton.specs import GroupSpec
from engine.runner.model_runner import ModelRunner

logger = logging.getLogger(__name__)

_FRAGMENTATION = 1.25  # a margin, since steps of other sizes fragment the allocator's memory
_HEADROOM = 0.05  # of the GPU, left free for CUDA graphs, NIXL and the vision tower


def gpu_pool_sizes(runner: ModelRunner, group: GroupSpec) -> PoolSizes:
    """Sizes the pools by profiling the largest step. A replica's ranks must call it together."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    weights = torch.cuda.memory_reserved()
    runner.profile_run(group.step_tokens, group.max_running)
    workspace = torch.cuda.max_memory_reserved() - weights
    torch.cuda.empty_cache()
    if not group.measures_pool:
        return PoolSizes(group.kv_blocks, group.state_slots)
    free, total = torch.cuda.mem_get_info()
    size = min(group.gpu_bytes - weights, free - total * _HEADROOM) - workspace * _FRAGMENTATION
    model, layout, running = group.model, group.layout, group.max_running
    sizes = divide_pool(
        model,
        layout,
        max(int(size), 0),
        running,
        share=group.state_share,
        context=model.max_context,
    ).capped(model, layout, running)
    gibibytes = [value / 2**30 for value in (weights, workspace, free, sizes.bytes(model, layout))]
    summary = "weights take {:.1f} GiB and a step {:.1f}; of {:.1f} free, KV gets {:.1f}"
    if not sizes.is_enough(model):
        raise SetupError(
            f"Too little GPU memory for {model.name}: {summary.format(*gibibytes)}. "
            "End other programs on the GPU, lower step_tokens, or raise tp."
        )
    logger.info("On the %s, %s.", torch.cuda.get_device_name(), summary.format(*gibibytes))
    tokens = sizes.blocks * layout.dcp * BLOCK_TOKENS
    if group.can_decode and tokens < model.max_context:
        logger.warning("The pool holds %d tokens, short of max_context.", tokens)
    return sizes


class GpuMonitor:
    def __init__(self, device: torch.device) -> None:
        # NVML numbers GPUs by itself, and ignores which of them this process may see.
        self._uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()

    def read(self) -> GpuUse | None:
        """Returns None if NVML has no figures, as for a MIG slice. It can take milliseconds."""
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        except pynvml.NVMLError:
            return None
        return GpuUse(busy / 100, memory.used, memory.total)
