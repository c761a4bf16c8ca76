"""The environment of a cluster's processes. Ray reads these at import, in each of them."""

import os
import random
import secrets
from pathlib import Path

from cluster.launcher.ingress import ADMIN_SOCKET
from router.settings import CONTROL_VARIABLE

START_SECONDS = 600  # for any one of Ray's processes. One that dies is noticed without this

# These override the caller's environment, for security.
_ENFORCED = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",  # an invalid URL, which fails before any DNS query
    "RAY_AUTH_MODE": "token",
    "NCCL_RAS_ENABLE": "0",  # its listener has no authentication, and one port for all clusters
    "SERVE_SOCKET_REUSE_PORT_ENABLED": "0",  # else two clusters could silently share a port
    "PYTHONSAFEPATH": "1",
}

_ONE_MACHINE = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # gives the node a loopback address
    "HF_HUB_OFFLINE": "1",  # the launcher has fetched all that is needed
    "UCX_NET_DEVICES": "lo",  # cuda_ipc and cuda_copy are not network devices, and stay in use
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_NET_PLUGIN": "none",  # a plug-in would choose its own network
    # Only Ray's node autoscaler needs frequent resource reports.
    "RAY_gcs_pull_resource_loads_period_milliseconds": "30000",
    "RAY_ray_syncer_message_refresh_interval_ms": "30000",
    # On one machine, a control store that does not answer is only slow, or the head will notice.
    "RAY_gcs_server_port_wait_time_s": str(START_SECONDS),
    "RAY_gcs_rpc_server_connect_timeout_s": "60",
    "RAY_py_gcs_connect_timeout_s": "60",
}

_INGRESS = {
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "1",
    "RAY_SERVE_HAPROXY_NBTHREAD": "1",
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "86400",  # a reload must not cut long requests
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "3",  # lets HAProxy notice a drain
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",
    "RAY_SERVE_PROXY_HEALTH_CHECK_PERIOD_S": "2",  # HAProxy is replaced after three failures
    # Otherwise Serve's warnings, and whatever a replica prints, go only to Ray's own files.
    "RAY_SERVE_LOG_TO_STDERR": "1",
}

# Ray's defaults of 5 to 60 s are too short for a busy machine, and let each log reach 3 GiB.
_LIMITS = {
    "RAY_worker_register_timeout_seconds": str(START_SECONDS),
    "RAY_agent_register_timeout_ms": str(START_SECONDS * 1000),
    "RAY_raylet_start_wait_time_s": str(START_SECONDS),
    "RAY_raylet_client_num_connect_attempts": str(START_SECONDS),
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "120",
    "RAY_SERVE_HAPROXY_STARTUP_TIMEOUT_S": "120",
    "RAY_ROTATION_MAX_BYTES": str(4 << 20),
    "RAY_ROTATION_BACKUP_COUNT": "1",
}

# These defaults cut Ray's idle CPU use, which would compete with the model.
_LOW_OVERHEAD = {
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "1",
    "RAY_SERVE_HAPROXY_METRICS_ENABLED": "0",
    "RAY_enable_metrics_collection": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_raylet_report_resources_period_milliseconds": "2000",
    "RAY_core_worker_internal_heartbeat_ms": "5000",
    "RAY_raylet_check_gc_period_milliseconds": "10000",
    "RAY_report_worker_backlog_interval_ms": "30000",
    "RAY_kill_idle_workers_interval_ms": "10000",
    "RAY_local_fs_monitor_interval_ms": "30000",
    "RAY_object_manager_timer_freq_ms": "5000",
    "RAY_free_objects_period_milliseconds": "10000",
    "RAY_io_context_event_loop_lag_collection_interval_ms": "60000",
    "RAY_io_context_monitor_probe_interval_ms": "10000",
    "RAY_ray_events_report_interval_ms": "60000",
    "RAY_event_stats": "0",
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "60000",
    "RAY_DASHBOARD_AGENT_LOOP_MONITOR_INTERVAL_S": "60",
    "RAY_DASHBOARD_AGGREGATOR_AGENT_PUBLISHER_MAX_BUFFER_SEND_INTERVAL_SECONDS": "60",
    "RAY_DASHBOARD_AGGREGATOR_AGENT_CHECK_MAIN_THREAD_LIVENESS_INTERVAL_SECONDS": "60",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "60",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "60",
    "REPORTER_UPDATE_INTERVAL_MS": "300000",
    "RAY_worker_niceness": "0",  # by default Ray gives workers a low priority
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "THP_MEM_ALLOC_ENABLE": "1",  # torch puts weights in huge pages, which fill a third sooner
    "TOKENIZERS_PARALLELISM": "false",
    "NIXL_LOG_LEVEL": "WARN",
    "PYTHONUNBUFFERED": "1",
}

