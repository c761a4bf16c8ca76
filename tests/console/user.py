"""Helpers that act on the console and read it as a user would."""

from playwright.async_api import expect

_ALL_THAT_IS_HELD = """() => JSON.stringify([
  document.body.textContent,
  [...document.querySelectorAll("textarea, input")].map((field) => field.value),
  [...document.querySelectorAll("[title]")].map((node) => node.title),
  { ...sessionStorage },
  { ...localStorage },
])"""


def message(page):
    return page.get_by_label("Message", exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def card(page, name):
    return page.get_by_role("region", name=name, exact=True)


def setting(page, name):
    return page.locator(f"#settings [name={name}]")


async def type_json(page, name, text):
    """Fills the `tools` or `schema` field, whose section may be closed."""
    if not await setting(page, name).is_visible():
        await page.locator(f"details:has([name={name}]) summary").click()
    await setting(page, name).fill(text)


async def give_key(page, key):
    await expect(page.get_by_label("API key")).to_be_focused()
    await page.get_by_label("API key").fill(key)
    await page.keyboard.press("Enter")


async def attach(page, name, content):
    file = {"name": name, "mimeType": "image/png", "buffer": content}
    await page.locator("input[type=file]").set_input_files(file)
    await expect(page.get_by_label(f"Remove {name}")).to_be_visible()


async def say(page, text):
    await message(page).fill(text)
    await page.keyboard.press("Enter")


async def figures(page, turn):
    found = page.locator(".figures").nth(turn)
    await expect(found).to_be_visible()
    names, values = [await found.locator(tag).all_inner_texts() for tag in ("dt", "dd")]
    return dict(zip(names, values, strict=True))


async def everything_held(page):
    return await page.evaluate(_ALL_THAT_IS_HELD)


def chats(page):
    return [request for request in page.requests if request.method == "POST"]
