"""The cluster file's `chat_template` and `tool_format`, and what start-up says of each format."""

import json

import pytest

from baton.errors import SetupError
from cluster.config import load_config
from tests.support.families import FAMILIES
from tests.support.server import run_baton


def write_file(folder, *models):
    (folder / "cluster.yaml").write_text(json.dumps({"models": models}))
    return folder / "cluster.yaml"


def test_start_up_names_each_models_format_and_where_it_came_from(tiny_folder, tmp_path):
    (tmp_path / "glm.jinja").write_text(FAMILIES["glm-4.6"].template, "utf-8-sig", newline="\r\n")
    settings = {
        "own": {},
        "filed": {"chat_template": "glm.jinja"},
        "named": {"tool_format": "qwen_xml"},
        "odd": {"chat_template": "{{ tools }}{{ messages }}"},
    }
    groups = [{"role": "decode", "kv_memory": "16MiB"}]
    common = {"source": str(tiny_folder), "groups": groups}
    models = (common | {"name": name} | own for name, own in settings.items())
    done = run_baton("check", write_file(tmp_path, *models))
    said = " ".join((done.stdout + done.stderr).split())
    for line in (
        "own calls tools in the generic format, since its chat template has none.",
        "filed calls tools in the glm format.",
        "named calls tools in the qwen_xml format, as `tool_format` says.",
        "odd cannot call tools, since its chat template has tool calls in a format that Baton",
    ):
        assert line in said


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"chat_template": "absent.jinja"}, "absent.jinja, which cannot be read"),
        ({"chat_template": "tokenizer_config.json"}, "not a chat template in Jinja"),
        ({"tool_format": "qwen-xml"}, "Did you mean `qwen_xml`"),
    ],
)
def test_a_wrong_template_or_format_is_refused_with_its_line(tmp_path, settings, complaint):
    (tmp_path / "tokenizer_config.json").write_text('{"chat_template": "{{ messages }}"}')
    with pytest.raises(SetupError, match=f"line 1: .*{complaint}"):
        load_config(write_file(tmp_path, {"source": "a"} | settings))
