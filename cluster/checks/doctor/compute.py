"""Checks this node's CPU and GPU kernels against the reference implementation."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from cluster.checks.doctor.probes.run import KernelResult, ProbeFailed, probe_command, run_probe
from cluster.checks.findings import Finding
from cluster.config.sizes import show_size
from cluster.hardware.gpus import Gpu, Survey
from cluster.planning.devices import usable_gpus

_TOLERANCE = 0.03  # rounding to bfloat16 gives about 0.004, and a wrong kernel about 1
_CPU_SECONDS, _GPU_SECONDS = 120, 600  # Triton may have to compile
_MIN_FREE_SHARE = 0.9
_REINSTALL = "Reinstall Baton on this machine, with a C compiler present."


def check_cpu_kernels() -> Finding:
    try:
        (result,) = _compute("cpu", _CPU_SECONDS, {})
    except ProbeFailed as error:
        return Finding("kernels", "fail", f"The C kernels' test {error}.", _REINSTALL)
    if not _is_correct(result):
        hint = f"{_REINSTALL} If that does not help, suspect its CPU or memory."
        return Finding("kernels", "fail", _describe(result), hint)
    if result.kernels.endswith("portable"):
        hint = "Serve on GPUs, or on an x86 CPU with AVX2. A virtual machine must pass AVX2 on."
        return Finding("kernels", "warn", f"{_describe(result)} These are the slowest.", hint)
    return Finding("kernels", "pass", _describe(result))


def check_gpus(survey: Survey, *, are_needed: bool, is_serving: bool) -> Iterator[Finding]:
    gpus, obstacle = usable_gpus(survey)
    if obstacle:
        yield _unusable(survey, obstacle, are_needed)
        return
    kinds = Counter(f"{gpu.name} ({show_size(gpu.memory)})" for gpu in gpus)
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    yield Finding("gpus", "pass", f"{listed}.")
    if survey.fault:
        detail = f"The NVIDIA driver reports {survey.fault!r}, so a GPU may be missing."
        yield Finding("gpus", "fail", detail, "See nvidia-smi and dmesg, and restart the machine.")
    busy = [gpu for gpu in gpus if gpu.free < gpu.memory * _MIN_FREE_SHARE]
    if busy and not is_serving:
        detail = ", ".join(f"{gpu.uuid} has only {show_size(gpu.free)} free" for gpu in busy)
        yield Finding("gpus", "warn", f"{detail}.", "End the programs that nvidia-smi lists.")
    yield from _check_gpu_kernels(gpus)


def visible(gpus: Sequence[Gpu]) -> dict[str, str]:
    return {"CUDA_VISIBLE_DEVICES": ",".join(gpu.uuid for gpu in gpus)}


def _unusable(survey: Survey, obstacle: str, are_needed: bool) -> Finding:
    reason, _, hint = obstacle.partition(". ")
    detail = f"No CUDA kernel was run, because {reason}."
    if not (are_needed or survey.visible or survey.hidden or survey.fault):
        return Finding("gpus", "skip", detail)
    hint = hint or "Use GPUs of compute capability 8.0 or later, with a driver for CUDA 13"
    return Finding("gpus", "fail" if are_needed or survey.fault else "warn", detail, f"{hint}.")


def _check_gpu_kernels(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    try:
        results = _compute("cuda", _GPU_SECONDS, visible(gpus))
    except ProbeFailed as error:
        hint = (
            "Triton needs a C compiler, Python's headers and free GPU memory. With NVSwitch, "
            "nvidia-fabricmanager must be running."
        )
        yield Finding("gpu-kernels", "fail", f"The CUDA kernels' test {error}.", hint)
        return
    hint = "See dmesg and nvidia-smi -q for its errors, or leave it out of CUDA_VISIBLE_DEVICES."
    if len(results) != len(gpus):
        detail = f"CUDA finds {len(results)} GPUs, and the driver lists {len(gpus)}."
        yield Finding("gpu-kernels", "fail", detail, hint)
    elif all(map(_is_correct, results)):
        worst = max(results, key=lambda result: result.error or 0)
        yield Finding("gpu-kernels", "pass", f"On every GPU, {_describe(worst)}")
    else:
        for gpu, result in zip(gpus, results, strict=True):
            if not _is_correct(result):
                yield Finding("gpu-kernels", "fail", f"On {gpu.uuid}, {_describe(result)}", hint)


def _compute(device: str, seconds: float, env: Mapping[str, str]) -> list[KernelResult]:
    return run_probe(probe_command("kernels", device), list[KernelResult], seconds, env)


def _is_correct(result: KernelResult) -> bool:
    return result.error is not None and result.error <= _TOLERANCE


def _describe(result: KernelResult) -> str:
    if result.error is None:
        return f"{result.kernels} computes a layer with NaN in it."
    relation = "within" if _is_correct(result) else "that is off by"
    return f"{result.kernels} computes a layer {relation} {result.error:.2%} of the reference."
