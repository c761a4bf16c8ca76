"""Loads the NIXL build that suits the KV pool's memory, and starts an agent."""

import logging.config
import os
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from unittest.mock import patch

from baton.errors import SetupError

_HOST_BUILD, _GPU_BUILD = "nixl_cu12", "nixl_cu13"


def start_nixl(name: str, *, on_gpu: bool) -> Any:
    build = _choose_build(on_gpu)
    if on_gpu:
        # Unless it finds NVLink, UCX uses CUDA IPC only to write, and stages reads over TCP.
        os.environ.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
    nixl = _load(build)
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False))
    if "UCX" not in agent.backends:
        raise SetupError(f"NIXL could not load its UCX back end. Reinstall {build}.")
    return agent


def _choose_build(on_gpu: bool) -> str:
    """A process can load only one build, as both register the same types. Either suits a CPU."""
    if on_gpu or _GPU_BUILD in sys.modules:
        return _GPU_BUILD
    return _GPU_BUILD if find_spec(_GPU_BUILD) and not find_spec(_HOST_BUILD) else _HOST_BUILD


def _load(build: str) -> ModuleType:
    try:
        # On import NIXL configures logging afresh, which would close the process's handlers.
        with patch.object(logging.config, "dictConfig"):
            return import_module(build)
    except ImportError as error:
        raise SetupError(f"KV transfers need {build}, which did not load: {error}.") from None
