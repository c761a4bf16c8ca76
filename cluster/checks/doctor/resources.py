"""Checks that this node has the memory, file descriptors, disk and ports that a cluster needs."""

import io
import os
import resource
import shutil
from collections.abc import Iterator
from contextlib import redirect_stdout
from copy import deepcopy
from pathlib import Path

from huggingface_hub import constants
from msgspec.structs import replace

from baton.errors import SetupError
from baton.hub.model_dir import check_folder
from baton.models.layout import Layout
from baton.specs import DraftSpec, ModelSpec
from cluster.checks.findings import Finding
from cluster.config import DEFAULT_GRPC_PORT, Config, Listen, Model
from cluster.config.sizes import show_size
from cluster.hardware.machine import check_port, free_memory
from cluster.hooks.ingress_limits import shortage
from cluster.planning.models import resolve_model
from cluster.planning.planner import plan_cluster
from cluster.planning.sizing import control_bytes
from cluster.planning.weight_size import draft_bytes, rank_bytes

_DEFAULT_MEMORY, _DEFAULT_DISK = 3 << 30, 1 << 30  # ample for the default model
_SHARED_MEMORY = "/dev/shm"
_SHARED_FOR_RAY, _SHARED_FOR_NCCL = 128 << 20, 1 << 30
_OPEN_FILES = 8192


def check_memory(config: Config | None, *, is_serving: bool) -> Finding:
    free = free_memory()
    detail = f"{show_size(free)} is free"
    if is_serving and config:
        return Finding("memory", "skip", f"{detail}, beside what the running cluster has taken.")
    if config and any(g.nodes and not g.accelerator for m in config.models for g in m.groups):
        return Finding("memory", "skip", f"{detail}. `baton deploy` plans for the file's nodes.")
    if config:
        return _check_plan(config, free)
    if free < _DEFAULT_MEMORY:
        hint = "End other programs, or raise the container's limit."
        return Finding("memory", "warn", f"{detail}, which is little for any model.", hint)
    return Finding("memory", "pass", f"{detail}. With --config, that is held against the plan.")


def check_shared_memory(*, has_gpus: bool) -> Finding:
    needed = _SHARED_FOR_NCCL if has_gpus else _SHARED_FOR_RAY
    free = shutil.disk_usage(_SHARED_MEMORY).free if os.access(_SHARED_MEMORY, os.W_OK) else 0
    detail = f"{_SHARED_MEMORY} has {show_size(free)} free"
    if free >= needed:
        return Finding("shm", "pass", f"{detail}.")
    detail += f", and {'Ray and NCCL want' if has_gpus else 'Ray wants'} {show_size(needed)}."
    hint = "Use --shm-size in Docker, or mount an emptyDir of medium Memory there in Kubernetes."
    return Finding("shm", "warn", detail, hint)


def check_open_files() -> Finding:
    """Only the hard limit matters, since Baton raises the soft one to it."""
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    detail = shortage(limit) or f"A process may open {limit:,} files."
    if limit >= _OPEN_FILES:
        return Finding("open-files", "pass", detail)
    hint = "Raise nofile in /etc/security/limits.conf, systemd's unit, or Docker's --ulimit."
    return Finding("open-files", "warn", detail, hint)


def check_disk(config: Config | None) -> Iterator[Finding]:
    cache, missing = Path(constants.HF_HUB_CACHE), 0
    for model in config.models if config else []:
        try:
            missing += _bytes_to_fetch(model)
        except SetupError as error:
            yield Finding("disk", "fail", str(error), "Mend the model's `source` or its folder.")
            return
    nearest = next(path for path in (cache, *cache.parents) if os.access(path, os.F_OK))
    free = shutil.disk_usage(nearest).free
    detail, hint = f"{cache} has {show_size(free)} free", "Set HF_HOME to a larger, writable disk."
    if missing:
        detail += f", and about {show_size(missing)} of weights are still to be fetched"
    elif config:
        detail += ", and no weights need fetching"
    if (missing or not config) and not os.access(nearest, os.W_OK):
        yield Finding("disk", "fail" if missing else "warn", f"{cache} is not writable.", hint)
    elif free < (missing if config else _DEFAULT_DISK):
        yield Finding("disk", "fail" if missing else "warn", f"{detail}.", hint)
    else:
        yield Finding("disk", "pass", f"{detail}.")


def check_ports(config: Config | None, *, is_serving: bool) -> Iterator[Finding]:
    if is_serving:
        yield Finding("ports", "skip", "The running cluster holds its own ports.")
        return
    listen = config.listen if config else Listen()
    for setting, port, is_fixed in (
        ("listen.port", listen.port, config is not None),
        ("listen.grpc_port", listen.grpc_port or DEFAULT_GRPC_PORT, listen.grpc_port is not None),
    ):
        try:
            check_port(listen.host, port, setting)
        except SetupError as error:
            detail = str(error).partition(" Change ")[0]
            hint = f"Change {setting} or listen.host. If Baton is what listens there, give --url."
            yield Finding("ports", "fail" if is_fixed else "warn", detail, hint)
        else:
            yield Finding("ports", "pass", f"Port {port} is free on {listen.host}.")


def _check_plan(config: Config, free: int) -> Finding:
    uses_defaults = [model.has_default_groups for model in config.models]
    try:
        with redirect_stdout(io.StringIO()):
            groups = plan_cluster(deepcopy(config), uses_defaults, serving=False).groups
    except SetupError as error:
        return Finding("memory", "fail", str(error), "Mend the file until `baton check` takes it.")
    if not any(model.accelerators for model in config.models):
        needed = control_bytes(config.routers) + sum(g.replicas * g.host_bytes for g in groups)
        detail = f"{show_size(free)} is free, and the cluster takes up to {show_size(needed)}."
        return Finding("memory", "pass", detail)
    largest = max(groups, key=lambda group: group.host_bytes)
    detail = (
        f"{show_size(free)} is free, and a replica of {largest.name} takes "
        f"{show_size(largest.host_bytes)} on its nodes."
    )
    if largest.host_bytes <= free:
        return Finding("memory", "pass", detail)
    return Finding("memory", "warn", detail, "If it is to run here, lower its kv_host_memory.")


def _bytes_to_fetch(model: Model) -> int:
    """Estimates the bytes still to download, from the architecture and the checkpoint's dtype."""
    spec = resolve_model(replace(model, dtype="auto"), with_weights=False)
    own = rank_bytes(replace(spec, draft=None), Layout(), 0)
    missing = _missing_bytes(spec, own, with_weights=not spec.random_weights)
    if spec.draft and spec.draft.architecture.kind != "mtp":
        spec.draft.int8 = False  # it is quantized only as it loads
        size = draft_bytes(spec, Layout(), 0)
        missing += _missing_bytes(spec.draft, size, with_weights=not spec.random_weights)
    return missing


def _missing_bytes(spec: ModelSpec | DraftSpec, size: int, *, with_weights: bool) -> int:
    folder = Path(spec.folder)
    try:
        check_folder(folder, with_weights=with_weights, with_tokenizer=isinstance(spec, ModelSpec))
    except SetupError:
        if not spec.hub:
            raise
        present = sum(path.stat().st_size for path in folder.glob("*.safetensors") if path.exists())
        return max(0, size - present)
    return 0
