"""The process that runs Ray for a local cluster: `python -m cluster.head REPORT_FD`.

It reads a `Launch` from standard input. When that pipe closes, which it does however the launcher
dies, it ends every process under it.
"""

import os
import shutil
import sys
import threading
import time
import traceback
from collections.abc import Callable

import msgspec

from cluster.launch import Launch, Report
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

    from cluster.application import build_application
    from cluster.directory import RayDirectory
    from cluster.node import start_node

    start_node(launch)
    report(Report(stage="Starting Ray Serve"))
    serve.start(http_options={"host": "127.0.0.1", "port": launch.port})
    report(Report(stage="Starting workers"))
    target = serve.RunTarget(build_application(launch), name="baton")
    serve.run_many([target], wait_for_applications_running=False)

    expected = sum(group.replicas for group in launch.groups)
    while True:
        time.sleep(0.25)
        listings = RayDirectory().listings()
        application = serve.status().applications["baton"]
        if errors := [listing.error for listing in listings if listing.error]:
            return report(Report(error=errors[0]))
        if application.status == "DEPLOY_FAILED":
            messages = [deployment.message for deployment in application.deployments.values()]
            raise RuntimeError("\n".join([application.message, *messages]))
        if application.status == "RUNNING":
            return report(Report(ready=True))
        if listings:
            progress = sum(listing.progress for listing in listings) / expected
            if launch.gpus and progress >= 1:
                report(Report(stage="Compiling kernels, which takes minutes the first time"))
            else:
                report(Report(stage="Loading weights", progress=min(progress, 1)))


if __name__ == "__main__":
    main()
