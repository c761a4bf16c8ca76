"""OpenAI's built-in tools that the client runs.

Their definitions are part of OpenAI's models, so Baton declares each as an ordinary function.
Its calls have an item type of their own, which holds the arguments as an object.
"""

from dataclasses import dataclass, field

from router.api.http.types import Json

_TEXT = {"type": "string"}
_TIMEOUT = {"type": "integer", "minimum": 1, "description": "The time limit, in milliseconds."}


@dataclass(frozen=True)
class BuiltIn:
    key: str  # the key under which a call's item holds the arguments
    description: str
    parameters: Json
    implied: Json = field(default_factory=dict)  # arguments that the model need not write
    extra: Json = field(default_factory=dict)  # other keys of a call's item

    def item_fields(self, arguments: Json) -> Json:
        return self.extra | {self.key: self.implied | arguments}

    def as_written(self, arguments: Json) -> Json:
        """Removes what `item_fields` or the client added, so that the call stays cached."""
        return {k: v for k, v in arguments.items() if v not in (None, self.implied.get(k))}


def _object(required: Json, optional: Json) -> Json:
    return {
        "type": "object",
        "properties": required | optional,
        "required": list(required),
        "additionalProperties": False,
    }


def _texts(description: str) -> Json:
    return {"type": "array", "items": _TEXT, "minItems": 1, "description": description}


BUILT_INS = {
    "tool_search": BuiltIn(
        "arguments",
        "Searches for more tools. Those that it finds can be called from then on.",
        _object({"query": _TEXT}, {}),
        extra={"execution": "client"},
    ),
    "shell": BuiltIn(
        "action",
        "Runs shell commands, and returns the output and the exit code of each.",
        _object(
            {"commands": _texts("Command lines, which are run in order.")},
            {"max_output_length": {"type": "integer", "minimum": 1}, "timeout_ms": _TIMEOUT},
        ),
    ),
    "local_shell": BuiltIn(
        "action",
        "Runs a program on the user's machine, and returns its output.",
        _object(
            {"command": _texts('The program and its arguments, as in ["bash", "-lc", "ls"].')},
            {
                "env": {"type": "object", "additionalProperties": _TEXT},
                "timeout_ms": _TIMEOUT,
                "user": _TEXT,
                "working_directory": _TEXT,
            },
        ),
        implied={"type": "exec", "env": {}},
    ),
    "apply_patch": BuiltIn(
        "operation",
        "Creates, updates or deletes one file. To create it, `diff` has every line with `+` before "
        "it. To update it, `diff` has hunks without line numbers: each starts with the line `@@`, "
        "and its other lines start with a space (context), `-` (removed) or `+` (added). To delete "
        "it, `diff` is empty.",
        _object(
            {
                "type": {"type": "string", "enum": ["create_file", "update_file", "delete_file"]},
                "path": _TEXT,
                "diff": _TEXT,
            },
            {},
        ),
    ),
}


def with_skills(description: str, skills: list[Json]) -> str:
    """Appends to a shell's description the skills that its environment lists."""
    lines = [f"- {s.get('name')} ({s.get('path')}): {s.get('description')}" for s in skills]
    heading = "These skills are installed. To use one, first read SKILL.md in its folder."
    return "\n".join([description, heading, *lines]) if lines else description
