"""This machine's NVIDIA GPUs, from NVML, which does not need torch."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pynvml


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    capability: tuple[int, int]
    memory: int
    free: int


@dataclass
class Survey:
    visible: list[Gpu] = field(default_factory=list)
    hidden: int = 0  # how many GPUs CUDA_VISIBLE_DEVICES hides
    driver_cuda: int | None = None  # the newest major version of CUDA that the driver runs
    fault: str | None = None  # the error from a driver that is installed but fails


def survey_gpus() -> Survey:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        absent = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)
        return Survey(fault=None if error.value in absent else str(error))
    try:
        return _survey()
    except pynvml.NVMLError as error:
        return Survey(fault=str(error))
    finally:
        pynvml.nvmlShutdown()


def _survey() -> Survey:
    survey, gpus = Survey(), list[Gpu]()
    for index in range(pynvml.nvmlDeviceGetCount()):
        try:
            gpus += _describe(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:  # the count includes GPUs that are lost or forbidden
            survey.fault = str(error)
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    survey.visible = gpus if setting is None else _visible_gpus(gpus, setting)
    survey.hidden = len(gpus) - len(survey.visible)
    with suppress(pynvml.NVMLError):
        # This version of the call asks libcuda, and so knows of a forward-compatibility package.
        survey.driver_cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2() // 1000
    return survey


def _describe(card: Any) -> Iterator[Gpu]:
    name = pynvml.nvmlDeviceGetName(card).removeprefix("NVIDIA ")
    capability = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    for device in _mig_instances(card) or [card]:
        memory = pynvml.nvmlDeviceGetMemoryInfo(device)
        yield Gpu(pynvml.nvmlDeviceGetUUID(device), name, capability, memory.total, memory.free)


def _mig_instances(card: Any) -> list[Any]:
    """If MIG has partitioned a GPU, CUDA can use only its instances."""
    found = []
    with suppress(pynvml.NVMLError):  # the card has no MIG
        for slot in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with suppress(pynvml.NVMLError):  # the slot is empty
                found.append(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, slot))
    return found


def _visible_gpus(gpus: list[Gpu], setting: str) -> list[Gpu]:
    """As in CUDA, a UUID prefix is enough, and the list ends at the first invalid entry."""
    chosen: list[Gpu] = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdecimal():
            matches = gpus[int(entry) :][:1]
        else:
            matches = [gpu for gpu in gpus if entry and gpu.uuid.startswith(entry)]
        if len(matches) != 1 or matches[0] in chosen:
            break
        chosen += matches
    return chosen


def is_of_kind(name: str, kind: str) -> bool:
    """Compares whole words, so that `A10` does not match an A100."""
    return _words(kind) <= _words(name)


def _words(name: str) -> set[str]:
    return set(re.split(r"[\s_-]+", name.lower())) - {"nvidia"}
