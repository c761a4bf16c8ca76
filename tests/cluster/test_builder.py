"""`cluster.builder:build`, up to where it would need Ray."""

from cluster import builder
from cluster.hardware.nodes import Node


def test_a_serve_config_always_needs_keys_and_passes_the_log_level_on(
    tiny_folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(builder, "live_nodes", lambda: [Node(cores=2, memory=16 << 30)])
    monkeypatch.setattr(builder, "build_application", lambda launch, *_, **__: launch)
    file = {"models": [{"source": str(tiny_folder)}], "state_dir": str(tmp_path)}
    launch = builder.build(file | {"log_level": "debug"})
    assert (launch.host, launch.settings.is_loopback) == ("127.0.0.1", False)
    assert (launch.grpc_port, launch.environment["BATON_LOG_LEVEL"]) == (9000, "DEBUG")
