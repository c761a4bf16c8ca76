"""A parsed JSON Schema, as the later stages see it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")


@dataclass(eq=False)
class Schema:
    """Keywords are as in draft 2020-12, with values that are validated and parsed.

    `type` is a set of kinds, `const` and `enum` are `Values`, and `dependentRequired` and
    `dependencies` hold schemas. A derived schema is one that Baton made from the keyword at `path`.
    """

    path: str
    keywords: dict[str, Any] = field(default_factory=dict)
    is_derived: bool = False

    def get(self, keyword: str, default: Any = None) -> Any:
        return self.keywords.get(keyword, default)

    def path_of(self, keyword: str) -> str:
        return self.path if self.is_derived else f"{self.path}.{keyword}"

    def subschemas(self, keyword: str) -> list["Schema"]:
        given = self.keywords.get(keyword)
        inner = given.values() if isinstance(given, dict) else given
        if isinstance(given, dict | list):
            return [each for each in inner or () if isinstance(each, Schema)]
        return [given] if isinstance(given, Schema) else []

    def conjuncts(self) -> list["Schema"]:
        """The subschemas that every valid value must also match: references and `allOf`."""
        referred = [self.keywords[keyword] for keyword in REFERENCES if keyword in self.keywords]
        return [*referred, *self.get("allOf", ())]

    def dependents(self) -> Iterator[tuple[str, str, "Schema"]]:
        """Yields (keyword, key, schema), where an object with that key must match the schema."""
        for keyword in DEPENDENCIES:
            for key, schema in self.get(keyword, {}).items():
                yield keyword, key, schema

    def branches(self) -> list["Schema"]:
        """The subschemas that apply only conditionally."""
        single = [self.keywords[key] for key in ("if", "then", "else") if key in self.keywords]
        dependents = [schema for _, _, schema in self.dependents()]
        return [*self.get("anyOf", ()), *self.get("oneOf", ()), *single, *dependents]


ANYTHING, NOTHING = Schema(""), Schema("", {"type": frozenset()})
