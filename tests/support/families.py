"""For each family, a small chat template that writes calls as its real one does, and a reply."""
# ruff: noqa: RUF001, E501

import json
from dataclasses import dataclass

from msgspec.structs import replace
from tokenizers import Tokenizer

from tests.support.models import write_tokenizer

# The keys are in neither schema nor alphabetical order, and one string looks like a number.
ARGUMENTS = {"lines": [1, 2], "path": "5", "all": True, "note": 'é\n"<b>\\\x1b\n'}
JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
NOTE = ARGUMENTS["note"]
PROPERTIES = {
    "all": {"type": "boolean"},
    "note": {"type": "string"},
    "path": {"type": "string"},
    "lines": {"type": "array", "items": {"type": "integer"}},
}
READ = {"type": "object", "properties": PROPERTIES, "required": ["path"]}
TOOLS = [
    {"type": "function", "function": {"name": "read", "parameters": READ}},
    {"type": "function", "function": {"name": "read_all"}},
]

_TEMPLATE = """
{%- if tools %}{{ '<|start|>tools\\n' ~ (tools | tojson) ~ '<|end|>' }}{% endif %}
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- for m in messages %}
  {{- '<|start|>' ~ m.role ~ '\\n' }}
  REASONING
  {%- set calls = (m.tool_calls or []) | map(attribute='function') | list %}
  {%- if calls %}CALLS{% endif %}
  {{- '<|end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|start|>assistant\\n' }}OPENING{% endif %}"""
_REASONING = """
  {%- set parts = m.content.split('</think>') if m.role == 'assistant' else [m.content] %}
  {%- if m.reasoning_content and loop.index0 > last.user %}
    {{- '<think>PAD' ~ m.reasoning_content ~ 'PAD</think>GAP' }}
  {%- endif %}
  {{- parts[-1] }}"""
_TAGGED = """{% for c in calls %}{{ 'BEGIN' }}{% for k, v in c.arguments.items() %}{{ 'KEY' }}{% endfor %}{{ 'END' }}{% endfor %}"""
_SHOWN = "(v if v is string else v | tojson)"


@dataclass(frozen=True)
class Family:
    format: str
    calls: str  # the Jinja that renders past calls
    calls_text: str  # the calls `read(ARGUMENTS)` and `read_all()`, after the content
    tokens: tuple[str, ...]
    opening: str = ""  # Jinja, for the end of the generation prompt. Empty if it does not reason
    pad: str = ""
    gap: str = ""

    @property
    def template(self):
        reasoning = _REASONING.replace("PAD", self.pad).replace("GAP", self.gap)
        return (
            _TEMPLATE.replace("REASONING", reasoning if self.opening else "{{- m.content }}")
            .replace("CALLS", self.calls)
            .replace("OPENING", self.opening)
        )

    def reply(self, prompt, reasoning, rest):
        """The text that the model generates after `prompt`."""
        if not self.opening:
            return rest
        opening = "" if prompt.rstrip().endswith("<think>") else f"<think>{self.pad}"
        return f"{opening}{reasoning}{self.pad}</think>{self.gap}{rest}"

    def write(self, base, folder, *, with_tokens=True):
        """`base` gives the architecture. Without tokens, every marker is plain text."""
        thinking = ["<think>", "</think>"] * bool(self.opening)
        return with_template(base, folder, self.template, [*self.tokens, *thinking] * with_tokens)


def with_template(base, folder, template, tokens=(), **changes):
    write_tokenizer(folder, template)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens(list(tokens))  # not special, as in most models
    tokenizer.save(str(folder / "tokenizer.json"))
    shape = replace(base.architecture, vocab_size=288)
    return replace(base, folder=str(folder), architecture=shape, random_weights=True, **changes)


def _tagged(begin, key, end):
    return _TAGGED.replace("BEGIN", begin).replace("KEY", key).replace("END", end)


