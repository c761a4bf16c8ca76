"""What a web page can do with a cluster."""

import socket

from tests.support.batches import Account
from tests.support.rig import Rig, group

PAGE, STRANGER = "https://app.example.com", "https://other.example"
SETTINGS = {
    "cors_origins": ["https://App.example.com/", "vscode-webview://*"],
    "allowed_hosts": ["Baton.example.com:8000", "*.lan"],
}


async def statuses(rig, name, values, **others):
    body = b'{"prompt": "Hi", "max_tokens": 1}'
    headers = [{"content-type": "text/plain", name: value} | others for value in values]
    replies = [await rig.http.post("/v1/completions", content=body, headers=h) for h in headers]
    return {value: reply.status_code for value, reply in zip(values, replies, strict=True)}


async def test_a_cluster_without_keys_refuses_foreign_pages_and_names(tiny):
    async with Rig(group(tiny, "decode")) as rig:
        own = f"http://127.0.0.1:{rig.port}"
        foreign = [STRANGER, "null", "http://127.0.0.1:1", f"{own}.other.example", "http://"]
        found = await statuses(rig, "origin", [own, *foreign])
        assert found == {own: 200} | dict.fromkeys(foreign, 403)
        local = ["localhost:8000", "LOCALHOST.", "[::1]:8000", "10.1.2.3", socket.gethostname()]
        foreign = ["other.example", "localhost.other.example", "127.0.0.1.other.example:8000"]
        found = await statuses(rig, "host", [*local, *foreign])
        assert found == dict.fromkeys(local, 200) | dict.fromkeys(foreign, 403)
        rebound = {"host": "other.example", "origin": "http://other.example"}
        for path in ("/admin/status", "/client/v4/accounts/a/ai/batches"):
            reply = await rig.http.get(path, headers=rebound)
            assert (reply.status_code, "allowed_hosts" in reply.text) == (403, True)


async def test_listed_pages_and_names_are_let_in_and_can_read_the_reply(tiny):
    async with Rig(group(tiny, "decode"), **SETTINGS) as rig:
        found = await statuses(rig, "origin", [PAGE, "vscode-webview://x1", f"{PAGE}.example"])
        assert list(found.values()) == [200, 200, 403]
        found = await statuses(rig, "host", ["baton.example.com", "gpu.lan:80", "example.com"])
        assert list(found.values()) == [200, 200, 403]
        asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-a"}
        for origin, allowed in ((PAGE, PAGE), (STRANGER, None)):
            preflight = await rig.http.options("/v1/messages", headers=asking | {"origin": origin})
            error = await rig.http.post("/v1/messages", headers={"origin": origin})
            for reply in (preflight, error):
                assert reply.headers.get("access-control-allow-origin") == allowed


async def test_a_key_is_enough_from_any_page_and_under_any_name(tiny):
    async with Rig(group(tiny, "decode")) as rig:
        key = Account.new(rig, "acme").headers
        await rig.service.authenticator.refresh()
        found = await statuses(rig, "origin", [STRANGER], host="other.example", **key)
        assert found == {STRANGER: 200}
