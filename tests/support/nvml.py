"""A stand-in for NVML, and for the packages that the CUDA path needs."""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pynvml

from cluster.planning import devices

GIB = 1 << 30


@dataclass
class Card:
    name: str = "NVIDIA H100 80GB HBM3"
    capability: tuple[int, int] = (9, 0)
    memory: int = 80 * GIB
    used: int = 0
    lost: bool = False
    instances: list["Card"] = field(default_factory=list)
    uuid: str = ""


def fail(code):
    raise pynvml.NVMLError(code)


def install(patch, cards, *, torch_cuda=13, driver=13_000, missing=(), init_error=None):
    """Card i has the UUID GPU-ii-card. Patching refuses a name that the real module lacks."""
    for index, card in enumerate(cards):
        card.uuid = f"GPU-{index}{index}-card"
    calls = {
        "nvmlInit": lambda: init_error and fail(init_error),
        "nvmlShutdown": lambda: None,
        "nvmlSystemGetCudaDriverVersion_v2": lambda: driver,
        "nvmlDeviceGetCount": lambda: len(cards),
        "nvmlDeviceGetHandleByIndex": lambda index: (
            fail(pynvml.NVML_ERROR_GPU_IS_LOST) if cards[index].lost else cards[index]
        ),
        "nvmlDeviceGetName": lambda card: card.name,
        "nvmlDeviceGetUUID": lambda card: card.uuid,
        "nvmlDeviceGetCudaComputeCapability": lambda card: card.capability,
        "nvmlDeviceGetMemoryInfo": lambda card: SimpleNamespace(
            total=card.memory, free=card.memory - card.used
        ),
        "nvmlDeviceGetMaxMigDeviceCount": lambda card: 7,
        "nvmlDeviceGetMigDeviceHandleByIndex": lambda card, slot: (
            card.instances[slot] if card.instances[slot:] else fail(pynvml.NVML_ERROR_NOT_FOUND)
        ),
    }
    for name, call in calls.items():
        patch.setattr(pynvml, name, call)
    patch.setattr(devices, "_torch_cuda", lambda: torch_cuda)
    patch.setattr(devices, "find_spec", lambda name: name not in missing)
    patch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
