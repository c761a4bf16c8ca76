"""`baton serve` on two Ray nodes of this machine, each with memory for only two ranks."""

import sys
from functools import partial


def head():
    from ray import serve

    from cluster.launcher import head, node
    from engine.executor.actors import bundles

    start_first = node.start_node

    def start_both(launch):
        own, rank, *_ = bundles(launch.groups[0])
        node._ENDLESS_BYTES = int(own["memory"] + 2.5 * rank["memory"])
        start_first(launch)
        head.second = node.join_node()

    node.start_node = start_both
    serve.start = partial(serve.start, proxy_location="HeadOnly")  # the nodes have one address
    head.main()


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        from cluster import cli
        from cluster.launcher import local

        local._HEAD_MODULE = __spec__.name
        cli.main()
    else:
        head()
