import re

import pytest
import yaml
from jsonschema import Draft202012Validator
from msgspec.inspect import type_info

from baton.errors import SetupError
from cluster.commands.schema import schema
from cluster.config import Config, load_config
from cluster.config.convert import to_config
from cluster.config.introspection import find_sections
from cluster.config.schema import json_schema
from tests.support.paths import ROOT

VALUES = [None, True, -1, 0, 1, 0.5, 100, 10**7, "", "a b", "8 GiB", "decode", [], ["a"], {}]
# The other keys that each section needs in order to be valid.
BASE_KEYS = {
    "": {"models": [{"source": "a"}]},
    "models[]": {"source": "a"},
    "models[].draft": {"source": "a"},
    "models[].groups[]": {"role": "decode"},
    "models[].groups[].replicas": {"min": 0, "max": 1024},
    "models[].price": {"input": 10**6, "output": 1},
    "webhooks[]": {"url": "http://hooks.test"},
}


@pytest.fixture(scope="module")
def validator():
    Draft202012Validator.check_schema(json_schema())
    return Draft202012Validator(json_schema())


@pytest.mark.parametrize(
    ("copy", "flags"), [("deploy/cluster.schema.json", ""), ("docs/cluster-file.md", "--markdown")]
)
def test_the_committed_copy_is_fresh(copy, flags, capsys):
    schema(markdown=bool(flags))
    is_fresh = (ROOT / copy).read_text() == capsys.readouterr().out
    assert is_fresh, f"Run `baton schema {flags} > {copy}`."


def test_the_reference_pages_links_lead_somewhere():
    links = re.findall(r"\]\(([^#)]*)#?([^)]*)\)", (ROOT / "docs/cluster-file.md").read_text())
    assert links
    for page, anchor in links:
        titles = re.findall(
            r"(?m)^#+ (.*)", (ROOT / "docs" / (page or "cluster-file.md")).read_text()
        )
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles),
        ]


def test_the_example_files_suit_the_schema_and_the_loader(validator):
    examples = list(ROOT.glob("deploy/*.yaml"))
    assert examples
    for path in examples:
        validator.validate(yaml.safe_load(path.read_text()))
        assert load_config(path).models


def file_with(path, keys):
    section = BASE_KEYS.get(path, {}) | keys
    if not path:
        return section
    outer, _, key = path.rpartition(".")
    return file_with(outer, {key.removesuffix("[]"): [section] if key.endswith("[]") else section})


def is_loaded(file):
    try:
        to_config(file)
    except SetupError:
        return False
    return True


@pytest.mark.slow
def test_the_schema_and_the_loader_agree_on_every_key(validator):
    files = [
        file_with(path, {name: value})
        for path, section in find_sections(type_info(Config))
        for name in [*(field.name for field in section.fields), "unknown", "x-anchors"]
        for value in VALUES
    ]
    verdicts = [is_loaded(file) for file in files]
    disputed = [f for f, ok in zip(files, verdicts, strict=True) if validator.is_valid(f) != ok]
    # The loader reads 0 and 1 too.
    booleans = [("models[]", name) for name in ("deterministic", "random_weights", "warm_up")]
    booleans.append(("listen", "open"))
    assert disputed == [file_with(path, {name: n}) for path, name in booleans for n in (0, 1)]
    assert all(is_loaded(file_with(path, {})) for path, _ in find_sections(type_info(Config)))
