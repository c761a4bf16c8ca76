import shutil
from decimal import Decimal

import pytest
from msgspec.structs import replace
from playwright.async_api import async_playwright, expect

from baton.specs import Price
from tests.support.needs import need_program
from tests.support.rig import impatient
from tests.support.scripted import ScriptedRig

# Without these, Chromium contacts Google's servers.
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@pytest.fixture
async def rig(agent_kimi):
    price = Price(input=Decimal(1000), cached_input=Decimal(100), output=Decimal(5000))
    async with ScriptedRig(replace(impatient(agent_kimi), price=price)) as rig:
        rig.url = f"http://127.0.0.1:{rig.port}/"
        yield rig


@pytest.fixture
async def page(rig):
    """Fails the test on a script error, a breach of the policy, or a request to another host."""
    need_program("chromium")
    expect.set_options(timeout=30_000)
    async with async_playwright() as driver:
        browser = await driver.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=_FLAGS,
            ignore_default_args=["--disable-back-forward-cache"],  # users' browsers have it
        )
        page, faults = await browser.new_page(viewport={"width": 1280, "height": 860}), []
        page.requests = []
        page.on("request", lambda request: page.requests.append(request))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        yield page
        await browser.close()
    assert not faults
    assert page.requests
    assert [r.url for r in page.requests if not r.url.startswith((rig.url, "data:"))] == []