def _glm(newline, opening):
    pairs = {"lines": "[1, 2]", "path": "5", "all": "true", "note": NOTE}
    arguments = "".join(
        f"<arg_key>{k}</arg_key>{newline}<arg_value>{v}</arg_value>{newline}"
        for k, v in pairs.items()
    )
    return Family(
        "glm",
        _tagged(
            f"{newline}<tool_call>' ~ c.name ~ '{newline}",
            f"<arg_key>' ~ k ~ '</arg_key>{newline}<arg_value>' ~ {_SHOWN} ~ '</arg_value>{newline}",
            "</tool_call>",
        ),
        f"{newline}<tool_call>read{newline}{arguments}</tool_call>{newline}<tool_call>read_all{newline}</tool_call>",
        ("<tool_call>", "</tool_call>", "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
        opening,
        gap=newline,
    )


def _dsml(block, mark):
    arguments = "".join(
        f'<{mark}parameter name="{key}" string="{is_text}">{value}</{mark}parameter>\n'
        for key, is_text, value in [
            ("lines", "false", "[1, 2]"),
            ("path", "true", "5"),
            ("all", "false", "true"),
            ("note", "true", NOTE),
        ]
    )
    calls = _tagged(
        f"""\n<{mark}invoke name="' ~ c.name ~ '">\n""",
        f"""<{mark}parameter name="' ~ k ~ '" string="' ~ (v is string) | tojson ~ '">' ~ {_SHOWN} ~ '</{mark}parameter>\n""",
        f"</{mark}invoke>",
    )
    return Family(
        "dsml",
        f"{{{{ '\n\n<{mark}{block}>' }}}}{calls}{{{{ '\n</{mark}{block}>' }}}}",
        f'\n\n<{mark}{block}>\n<{mark}invoke name="read">\n{arguments}</{mark}invoke>'
        f'\n<{mark}invoke name="read_all">\n</{mark}invoke>\n</{mark}{block}>',
        ("｜DSML｜",),
        _OFF_BY_DEFAULT,
    )


_OFF_BY_DEFAULT = "{{ '<think>' if thinking else '</think>' }}"
_DEEPSEEK = _BEGIN, _CALL, _SEP, _CALL_END, _END = tuple(
    f"<｜tool▁{name}｜>" for name in ("calls▁begin", "call▁begin", "sep", "call▁end", "calls▁end")
)
_KIMI = _SECTION, _KIMI_CALL, _KIMI_SEP, _KIMI_END, _SECTION_END = tuple(
    f"<|tool_call{name}|>"
    for name in ("s_section_begin", "_begin", "_argument_begin", "_end", "s_section_end")
)

FAMILIES = {
    "qwen3": Family(
        "hermes",
        """{% for c in calls %}{{ '\n<tool_call>\n{"name": "' ~ c.name ~ '", "arguments": ' ~ c.arguments | tojson ~ '}\n</tool_call>' }}{% endfor %}""",
        f'\n<tool_call>\n{{"name": "read", "arguments": {JSON}}}\n</tool_call>'
        '\n<tool_call>\n{"name": "read_all", "arguments": {}}\n</tool_call>',
        ("<tool_call>", "</tool_call>"),
        "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
        pad="\n",
        gap="\n\n",
    ),
    "qwen3.5": Family(
        "qwen_xml",
        "{{ '\n' }}"
        + _tagged(
            "\n<tool_call>\n<function=' ~ c.name ~ '>\n",
            "<parameter=' ~ k ~ '>\n' ~ v ~ '\n</parameter>\n",
            "</function>\n</tool_call>",
        ),
        "\n\n<tool_call>\n<function=read>\n<parameter=lines>\n[1, 2]\n</parameter>\n"
        "<parameter=path>\n5\n</parameter>\n<parameter=all>\nTrue\n</parameter>\n"
        f"<parameter=note>\n{NOTE}\n</parameter>\n</function>\n</tool_call>"
        "\n<tool_call>\n<function=read_all>\n</function>\n</tool_call>",
        ("<tool_call>", "</tool_call>"),
        "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '<think>\n' }}",
        pad="\n",
        gap="\n\n",
    ),
    "glm-4.6": _glm("\n", "{{ '<think></think>' if enable_thinking is false }}"),
    "glm-4.7": _glm("", "{{ '</think>' if enable_thinking is false else '<think>' }}"),
    "deepseek-v3.1": Family(
        "deepseek_v31",
        f"{_BEGIN}{{% for c in calls %}}{_CALL}{{{{ c.name + '{_SEP}' + c.arguments }}}}{_CALL_END}{{% endfor %}}{_END}",
        f"{_BEGIN}{_CALL}read{_SEP}{JSON}{_CALL_END}{_CALL}read_all{_SEP}{{}}{_CALL_END}{_END}",
        _DEEPSEEK,
        _OFF_BY_DEFAULT,
    ),
    "deepseek-v3": Family(
        "deepseek_v3",
        f"{_BEGIN}{{% for c in calls %}}{{{{ '\n' * loop.index0 ~ '{_CALL}function{_SEP}' ~ c.name ~ '\n```json\n' ~ c.arguments ~ '\n```' }}}}{_CALL_END}{{% endfor %}}{_END}",
        f"{_BEGIN}{_CALL}function{_SEP}read\n```json\n{JSON}\n```{_CALL_END}"
        f"\n{_CALL}function{_SEP}read_all\n```json\n{{}}\n```{_CALL_END}{_END}",
        _DEEPSEEK,
    ),
    "deepseek-v3.2": _dsml("function_calls", "｜DSML｜"),
    "deepseek-v4": _dsml("tool_calls", "｜DSML｜"),
    "deepseek-v4.1": _dsml("calls", "｜DSML｜ "),
    "kimi-k2": Family(
        "kimi",
        f"{_SECTION}{{% for c in m.tool_calls %}}{_KIMI_CALL}{{{{ c.id }}}}{_KIMI_SEP}{{{{ c.function.arguments | tojson }}}}{_KIMI_END}{{% endfor %}}{_SECTION_END}",
        f"{_SECTION}{_KIMI_CALL}functions.read:0{_KIMI_SEP}{JSON}{_KIMI_END}"
        f"{_KIMI_CALL}functions.read_all:1{_KIMI_SEP}{{}}{_KIMI_END}{_SECTION_END}",
        _KIMI,
    ),
}
# Llama makes one call at a time, with no content before it.
LLAMA = Family(
    "llama3",
    """{{ raise_exception('one call') if calls[1] }}{{ '{"name": "' ~ calls[0].name ~ '", "parameters": ' ~ calls[0].arguments | tojson ~ '}' }}""",
    f'{{"name": "read", "parameters": {JSON}}}',
    ("<|python_tag|>",),
)


def write_deepseek_v32(base, folder):
    """Its tokenizer, and like the real checkpoint no template."""
    tokens = [
        "｜DSML｜",
        "<think>",
        "</think>",
        "<｜User｜>",
        "<｜Assistant｜>",
        "<｜end▁of▁sentence｜>",
    ]
    spec = with_template(base, folder, None, tokens)
    (folder / "tokenizer_config.json").write_text('{"bos_token": {"content": "<|start|>"}}')
    return replace(spec, architecture=replace(spec.architecture, family="deepseek_v32"))


# Like SmolLM3's, it takes switches from the system message, and prints neither calls nor reasoning.
_SMOLLM3 = r"""
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set is_off = '/no_think' in system or (enable_thinking is false and '/think' not in system) %}
{%- set opening = '<|start|>assistant\n' ~ '<think>\n\n</think>\n' * is_off %}
{{- '<|start|>system\n' ~ system.replace("/no_think", "").replace("/think", "").rstrip() }}
{%- if tools or xml_tools %}
  {{- (tools or xml_tools) ~ '<tool_call>\n{"name": NAME, "arguments": JSON}\n</tool_call>' }}
{%- endif %}
{{- '<|end|>' }}
{%- for m in messages if m.role != 'system' %}
  {{- (opening if m.role == 'assistant' else '<|start|>user\n') ~ m.content ~ '<|end|>' }}
{%- endfor %}
{{- opening if add_generation_prompt }}"""


def write_smollm3_chat(base, folder):
    return with_template(
        base, folder, _SMOLLM3, ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    )
