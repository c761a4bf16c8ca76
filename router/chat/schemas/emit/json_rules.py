"""Writes shapes as Lark rules for JSON text."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from typing import Any

from router.chat.schemas.emit.members import (
    MAX_COUNT,
    STATE_BITS,
    Entry,
    MemberRules,
    Punctuation,
    count_bits,
)
from router.chat.schemas.json_values import as_decimal
from router.chat.schemas.lark import Definitions, digest, either, literal, repeated
from router.chat.schemas.simplify.shapes import Array, Member, Object, Shape
from router.chat.schemas.terminals.numbers import NumberSet, number_regex
from router.chat.schemas.terminals.string_encoder import Escapes, StringEncoder
from router.chat.schemas.terminals.strings import ANY_STRING, StringSet

# One space, or a newline and indentation. This suits any style, and rules out endless whitespace.
SPACE = r"( |\r?\n[ \t]{0,32})?"
_QUOTE = literal('"')
_MAX_ESCAPABLE = 5000  # characters in one `enum`; each escapable one is a lexer branch


class JsonRules:
    """No string may contain `banned`, which the tool-call parser would take as the value's end."""

    def __init__(
        self,
        definitions: Definitions,
        relax: Callable[..., None],
        is_ordered: bool = False,
        banned: str = "",
    ) -> None:
        self._definitions, self._relax = definitions, relax
        self._is_ordered, self._banned = is_ordered, banned
        self._values = StringEncoder(definitions, Escapes.ALL)
        self._keys = StringEncoder(definitions, Escapes.NEEDED)
        spaced = (r"\{~", r"\[~", "~,~", "~:~", r"~\}", r"~\]")
        marks = [definitions.terminal(f"/{mark.replace('~', SPACE)}/") for mark in spaced]
        self._braces = Punctuation(marks[0], marks[2], marks[4])
        self._brackets, self._colon = Punctuation(marks[1], marks[2], marks[5]), marks[3]
        self._names: dict[Shape, str] = {}
        self._unwritten: list[Shape] = []

    def value(self, shape: Shape) -> str:
        """Returns the rule's name. `finish` defines it, so that deep schemas need no recursion."""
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
        for shape in self._unwritten:  # the list grows during the loop
            choices = [*filter(None, [self._scalar(shape)]), *self.compounds(shape)]
            self._definitions.define(self._names[shape], choices)

    def compounds(self, shape: Shape) -> list[str]:
        """The shape's alternatives that need rules: arrays, objects and `multipleOf` numbers."""
        if shape.is_anything:
            return [f"{self.value(shape)}_compound"]
        return [
            *(each.multiples(self._definitions) for each in shape.numbers if each.step),
            *map(self._array, shape.arrays),
            *map(self._object, shape.objects),
        ]

    def unquoted(self, shape: Shape) -> list[str]:
        """The terminals for the shape's numbers, booleans and null."""
        if shape.is_anything:
            return ['"null"', '"true"', '"false"', NumberSet().terminal(self._definitions)]
        return [
            *(self._constant(each) for each in shape.scalars.values() if not isinstance(each, str)),
            *(each.terminal(self._definitions) for each in shape.numbers if not each.step),
        ]

    def members(
        self, obj: Object, marks: Punctuation, write: Callable[[Member], str], free: list[str]
    ) -> str:
        """A rule for an object, in JSON or tags. `free` has the rules for its undeclared keys."""
        members = [member for member in obj.members if member.value.is_possible]
        entries = [Entry(write(member), member.is_required) for member in members]
        required = sum(entry.is_required for entry in entries)
        least, most = max(obj.least - required, 0), obj.most and obj.most - required
        if most is not None and not free and most >= len(entries) - required:
            most = None
        bits = count_bits(least, most) + (16 if self._is_ordered else len(entries))
        if least and (bits > STATE_BITS or least > MAX_COUNT or (free and obj.least > 1)):
            self._relax(*obj.paths["minProperties"])  # a repeated key would count twice
        if bits > STATE_BITS or least > MAX_COUNT:
            least = 0
        if most and (bits > STATE_BITS or most > MAX_COUNT):
            self._relax(*obj.paths["maxProperties"])
            most = None
        if self._is_ordered:
            return MemberRules(self._definitions, marks, entries, free, least, most).in_order()
        entries.sort(key=lambda entry: not entry.is_required)
        if untracked := entries[STATE_BITS:]:
            self._relax(*obj.paths.get("properties", ()))
            self._relax(*obj.paths.get("required", ()) if required > STATE_BITS else ())
            entries, free = entries[:STATE_BITS], free + [entry.rule for entry in untracked]
            if most == 0:
                self._relax(*obj.paths["maxProperties"])
                most = None
        return MemberRules(self._definitions, marks, entries, free, least, most).in_any_order()

    def _scalar(self, shape: Shape) -> str:
        texts = [each for each in shape.scalars.values() if isinstance(each, str)]
        encoder = self._values if sum(map(len, texts)) <= _MAX_ESCAPABLE else self._keys
        ways = self.unquoted(shape)
        if texts and ANY_STRING not in shape.strings:
            ways.append(self._quoted(either(map(encoder.text, texts))))
        strings = [self._quoted(each.to_lark(self._values)) for each in shape.strings]
        # Each string set is a separate lexeme, so that llguidance can use its token slices.
        choices = strings + [self._definitions.terminal(" | ".join(ways))] * bool(ways)
        return either(choices) if choices else ""

    def _constant(self, value: Any) -> str:
        if isinstance(value, str):
            return self._quoted(self._values.text(value))
        if isinstance(value, int | float | Decimal) and not isinstance(value, bool):
            return number_regex(as_decimal(value))
        return literal({None: "null", True: "true", False: "false"}[value])

    def _quoted(self, body: str, except_for: Iterable[str] = ()) -> str:
        parts = [f"{_QUOTE} {body} {_QUOTE}"]
        if excluded := [f"{_QUOTE} {self._keys.text(key)} {_QUOTE}" for key in except_for]:
            parts.append(f"~({' | '.join(excluded)})")
        if self._banned:
            parts.append(StringEncoder(self._definitions, Escapes.NONE).without(self._banned))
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
        return self._quoted(ANY_STRING.to_lark(self._values))

    def _object(self, obj: Object) -> str:
        def written(member: Member) -> str:
            key = self._quoted(self._keys.text(member.key))
            return f"{key} {self._colon} {self.value(member.value)}"

        free = [
            f"{self._other_key(strings, obj)} {self._colon} {self.value(value)}"
            for keys, value in obj.others
            for strings in keys or [ANY_STRING]
            if value.is_possible
        ]
        return self.members(obj, self._braces, written, free)

    def _other_key(self, strings: StringSet, obj: Object) -> str:
        """An undeclared key, which must not repeat a declared one and replace its value."""
        encoder = self._keys if obj.members else self._values
        return self._quoted(strings.to_lark(encoder), (member.key for member in obj.members))

    def _array(self, array: Array) -> str:
        marks, least, most = self._brackets, array.least, array.most
        if array.unique_at and (most is None or most > 1):
            if rule := self._unique(array):
                return rule
            self._relax(*array.unique_at)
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
        """Enforces `uniqueItems` over a small `enum` by treating the values as optional members."""
        items = array.items
        has_others = items.strings or items.numbers or items.arrays or items.objects
        if has_others or items.is_anything or array.prefix or array.contains:
            return None
        most = array.most if array.most and array.most < len(items.scalars) else None
        bits = len(items.scalars) + count_bits(array.least, most)
        if bits > STATE_BITS or array.least > len(items.scalars):
            return None
        entries = [Entry(self._constant(value)) for value in items.scalars.values()]
        members = MemberRules(self._definitions, self._brackets, entries, [], array.least, most)
        return members.in_any_order()
