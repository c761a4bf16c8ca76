"""A page of a list, whose clients ask for the next one by an id."""

from typing import Any, Generic, Self, TypeVar

from msgspec import Struct

_Entry = TypeVar("_Entry")


class IdPage(Struct, Generic[_Entry]):
    data: list[_Entry]
    first_id: str | None
    last_id: str | None
    has_more: bool

    @classmethod
    def of(cls, data: list[Any], *, has_more: bool) -> Self:
        return cls(data, data[0].id if data else None, data[-1].id if data else None, has_more)


class ObjectPage(IdPage[_Entry], tag_field="object", tag="list"):
    """OpenAI's form."""
