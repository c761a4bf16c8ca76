"""Builds a schema's shapes, and records the keywords that they do not enforce."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import accumulate
from typing import Any

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.json_values import NUMBERS, STRING, Values, kind_of, value_key
from router.chat.schemas.schema import NOTHING, Schema
from router.chat.schemas.simplify.cases import Case, CaseExpander
from router.chat.schemas.simplify.extra_keys import ExtraKeys
from router.chat.schemas.simplify.scalars import ScalarBuilder, gather, paths, size_bounds
from router.chat.schemas.simplify.shapes import Array, Member, Object, Shape, prune
from router.chat.schemas.terminals.numbers import NumberSet
from router.chat.schemas.terminals.strings import ANY_STRING
from router.chat.schemas.validation import Validator

_MAX_KEYS_AT_ONCE = 4000  # over all cases of a value; llguidance's parser tracks each one
_MAX_PREFIX = 100
_MAX_KEYS = 1000  # of one object
_ABOUT_OTHER_KEYS = (
    "properties",
    "patternProperties",
    "additionalProperties",
    "unevaluatedProperties",
    "propertyNames",
)
_LITERALS: Values = {value_key(value): value for value in (None, True, False)}


class ShapeBuilder:
    """Works breadth first. Past `max_size` or the budget, inner values keep only their types.

    `size` and `max_size` estimate the size of the grammar, in units of about one object key.
    """

    def __init__(self, roots: tuple[Schema, ...], max_size: float, steps: int) -> None:
        self.unenforced: dict[str, None] = {}
        self.size = 0.0
        self._max_size, self._budget = max_size, (budget := Budget(steps))
        self._cases = CaseExpander(steps, self._relax)
        self._scalars = ScalarBuilder(budget, self._relax)
        self._validator = Validator(budget)
        self._keys = ExtraKeys(budget, self._scalars, self._relax)
        self._shapes: dict[tuple[Schema, ...], Shape] = {}
        self._queue: list[Shape] = []
        self._anything = self._shape(())
        self.root = self._shape(roots)
        for shape in self._queue:  # the queue grows during the loop
            self._fill(shape)
        prune(self._queue)

    def _relax(self, *paths: str) -> None:
        self.unenforced |= dict.fromkeys(paths)

    def _shape(self, schemas: Iterable[Schema]) -> Shape:
        key = tuple(dict.fromkeys(each for each in map(_referred, schemas) if each.keywords))
        if key not in self._shapes:
            self._shapes[key] = Shape(key, is_anything=not key)
            self._queue.append(self._shapes[key])
        return self._shapes[key]

    def _fill(self, shape: Shape) -> None:
        """If a value is too costly, relaxes its combinators first, and then all but its type."""
        if not shape.schemas:
            return
        before = self.size
        for may_split in (True, False):
            if self.size > self._max_size or self._budget.is_spent:
                break
            with suppress(TooCostly):
                self._add_cases(shape, self._cases.expand(shape.schemas, may_split))
                return
            self.size = before
            shape.clear()
        self._keep_only_kinds(shape)

    def _add_cases(self, shape: Shape, cases: list[Case]) -> None:
        values: Values = {}
        # Keys are counted first, so that cases which cannot fit use none of the budget.
        keys = (len(set().union(*gather(case, "properties"))) for case in cases)
        if len(cases) > 1 and any(total > _MAX_KEYS_AT_ONCE for total in accumulate(keys)):
            raise TooCostly
        for case in cases:
            if case.values is None:
                self._add(shape, case)
            else:
                values |= case.values
        for key, value in values.items():
            if all(self._validator.accepts(schema, value) for schema in shape.schemas):
                self._add_value(shape, key, value)
        if sum(len(obj.members) + 2 for obj in shape.objects) > _MAX_KEYS_AT_ONCE:
            raise TooCostly

    def _keep_only_kinds(self, shape: Shape) -> None:
        kinds = self._cases.outline(shape.schemas).kinds
        shape.scalars = {key: value for key, value in _LITERALS.items() if kind_of(value) in kinds}
        shape.strings = [ANY_STRING] * ("string" in kinds)
        shape.numbers = [NumberSet(kinds & NUMBERS)] * bool(kinds & NUMBERS)
        shape.arrays = [Array(self._anything)] * ("array" in kinds)
        shape.objects = [Object(others=[(None, self._anything)])] * ("object" in kinds)
        for schema in shape.schemas:
            self._relax(*(schema.path_of(key) for key in schema.keywords if key != "type"))

    def _add(self, shape: Shape, case: Case) -> None:
        self._relax(*paths(case, "unenforced"))
        excluded = {key: item for values in gather(case, "notEnum") for key, item in values.items()}
        if case.kinds & {"array", "object"} & set(map(kind_of, excluded.values())):
            self._relax(*paths(case, "notEnum"))
        for key, value in _LITERALS.items():
            if kind_of(value) in case.kinds and key not in excluded:
                shape.scalars[key] = value
        if "string" in case.kinds:
            shape.strings += (strings := self._scalars.strings(case))
            self.size += sum(5 for each in strings if not each.has_only_lengths)
        if case.kinds & NUMBERS:
            shape.numbers += (numbers := self._scalars.numbers(case))
            self.size += sum(2 for each in numbers if each.low or each.high or each.step)
        if "array" in case.kinds:
            shape.arrays.append(self._array(case))
        if "object" in case.kinds:
            shape.objects.append(self._object(case))
        self.size += len(excluded) / 2

    def _add_value(self, shape: Shape, key: Any, value: Any) -> None:
        def only(item: Any) -> Shape:
            self._queue.append(inner := Shape())
            self._add_value(inner, value_key(item), item)
            return inner

        self.size += 0.5 + (len(value) / 40 if isinstance(value, str) else 0)
        if isinstance(value, dict):
            self.size += 3 + len(value)
            shape.objects.append(Object([Member(k, only(v), True) for k, v in value.items()]))
        elif isinstance(value, list):
            self.size += 2 + len(value)
            items = self._shape([NOTHING])
            shape.arrays.append(Array(items, list(map(only, value)), len(value), len(value)))
        else:
            shape.scalars[key] = value
        if self.size > self._max_size:
            raise TooCostly

    def _array(self, case: Case) -> Array:
        least, most = size_bounds(case, "Items")
        length = max(map(len, gather(case, "prefixItems")), default=0)
        tails = [(schema, self._tail(schema)) for schema in case.schemas]

        def at(index: int) -> Iterable[Schema]:
            for schema, tail in tails:
                prefix = schema.get("prefixItems", ())
                yield from [prefix[index]] if index < len(prefix) else tail

        if length > _MAX_PREFIX:
            self._relax(*paths(case, "prefixItems", "items", "unevaluatedItems"))
            array = Array(self._anything, [self._shape(at(i)) for i in range(_MAX_PREFIX)])
        else:
            array = Array(self._shape(at(length)), [self._shape(at(i)) for i in range(length)])
        array.least, array.most = least, most
        array.unique_at = paths(case, "uniqueItems")
        for schema in case.schemas:
            counts = schema.get("minContains", 1), schema.get("maxContains")
            if "contains" not in schema.keywords or counts == (0, None):
                continue
            if counts[0] and not (length or array.contains) and least <= 1 and most is None:
                array.contains = self._shape([*at(0), schema.get("contains")])
                self._relax(*[schema.path_of("minContains")] * (counts[0] > 1))
                self._relax(*[schema.path_of("maxContains")] * (counts[1] is not None))
            else:
                self._relax(schema.path_of("contains"))
        self.size += (2 + len(array.prefix)) * bool(case.schemas)
        return array

    def _tail(self, schema: Schema) -> list[Schema]:
        if "items" in schema.keywords or "unevaluatedItems" not in schema.keywords:
            return schema.subschemas("items")
        if schema.conjuncts() or schema.branches() or "contains" in schema.keywords:
            self._relax(schema.path_of("unevaluatedItems"))
            return []
        return schema.subschemas("unevaluatedItems")

    def _object(self, case: Case) -> Object:
        schemas = [*case.schemas, *self._keys.unevaluated(case)]
        required = dict.fromkeys(key for keys in gather(case, "required") for key in keys)
        names, key_cases = self._names(case)
        declared = sorted(schemas, key=lambda schema: schema.is_derived)
        keys = dict.fromkeys(key for schema in declared for key in schema.get("properties", ()))
        keys |= required | names
        self._budget.spend(len(keys) * len(schemas) / 4)
        obj = Object([], [], *size_bounds(case, "Properties"))
        for keyword in ("properties", "required", "minProperties", "maxProperties"):
            obj.paths[keyword] = paths(case, keyword)
        if len(keys) > min(_MAX_KEYS, self._max_size - self.size):
            # Enforce only the required keys, if even those fit.
            keys = required if len(required) <= min(_MAX_KEYS, self._max_size - self.size) else {}
            self._relax(*paths(case, *_ABOUT_OTHER_KEYS), *obj.paths["required"] * (not keys))
            obj.others = [(None, self._anything)]
        else:
            others = self._keys.others(schemas, key_cases)
            obj.others = [(strings, self._shape(values)) for strings, values in others]
        for key in keys:
            values = [
                each for schema in schemas for each in self._validator.schemas_of(schema, key)
            ]
            if not all(
                self._validator.accepts(each, key) for each in gather(case, "propertyNames")
            ):
                values = [NOTHING]
            obj.members.append(Member(key, self._shape(values), key in required))
        self.size += (3 + len(keys) + 2 * len(obj.others)) * bool(case.schemas)
        return obj

    def _names(self, case: Case) -> tuple[dict[str, None], list[Case]]:
        """Returns the keys that `propertyNames` lists, and the cases for the others it allows."""
        if not (schemas := gather(case, "propertyNames")):
            return {}, [Case()]
        cases = self._cases.expand([Schema("", {"type": STRING}), *schemas])
        self._relax(*(path for each in cases for path in paths(each, "unenforced")))
        listed = (key for each in cases for key in each.values or () if isinstance(key, str))
        return dict.fromkeys(listed), [each for each in cases if each.values is None]


def _referred(schema: Schema) -> Schema:
    """Follows bare `$ref`s, so that all references to one schema share a shape."""
    while len(schema.keywords) == 1 and "$ref" in schema.keywords:
        schema = schema.get("$ref")
    return schema
