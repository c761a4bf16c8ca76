"""Decides which models run on this machine's GPUs, and says why when they cannot."""

import runpy
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path

from baton.errors import SetupError
from cluster.config import Config, Model
from cluster.hardware.gpus import Gpu, Survey, is_of_kind, survey_gpus

_MIN_CAPABILITY = (8, 0)  # for bfloat16 matmuls
_FP8_CAPABILITY = (8, 9)


def choose_devices(config: Config, say: Callable[[str], None], *, serving: bool) -> list[Gpu]:
    """Sets every group's `device`, and returns the GPUs for the cluster, if it needs any.

    Afterwards only a group that is planned for other machines has an `accelerator`.
    """
    models = [model for model in config.models if serving or not model.accelerators]
    models = [model for model in models if model.device != "cpu"]
    if not models:
        return []
    survey = survey_gpus()
    gpus, obstacle = usable_gpus(survey)
    for model in models:
        if obstacle:
            _check_runs_on_cpu(model, obstacle, serving)
        else:
            _check_runs_on_gpus(model, gpus)
        for group in model.groups:
            group.device = "cpu" if obstacle else "cuda"
            group.accelerator = group.accelerator_memory = None
    if obstacle and (survey.visible or survey.hidden or survey.fault):
        say(f"Running on the CPU, because {obstacle}.")
    return gpus


def usable_gpus(survey: Survey) -> tuple[list[Gpu], str | None]:
    """Returns the usable GPUs, and the reason if there are none."""
    gpus = [gpu for gpu in survey.visible if gpu.capability >= _MIN_CAPABILITY]
    obstacle = _software_obstacle(survey) if gpus else _hardware_obstacle(survey)
    return [] if obstacle else gpus, obstacle


def _hardware_obstacle(survey: Survey) -> str:
    if survey.visible:
        return _too_old(survey.visible[0], _MIN_CAPABILITY)
    if survey.hidden:
        return "CUDA_VISIBLE_DEVICES hides every GPU. Unset it, or list those to use"
    if survey.fault:
        return f"the NVIDIA driver reports {survey.fault!r}. See what nvidia-smi says"
    return "this machine has no NVIDIA GPU, or no driver for it"


def _software_obstacle(survey: Survey) -> str | None:
    cuda = _torch_cuda()
    if cuda is None:
        return (
            "this build of torch has no CUDA. Replace it: "
            "pip uninstall torch && pip install -e '.[cuda]'"
        )
    if missing := [name for name in ("triton", "cupy", "nixl_cu13") if not find_spec(name)]:
        return (
            f"the cuda extra is not installed (no {', '.join(missing)}). "
            "Add it: pip install -e '.[cuda]'"
        )
    if survey.driver_cuda and survey.driver_cuda < cuda:
        return (
            f"torch is built for CUDA {cuda}, and the NVIDIA driver runs only CUDA "
            f"{survey.driver_cuda}. Update the driver"
        )
    return None


def _torch_cuda() -> int | None:
    """Reads torch's major CUDA version without importing torch, which is slow and large."""
    spec = find_spec("torch")
    assert spec
    version = runpy.run_path(str(Path(spec.origin or "").with_name("version.py")))["cuda"]
    return int(version.split(".")[0]) if version else None


def _check_runs_on_cpu(model: Model, obstacle: str, serving: bool) -> None:
    if model.accelerators:
        setting = f"the accelerator {model.accelerators[0]}"
    elif model.device == "cuda":
        setting = "device cuda"
    elif model.kv_dtype == "fp8":
        setting = "kv_dtype fp8, which needs a GPU"
    else:
        return
    other_way = "" if serving else " To plan for other machines, give its groups an `accelerator`."
    raise SetupError(f"{model.title} asks for {setting}, but {obstacle}.{other_way}")


def _check_runs_on_gpus(model: Model, gpus: list[Gpu]) -> None:
    """Checks every GPU, because Ray may give a rank any of them."""
    for gpu in gpus:
        if kinds := [kind for kind in model.accelerators if not is_of_kind(gpu.name, kind)]:
            raise SetupError(
                f"{model.title} asks for the accelerator {kinds[0]}, but this machine has a GPU "
                f"of another kind, {gpu.name}. Change `accelerator`, or CUDA_VISIBLE_DEVICES."
            )
        if model.kv_dtype == "fp8" and gpu.capability < _FP8_CAPABILITY:
            raise SetupError(
                f"{model.title} asks for kv_dtype fp8, but {_too_old(gpu, _FP8_CAPABILITY)}. "
                "Use --kv-dtype auto."
            )


def _too_old(gpu: Gpu, needed: tuple[int, int]) -> str:
    has, least = (".".join(map(str, version)) for version in (gpu.capability, needed))
    return f"the {gpu.name} has compute capability {has}, and {least} is needed"
