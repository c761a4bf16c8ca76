"""In Chromium, no data of one account reaches the next account that uses the tab."""

import time
from contextlib import closing

import pytest
from playwright.async_api import expect

from router.accounts.keys import id_of, revoke_key
from router.store.migrate import open_database
from tests.console.user import (
    attach,
    button,
    card,
    chats,
    everything_held,
    figures,
    give_key,
    message,
    say,
    setting,
    type_json,
)
from tests.support.databases import make_key
from tests.support.http import eventually
from tests.support.images import noise, saved
from tests.support.rig import paused
from tests.support.scripted import kimi_says

pytestmark = pytest.mark.ops


async def revoke(rig, key):
    with closing(open_database(rig.settings.database)) as database, database.writing() as writer:
        revoke_key(writer, id_of(key), time.time())
    await rig.service.authenticator.refresh()


async def keys(rig, *accounts, **options):
    made = [make_key(rig.settings.database, account, **options) for account in accounts]
    await rig.service.authenticator.refresh()
    return made


async def leave_secrets(rig, page):
    rig.say(kimi_says("A secret reply.", reasoning="A secret thought."))
    await say(page, "A secret question.")
    await figures(page, 0)
    await setting(page, "system").fill("A secret prompt.")
    await type_json(page, "tools", '[{"name": "secret_tool"}]')
    await attach(page, "secret.png", saved(noise(28, 28)))
    await message(page).fill("A secret draft.")


async def assert_starts_clean(rig, page, account):
    await expect(button(page, f"Sign out of {account}")).to_be_visible()
    assert "secret" not in await everything_held(page)
    rig.say(kimi_says("Hi.", reasoning="Hm."))
    await say(page, "Hello")
    await figures(page, 0)
    assert "secret" not in rig.prompts[-1] and "<|media_pad|>" not in rig.prompts[-1]
    *earlier, own = [request.headers["x-session-affinity"] for request in chats(page)]
    assert own not in earlier


async def test_a_revoked_keys_work_goes_on_only_with_a_key_of_its_account(rig, page):
    first, rotated, other = await keys(rig, "acme", "acme", "rival")
    await page.goto(rig.url)
    await give_key(page, first)
    await leave_secrets(rig, page)
    await revoke(rig, first)
    await give_key(page, rotated)
    await expect(page.get_by_text("A secret reply.")).to_be_visible()
    await expect(message(page)).to_have_value("A secret draft.")

    with paused(rig.decode):
        await button(page, "Send").click()
        await eventually(lambda: rig.service.fleet.generations)
        await revoke(rig, rotated)
        await expect(page.get_by_label("API key")).to_be_visible()
        await eventually(lambda: not rig.service.fleet.generations)
    assert "secret" not in await page.locator("body").inner_text()
    await give_key(page, other)
    await assert_starts_clean(rig, page, "rival")


async def test_no_other_way_to_change_the_key_carries_anything_over(rig, page):
    await page.goto(rig.url)
    await leave_secrets(rig, page)  # while the cluster is open
    acme, rival = await keys(rig, "acme", "rival")
    await give_key(page, acme)
    await assert_starts_clean(rig, page, "acme")

    await button(page, "New chat").click()
    await leave_secrets(rig, page)
    await page.evaluate("key => sessionStorage.setItem('baton-key', key)", rival)
    await page.reload()
    await assert_starts_clean(rig, page, "rival")

    await button(page, "New chat").click()
    await leave_secrets(rig, page)
    await page.goto(rig.url + "?again")  # which leaves the page alive in the tab's history
    await button(page, "Sign out of rival").click()
    await expect(page.get_by_label("API key")).to_be_visible()
    assert "secret" not in await everything_held(page)
    await give_key(page, acme)
    await expect(button(page, "Sign out of acme")).to_be_visible()
    await page.evaluate("history.back()")
    await page.wait_for_url(rig.url)
    await assert_starts_clean(rig, page, "acme")


async def test_what_an_admin_key_has_read_does_not_stay_for_a_plain_one(rig, page):
    customer, plain = await keys(rig, "secret-customer", "ops")
    [admin] = await keys(rig, "ops", is_admin=True)
    await rig.post([7], headers={"authorization": f"Bearer {customer}"})
    await page.goto(rig.url + "#cluster")
    await give_key(page, admin)
    await expect(card(page, "Usage")).to_contain_text("secret-customer")
    await revoke(rig, admin)
    await give_key(page, plain)
    await expect(page.get_by_text("The cluster view needs an admin key")).to_be_visible()
    assert "secret" not in await everything_held(page)
