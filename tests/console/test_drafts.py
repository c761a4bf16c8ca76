"""In Chromium, the user's input is checked, and is never lost or sent by accident."""

import json

import pytest
from playwright.async_api import expect

from tests.console.pacing import held_at
from tests.console.user import attach, button, chats, figures, message, say, setting, type_json
from tests.support.http import eventually
from tests.support.images import noise, saved
from tests.support.rig import paused
from tests.support.scripted import kimi_says

pytestmark = pytest.mark.ops

TEXT = {"type": "string"}
SLIPS = [
    ("schema", {"propertes": {"a": {"tpye": "string"}}}, ["properties", "type"]),
    ("schema", {"name": "n", "schema": {"requierd": ["a"]}}, ["required"]),
    ("schema", {"name": "n", "shema": {}}, ["schema"]),
    ("schema", {"anyOf": [{"items": {"type": ["int", "Null"]}}]}, ["integer", "null"]),
    ("schema", {"$defs": {"a": {"max_length": 3, "ref": "#"}}}, ["maxLength", "$ref"]),
    ("schema", {"properties": {"name": TEXT}, "required": ["nmae"]}, ["name"]),
    ("tools", [{"name": "f", "parameters": {"items": {"type": "strng"}}}], ["string"]),
    ("tools", [{"name": "f", "paramters": {}}], ["parameters"]),
    ("tools", {"name": "f", "input_schema": {}}, ["parameters"]),
    ("tools", [{"type": "fucntion", "function": {"descripton": ""}}], ["function", "description"]),
    # The user's own names and values are no keywords, however much they look like one.
    ("schema", {"properties": {"tpye": TEXT}, "default": {"tpye": 1}, "enum": [{"tpye": 1}]}, []),
    ("schema", {"type": "string", "nullable": True, "x-tpye": 1}, []),
]


def starter(page, name):
    return page.locator(f"[data-starter={name}]")


async def test_a_misspelt_key_or_type_is_named_with_the_likely_word_before_sending(rig, page):
    await page.goto(rig.url)
    findings = page.locator(".spelling li")
    for name, value, likely in SLIPS:
        await type_json(page, name, json.dumps(value))
        guesses = [text.partition("Did you mean ")[2] for text in await findings.all_inner_texts()]
        assert guesses == [f'"{word}"?' for word in likely], value
        await setting(page, name).fill("")

    await type_json(page, "tools", '[{"name": "f", "paramters": {}}]')
    await say(page, "Hello")
    await expect(page.locator("#composer .error")).to_contain_text('"paramters" is not a field')
    await expect(message(page)).to_have_value("Hello")
    assert not chats(page)
    override = page.locator("details:has([name=tools])").get_by_label("Send it as it is")
    await override.check()
    await setting(page, "tools").fill('[{"name": "f", "parameters": {"titel": ""}}]')
    await expect(override).not_to_be_checked()
    await override.check()
    # A key that resembles no keyword may be meant, so it is only mentioned.
    await type_json(page, "schema", '{"const": 1, "propertyOrdering": []}')
    await expect(findings.last).to_contain_text("It has no effect")
    rig.say(kimi_says("1", reasoning="One."))
    await say(page, "Hello")
    await figures(page, 0)


async def test_a_reload_or_an_example_loses_nothing_that_was_typed(rig, page):
    typed = {
        "system": "Be brief.",
        "temperature": "0.5",
        "tools": '[{"name": "mine"',
        "schema": "{}",
    }

    async def assert_kept():
        for name, text in typed.items():
            await expect(setting(page, name)).to_have_value(text)
        await expect(page.get_by_label("Remove small.png")).to_be_visible()

    await page.goto(rig.url)
    for name in ("tools", "schema"):
        await type_json(page, name, "")
    for name, text in typed.items():
        await setting(page, name).fill(text)
    await setting(page, "reasoning").uncheck()
    await message(page).fill("My draft")
    await attach(page, "small.png", saved(noise(28, 28)))
    await page.reload()
    await assert_kept()
    await expect(setting(page, "tools")).to_be_visible()
    await expect(setting(page, "reasoning")).not_to_be_checked()

    for name, own in [
        ("chat", "draft"),
        ("schema", "draft and schema"),
        ("tools", "draft and tools"),
    ]:
        await starter(page, name).dblclick()
        await expect(page.locator("#replace")).to_contain_text(f"would replace your {own}.")
        await assert_kept()
        await expect(message(page)).to_have_value("My draft")
    await button(page, "Replace").click()
    assert "get_weather" in await setting(page, "tools").input_value()
    await page.reload()
    await expect(message(page)).to_have_value("What is the weather in Lisbon?")
    await button(page, "New chat").click()
    await assert_kept()

    await attach(page, "huge.png", bytes(8 << 20))
    await page.reload()
    await expect(page.locator(".note")).to_have_text("Too large to keep over a reload: huge.png.")
    await assert_kept()


