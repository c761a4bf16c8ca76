"""UCX reads its settings once in a process, so each agent here has a process of its own."""

import logging
import os
import re
import subprocess
import sys

import pytest

from kvtransfer.transport.holders import Holder
from kvtransfer.transport.reporting import TransportReporter
from kvtransfer.transport.ucx import Choice, Log

START = """
import logging, sys
from msgspec import json
from baton.models.cache import KVPart, KVSpec
from kvtransfer.transport.agent import Agent
from kvtransfer.memory.pool import CpuMemory
from kvtransfer.hello import Shard

logging.basicConfig(format="%(levelname)s %(message)s", level="INFO")
memory = CpuMemory(KVSpec((KVPart(2, 4, 2, 64, "bfloat16"),)), 4)
"""
HOLDER = """
memory.blocks[1] = 7
agent = Agent("holder", memory, [range(2)])
agent.set_serving(True)
print(json.encode(agent.pool).decode(), flush=True)
sys.stdin.read()
"""
READER = """
agent = Agent("reader", memory, [range(2)])
for block in (2, 3):
    assert agent.read([json.decode(sys.argv[1], type=Shard)], [1], [block], [0]).result()
assert (memory.blocks[2:] == 7).all()
print(agent.transports.used)
agent.close()
"""


def read_from_another_process(prelude="", **settings):
    options = {"env": os.environ | settings, "text": True, "stdout": subprocess.PIPE}
    command = [sys.executable, "-c", START + HOLDER]
    with subprocess.Popen(command, stdin=subprocess.PIPE, **options) as holder:
        pool = next(line for line in holder.stdout if line.startswith("{"))
        command = [sys.executable, "-c", START + prelude + READER, pool]
        reader = subprocess.run(command, stderr=subprocess.PIPE, timeout=60, **options)
    assert reader.returncode == 0, reader.stderr
    return reader.stdout, reader.stderr


def test_the_transport_is_logged_at_start_and_after_the_first_read():
    printed, log = read_from_another_process()
    if "over tcp/lo within" in log:
        pytest.skip("this system lets no process read another's memory")
    assert "INFO KV will move over cma/memory within this node, and cannot leave it." in log
    assert log.count("INFO KV from holder, on this node, came over cma/memory.") == 1
    assert "WARNING" not in log
    assert printed == "{'intra-node': 'cma/memory'}\n"


def test_a_read_over_tcp_warns_once():
    printed, log = read_from_another_process(UCX_TLS="tcp")
    assert "INFO KV will move over tcp/lo within this node" in log
    assert log.count("WARNING KV from holder, on this node, came over tcp/lo.") == 1
    assert printed == "{'intra-node': 'tcp/lo'}\n"


def test_warnings_of_ucx_reach_the_log():
    _, log = read_from_another_process(UCX_TLS="tcp,pigeon")
    assert any(line.startswith("WARNING") and "pigeon" in line for line in log.splitlines())


def test_an_operator_who_asks_for_the_tables_gets_them():
    printed, log = read_from_another_process(UCX_PROTO_INFO="y")
    assert log.count("cannot tell whether KV takes a slow transport. Unset UCX_PROTO_INFO.") == 1
    assert "remote memory read" in printed


def test_reads_work_when_ucx_cannot_be_asked():
    printed, _ = read_from_another_process(
        "from kvtransfer.transport import ucx; ucx._loaded = None"
    )
    assert printed == "{}\n"


def test_loading_nixl_leaves_log_handlers_open():
    read_from_another_process("""
import logging.handlers
handler = logging.handlers.MemoryHandler(1, target=logging.NullHandler())
Agent("first", memory, [range(2)]).close()
assert handler.target
""")


