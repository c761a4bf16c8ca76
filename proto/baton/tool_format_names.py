"""The values of the cluster file's `tool_format`. The router holds the formats themselves."""

from typing import Literal

ToolFormatName = Literal[
    "kimi",
    "hermes",
    "granite",
    "llama3",
    "qwen_xml",
    "glm",
    "deepseek_v3",
    "deepseek_v31",
    "dsml",
    "harmony",
    "generic",
]
