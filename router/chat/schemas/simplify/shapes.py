"""Shapes: the part of a schema that a grammar can enforce, with no combinators left."""

from dataclasses import dataclass, field

from router.chat.schemas.json_values import Values
from router.chat.schemas.schema import Schema
from router.chat.schemas.terminals.numbers import NumberSet
from router.chat.schemas.terminals.strings import StringSet


@dataclass(eq=False)
class Shape:
    """A union that accepts every value valid under all `schemas`, and as few others as possible."""

    schemas: tuple[Schema, ...] = ()
    is_anything: bool = False
    scalars: Values = field(default_factory=dict)
    strings: list[StringSet] = field(default_factory=list)
    numbers: list[NumberSet] = field(default_factory=list)
    arrays: list["Array"] = field(default_factory=list)
    objects: list["Object"] = field(default_factory=list)
    is_possible: bool = False

    def clear(self) -> None:
        for choices in (self.scalars, self.strings, self.numbers, self.arrays, self.objects):
            choices.clear()


@dataclass
class Array:
    items: Shape
    prefix: list[Shape] = field(default_factory=list)
    least: int = 0
    most: int | None = None
    contains: Shape | None = None
    unique_at: list[str] = field(default_factory=list)  # the paths of its `uniqueItems` keywords


@dataclass
class Member:
    key: str
    value: Shape
    is_required: bool


@dataclass
class Object:
    """`others` has a (keys, value) pair for each class of undeclared keys. None means any key."""

    members: list[Member] = field(default_factory=list)
    others: list[tuple[list[StringSet] | None, Shape]] = field(default_factory=list)
    least: int = 0
    most: int | None = None
    paths: dict[str, list[str]] = field(default_factory=dict)  # by keyword


def prune(shapes: list[Shape]) -> None:
    """Removes the alternatives that no value satisfies, which would be dead ends for the model."""
    unsure = shapes[::-1]  # inner values first, so that one pass usually settles all
    while True:
        for shape in unsure:
            shape.is_possible = _has_a_value(shape)
        left = [shape for shape in unsure if not shape.is_possible]
        if len(left) == len(unsure):
            break
        unsure = left[::-1]  # references can lead either way
    for shape in shapes:
        shape.arrays = list(filter(_has_an_array, shape.arrays))
        shape.objects = list(filter(_has_an_object, shape.objects))
        for array in shape.arrays:
            array.most = _longest(array)


def _has_a_value(shape: Shape) -> bool:
    if shape.is_anything or shape.scalars or shape.strings or shape.numbers:
        return True
    return any(map(_has_an_array, shape.arrays)) or any(map(_has_an_object, shape.objects))


def _longest(array: Array) -> int | None:
    limits = [i for i, shape in enumerate([*array.prefix, array.items]) if not shape.is_possible]
    return min(limits if array.most is None else [*limits, array.most], default=None)


def _has_an_array(array: Array) -> bool:
    if array.contains and not array.contains.is_possible:
        return False
    return (most := _longest(array)) is None or array.least <= most


def _has_an_object(obj: Object) -> bool:
    required = [member for member in obj.members if member.is_required]
    if not all(member.value.is_possible for member in required):
        return False
    if obj.most is not None and obj.most < max(obj.least, len(required)):
        return False
    is_open = any(value.is_possible for _, value in obj.others)
    return is_open or obj.least <= sum(member.value.is_possible for member in obj.members)
