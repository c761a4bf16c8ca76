"""The cost of constrained decoding: `python -m bench.constrained [MODEL]`.

It starts the default cluster, and alternates runs of 16 requests: unconstrained, with a JSON schema
as the response format, and with the same schema as a tool's arguments (keys in any order).
"""

import asyncio
import sys
from itertools import product
from typing import Any

from rich.console import Console

from bench.common.figures import Figures, as_table, measure, speedups, summarize
from bench.common.launched import launched
from bench.common.load import Target, run_load, succeeded
from bench.common.workload import Workload

_WORKLOAD = Workload(streams=16, requests=16, prompt_tokens=16, output_tokens=256)
_ROUNDS = 15  # the effect is smaller than the drift of a shared machine between two runs
_PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "viewer"]},
        "email": {"type": "string", "pattern": "^[a-z]{1,12}@[a-z]{1,12}\\.org$"},
        "tags": {"type": "array", "items": {"type": "string", "maxLength": 16}, "maxItems": 3},
    },
    "required": ["name", "age", "role", "email", "tags"],
    "additionalProperties": False,
}
# Too long to end within the run, so that both sides generate as many tokens.
_SCHEMA = {"type": "array", "items": _PERSON, "minItems": 50}
_PARAMETERS = {"type": "object", "properties": {"people": _SCHEMA}, "additionalProperties": False}
_TOOLS = [{"name": "add", "parameters": _PARAMETERS | {"required": ["people"]}}]
_SIDES: dict[str, dict[str, Any]] = {
    "Format": {"response_format": {"type": "json_schema", "json_schema": _SCHEMA}},
    "Tool call": {"tools": _TOOLS, "tool_choice": "required"},
    "Free": {},
}


def main() -> None:
    runs: dict[str, list[Figures]] = {side: [] for side in _SIDES}
    with launched(sys.argv[1:]) as (_, url):
        for run, (side, fields) in product(range(_ROUNDS), _SIDES.items()):
            target = Target(url, "chat", fields=fields)
            samples = asyncio.run(run_load(target, _WORKLOAD, f"{run}/{side}", 600))
            runs[side].append(measure(succeeded(samples)))
    columns = [(side, summarize(own)) for side, own in runs.items()]
    ratios = [(f"{side} / free", speedups(runs[side], runs["Free"])) for side in list(runs)[:-1]]
    Console().print(as_table(columns + ratios))


if __name__ == "__main__":
    main()
