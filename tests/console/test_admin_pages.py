"""Keys, accounts, usage and the audit log, in Chromium."""

import time
from contextlib import closing

import pytest
from playwright.async_api import expect

from router.accounts.keys import create_key, id_of
from router.store.migrate import open_database
from tests.console.user import button, card, everything_held, give_key, message, say
from tests.support.databases import make_key

pytestmark = pytest.mark.ops

_MARKUP = "<img src=x onerror=alert(1)>"


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def link(page, name):
    return page.get_by_role("link", name=name, exact=True)


def rows(page):
    return page.locator("#admin tbody tr")


async def fill(page, **values):
    """Each name is a field's label, with _ for a space."""
    for label, value in values.items():
        await page.get_by_role("dialog").get_by_label(label.replace("_", " ")).fill(value)


async def expect_complaint(field, text):
    await expect(field).to_have_attribute("aria-invalid", "true")
    await expect(field.locator("..")).to_contain_text(text)


@pytest.fixture
async def admin(rig):
    """An admin key, which `rig.http` sends from now on."""
    key = make_key(rig.settings.database, "ops", name="Operator", is_admin=True)
    await rig.service.authenticator.refresh()
    rig.http.headers.update(bearer(key))
    return key


async def new_key(rig, **order):
    return (await rig.http.post("/admin/keys", json=order)).raise_for_status().json()


async def test_the_first_key_closes_the_cluster_and_keeps_its_maker_signed_in(rig, page):
    dialog = page.get_by_role("dialog")
    await page.context.grant_permissions(["clipboard-read"])
    await page.goto(rig.url + "#keys")
    await button(page, "New key").click()
    await expect(dialog).to_contain_text("Its first key closes it")
    await fill(page, Account="ops")
    async with page.expect_response(lambda reply: "authorization" in reply.request.headers):
        await page.keyboard.press("Enter")
    await expect(card(page, "Keys")).to_be_hidden()  # another account's key reloads the page
    await page.keyboard.press("Escape")
    await button(page, "Copy").click()
    first = await page.evaluate("navigator.clipboard.readText()")
    assert (await rig.http.get("/account")).status_code == 401
    assert (await rig.http.get("/account", headers=bearer(first))).json()["is_admin"]
    await button(page, "Done").click()
    await expect(button(page, "Sign out of ops")).to_be_visible()

    await button(page, "New key").click()
    await fill(
        page, Account="two words", Name=_MARKUP, Budget_in="0,500", Expires="2020-01-01T00:00"
    )
    for label, complaint, correction in [
        ("Account", "letters, digits", "acme"),
        ("Budget in", "an amount", "$1,250.50"),
        ("Expires", "in the past", "2100-02-03T04:05"),  # only the router checks this
    ]:
        await button(page, "Make the key").click()
        await expect_complaint(dialog.get_by_label(label), complaint)
        await expect(dialog.get_by_label(label)).to_be_focused()
        await dialog.get_by_label(label).fill(correction)
    await button(page, "Make the key").dblclick()
    second = await dialog.get_by_label("Key for acme").input_value()
    await button(page, "Done").click()
    await expect(rows(page)).to_have_count(2)
    for text in (_MARKUP, "ordinary", "until 2100-02-03 04:05 UTC", "$0.00 of $1,250.50 a month"):
        await expect(rows(page).first).to_contain_text(text)
    assert id_of(second) and second not in await everything_held(page)

    await button(page, f"Revoke {id_of(first)}").click()
    await expect(dialog).to_contain_text("you will be signed out. No admin key will be left")
    await button(page, "Revoke the key").click()
    await expect(page.locator("#sign-in .error")).to_contain_text("revoked")


async def test_an_edit_outlives_a_refresh_an_outage_and_the_admins_key(rig, admin, page):
    dialog, key = page.get_by_role("dialog"), await new_key(rig, name="CI", tokens_per_minute=5)
    spare, path = await new_key(rig, account="ops", admin=True), f"/admin/keys/{key['id']}"
    await page.clock.install()
    await page.goto(rig.url + "#keys")
    await give_key(page, admin)
    await button(page, "Change CI").click()
    await fill(page, Requests="1,200", Tokens="")

    await rig.http.patch(path, json={"name": "Renamed"})
    await page.clock.fast_forward(600_000)
    await expect(page.locator("#admin")).to_contain_text("Renamed")

    await page.route("**", lambda route: route.abort())
    await button(page, "Save").click()
    await expect(dialog.get_by_role("alert")).to_contain_text("The cluster does not answer.")
    await page.unroute("**")

    await rig.http.patch(f"/admin/keys/{id_of(admin)}", json={"expires_at": time.time() + 1})
    await expect(page.locator("#sign-in .error")).to_contain_text("expired on")
    await give_key(page, spare["key"])
    await button(page, "Save").click()
    await expect(dialog).to_be_hidden()
    saved = (await rig.http.get(path, headers=bearer(spare["key"]))).json()
    assert saved == saved | {
        "name": "Renamed",
        "requests_per_minute": 1200,
        "tokens_per_minute": None,
    }


