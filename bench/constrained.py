"""What a grammar costs: `python -m bench.constrained [MODEL]`.

It starts the default cluster, and alternates runs of 16 streams with and without a JSON schema.
"""

import asyncio
import sys

from rich.console import Console

from bench.figures import Figures, as_table, measure, speedups, summarize
from bench.launched import launched
from bench.load import Target, run_load, succeeded
from bench.workload import Workload

_WORKLOAD = Workload(streams=16, requests=16, prompt_tokens=16, output_tokens=256)
_PAIRS = 5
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


def main() -> None:
    wanted = {"response_format": {"type": "json_schema", "json_schema": _SCHEMA}}
    with launched(sys.argv[1:]) as (_, url):
        targets = [Target(url, "chat", fields=wanted), Target(url, "chat")]
        runs: list[list[Figures]] = [[], []]
        for pair in range(_PAIRS):
            for side, target in enumerate(targets):
                samples = asyncio.run(run_load(target, _WORKLOAD, f"{pair}/{side}", 600))
                runs[side].append(measure(succeeded(samples)))
    columns = [*zip(("Constrained", "Free"), map(summarize, runs), strict=True)]
    Console().print(as_table([*columns, ("Ratio", speedups(*runs))]))


if __name__ == "__main__":
    main()
