"""Converts a tagged argument's text to JSON, where only the schema tells `5` from `"5"`."""

import json
from collections.abc import Mapping
from typing import Any

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.emit.tagged_rules import PYTHON_LITERALS
from router.chat.schemas.json_values import read_json
from router.chat.schemas.simplify.shapes import Object, Shape
from router.chat.schemas.terminals.strings import StringSet
from router.chat.schemas.validation import Validator

_STEPS = 20_000

_Case = tuple[Object, dict[str, Shape]]


class TaggedValueParser:
    """A text that is valid both as a string and as another type is read as the other type."""

    def __init__(self, root: Shape, python_literals: bool) -> None:
        self._cases = [
            (obj, {each.key: each.value for each in obj.members}) for obj in root.objects
        ]
        self._literals = PYTHON_LITERALS if python_literals else {}

    def is_text(self, key: str) -> bool:
        """Whether the argument can only be a string."""
        return not any(map(_has_other_values, self._shapes(key, self._cases, Budget(_STEPS))))

    def parse(self, key: str, text: str, earlier: Mapping[str, str]) -> str:
        """Returns JSON. In a union of objects, `earlier` arguments can decide the type."""
        as_string, as_json = json.dumps(text, ensure_ascii=False), self._literals.get(text, text)
        if self.is_text(key):
            return as_string
        try:
            value = read_json(as_json)
        except ValueError:
            return as_string
        validator = Validator(budget := Budget(_STEPS))
        if not any(map(_has_strings, self._shapes(key, self._cases, budget))):
            return as_json
        if isinstance(value, str) or text != text.strip():
            return as_string
        try:
            cases = self._cases_matching(earlier, validator, budget) or self._cases
            shapes = self._shapes(key, cases, budget)
            is_other = _fits(shapes, value, validator) or not _fits(shapes, text, validator)
        except TooCostly:
            is_other = True
        return as_json if is_other else as_string

    def _cases_matching(
        self, earlier: Mapping[str, str], validator: Validator, budget: Budget
    ) -> list[_Case]:
        cases = self._cases
        for key, text in earlier.items() if len(cases) > 1 else ():
            budget.spend(len(cases))
            try:
                value = read_json(text)
            except ValueError:
                continue
            cases = [
                case for case in cases if _fits(self._shapes(key, [case], budget), value, validator)
            ]
        return cases

    def _shapes(self, key: str, cases: list[_Case], budget: Budget) -> list[Shape]:
        """The shapes of the key's value. Unconstrained shapes count only if there are no others."""
        shapes: list[Shape] = []
        for obj, members in cases:
            others = (value for keys, value in obj.others if _may_be_among(key, keys, budget))
            shapes += [members[key]] if key in members else others
        return [each for each in shapes if each.is_possible and not each.is_anything] or shapes


def _may_be_among(key: str, keys: list[StringSet] | None, budget: Budget) -> bool:
    try:
        return keys is None or any(each.includes(key, budget) for each in keys)
    except TooCostly:
        return True


def _fits(shapes: list[Shape], value: Any, validator: Validator) -> bool:
    return any(all(validator.accepts(each, value) for each in shape.schemas) for shape in shapes)


def _has_strings(shape: Shape) -> bool:
    listed = any(isinstance(value, str) for value in shape.scalars.values())
    return shape.is_anything or listed or bool(shape.strings)


def _has_other_values(shape: Shape) -> bool:
    listed = not all(isinstance(value, str) for value in shape.scalars.values())
    return shape.is_anything or listed or bool(shape.numbers or shape.arrays or shape.objects)
