"""The OpenAPI document: complete, true to the replies, and a source of requests for fuzzing."""

import asyncio

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator
from msgspec.structs import replace
from schemathesis import GenerationMode
from schemathesis.checks import not_a_server_error
from schemathesis.specs.openapi.checks import (
    content_type_conformance,
    response_schema_conformance,
    status_code_conformance,
)

from router.api.app import ACCOUNT, OPERATIONS, build_app
from router.api.console import console_routes
from router.api.openapi.document import openapi_document
from tests.support.databases import make_key
from tests.support.rig import Rig, group
from tests.support.scripted import ScriptedRig, kimi_says

CHECKS = [
    not_a_server_error,
    status_code_conformance,
    content_type_conformance,
    response_schema_conformance,
]
HELLO = [{"role": "user", "content": "Hi"}]
NEEDED = {
    "create_chat_completion": {"messages": HELLO},
    "create_completion": {"prompt": "Hi"},
    "create_response": {"input": "Hi"},
    "create_message": {"messages": HELLO},
    "count_message_tokens": {"messages": HELLO},
    "run_model": {"messages": HELLO},
    "tokenize": {"messages": HELLO},
}
CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


async def test_the_served_document_has_every_route_and_no_other(scripted):
    document = (await scripted.http.get("/openapi.json")).json()
    pages = {route.path for route in console_routes()}
    served = {
        (route.path_format, method.lower())
        for route in build_app(scripted.service).routes
        if route.path not in pages
        for method in route.methods - {"HEAD"}
    }
    assert {(path, m) for path, item in document["paths"].items() for m in item} == served


def test_the_document_is_valid_and_has_the_bodies_own_limits():
    document = openapi_document(OPERATIONS)
    schemathesis.openapi.from_dict(document).validate()
    schemas = document["components"]["schemas"]
    for schema in schemas.values():
        Draft202012Validator.check_schema(schema)
    names = [each["operationId"] for item in document["paths"].values() for each in item.values()]
    assert len(set(names)) == len(names)
    chat = Draft202012Validator(document | {"$ref": "#/components/schemas/ChatBody"})
    assert chat.is_valid({"messages": HELLO, "temperature": 2, "seed": None, "unknown": 1})
    assert not chat.is_valid({"messages": HELLO, "temperature": 2.1})


async def test_replies_with_reasoning_text_and_calls_have_their_documented_shapes(scripted):
    scripted.say(kimi_says("On it.", ("f", {}), reasoning="Hm."))
    document = openapi_document(OPERATIONS)
    function = {"type": "function", "name": "f"}
    for path, body in [
        ("/v1/chat/completions", {"messages": HELLO, "tools": [function], "logprobs": True}),
        ("/v1/messages", {"messages": HELLO, "tools": [{"name": "f"}]}),
        ("/v1/responses", {"input": "Hi", "tools": [function]}),
        (ACCOUNT + "/run/{model}", {"prompt": "Hi", "tools": [function]}),
    ]:
        reply = await scripted.http.post(path.format(account="me", model="kimi"), json=body)
        assert all(part in reply.text for part in ("Hm.", "On it.", '"name":"f"'))
        shape = document["paths"][path]["post"]["responses"]["200"]["content"]["application/json"]
        Draft202012Validator(document | shape["schema"]).validate(reply.json())


def within_reach(case, needed, stream, random):
    """Hardly any random body passes every check, so a sound one takes a few of its fields."""
    if "model" in case.path_parameters:
        case.path_parameters["model"] = "kimi"
    for name in ("decode", "prefill", "reasoning-context"):  # no random value is valid in these
        case.headers.pop(f"x-baton-{name}", None)
    if isinstance(case.body, dict):
        taken = {k: v for k, v in case.body.items() if k in CAPS or random.random() < 0.5}
        case.body = needed | taken | {"model": "kimi", "stream": stream}
    return case


def bounded(case):
    if isinstance(case.body, dict) and not case.path.startswith("/admin/"):
        for name, most in (dict.fromkeys(CAPS, 4) | {"n": 2}).items():
            if isinstance(case.body.get(name), int | float):
                case.body[name] = min(case.body[name], most)
        if case.body.get("max_tokens") is None:
            case.body["max_tokens"] = 4
    return case


def fuzz(operation, url, mode, examples, headers=None):
    """Returns how many requests it sent."""
    sent, needed = [], NEEDED.get(operation.definition.raw["operationId"], {})

    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(operation.as_strategy(generation_mode=mode), st.randoms(use_true_random=True))
    def run(case, random):
        send(bounded(case))
        for stream in (True, False) if needed else ():
            send(within_reach(case, needed, stream, random))

    def send(case):
        reply = case.call(base_url=url, headers=headers)
        case.validate_response(reply, checks=CHECKS)
        assert reply.status_code != 401
        sent.append(case)

    run()
    return len(sent)


@pytest.mark.slow
async def test_generated_requests_get_no_server_error(agent_kimi):
    assert not agent_kimi.image_hosts  # so no generated URL is fetched
    async with ScriptedRig(replace(agent_kimi, max_context=1024)) as rig:
        schema = schemathesis.openapi.from_dict((await rig.http.get("/openapi.json")).json())
        # The copies of the /v1 routes under an account have the same handlers.
        # A key would close the cluster, so the routes that make one have a test of their own.
        keyless = schema.exclude(operation_id_regex="^account_").exclude(path_regex="^/admin/keys")
        for result in keyless.get_all_operations():
            operation, before = result.ok(), len(rig.submits)
            url, parts = f"http://127.0.0.1:{rig.port}", operation.definition.raw
            sent = await asyncio.to_thread(fuzz, operation, url, GenerationMode.POSITIVE, 20)
            if "text/event-stream" in parts["responses"]["200"]["content"]:
                assert len(rig.submits) - before >= sent / 3, f"{operation.label} seldom generated"
            if "requestBody" in parts:
                await asyncio.to_thread(fuzz, operation, url, GenerationMode.NEGATIVE, 5)


@pytest.mark.slow
async def test_generated_changes_to_keys_and_accounts_get_no_server_error(tiny, location):
    headers = {"x-api-key": make_key(location, "ops", is_admin=True)}
    async with Rig(group(tiny, "decode"), database=location) as rig:
        schema = schemathesis.openapi.from_dict((await rig.http.get("/openapi.json")).json())
        url = f"http://127.0.0.1:{rig.port}"
        for own in schema.include(path_regex="^/admin/(keys|accounts|audit)").get_all_operations():
            operation = own.ok()
            await asyncio.to_thread(fuzz, operation, url, GenerationMode.POSITIVE, 20, headers)
            if operation.body:
                await asyncio.to_thread(fuzz, operation, url, GenerationMode.NEGATIVE, 10, headers)
        assert len((await rig.http.get("/admin/keys", headers=headers)).json()["keys"]) > 1