async def test_an_example_forces_only_its_own_call_and_a_call_can_be_declined(rig, page):
    await page.goto(rig.url)
    await starter(page, "tools").click()
    rig.say(kimi_says("", ("get_weather", {"city": "Lisbon"}), reasoning="Ask."))
    await button(page, "Send").click()
    await button(page, "Decline").click()
    rig.say(kimi_says("As you wish.", reasoning="Fine."))
    await say(page, "Never mind")
    await expect(page.locator(".said").last).to_have_text("As you wish.")
    assert "The user declined this call." in rig.prompts[1]

    for name in ("tools", "schema"):
        await starter(page, name).dispatch_event("click")
        await button(page, "New chat").click()
        await expect(message(page)).to_have_value("")
        await say(page, "Hello")
        await figures(page, 0)
    bodies = [request.post_data_json for request in chats(page)]
    assert [body.get("tool_choice") for body in bodies] == ["required", "auto", None, None]
    assert not any("response_format" in body for body in bodies)
    await expect(setting(page, "parallel")).to_be_checked()


async def test_the_second_click_of_a_double_click_does_nothing(rig, page):
    async def click_twice(name):
        """As two single clicks, which is how a touch screen or a slow hand reports them."""
        box = await button(page, name).bounding_box()
        for _ in range(2):
            await page.mouse.click(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)

    await page.goto(rig.url)
    rig.say(kimi_says("Whole.", reasoning="Hm."))
    await message(page).fill("Hello")
    with paused(rig.decode):
        await click_twice("Send")
        await eventually(lambda: rig.service.fleet.generations)
    await expect(page.locator(".said")).to_have_text("Whole.")
    await figures(page, 0)

    rig.say(kimi_says("x" * 600, reasoning="Long."))
    with held_at(rig, 50):
        await say(page, "Go on")
        await expect(page.locator(".said").last).to_contain_text("xxx")
        await message(page).fill("A draft")
        await click_twice("Stop")
    await expect(page.locator(".remark")).to_have_text(["Stopped."])
    await expect(message(page)).to_have_value("A draft")
    assert len(chats(page)) == 2

    for name in ("a.png", "b.png"):
        await attach(page, name, saved(noise(28, 28)))
    await page.get_by_label("Remove a.png").dblclick()
    await expect(page.get_by_label("Remove b.png")).to_be_visible()


async def test_an_image_that_is_dropped_anywhere_is_attached(rig, page, tmp_path):
    await page.goto(rig.url)
    await expect(button(page, "Add image")).to_be_visible()
    browser = await page.context.new_cdp_session(page)
    for number, target in enumerate(["#scroller", "#settings", ".top", "#composer"]):
        (file := tmp_path / f"{number}.png").write_bytes(saved(noise(28, 28)))
        box = await page.locator(target).bounding_box()
        place = {"x": box["x"] + 10, "y": box["y"] + 10}
        data = {"items": [], "files": [str(file)], "dragOperationsMask": 1}
        for kind in ("dragEnter", "dragOver", "drop"):
            await browser.send("Input.dispatchDragEvent", {"type": kind, "data": data} | place)
        await expect(page.locator(".attachments button")).to_have_count(number + 1)
    assert [each.url for each in page.context.pages] == [rig.url]
