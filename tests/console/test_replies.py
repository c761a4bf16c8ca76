"""How a reply is shown while it streams, and when it goes wrong, in Chromium."""

import json

import pytest
from playwright.async_api import expect

from tests.console.pacing import held_at, separate_chunks
from tests.console.user import button, figures, message, say, setting, type_json
from tests.support.rig import paused
from tests.support.scripted import kimi_says

pytestmark = pytest.mark.ops

_BELOW = "n => n.scrollHeight - n.scrollTop - n.clientHeight"


async def test_reasoning_streams_apart_from_the_answer_and_can_be_folded_or_turned_off(rig, page):
    thoughts, answer = page.locator(".reasoning p"), page.locator(".said")
    await page.goto(rig.url)
    rig.say(kimi_says("Unreached.", reasoning="Step one.\n" + "hmm " * 100))
    with held_at(rig, 50) as allow:
        await say(page, "Think")
        await expect(thoughts).to_contain_text("Step one.\nhmm hmm")
        await page.get_by_text("Reasoning", exact=True).click()
        allow(100)
        await expect(thoughts).to_contain_text("hmm " * 20)
        await expect(thoughts).to_be_hidden()  # new tokens do not unfold it
        await button(page, "Stop").click()
        await expect(page.locator(".remark")).to_have_text("Stopped.")
    await expect(answer).to_have_text("")

    await button(page, "New chat").click()
    rig.say(kimi_says("Four.", reasoning="Two and two."))
    await say(page, "Sum")
    await figures(page, 0)
    await expect(thoughts).to_be_visible()
    assert [await each.inner_text() for each in (thoughts, answer)] == ["Two and two.", "Four."]

    await setting(page, "reasoning").uncheck()
    rig.say(kimi_says("Five."))
    await say(page, "And one")
    await expect(answer.last).to_have_text("Five.")
    await expect(page.locator(".reasoning").last).to_be_hidden()


async def test_the_view_follows_a_reply_across_a_visit_to_the_cluster_view(rig, page):
    scroller = page.locator("#scroller")

    async def grow():
        """Grows the reply by about 30 lines, which is more than the view holds."""
        lines = (await page.locator(".said").text_content()).count("x")
        allow(80)
        await expect(page.locator(".said")).to_contain_text("x\n" * (lines + 30))

    async def visit_cluster():
        await page.get_by_role("link", name="Cluster").click()
        await expect(scroller).to_be_hidden()
        await grow()
        await page.get_by_role("link", name="Playground").click()
        await expect(scroller).to_be_visible()
        await grow()

    await page.set_viewport_size({"width": 900, "height": 500})
    await page.goto(rig.url)
    rig.say(kimi_says("x\n" * 1000, reasoning="Long."))
    with held_at(rig, 10) as allow:
        await say(page, "Go on")
        await grow()
        await visit_cluster()
        assert await scroller.evaluate(_BELOW) < 2

        await scroller.evaluate("n => { n.scrollTop = 100 }")
        await grow()
        await visit_cluster()
        assert await scroller.evaluate("n => n.scrollTop") == 100
        await scroller.evaluate("n => { n.scrollTop = n.scrollHeight }")
        await grow()
        assert await scroller.evaluate(_BELOW) < 2
        await button(page, "Stop").click()


async def test_a_stopped_reply_shows_what_it_has_used(rig, page):
    await page.goto(rig.url)
    rig.say(kimi_says("x" * 600, reasoning="Long."))
    with held_at(rig, 30) as allow:
        await say(page, "Go on")
        await expect(page.locator(".said")).to_contain_text("x")
        await separate_chunks()
        allow(70)
        await expect(page.locator(".said")).to_contain_text("x" * 60)
        await button(page, "Stop").click()
    shown, prompt = await figures(page, 0), len(rig.submits[0].tokens)
    output = int(shown["Output"].replace(",", ""))
    assert len(await page.locator(".said").inner_text()) <= output <= 100
    assert shown["Cached"] == f"0 of {prompt}" and shown["Speed"].endswith(" tok/s")
    assert float(shown["Cost"][1:]) == pytest.approx(prompt / 1000 + output / 200, abs=0.006)

    await button(page, "New chat").click()
    with paused(rig.decode):
        async with page.expect_response("**/chat/completions"):
            await say(page, "Never mind")
        await button(page, "Stop").click()
    await expect(page.locator(".note")).to_contain_text("still counts as usage")


async def test_rules_that_were_not_enforced_are_named_and_an_invalid_call_is_not_run(rig, page):
    await page.goto(rig.url)
    properties = {"<b>, é": {"type": "array", "uniqueItems": True}}
    parameters = {"type": "object", "properties": properties}
    tool = {"name": "tag", "parameters": parameters, "strict": True}
    await type_json(page, "tools", json.dumps([tool]))
    await type_json(page, "schema", json.dumps({"type": "string", "format": "regex"}))
    rig.say(kimi_says("", ("tag", {"<b>, é": [1, 1]}), reasoning="Hm."))
    await say(page, "Tag it")
    await expect(page.locator(".unenforced li")).to_have_text(
        ["In the tool tag: parameters.properties.<b>, é.uniqueItems", "In the JSON schema: format"]
    )
    await expect(page.locator(".remark")).to_contain_text("breaks the schema")
    await expect(message(page)).to_be_enabled()
    await expect(page.locator(".results")).to_have_count(0)
