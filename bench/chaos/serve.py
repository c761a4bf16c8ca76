"""`python -m bench.chaos.serve serve ...` is `baton serve` with fault injection.

It adds a second Ray node, which restarts when killed, and a switch that corrupts KV transfers.
"""

import sys
import threading
import time
from functools import partial
from pathlib import Path

from cluster.planning.launch import Launch

COMMAND = (sys.executable, "-m", "bench.chaos.serve")
# Two files in the state folder.
FLIP_SWITCH, NODE_PID = "flip-bytes", "second-node.pid"


def _run_head() -> None:
    from ray import serve

    from bench.chaos.flipping import flipping
    from cluster.launcher import head, node
    from cluster.serve import application

    start_first = node.start_node

    def start_both(launch: Launch) -> None:
        start_first(launch)
        folder = Path(launch.log).parent
        for role, deployment in application._DEPLOYMENTS.items():
            changed = flipping(deployment, folder / FLIP_SWITCH)
            # So that the second node has a decode worker to lose.
            application._DEPLOYMENTS[role] = changed.options(max_replicas_per_node=1)
        threading.Thread(target=_keep_second_node, args=(folder,), daemon=True).start()
        while not (folder / NODE_PID).exists():
            time.sleep(0.1)

    node.start_node = start_both
    serve.start = partial(serve.start, proxy_location="HeadOnly")  # the nodes have one address
    head.main()


def _keep_second_node(folder: Path) -> None:
    from ray._private.ray_constants import PROCESS_TYPE_RAYLET

    from cluster.launcher.node import join_node

    while True:
        raylet = join_node().all_processes[PROCESS_TYPE_RAYLET][0].process
        (folder / NODE_PID).write_text(str(raylet.pid))
        raylet.wait()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        from cluster import cli
        from cluster.launcher import local

        local._HEAD_MODULE = COMMAND[-1]
        cli.main()
    else:
        _run_head()
