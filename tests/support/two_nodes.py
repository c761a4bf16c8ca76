"""`baton serve` on two Ray nodes of this machine, each with memory for only two ranks."""

import sys
from functools import partial


def head():
    from ray import serve
    from ray._private.parameter import RayParams
    from ray.runtime_context import get_runtime_context

    from cluster import head, node
    from engine.parallel.actors import bundles

    start_first = node.start_node

    def start_both(launch):
        own, rank, *_ = bundles(launch.groups[0])
        node._ENDLESS_BYTES = memory = int(own["memory"] + 2.5 * rank["memory"])
        start_first(launch)
        settings = RayParams(
            gcs_address=get_runtime_context().gcs_address,
            num_cpus=0,
            memory=memory,
            object_store_memory=node._OBJECT_STORE_BYTES,
            include_log_monitor=False,
            dashboard_agent_listen_port=0,
        )
        head.second = node._LeanNode(settings, shutdown_at_exit=False, spawn_reaper=False)

    node.start_node = start_both
    serve.start = partial(serve.start, proxy_location="HeadOnly")  # the nodes have one address
    head.main()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        from cluster import cli, local

        local._HEAD_MODULE = __spec__.name
        cli.main()
    else:
        head()
