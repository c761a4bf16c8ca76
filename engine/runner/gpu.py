"""A rank's GPU: how much of its memory the pool may take, and how busy it is."""

import logging
from contextlib import suppress

import pynvml
import torch

from baton.errors import SetupError
from baton.messages import GpuUse
from baton.specs import BLOCK_TOKENS, GroupSpec
from engine.runner.model_runner import ModelRunner

logger = logging.getLogger(__name__)

_FRAGMENTATION = 1.25  # steps of other sizes cut the same memory up differently
_SPARE_SHARE = 0.05  # of the GPU, left free for graphs, NIXL and the image tower


def pool_blocks(runner: ModelRunner, group: GroupSpec) -> int:
    """Runs the largest step to see what it needs. All ranks of a replica must call it together."""
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    held = torch.cuda.memory_reserved()
    runner.rehearse(group.step_tokens, group.max_running)
    workspace = torch.cuda.max_memory_reserved() - held
    torch.cuda.empty_cache()
    if not group.measures_pool:
        return group.kv_blocks
    free, total = torch.cuda.mem_get_info()
    size = min(group.gpu_bytes - held, free - total * _SPARE_SHARE) - workspace * _FRAGMENTATION
    block_bytes = group.model.kv.shard(group.layout).block_bytes
    blocks = min(max(int(size), 0) // block_bytes, group.model.useful_blocks(group.max_running))
    gibibytes = [value / 2**30 for value in (held, workspace, free, blocks * block_bytes)]
    plan = "weights take {:.1f} GiB and a step {:.1f}; of {:.1f} free, KV gets {:.1f}"
    if blocks < 2:
        raise SetupError(
            f"Too little GPU memory for {group.model.name}: {plan.format(*gibibytes)}. "
            "End other programs on the GPU, lower step_tokens, or raise tp."
        )
    logger.info("On the %s, %s.", torch.cuda.get_device_name(), plan.format(*gibibytes))
    if group.role == "decode" and blocks * BLOCK_TOKENS < group.model.max_context:
        logger.warning("The pool holds %d tokens, short of max_context.", blocks * BLOCK_TOKENS)
    return blocks


class Gauge:
    def __init__(self, device: torch.device) -> None:
        # NVML numbers GPUs by itself, and ignores which of them this process may see.
        self._uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()

    def read(self) -> GpuUse | None:
        """None where NVML does not say, as for a slice of a GPU. It can take milliseconds."""
        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            busy = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        except pynvml.NVMLError:
            return None
        return GpuUse(busy / 100, memory.used, memory.total)