async def test_spend_shows_in_accounts_usage_and_the_playground(rig, admin, page):
    ci, batch = [await new_key(rig, account="acme", name=name) for name in ("CI", "Nightly")]
    for key, tokens in ((ci, 100), (ci, 200), (batch, 900)):
        await rig.post([tokens % 97] * tokens, max_tokens=1, headers=bearer(key["key"]))
    await page.goto(rig.url + "#accounts")
    await give_key(page, admin)
    await button(page, "Change acme").click()
    await fill(page, Budget_in="1", Requests="30")
    await page.keyboard.press("Enter")
    # 1,200 tokens in at $1,000 a million, and 3 out at $5,000
    await expect(rows(page).first).to_contain_text("$1.22 of $1.00 a monthspent30")
    await expect(button(page, "Change acme")).to_be_focused()

    await link(page, "Usage").click()
    await expect(rows(page).locator("td")).to_have_text(["acme", "3", "1,200", "0%", "3", "$1.22"])
    await page.get_by_label("By", exact=True).select_option("key")
    await expect(rows(page)).to_contain_text(["Nightly", "CI"])
    await expect(rows(page).last).to_contain_text("$0.31")
    async with page.expect_download() as download:
        await button(page, "Download CSV").click()
    wanted = await rig.http.get("/admin/usage?group_by=key&format=csv")
    assert (await (await download.value).path()).read_bytes() == wanted.content
    await page.get_by_label("Through").fill("2020-01-31")
    await expect_complaint(page.get_by_label("Through"), "before the first day")
    await page.get_by_label("From").fill("2020-01-01")
    await expect(card(page, "Usage")).to_contain_text("No usage matches.")

    await link(page, "Audit").click()
    for text in ("(Operator)", "Budget: none → $1 a month", "Requests per minute: none → 30"):
        await expect(rows(page).first).to_contain_text(text)

    await button(page, "Sign out of ops").click()
    page.requests.clear()
    await give_key(page, ci["key"])
    await say(page, "Hello")
    await expect(page.locator("#composer .error")).to_contain_text("of its budget of $1 a month")
    await expect(message(page)).to_have_value("Hello")
    await expect(page.get_by_role("link")).to_have_text(["Playground", "Cluster"])
    assert not any(request.url.startswith(rig.url + "admin") for request in page.requests)


async def test_a_read_only_key_pages_through_everything_and_has_no_controls(rig, admin, page):
    with closing(open_database(rig.settings.database)) as database, database.writing() as writer:
        many = [create_key(writer, "acme", 1e9 + n, f"job {n}") for n in range(300)]
    for number in range(55):
        await rig.http.patch("/admin/accounts/acme", json={"requests_per_minute": number + 1})
    watcher = await new_key(rig, account="ops", read_only=True)
    await page.set_viewport_size({"width": 360, "height": 700})
    await page.goto(rig.url)
    await give_key(page, watcher["key"])
    await expect(card(page, "Workers")).to_be_visible()
    await link(page, "Playground").click()
    await expect(page.get_by_text("A read-only key cannot use the playground")).to_be_visible()
    await expect(message(page)).to_be_hidden()

    await link(page, "Keys").click()
    await button(page, "Next").click()
    await expect(card(page, "Keys")).to_contain_text("100 of 302")
    await expect(rows(page)).to_have_count(50)
    await expect(card(page, "Keys").get_by_role("button")).to_have_text(["Previous", "Next"])
    for text, name in (("ACME job 234 ordinary", "job 234"), (many[7], "job 7")):
        await page.get_by_label("Filter").fill(text)
        await expect(rows(page).filter(has_text=name)).to_have_count(1)
        await expect(button(page, "Next")).to_be_hidden()
    assert await rows(page).first.evaluate("row => row.getBoundingClientRect().right") <= 360

    await link(page, "Accounts").click()
    await expect(rows(page)).to_contain_text(["acme", "ops"])
    await expect(card(page, "Accounts").get_by_role("button")).to_have_count(0)

    await link(page, "Audit").click()
    await expect(rows(page).last).to_contain_text("6 → 7")
    await button(page, "Next").click()
    await expect(rows(page)).to_have_count(6)
    await expect(rows(page).first).to_contain_text("5 → 6")
    await page.get_by_label("Account", exact=True).fill("ops")
    await page.keyboard.press("Enter")
    await expect(rows(page)).to_have_count(1)
    await expect(rows(page)).to_contain_text("Read-only: yes")
