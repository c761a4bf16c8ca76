"""Writes shapes as the rules of JSON text."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from router.chat.schemas.lark import Definitions, digest, either, literal, repeated
from router.chat.schemas.members import (
    MAX_COUNT,
    STATE_BITS,
    Entry,
    Members,
    Punctuation,
    count_bits,
)
from router.chat.schemas.numbers import Numbers, spellings_of
from router.chat.schemas.shapes import Array, Member, Object, Shape
from router.chat.schemas.spellings import Escapes, Spelling
from router.chat.schemas.strings import ANY_STRING, Strings
from router.chat.schemas.values import exact

# One space, or a line break and its indentation: enough for any style, and it cannot run on.
SPACE = r"( |\r?\n[ \t]{0,32})?"
_QUOTE = literal('"')
_MAX_ESCAPABLE = 5000  # characters in one `enum`, each of which is a choice for the lexer


class JsonRules:
    """No string may hold the text `barred`, at which a reader would take the JSON to end."""

    def __init__(
        self,
        definitions: Definitions,
        lose: Callable[..., None],
        is_ordered: bool = False,
        barred: str = "",
    ) -> None:
        self._definitions, self._lose = definitions, lose
        self._is_ordered, self._barred = is_ordered, barred
        self._values = Spelling(definitions, Escapes.ALL)
        self._keys = Spelling(definitions, Escapes.NEEDED)
        spaced = (r"\{~", r"\[~", "~,~", "~:~", r"~\}", r"~\]")
        marks = [definitions.terminal(f"/{mark.replace('~', SPACE)}/") for mark in spaced]
        self._braces = Punctuation(marks[0], marks[2], marks[4])
        self._brackets, self._colon = Punctuation(marks[1], marks[2], marks[5]), marks[3]
        self._names: dict[Shape, str] = {}
        self._unwritten: list[Shape] = []

    def value(self, shape: Shape) -> str:
        """Its name. The rule is defined by `finish`, so that deep schemas need no recursion."""
        if shape not in self._names:
            if shape.is_anything:
                self._names[shape] = self._anything()
            elif shape.arrays or shape.objects or any(each.step for each in shape.numbers):
                self._names[shape] = self._definitions.new_name()
                self._unwritten.append(shape)
            else:
                self._names[shape] = self._scalar(shape)
        return self._names[shape]

    def finish(self) -> None:
        for shape in self._unwritten:  # which grows meanwhile
            choices = [*filter(None, [self._scalar(shape)]), *self.compounds(shape)]
            self._definitions.define(self._names[shape], choices)

    def compounds(self, shape: Shape) -> list[str]:
        """The choices that are no terminals."""
        if shape.is_anything:
            return [f"{self.value(shape)}_compound"]
        return [
            *(each.multiples(self._definitions) for each in shape.numbers if each.step),
            *map(self._array, shape.arrays),
            *map(self._object, shape.objects),
        ]

    def unquoted(self, shape: Shape) -> list[str]:
        """The terminals of its numbers, booleans and null."""
        if shape.is_anything:
            return ['"null"', '"true"', '"false"', Numbers().terminal(self._definitions)]
        return [
            *(self._only(each) for each in shape.scalars.values() if not isinstance(each, str)),
            *(each.terminal(self._definitions) for each in shape.numbers if not each.step),
        ]

    def members(
        self, own: Object, marks: Punctuation, write: Callable[[Member], str], free: list[str]
    ) -> str:
        """A rule for an object in any syntax. `free` has the rules of its other keys."""
        members = [member for member in own.members if member.value.is_possible]
        entries = [Entry(write(member), member.is_required) for member in members]
        required = sum(entry.is_required for entry in entries)
        least, most = max(own.least - required, 0), own.most and own.most - required
        if most is not None and not free and most >= len(entries) - required:
            most = None
        bits = count_bits(least, most) + (16 if self._is_ordered else len(entries))
        if least and (bits > STATE_BITS or least > MAX_COUNT or (free and own.least > 1)):
            self._lose(*own.places["minProperties"])  # a repeated key would count twice
        if bits > STATE_BITS or least > MAX_COUNT:
            least = 0
        if most and (bits > STATE_BITS or most > MAX_COUNT):
            self._lose(*own.places["maxProperties"])
            most = None
        if self._is_ordered:
            return Members(self._definitions, marks, entries, free, least, most).in_order()
        entries.sort(key=lambda entry: not entry.is_required)
        if untracked := entries[STATE_BITS:]:
            self._lose(*own.places.get("properties", ()))
            self._lose(*own.places.get("required", ()) if required > STATE_BITS else ())
            entries, free = entries[:STATE_BITS], free + [entry.rule for entry in untracked]
            if most == 0:
                self._lose(*own.places["maxProperties"])
                most = None
        return Members(self._definitions, marks, entries, free, least, most).in_any_order()

    def _scalar(self, shape: Shape) -> str:
        texts = [each for each in shape.scalars.values() if isinstance(each, str)]
        spelling = self._values if sum(map(len, texts)) <= _MAX_ESCAPABLE else self._keys
        ways = self.unquoted(shape)
        if texts and ANY_STRING not in shape.strings:
            ways.append(self._quoted(either(map(spelling.text, texts))))
        strings = [self._quoted(each.written(self._values)) for each in shape.strings]
        # Each kind of string is a lexeme of its own, or masks could not take it by slices.
        choices = strings + [self._definitions.terminal(" | ".join(ways))] * bool(ways)
        return either(choices) if choices else ""

    def _only(self, value: Any) -> str:
        if isinstance(value, str):
            return self._quoted(self._values.text(value))
        if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            return spellings_of(exact(value))
        return literal({None: "null", True: "true", False: "false"}[value])

    def _quoted(self, body: str, except_for: Iterable[str] = ()) -> str:
        parts = [f"{_QUOTE} {body} {_QUOTE}"]
        if excluded := [f"{_QUOTE} {self._keys.text(key)} {_QUOTE}" for key in except_for]:
            parts.append(f"~({' | '.join(excluded)})")
        if self._barred:
            parts.append(Spelling(self._definitions, Escapes.NONE).without(self._barred))
        return self._definitions.terminal(" & ".join(parts))

    def _anything(self) -> str:
        braces, brackets, string = self._braces, self._brackets, self._any_string()
        name = f"s_any_{digest(braces.comma + string)}"
        scalars = self._definitions.terminal(" | ".join(self.unquoted(Shape(is_anything=True))))
        compounds = [
            f"{marks.opening} ({item} ({marks.comma} {item})*)? {marks.closing}"
            for marks, item in ((braces, f"{string} {self._colon} {name}"), (brackets, name))
        ]
        self._definitions.share(name, f"{string} | {scalars} | {name}_compound")
        self._definitions.share(f"{name}_compound", " | ".join(compounds))
        return name

    def _any_string(self) -> str:
        return self._quoted(ANY_STRING.written(self._values))

    def _object(self, own: Object) -> str:
        def written(member: Member) -> str:
            key = self._quoted(self._keys.text(member.key))
            return f"{key} {self._colon} {self.value(member.value)}"

        free = [
            f"{self._other_key(strings, own)} {self._colon} {self.value(value)}"
            for keys, value in own.others
            for strings in keys or [ANY_STRING]
            if value.is_possible
        ]
        return self.members(own, self._braces, written, free)

    def _other_key(self, strings: Strings, own: Object) -> str:
        """It cannot spell a member's key, whose value it would replace."""
        spelling = self._keys if own.members else self._values
        return self._quoted(strings.written(spelling), (member.key for member in own.members))

    def _array(self, array: Array) -> str:
        marks, least, most = self._brackets, array.least, array.most
        if array.unique_at and (most is None or most > 1):
            if rule := self._unique(array):
                return rule
            self._lose(*array.unique_at)
        if most == 0:
            return f"{marks.opening} {marks.closing}"
        if array.contains:
            return f"{marks.opening} {self._containing(array)} {marks.closing}"
        head = [self.value(shape) for shape in array.prefix[:most] or [array.items]]
        rest = ""
        if most is None or most > len(head):
            more = None if most is None else most - len(head)
            item = f"({marks.comma} {self.value(array.items)})"
            rest = repeated(item, max(least - len(head), 0), more)
        for index in range(len(head) - 1, 0, -1):
            rest = f"{marks.comma} {head[index]} {rest}"
            rest = rest if index < least else f"{self._definitions.rule([rest])}?"
        return f"{marks.opening} ({head[0]} {rest}){'?' * (not least)} {marks.closing}"

    def _containing(self, array: Array) -> str:
        assert array.contains
        item, wanted, comma = (
            self.value(array.items),
            self.value(array.contains),
            self._brackets.comma,
        )
        name = self._definitions.new_name()
        self._definitions.define(name, [f"({item} {comma})* {wanted}", f"{name} {comma} {item}"])
        return name

    def _unique(self, array: Array) -> str | None:
        """The items of a small `enum` are as the members of an object that requires none."""
        items = array.items
        has_others = items.strings or items.numbers or items.arrays or items.objects
        if has_others or items.is_anything or array.prefix or array.contains:
            return None
        most = array.most if array.most and array.most < len(items.scalars) else None
        bits = len(items.scalars) + count_bits(array.least, most)
        if bits > STATE_BITS or array.least > len(items.scalars):
            return None
        entries = [Entry(self._only(value)) for value in items.scalars.values()]
        members = Members(self._definitions, self._brackets, entries, [], array.least, most)
        return members.in_any_order()
