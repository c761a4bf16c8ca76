"""Auto groups, with real workers."""

import asyncio

from cluster.checks.doctor.links import check_links
from cluster.checks.subject import Caller
from tests.support.databases import make_key
from tests.support.http import eventually
from tests.support.rig import Rig, group, impatient
from tests.support.submits import prompt


async def test_doctor_times_a_transfer_to_each_auto_worker_whatever_its_role(tiny):
    async with Rig(group(tiny, "auto", replicas=2, step_tokens=256)) as rig:
        views = rig.service.fleet.workers.values()
        await eventually(lambda: {view.role for view in views} == {"prefill", "decode"})
        assert sorted(view.load.role_changes for view in views) == [0, 1]
        caller = Caller(f"127.0.0.1:{rig.port}", None, 60)
        findings = await asyncio.to_thread(list, check_links(caller))
        assert [finding.outcome for finding in findings] == ["pass"] * 3
        assert all(view.load.kv_bytes_received for view in views)


async def test_an_account_with_its_own_decode_group_never_decodes_on_a_shared_auto_one(tiny):
    model = impatient(tiny)
    own = group(model, "decode", accounts=["acme"])
    rig = Rig(group(model, "auto", replicas=2), own)
    acme = {"authorization": f"Bearer {make_key(rig.settings.database, 'acme')}"}
    async with rig:
        views = rig.service.fleet.workers
        await eventually(lambda: views["auto-1"].role == "prefill")
        reply = await rig.post(prompt(300), headers=acme)
        assert reply.headers["x-baton-decode"] == "decode-0"
        assert reply.headers["x-baton-prefill"] == "auto-1"
        await rig.stop("decode-0")
        await eventually(lambda: "decode-0" not in views)
        assert (await rig.post(prompt(300), headers=acme)).status_code == 503
