"""`baton schema`: describes the cluster file."""

import json
import sys
from typing import Annotated

from typer import Option

from cluster.config.reference import reference_page
from cluster.config.schema import json_schema


def schema(
    markdown: Annotated[bool, Option("--markdown", help="Print a reference page instead.")] = False,
) -> None:
    """Print the cluster file's JSON Schema, for an editor."""
    sys.stdout.write(reference_page() if markdown else json.dumps(json_schema(), indent=2) + "\n")