@pytest.mark.parametrize(
    ("resources", "on_gpu", "warned"),
    [
        ("tcp/lo cuda_copy/cuda cuda_ipc/cuda", True, []),
        ("tcp/lo cma/memory cuda_copy/cuda", True, ["cuda_ipc"]),
        ("tcp/lo tcp/eth0 cuda_ipc/cuda", True, ["RDMA"]),
        ("tcp/eth0 rc_mlx5/mlx5_0:1 cuda_ipc/cuda", True, []),
        ("tcp/eth0", True, ["cuda_ipc", "RDMA"]),
        ("tcp/eth0", False, []),
    ],
)
def test_start_up_warns_where_a_gpu_would_use_tcp(resources, on_gpu, warned, caplog):
    TransportReporter("a", on_gpu=on_gpu).log_transports(resources.split())
    warnings = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert all(lacking in text for lacking, text in zip(warned, warnings, strict=True))


def test_the_reported_transport_is_the_one_for_the_largest_reads():
    log = Log()
    for line in (
        "| decode-0/0 inter-node cfg#2                                  |",
        "| remote memory read by ucp_get*(multi) into cuda/GPU0 from cuda/dev[0] |",
        "|   0..64 | software emulation | tcp/eth0 |",
        "| 65..inf | zero-copy | 50% on rc_mlx5/mlx5_0:1/path0 and 50% on rc_mlx5/mlx5_1:1 |",
    ):
        log.parse_line(f"[1798201168.065218] [node:3    :0]   {line}")
    assert log.chosen == [("inter-node", Choice("rc_mlx5/mlx5_0:1, rc_mlx5/mlx5_1:1", "zero-copy"))]


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        ("zero-copy | rc_mlx5/mlx5_0:1", None),
        ("zero-copy | cuda_ipc/cuda", None),
        ("software emulation | rc_mlx5/mlx5_0:1", "rc_mlx5/mlx5_0:1 (software emulation). That is"),
        ("zero-copy | tcp/eth0", "came over tcp/eth0."),
    ],
)
def test_a_read_that_is_not_zero_copy_warns_even_over_rdma(row, warning, caplog):
    reporter = TransportReporter("reader", on_gpu=True)
    reporter._log, reporter.drain_log = Log(), lambda: None
    for line in ("| decode-0/0 inter-node cfg#2 |", f"| 0..inf | {row} |"):
        reporter._log.parse_line(f"[1798201168.065218] [node:3    :0]   {line}")
    reporter.read_from(Holder("holder", "UCX", None))
    logged = [record.message for record in caplog.records if record.levelno == logging.WARNING]
    assert logged == reporter.warnings
    assert [warning in text for text in logged] == [True] * bool(warning)


def test_a_fast_rail_does_not_hide_a_slow_one():
    reporter = TransportReporter("reader", on_gpu=True)
    reporter._log, reporter.drain_log = Log(), lambda: None
    for protocol in ("software emulation", "zero-copy"):
        for line in ("| decode-0/0 inter-node cfg#2 |", f"| 0..inf | {protocol} | rc_mlx5/a:1 |"):
            reporter._log.parse_line(f"[1798201168.065218] [node:3    :0]   {line}")
    for name in ("first", "second"):
        reporter.read_from(Holder(name, "UCX", None))
    assert len(reporter.warnings) == 1
    assert reporter.used == {"inter-node": "rc_mlx5/a:1 (software emulation)"}


def test_on_efa_a_plug_in_that_cannot_start_is_explained_and_ucx_takes_over(tmp_path):
    """The wheel's real plug-in. It lacks a library here, or else finds no EFA device."""
    (tmp_path / "rdmap0/device").mkdir(parents=True)
    (tmp_path / "rdmap0/device/driver").symlink_to("../../bus/pci/drivers/efa")
    prelude = f"from kvtransfer.transport import efa; efa.DEVICES = efa.Path({str(tmp_path)!r})"
    _, log = read_from_another_process(prelude)
    cause = r"(lib(fabric|cuda|cudart|hwloc)\.so|libfabric/efa did not start)"
    assert re.search(f"WARNING reader cannot move KV over EFA, .* failed: .*{cause}", log)
