"""Which nodes get routers, and which of them each router goes to."""

from collections import Counter

import pytest
from msgspec.structs import replace

from baton.errors import SetupError
from baton.specs import Bounds
from cluster.config import parse_config
from cluster.hardware.nodes import Node
from cluster.hooks.node import Place, choose_place
from cluster.launcher.settings import build_launch
from cluster.planning.router_plan import router_names
from cluster.serve.versions import router_version
from tests.support.rig import group

SHARED = {"database": "postgresql://baton@db/baton", "listen": {"host": "0.0.0.0"}}


def cluster(head, *others):
    nodes = [Node(name=name, cores=2, memory=1, takes_routers=True) for name in (head, *others)]
    return [replace(nodes[0], is_head=True), *nodes[1:]]


def config(**keys):
    return parse_config({"models": [{"source": "a"}]} | SHARED | keys)


NODES = cluster("head", "prefill", "decode", "edge")


def test_routers_go_to_the_head_and_to_the_nodes_of_groups_that_never_sleep(tiny):
    def names(nodes, *groups):
        return router_names(config(), list(groups), nodes, may_grow=True)

    prefill, decode = (group(tiny, role, nodes=role) for role in ("prefill", "decode"))
    assert names(NODES, prefill, decode) == ["head", "decode", "prefill"]
    assert names(NODES, replace(prefill, bounds=Bounds(min=0, max=2)), decode) == ["head", "decode"]
    assert names(cluster("head"), decode) == ["head", "decode"]  # its pods join later
    assert names(cluster("decode"), decode) == ["head"]
    assert names(cluster(""), group(tiny, "decode")) == ["head"]
    assert names(cluster("", ""), group(tiny, "decode")) == ["head", ""]


@pytest.mark.parametrize(
    ("keys", "nodes", "reason"),
    [
        ({"database": None}, NODES, "SQLite database is a file on the head"),
        ({"database": "postgresql://localhost/baton"}, NODES, "loopback address"),
        ({"database": "postgresql:///baton?host=/run/postgresql"}, NODES, "loopback address"),
        ({"listen": {}}, NODES, "cannot listen on 127.0.0.1"),
        ({"listen": {"host": "10.0.0.1"}}, NODES, "cannot listen on 10.0.0.1"),
        ({}, [replace(node, takes_routers=False) for node in NODES], "an earlier release"),
    ],
)
def test_routers_that_could_not_work_elsewhere_stay_on_the_head(tiny, keys, nodes, reason):
    groups = [group(tiny, "decode", nodes="decode")]
    for asked in ([], ["head"]):
        file = config(**keys, router_nodes=asked)
        assert router_names(file, groups, nodes, may_grow=False) == ["head"]
    with pytest.raises(SetupError, match=reason):
        router_names(config(**keys, router_nodes=["head", "edge"]), groups, nodes, may_grow=False)


def test_named_nodes_must_exist_unless_they_can_still_join():
    assert router_names(config(router_nodes=["edge"]), [], NODES, may_grow=False) == ["edge"]
    assert router_names(config(router_nodes=["far"]), [], NODES, may_grow=True) == ["far"]
    with pytest.raises(SetupError, match=r"has far, .* head, decode, edge, prefill"):
        router_names(config(router_nodes=["far"]), [], NODES, may_grow=False)


def test_each_name_gets_as_many_routers_and_a_lost_one_returns_to_its_place():
    names, taken = ["head", "decode", "late"], []
    nodes = [Place("decode", node) for node in "abc"] + [Place("other", "d")]
    for _ in range(6):
        taken.append(choose_place(names, nodes, taken))
    expected = {("head", None): 2, ("decode", "a"): 1, ("decode", "b"): 1, ("late", None): 2}
    assert Counter(taken) == expected
    for index, lost in enumerate(taken):
        assert choose_place(names, nodes, taken[:index] + taken[index + 1 :]) == lost


def test_a_new_count_replaces_routers_only_if_they_are_spread(tiny):
    launch = build_launch(config(), [group(tiny, "decode")], "0.0.0.0")

    def versions(names):
        return {router_version(launch.with_routers(names, count)) for count in (1, 2)}

    assert versions(["head"]) == {router_version(launch)}
    assert len(versions(["head", "decode"]) | versions(["head"])) == 3
