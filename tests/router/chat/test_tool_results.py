"""Each format shows which call a result answers, in whatever order the client sends them."""

import re

import pytest

from router.chat.prompt_encoder import PromptEncoder
from router.chat.prompts.normalize import normalized
from router.chat.prompts.template_probe import TemplateFeatures
from router.request import Chat, ImagePart, past_call
from tests.support.chats import ASK, prompt, tool_result
from tests.support.families import (
    FAMILIES,
    LLAMA,
    with_template,
    write_deepseek_v32,
    write_smollm3_chat,
)
from tests.support.harmony import write_harmony
from tests.support.models import TEMPLATE

WRITERS = {name: FAMILIES[name].write for name in ("qwen3", "qwen3.5", "glm-4.7")} | {
    "deepseek-v3.2": write_deepseek_v32,
    "smollm3": write_smollm3_chat,
    "generic": lambda base, folder: with_template(base, folder, TEMPLATE),
}
ONE, TWO = tool_result("1", "ONE"), tool_result("2", "TWO")


def calls(*made):
    own = [past_call(call_id, name, "{}") for call_id, name in made]
    return {"role": "assistant", "content": "", "tool_calls": own}


LS, RM = ("1", "f_ls"), ("2", "f_rm")
BOTH = calls(LS, RM)


def shown(encoder, *messages):
    """The tools' names and the results, in the prompt's order."""
    return " ".join(re.findall(r"f_ls|f_rm|ONE|TWO|no result", prompt(encoder, ASK, *messages)))


@pytest.mark.parametrize("name", WRITERS)
def test_results_without_ids_are_in_the_order_of_their_calls(tiny, tmp_path, name):
    encoder = PromptEncoder(WRITERS[name](tiny, tmp_path))
    for history in [
        (BOTH, TWO, ONE),
        (calls(LS), calls(RM), TWO, ONE),
        (BOTH, ASK, TWO, ONE),
        (BOTH, TWO, tool_result("other", "ONE")),
        (BOTH, tool_result("f_rm", "TWO"), tool_result("f_ls", "ONE")),
        (BOTH, tool_result("y", "ONE"), tool_result("x", "TWO")),
        (calls(LS, ("1", "f_rm")), ONE, tool_result("1", "TWO")),
    ]:
        assert shown(encoder, *history) == "f_ls f_rm ONE TWO"
    assert shown(encoder, BOTH, TWO) == "f_ls f_rm no result TWO"
    assert shown(encoder, BOTH, ONE) == "f_ls f_rm ONE"
    again = calls(RM, LS), ONE, TWO  # the same ids in a later turn
    assert shown(encoder, BOTH, TWO, ONE, *again) == "f_ls f_rm ONE TWO f_rm f_ls TWO ONE"


WITH_IDS = """{% for m in messages %}{{ m.content ~ m.tool_call_id }}
{% for c in m.tool_calls %}{{ c.id ~ c.function }}{% endfor %}{% endfor %}"""


def test_results_with_ids_stay_as_they_were_sent(tiny, tmp_path):
    for template in (FAMILIES["kimi-k2"].template, WITH_IDS):
        encoder = PromptEncoder(with_template(tiny, tmp_path, template))
        assert shown(encoder, BOTH, TWO, ONE) == "f_ls f_rm TWO ONE"
        assert shown(encoder, BOTH, TWO) == "f_ls f_rm TWO"


def test_a_call_in_a_turn_of_its_own_is_followed_only_by_its_result(tiny, tmp_path):
    encoder = PromptEncoder(LLAMA.write(tiny, tmp_path))
    assert shown(encoder, BOTH, TWO) == "f_ls f_rm TWO"
    assert shown(encoder, BOTH, ONE) == "f_ls ONE f_rm"
    assert shown(encoder, calls(LS), calls(RM), ONE, TWO) == "f_ls ONE f_rm TWO"


def test_harmony_names_a_result_after_its_own_call(tmp_path):
    encoder = PromptEncoder(write_harmony(tmp_path))
    assert shown(encoder, calls(LS), calls(RM), ONE, TWO) == "f_ls f_ls ONE f_rm f_rm TWO"
    assert shown(encoder, BOTH, TWO) == "f_ls f_rm f_rm TWO"
    assert shown(encoder, BOTH, TWO, ASK, ONE) == "f_ls f_rm f_rm TWO f_ls ONE"
    assert shown(encoder, calls(LS), ASK, calls(RM), ONE, TWO) == "f_ls f_rm f_rm TWO f_ls ONE"


def test_images_are_in_their_results_order_before_they_are_collected():
    one, two = (tool_result(n, [ImagePart(f"data:,{n}")]) for n in "12")
    chat = normalized(Chat([ASK, BOTH, two, one]), "messages", TemplateFeatures(tool_format=None))
    assert chat.messages[2:] == [one, two]
