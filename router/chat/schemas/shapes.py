"""What a grammar holds of a schema: for each value, a plain choice between kinds of values."""

from dataclasses import dataclass, field

from router.chat.schemas.numbers import Numbers
from router.chat.schemas.schema import Schema
from router.chat.schemas.strings import Strings
from router.chat.schemas.values import Values


@dataclass(eq=False)
class Shape:
    """It takes every value that meets all of `schemas`, and as few others as it can."""

    schemas: tuple[Schema, ...] = ()
    is_anything: bool = False
    scalars: Values = field(default_factory=dict)
    strings: list[Strings] = field(default_factory=list)
    numbers: list[Numbers] = field(default_factory=list)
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
    unique_at: list[str] = field(default_factory=list)  # the places of `uniqueItems`


@dataclass
class Member:
    key: str
    value: Shape
    is_required: bool


@dataclass
class Object:
    """`others` has the keys that are not members' and their values. None is for every such key."""

    members: list[Member] = field(default_factory=list)
    others: list[tuple[list[Strings] | None, Shape]] = field(default_factory=list)
    least: int = 0
    most: int | None = None
    places: dict[str, list[str]] = field(default_factory=dict)  # by keyword


def prune(shapes: list[Shape]) -> None:
    """Finds what is possible, and drops the rest, in which a model could find no way to go on."""
    unsure = shapes[::-1]  # inner values first, so that one pass usually settles all
    while True:
        for shape in unsure:
            shape.is_possible = _has_a_value(shape)
        left = [shape for shape in unsure if not shape.is_possible]
        if len(left) == len(unsure):
            break
        unsure = left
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


def _has_an_object(own: Object) -> bool:
    required = [member for member in own.members if member.is_required]
    if not all(member.value.is_possible for member in required):
        return False
    if own.most is not None and own.most < max(own.least, len(required)):
        return False
    is_open = any(value.is_possible for _, value in own.others)
    return is_open or own.least <= sum(member.value.is_possible for member in own.members)
