"""What needs EFA or a second GPU, with stand-ins for NIXL and CUDA.

The stand-in fails as NIXL 1.5.1's LIBFABRIC does over libfabric's TCP provider.
"""

import time
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from msgspec import msgpack

from baton.models.cache import KVPart, KVSpec
from kvtransfer.hello import Shard
from kvtransfer.memory.pool import CpuMemory
from kvtransfer.transport import agent as agent_module
from kvtransfer.transport import holders

BOTH = ["UCX", "LIBFABRIC"]


def contact(node="far", backends=BOTH, handles=(), pid=-1):
    node = holders.socket.gethostname() if node == "near" else node
    return msgpack.encode(holders._Contact("holder", b"metadata", node, pid, backends, handles))


@pytest.fixture
def nixl():
    nixl = Mock(backends=BOTH, **{"get_agent_metadata.return_value": b""})
    nixl.name = "reader"
    return nixl


@pytest.fixture
def start_agent(nixl, monkeypatch):
    monkeypatch.setenv("FI_PROVIDER", "efa")
    monkeypatch.setattr(agent_module, "start_nixl", lambda *_, **__: nixl)
    agents = []

    def start():
        memory = CpuMemory(KVSpec((KVPart(1, 1, 1, 16, "bfloat16"),)), 2)
        agents.append(agent_module.Agent("reader", memory, [range(1)]))
        return agents[0]

    yield start
    agents[0].close()


@pytest.mark.parametrize(
    ("own", "other", "backend"),
    [
        (BOTH, contact(), "LIBFABRIC"),
        (BOTH, contact("near"), "UCX"),
        (BOTH, contact(backends=["UCX"]), "UCX"),
        (["UCX"], contact(), "UCX"),
    ],
)
def test_a_read_names_libfabric_only_between_nodes_that_both_have_it(
    nixl, start_agent, own, other, backend
):
    nixl.backends, nixl.check_xfer_state.return_value = own, "DONE"
    assert start_agent().read([Shard(other, 0, ((0, 1),))], [0], [1], [0]).result(30)
    assert nixl.initialize_xfer.call_args.args[-1] == [backend]


def test_a_pool_that_efa_refuses_is_offered_over_ucx_with_a_warning(nixl, start_agent):
    nixl.register_memory.side_effect = [None, RuntimeError("NIXL_ERR_BACKEND")]
    agent = start_agent()
    assert msgpack.decode(agent.pool.agent)["backends"] == ["UCX"]
    assert "could not register the pool" in agent.transports.warnings[0]


@pytest.mark.parametrize("call", ["transfer", "check_xfer_state", "get_new_notifs"])
def test_after_a_libfabric_error_a_read_keeps_its_blocks_while_it_may_still_write(
    nixl, start_agent, monkeypatch, call
):
    monkeypatch.setattr(agent_module, "_SETTLE_SECONDS", 0.2)
    nixl.check_xfer_state.return_value = "PROC"
    getattr(nixl, call).side_effect = RuntimeError("NIXL_ERR_BACKEND")
    agent, began = start_agent(), time.monotonic()
    assert agent.read([Shard(contact(), 0, ((0, 1),))], [0], [1], [0]).result(30) is None
    assert time.monotonic() - began >= 0.2
    assert nixl.release_xfer_handle.call_count == 1 and agent.is_working(30)


def test_libfabric_never_shakes_hands_twice_with_a_holder(nixl):
    known, key = holders.Holders(nixl, [SimpleNamespace(gpu=None)], BOTH), contact()
    backends = []
    for is_still_known in (False, True, False, True):
        nixl.check_remote_metadata.return_value = is_still_known
        backends.append(known.connect(key).backend)
        known.disconnect(key)
    assert backends == ["LIBFABRIC", "LIBFABRIC", "UCX", "UCX"]
    assert nixl.remove_remote_agent.call_count == 2


def test_a_neighbours_pools_are_mapped_once_and_only_until_it_is_forgotten(nixl, monkeypatch):
    cuda = Mock(
        **{"ipcGetMemHandle.return_value": b"own", "ipcOpenMemHandle.side_effect": [64, 96]}
    )
    monkeypatch.setattr(holders, "_cuda", lambda: cuda)
    known = holders.Holders(nixl, [SimpleNamespace(gpu=0, address=0)], ["UCX"])
    near = contact("near", handles=[b"blocks", b"states"])
    for key in (near, near, contact(handles=[b"far"]), known.contact):
        known.connect(key)
    assert cuda.ipcOpenMemHandle.call_args_list == [((b"blocks",),), ((b"states",),)]
    cuda.ipcCloseMemHandle.assert_not_called()
    for key in list(known.known):
        known.disconnect(key)
    assert cuda.ipcCloseMemHandle.call_args_list == [((64,),), ((96,),)]
