"""The cluster view and the key prompt, in Chromium."""

import re

import pytest
from playwright.async_api import expect

from tests.console.user import card, give_key
from tests.support.batches import Account, item
from tests.support.databases import make_key, query
from tests.support.scripted import NAME
from tests.support.statuses import KIMI, large_queue, large_status, large_usage, totals

pytestmark = pytest.mark.ops


async def test_real_traffic_shows_and_a_lost_cluster_comes_back(rig, page):
    await page.goto(rig.url + "#cluster")
    await expect(card(page, "Workers").locator("code")).to_have_text(["prefill-0", "decode-0"])
    await expect(card(page, "Time to first token")).to_contain_text("No requests yet")
    await expect(card(page, "Batch queue")).to_contain_text("Nothing is queued")

    for _ in range(2):
        await rig.post([7] * 100, max_tokens=20)
    await rig.http.patch("/admin/queue", json={"paused": True})
    await Account(rig.http, NAME).submit([item("a"), item("b")])
    await expect(card(page, "Cache hit rate")).to_contain_text("48% of 200 tokens")
    await expect(card(page, "Output")).to_contain_text("Since start: 40 tokens")
    await expect(card(page, "Time to first token").locator("path.line")).not_to_have_count(0)
    await expect(card(page, "Batch queue")).to_contain_text(re.compile("paused.*2 items"))
    await expect(card(page, "Usage").locator(".number").last).to_have_text("$0.31")

    await page.context.set_offline(True)
    await expect(page.locator("#outage")).to_contain_text("does not answer")
    await page.context.set_offline(False)
    await expect(page.locator("#health")).to_have_text("Ready")
    await expect(page.locator("#outage")).to_be_hidden()


async def test_a_large_cluster_fits_a_phone_and_a_reset_is_no_spike(rig, page):
    status = large_status()
    await page.route("**/admin/status", lambda route: route.fulfill(json=status))
    await page.route("**/admin/queue", lambda route: route.fulfill(json=large_queue()))
    await page.route("**/admin/usage?*", lambda route: route.fulfill(json=large_usage()))
    await page.set_viewport_size({"width": 380, "height": 700})
    await page.goto(rig.url + "#cluster")
    shown = ["Loading, 37%", "<b>out of", "1 to 4 replicas · dp 8 · ep 8", "draining", "Asleep"]
    for text in [*shown, "50% of 64 GiB · host 25%", "42% · 3 GiB of 80 GiB", "old-5t5t5t5t"]:
        await expect(card(page, "Workers")).to_contain_text(text)
    await expect(card(page, "Workers")).to_contain_text("draft lightseekorg/kimi-k2.5-eagle3-mla")
    await expect(card(page, "Workers")).to_contain_text("30% of 200 slots")
    await expect(card(page, "Workers").locator(".role")).to_have_text(["prefill", "decode"])
    await expect(page.get_by_title("3 changes of role")).to_have_text("prefill")
    await expect(page.get_by_title("1,980 of 3,000 draft tokens")).to_have_text("model 66%")
    await expect(card(page, "Workers")).not_to_contain_text("grammar")
    await expect(card(page, "KV transfers")).to_contain_text("900 GiB read at 30 GiB/s, 2 failed")
    await expect(card(page, "Time to first token")).to_contain_text("p50 500 ms, p95 1.85 s")
    await expect(card(page, "Usage")).to_contain_text("$390.00, and caching saved $810.00")
    await expect(card(page, "Batch queue")).to_contain_text("10 min")
    assert await page.locator("#cluster").evaluate("n => n.scrollWidth <= n.clientWidth")
    await page.set_viewport_size({"width": 1280, "height": 860})
    assert await page.locator("#workers .table").evaluate("n => n.scrollWidth <= n.clientWidth")

    status["totals"][KIMI] = totals(output=50, ttft=(0, 0, 1, 0))
    await expect(card(page, "Output")).to_contain_text("Since start: 50 tokens")
    await expect(card(page, "Output").locator("b")).to_have_text(re.compile("^[–0]$"))  # noqa: RUF001
    status["totals"][KIMI] = totals(output=50, prompts=10, cached=1, ttft=(4, 0, 1, 0))
    await expect(card(page, "Time to first token").locator("b")).to_have_text(["50 ms", "95 ms"])
    await expect(card(page, "Cache hit rate").locator("b")).to_have_text("10%")


async def test_a_key_is_asked_for_and_only_an_admins_opens_the_cluster_view(rig, page):
    database = rig.settings.database
    plain, admin = make_key(database, "acme"), make_key(database, "ops", is_admin=True)
    await rig.service.authenticator.refresh()

    await page.goto(rig.url)
    for key, complaint in [("clé", "characters that no key has"), ("wrong", "unknown or revoked")]:
        await give_key(page, key)
        await expect(page.locator("#sign-in .error")).to_contain_text(complaint)
    await give_key(page, plain)
    await page.get_by_label("Max tokens").fill("3")
    await page.get_by_label("Message", exact=True).fill("Hello")
    await page.keyboard.press("Enter")
    await expect(page.locator(".figures")).to_be_visible()
    await rig.service.ledger.flush()
    assert query(database, "select account from usage") == [("acme",)]
    await page.get_by_role("link", name="Cluster").click()
    await page.reload()
    await expect(page.get_by_text("The cluster view needs an admin key")).to_be_visible()
    assert not any("/admin" in request.url or plain in request.url for request in page.requests)

    await page.get_by_role("button", name="Sign out").click()
    await give_key(page, admin)
    await expect(card(page, "Usage")).to_contain_text("acme")
