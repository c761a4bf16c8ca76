"""A router whose directory, which is on Ray's head, has stopped answering."""

from tests.support.http import eventually
from tests.support.rig import Rig, group


async def test_a_router_without_the_directory_serves_and_opens_a_closed_link_again(tiny):
    async with Rig(group(tiny, "decode")) as rig:
        fleet, totals = rig.service.fleet, []

        def refuse(*_):
            raise TimeoutError

        for call in ("listings", "withdraw", "post"):
            setattr(rig.directory, call, refuse)
        assert (await rig.http.get("/admin/status")).json()["ready"]
        # Once the loss is known, nothing waits for the head to time out.
        rig.service.observer.cluster_metrics._store.totals = lambda *given: totals.append(given)
        assert (await rig.http.get("/admin/status")).json()["ready"]
        assert not totals

        old = fleet.workers["decode-0"]
        fleet._link_tasks["decode-0"].cancel()  # as when the worker has been silent
        await eventually(lambda: fleet.workers.get("decode-0", old) is not old)
        assert (await rig.post("Hello")).status_code == 200
