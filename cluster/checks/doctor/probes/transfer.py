"""Pulls KV blocks from a second process, as a worker would. Takes `cpu` or `cuda`."""

import subprocess
import sys
import time

import numpy as np

from baton.models.cache import KVPart, KVSpec
from cluster.checks.doctor.probes.run import TransferResult, answer, probe_command, read_answer
from kvtransfer.hello import Shard
from kvtransfer.memory.pool import CpuMemory, Memory
from kvtransfer.messages import PartChecksums
from kvtransfer.transport import ucx
from kvtransfer.transport.agent import Agent

_SPEC = KVSpec((KVPart(heads=2, layers=32, pages=2, width=128, dtype="bfloat16"),))
_BLOCKS = list(range(64))
_HEADS = [range(part.heads) for part in _SPEC.parts]


def _pool(device: str, *, on_last_gpu: bool) -> Memory:
    if device == "cpu":
        return CpuMemory(_SPEC, len(_BLOCKS))
    import torch  # noqa: F401, since ranks get the CUDA runtime that NIXL's plug-ins need from it
    from cupy.cuda import runtime

    from kvtransfer.memory.gpu import DeviceMemory

    runtime.setDevice(runtime.getDeviceCount() - 1 if on_last_gpu else 0)
    return DeviceMemory(_SPEC, len(_BLOCKS))


def _serve(device: str) -> None:
    memory = _pool(device, on_last_gpu=True)
    source = memory.host_pool(_SPEC, len(_BLOCKS))
    source.blocks[:] = np.random.default_rng().integers(0, 256, source.blocks.shape, np.uint8)
    memory.copy_from(source, _BLOCKS, _BLOCKS)
    agent = Agent("doctor-holder", memory, _HEADS)
    agent.set_serving(True)
    answer((agent.pool, agent.checksums(_BLOCKS, [0]).result()))
    sys.stdin.read()
    agent.close()


def _read(device: str, source: Shard, expected: PartChecksums) -> TransferResult:
    agent = Agent("doctor-reader", _pool(device, on_last_gpu=False), _HEADS)
    transports, warned = agent.transports, len(agent.transports.warnings)
    try:
        for _ in range(2):  # the first read only connects and faults in the pool's pages
            began = time.perf_counter()
            if (checksums := agent.read([source], _BLOCKS, _BLOCKS, [0]).result()) is None:
                raise OSError("NIXL could not read from the other process")
        seconds, size = time.perf_counter() - began, len(_BLOCKS) * _SPEC.block_bytes
        return TransferResult(
            size,
            seconds,
            is_intact=checksums == expected,
            used=list(transports.used.values()),
            offered=list(filter(None, [*ucx.resources(), transports.libfabric])),
            is_slow=len(transports.warnings) > warned,
            efa_fault=transports.efa_fault,
        )
    finally:
        agent.close()


def _read_from_another_process(device: str) -> None:
    command, pipe = probe_command("transfer", device, "serve"), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, errors="replace") as holder:
        assert holder.stdout
        if not (held := read_answer(holder.stdout, tuple[Shard, PartChecksums])):
            status = holder.wait()
            # Unless a signal killed it, the holder has printed its error, which must stay last.
            sys.exit(f"The holding process got signal {-status}" if status < 0 else 1)
        answer(_read(device, *held))
        holder.communicate()


if __name__ == "__main__":
    (_serve if "serve" in sys.argv else _read_from_another_process)(sys.argv[1])
