"""The process that runs Ray for a local cluster: `python -m cluster.launcher.head REPORT_FD`.

It reads a `Launch` from standard input. When that pipe closes, which it does however the launcher
dies, it ends every process under it.
"""

import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable

import msgspec

from baton.errors import SetupError
from cluster.output.display import Report
from cluster.planning.launch import Launch
from cluster.processes import adopt_orphans, kill_descendants


def main() -> None:
    adopt_orphans()
    launch = msgspec.json.decode(sys.stdin.buffer.readline(), type=Launch)
    reports = os.fdopen(int(sys.argv[1]), "wb", buffering=0)
    os.set_inheritable(reports.fileno(), False)

    def report(update: Report) -> None:
        reports.write(msgspec.json.encode(update) + b"\n")

    threading.Thread(target=_end_with_launcher, args=(launch,), daemon=True).start()
    try:
        _serve(launch, report)
    except SetupError as error:
        report(Report(error=str(error)))
    except Exception as error:
        traceback.print_exc()
        last_line = (str(error).strip().splitlines() or [repr(error)])[-1]
        report(Report(error=f"The cluster failed: {last_line}"))
    threading.Event().wait()


def _end_with_launcher(launch: Launch) -> None:
    sys.stdin.buffer.read()
    kill_descendants()
    shutil.rmtree(launch.scratch, ignore_errors=True)
    os._exit(0)


def _serve(launch: Launch, report: Callable[[Report], None]) -> None:
    # Imported late: it takes seconds, and the launcher may die meanwhile.
    from ray import serve

    from cluster.launcher.deploy_socket import accept_deploys
    from cluster.launcher.node import start_node
    from cluster.serve.rollout import Rollout, RolloutState

    start_node(launch)
    report(Report(stage="Starting Ray Serve"))
    serve.start(http_options={"host": "127.0.0.1", "port": launch.port})
    rollout = Rollout(RolloutState(launch))
    rollout.start(report)
    accept_deploys(rollout, lambda: report(Report(ready=True)))


if __name__ == "__main__":
    main()
