"""The playground, in Chromium, against a cluster in this process."""

import json
import re

import pytest
from playwright.async_api import expect

from tests.console.pacing import held_at, separate_chunks
from tests.console.user import chats, figures, say
from tests.support.http import eventually
from tests.support.images import noise, saved
from tests.support.rig import paused
from tests.support.scripted import kimi_says

pytestmark = pytest.mark.ops


async def test_a_conversation_stays_text_and_shows_each_turns_figures(rig, page):
    markup = '<img src="/marker" onerror="document.title=1"><script>x()</script> &amp; [a](/marker)'
    rig.say(kimi_says(f"{markup}\n```html\n<b>code</b>\n```", reasoning="<i>Hmm.</i>"))
    await page.goto(rig.url)
    await page.get_by_label("System prompt").fill("Be brief.")
    await page.get_by_label("Temperature").fill("0")
    with held_at(rig, 30):
        await say(page, "<u>Hello</u>")
        await expect(page.locator(".reasoning p")).to_contain_text("Hmm.")
        await separate_chunks()
    first = await figures(page, 0)
    await expect(page.locator(".said p")).to_have_text(markup)
    await expect(page.locator(".said pre")).to_have_text("<b>code</b>")
    await expect(page.locator(".reasoning p")).to_have_text("<i>Hmm.</i>")
    await expect(page.locator(".user")).to_have_text("<u>Hello</u>")
    assert await page.locator("#turns :is(img, script, a, b, i, u)").count() == 0
    assert not any("marker" in request.url for request in page.requests)
    assert "Be brief." in rig.prompts[0] and rig.submits[0].sampling.temperature == 0
    assert first["Cached"] == f"0 of {len(rig.submits[0].tokens)}"
    assert (first["Decode"], first["Prefill"] in ("prefill-0", "local")) == ("decode-0", True)
    assert re.fullmatch(r"[\d.]+ m?s", first["First token"]) and first["Speed"].endswith(" tok/s")

    rig.say(kimi_says("Again."))
    await page.get_by_label("Reason before answering").uncheck()
    await say(page, "More")
    second = await figures(page, 1)
    cached, prompt = map(int, second["Cached"].split(" of "))
    cost = ((prompt - cached) * 1000 + cached * 100 + int(second["Output"]) * 5000) / 1e6
    # A warm-up may have brought it under ten cents, where it has one more digit.
    rounding = 0.0005 if cost < 0.1 else 0.005
    assert cached >= 16 and abs(float(second["Cost"].removeprefix("$")) - cost) <= rounding + 1e-9
    await expect(page.locator(".said").last).to_have_text("Again.")
    assert markup in rig.prompts[1]

    await page.get_by_role("button", name="New chat").click()
    await say(page, "Fresh")
    await figures(page, 0)  # the server can see a request before the browser reports it
    assert len(rig.prompts) == 3
    sessions = [request.headers["x-session-affinity"] for request in chats(page)]
    assert sessions[0] == sessions[1] != sessions[2] and "Hello" not in rig.prompts[2]


async def test_tools_a_schema_and_an_image(rig, page):
    await page.goto(rig.url)
    await page.get_by_role("button", name="Call a tool").click()
    await page.get_by_label("Allow several calls").check()
    calls = [("get_weather", {"city": city}) for city in ("<b>Lisbon", "Porto")]
    rig.say(kimi_says("", *calls, reasoning="Ask."))
    await page.get_by_role("button", name="Send").click()
    await expect(page.locator(".call pre")).to_have_text([json.dumps(c[1]) for c in calls])
    await page.get_by_label("Result of get_weather (call 1)").fill("23 C")
    await expect(page.get_by_label("Message", exact=True)).to_be_disabled()
    rig.say(kimi_says("Warm.", reasoning="Done."))
    await page.get_by_label("Result of get_weather (call 2)").fill("19 C")
    await page.keyboard.press("Enter")
    await figures(page, 1)
    await expect(page.locator(".said").last).to_have_text("Warm.")
    assert re.search(r"get_weather:0\s+23 C.*get_weather:1\s+19 C", rig.prompts[1], re.S)

    await page.get_by_role("button", name="New chat").click()
    await page.get_by_role("button", name="Follow a schema").click()
    await page.get_by_label("JSON schema").fill('{"enum": [{"shape": "noise"}]}')
    files = page.locator("input[type=file]")
    await files.set_input_files({"name": "a.txt", "mimeType": "text/plain", "buffer": b"a"})
    await expect(page.locator("#composer .error")).to_contain_text("a.txt is not a PNG")
    picture = saved(noise(56, 56))
    await files.set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": picture})
    await expect(page.get_by_label("Remove a.png")).to_be_visible()
    rig.say(kimi_says("Not JSON.", reasoning="Look."))
    await say(page, "What is this?")
    await figures(page, 0)
    assert json.loads(await page.locator(".said pre").inner_text()) == {"shape": "noise"}
    assert "<|media_pad|>" in rig.prompts[2]
    assert await page.locator(".user img").evaluate("image => image.naturalWidth") == 56


async def test_a_message_that_fails_comes_back_and_a_stopped_reply_stays(rig, page):
    await page.set_viewport_size({"width": 380, "height": 700})
    await page.goto(rig.url)
    message, error = page.get_by_label("Message", exact=True), page.locator("#composer .error")
    await page.get_by_role("button", name="Settings").click()
    await page.get_by_text("JSON schema").click()
    for schema, complaint in [("{", "not valid JSON"), ('{"$ref": "#/nowhere"}', "nowhere")]:
        await page.get_by_label("JSON schema").fill(schema)
        await say(page, "Hello")
        await expect(error).to_contain_text(complaint)
        await expect(message).to_have_value("Hello")
        await expect(page.locator(".turn")).to_have_count(0)
    await page.get_by_role("button", name="Settings").click()
    await page.get_by_label("JSON schema").fill("")

    rig.say(kimi_says("x" * 6000, reasoning="Long."))
    await say(page, "Go on")
    await expect(page.locator(".said")).to_contain_text("x" * 60)
    await page.keyboard.press("Escape")
    await expect(page.locator(".remark")).to_have_text("Stopped.")
    await eventually(lambda: not rig.service.fleet.generations, seconds=5)
    assert await page.locator("#scroller").evaluate("n => n.scrollWidth <= n.clientWidth")

    with paused(rig.decode):
        await say(page, "Never mind")
        await page.get_by_role("button", name="Stop").click()
        await expect(message).to_have_value("Never mind")
    await say(page, "Once more")
    await expect(page.locator(".said").nth(1)).to_contain_text("xxx")
    assert "x" * 60 in rig.prompts[-1] and "Never mind" not in rig.prompts[-1]
    await rig.stop("decode-0")
    await expect(page.locator(".remark").nth(1)).to_contain_text("worker")
