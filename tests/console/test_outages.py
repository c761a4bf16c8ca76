"""What the console shows while the cluster starts or loses workers, in Chromium."""

import asyncio
import re
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest
from playwright.async_api import expect

from router.api.openai.replies import error_reply
from router.errors import busy
from tests.console.user import button, card, figures, message, say
from tests.support.http import eventually, wait_for
from tests.support.rig import Rig, group, paused
from tests.support.scripted import kimi_says
from tests.support.server import Server

pytestmark = pytest.mark.ops


async def test_an_outage_error_is_cleared_when_the_outage_ends(rig, page):
    error, health = page.locator("#composer .error"), page.locator("#health")
    starting = {"status": 503, "json": {"errors": [{"message": "The cluster is starting."}]}}
    await page.goto(rig.url)
    await expect(health).to_have_text("Ready")
    for answer, title, complaint in [
        (lambda route: route.abort(), "No contact", "The cluster does not answer."),
        (lambda route: route.fulfill(**starting), "Not ready", "The cluster is starting."),
    ]:
        await page.route("**", answer)
        await say(page, "Hello")
        await expect(error).to_have_text(complaint)
        await expect(health).to_have_text(title)
        await expect(page.locator("#outage")).to_contain_text(complaint)
        await page.unroute("**")
        await expect(page.locator(".note")).to_contain_text("The cluster can take it now")
        assert complaint not in await page.locator("body").inner_text()
        await expect(message(page)).to_have_value("Hello")
    rig.say(kimi_says("Hi.", reasoning="Hm."))
    await button(page, "Send").click()
    await figures(page, 0)
    await expect(page.locator(".note")).to_be_hidden()


class TestLostWorkers:
    @pytest.fixture
    async def rig(self, tiny):
        async with Rig(group(tiny, "prefill"), group(tiny, "decode", replicas=2)) as rig:
            rig.url = f"http://127.0.0.1:{rig.port}/"
            yield rig

    async def test_they_show_with_their_requests_and_the_totals_never_fall(self, rig, page):
        health, summary = page.locator("#health"), page.locator("#summary")
        pins = {"x-baton-prefill": "prefill-0", "x-baton-decode": "decode-0"}
        await rig.post([7] * 200, headers=pins)
        await page.goto(rig.url + "#cluster")
        await expect(health).to_have_text("Ready")
        transfers = card(page, "KV transfers").locator(".hint")
        await expect(transfers).to_contain_text(re.compile("[KM]iB read"))
        moved = await transfers.inner_text()

        await rig.stop("decode-0")
        await expect(health).to_have_text("Degraded")
        await expect(page.locator("#outage")).to_contain_text("decode has 1 of 2")
        await expect(card(page, "Workers")).to_contain_text("1 of 2 replicas ready")
        await expect(transfers).to_have_text(moved)

        with paused(rig.workers["decode-1"]):
            reply = rig.post([7] * 5, max_tokens=400)
            await expect(summary).to_contain_text("1 request under way ·")
        await rig.stop("decode-1")
        await expect(health).to_have_text("Not ready")
        await expect(summary).to_contain_text("1 request under way (1 waiting for a worker)")
        await expect(summary).to_contain_text("1 failover")

        await eventually(lambda: len(rig.directory.listings()) == 1)
        for name in ("decode-2", "decode-3"):
            await rig.start(name, rig.groups[1])
        assert (await reply).status_code == 200
        await expect(health).to_have_text("Ready")
        await expect(summary).to_contain_text("0 requests under way")
        await expect(page.locator("#outage")).to_be_hidden()


class TestStart:
    @pytest.fixture
    def rig(self, tiny_folder, tmp_path):
        """A real `baton serve`, whose HAProxy takes the port long before a router answers."""
        server = Server(tmp_path, tiny_folder, "--prefill", 0)
        yield SimpleNamespace(url=server.url + "/", http=server.http)
        server.__exit__()

    async def test_a_starting_cluster_says_so_and_its_page_becomes_the_console(self, rig, page):
        replies = []

        def account_status():
            with suppress(httpx.TransportError):  # nothing listens yet, or HAProxy reloads
                replies.append(rig.http.get("/account"))
                return replies[-1].status_code

        await asyncio.to_thread(wait_for, account_status, 240)
        await page.goto(rig.url + "#cluster")
        await expect(page.get_by_role("heading")).to_have_text("Baton is not ready yet")
        await asyncio.to_thread(wait_for, lambda: account_status() == 200, 240)
        assert {reply.status_code for reply in replies[:-1]} == {503}
        for reply in replies[:-1]:
            assert reply.headers["retry-after"] == "2"
            assert reply.json().keys() == error_reply(busy())[1].keys()
            assert "starting" in reply.json()["error"]["message"]
        await expect(card(page, "Workers")).to_be_visible()