_NOT_INHERITED = (
    "RAY_ADDRESS",
    "RAY_AUTH_TOKEN_PATH",
    "RAY_AUTH_SKIP_METRICS",  # HAProxy would open two fixed ports on all interfaces
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES",  # every rank would take the first GPU
)
_POSTGRES_FILES = (".pgpass", ".pg_service.conf", ".postgresql")  # libpq reads these from HOME


def local_environment(scratch: Path, gpus: list[str]) -> dict[str, str]:
    """Also creates the files in `scratch` that the environment refers to."""
    # Unless this file is in its home folder, Ray's head queries cloud metadata addresses.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    for name in _POSTGRES_FILES:
        (scratch / name).symlink_to(Path.home() / name)
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name not in _NOT_INHERITED and not name.lower().endswith("_proxy")
    }
    own = {
        "HOME": str(scratch),
        CONTROL_VARIABLE: str(scratch),
        "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", str(Path.home() / ".local")),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        # Ray hands out this list's entries. UUIDs, because CUDA and NVML number GPUs differently.
        "CUDA_VISIBLE_DEVICES": ",".join(gpus),
    }
    own |= _serve_ports_and_paths(scratch) | _kernel_caches()
    return _LOW_OVERHEAD | _LIMITS | inherited | _INGRESS | _ENFORCED | _ONE_MACHINE | own


def driver_environment() -> dict[str, str]:
    """The environment of a command that connects to a cluster of several machines."""
    return _LOW_OVERHEAD | _LIMITS | dict(os.environ) | _INGRESS | _ENFORCED


def _kernel_caches() -> dict[str, str]:
    """Compiled kernels stay in the user's real home folder, or every start would compile them."""
    folders = {
        "TRITON_CACHE_DIR": Path(os.environ.get("TRITON_HOME") or Path.home(), ".triton/cache"),
        "CUPY_CACHE_DIR": Path.home() / ".cupy/kernel_cache",
        "CUDA_CACHE_PATH": Path.home() / ".nv/ComputeCache",
    }
    # Absolute, because the cluster runs in another folder.
    chosen = {name: Path(os.environ.get(name) or path).absolute() for name, path in folders.items()}
    return {name: str(path) for name, path in chosen.items() if _can_create(path)}


def _can_create(folder: Path) -> bool:
    """A container's user may have no writable home. Caches then go to the scratch directory."""
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    return os.access(nearest, os.W_OK)


def _serve_ports_and_paths(scratch: Path) -> dict[str, str]:
    """Serve's defaults are fixed ports and paths, which a second cluster would fight over."""
    files = {
        "CONFIG_FILE_LOC": "haproxy.cfg",
        "SOCKET_PATH": ADMIN_SOCKET,
        "EXPORTER_SOCKET_PATH": "e.sock",
        "METRICS_SOCKET_PATH": "m.sock",
        "SERVER_STATE_BASE": "",
        "SERVER_STATE_FILE": "server-state",
        "LOG_TARGET": "log.sock",
    }
    settings = {f"HAPROXY_{name}": scratch / file for name, file in files.items()}
    first = random.randrange(20_000, 30_000)  # Serve moves on from a port that is taken
    numbers = {"DIRECT_INGRESS_MIN_HTTP_PORT": first, "DIRECT_INGRESS_MAX_HTTP_PORT": first + 1000}
    numbers["HAPROXY_METRICS_PORT"] = 0  # the kernel chooses one as it is bound
    return {f"RAY_SERVE_{name}": str(value) for name, value in (settings | numbers).items()}
