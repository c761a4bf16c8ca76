"""Writes shapes as Lark rules for XML-style tagged arguments, in which strings are unquoted."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from router.chat.schemas.emit.json_rules import JsonRules
from router.chat.schemas.emit.members import Punctuation
from router.chat.schemas.lark import ANY_TEXT, Definitions, either, literal, repeated
from router.chat.schemas.simplify.shapes import Member, Object, Shape
from router.chat.schemas.terminals.regex_parser import inverse, ranges_of
from router.chat.schemas.terminals.string_encoder import Escapes, StringEncoder
from router.chat.schemas.terminals.strings import ANY_STRING, StringSet

Piece = tuple[str | int, ...]

PYTHON_LITERALS = {"None": "null", "True": "true", "False": "false"}


@dataclass(frozen=True)
class TaggedArguments:
    """An argument is before_key KEY (before_text raw-string | before_json JSON) after_value.

    Each piece is a tuple of texts and special token ids.
    """

    before_key: Piece
    before_text: Piece
    before_json: Piece
    after_value: Piece  # with any line break that follows each argument
    python_literals: bool = False  # also allow True, False and None, as the template prints them


@dataclass(frozen=True)
class _Marker:
    """A piece, split into the text before its first special token and Lark for the rest."""

    text: str
    rest: str

    @classmethod
    def of(cls, piece: Piece) -> "_Marker":
        count = next((at for at, part in enumerate(piece) if isinstance(part, int)), len(piece))
        return cls("".join(map(str, piece[:count])), _to_lark(piece[count:]))


class TaggedRules:
    """Each key, and each scalar value, forms one lexeme with the marker text that ends it."""

    def __init__(
        self, definitions: Definitions, relax: Callable[..., None], style: TaggedArguments
    ) -> None:
        self._definitions, self._relax, self._style = definitions, relax, style
        self._raw = StringEncoder(definitions, Escapes.NONE)
        self._end = _Marker.of(style.after_value)
        self._end_text = "" if self._end.rest else self._end.text.rstrip() or self._end.text
        # A JSON string has no raw newline, so a marker that has one needs no ban.
        banned = self._end_text * ("\n" not in self._end_text)
        self._json = JsonRules(definitions, relax, banned=banned)
        self._before_text, self._before_json = map(
            _Marker.of, (style.before_text, style.before_json)
        )
        self._is_marked = style.before_text != style.before_json

    def arguments(self, root: Shape) -> str:
        rules = []
        for obj in root.objects:
            free = [
                self._argument(partial(self._other_key, strings, obj), value, root, None)
                for keys, value in obj.others
                for strings in keys or [ANY_STRING]
                if value.is_possible
            ]
            rules.append(self._json.members(obj, Punctuation(), partial(self._member, root), free))
        self._json.finish()
        return either(rules)

    def _member(self, root: Shape, member: Member) -> str:
        def key(marker: _Marker) -> str:
            return literal(member.key + marker.text)

        return self._argument(key, member.value, root, member.key)

    def _argument(
        self, key: Callable[[_Marker], str], shape: Shape, root: Shape, name: str | None
    ) -> str:
        texts, others = self._texts(shape), []
        if self._is_marked or not (shape.is_anything or ANY_STRING in shape.strings):
            others = self._unquoted(shape) + self._compounds(shape, root, name)
        ways = [(self._before_text, texts), (self._before_json, others)]
        if not self._is_marked:
            ways = [(self._before_text, texts + others)]
        choices = [
            f"{key(marker)} {marker.rest} {either(values)}" for marker, values in ways if values
        ]
        return f"{_to_lark(self._style.before_key)} {either(choices)} {self._end.rest}"

    def _other_key(self, strings: StringSet, obj: Object, marker: _Marker) -> str:
        ends = [each.text for each in (self._before_text, self._before_json) if not each.rest]
        parts = [strings.to_lark(self._raw)]
        parts += [f"~({ANY_TEXT} {literal(end)} {ANY_TEXT})" for end in dict.fromkeys(ends)]
        if obj.members:
            parts.append("~" + either(literal(member.key) for member in obj.members))
        key = self._definitions.terminal(f"({' & '.join(parts)}) {literal(marker.text)}")
        if strings != ANY_STRING or not marker.text:
            return key
        starts = self._before_text.text[:1] + self._before_json.text[:1]
        hint = self._mask_hint(f"{self._raw.characters(inverse(ranges_of(starts)))}*")
        return either([key, hint])

    def _texts(self, shape: Shape) -> list[str]:
        is_free = shape.is_anything or ANY_STRING in shape.strings
        choices = []
        for strings in [ANY_STRING] if is_free else shape.strings:
            choices.append(self._ended(strings.to_lark(self._raw)))
            if strings.has_only_lengths and self._end_text:
                choices += self._mask_hints(strings)
        texts = [literal(each) for each in shape.scalars.values() if isinstance(each, str)]
        return choices + [self._ended(either(texts))] * (not is_free) if texts else choices

    def _ended(self, body: str) -> str:
        if not (end := self._end_text):
            return self._definitions.terminal(f"{body} {literal(self._end.text)}")
        without_end = f"{body} & {self._raw.without(end)}"
        return self._definitions.terminal(f"({without_end}) {literal(self._end.text)}")

    def _mask_hint(self, repeat: str) -> str:
        """A dead-end alternative whose only purpose is to make token masks fast.

        llguidance allows a whole slice of the vocabulary at once only if some lexeme is a bare
        repeat that covers it. Otherwise it tries every token. So this bare repeat stands beside a
        more complex lexeme, and must never match more than that lexeme does.
        """
        return f"{self._definitions.terminal(repeat)} {self._raw.characters(())}"

    def _mask_hints(self, strings: StringSet) -> list[str]:
        if "<" not in self._end_text:
            return []
        ways = [self._raw.characters(inverse(ranges_of("<")))]
        if strings.most is None:  # the hint may also match any tag but the closing one
            tag = self._end_text.partition("<")[2].partition("<")[0]
            for at, letter in enumerate(tag):
                other = self._raw.characters(inverse(ranges_of(f"<{letter}")))
                ways.append(f'"<"+ {literal(tag[:at])} {other}')
        return [self._mask_hint(repeated(either(ways), 0, strings.most))]

    def _unquoted(self, shape: Shape) -> list[str]:
        ways = self._json.unquoted(shape)
        if self._style.python_literals:
            ways += [literal(py) for py, same in PYTHON_LITERALS.items() if literal(same) in ways]
        ended = f"({' | '.join(ways)}) {literal(self._end.text)}"
        return [self._definitions.terminal(ended)] if ways else []

    def _compounds(self, shape: Shape, root: Shape, key: str | None) -> list[str]:
        """Arrays and objects. They are relaxed if the lexer could take one for a raw string."""
        if not (shape.is_anything or shape.arrays or shape.objects or _has_step(shape)):
            return []
        if self._is_marked or not any(map(_may_look_like_json, _overlapping(root, shape, key))):
            return [f"{rule} {literal(self._end.text)}" for rule in self._json.compounds(shape)]
        self._relax(*(schema.path_of(word) for schema in shape.schemas for word in schema.keywords))
        starts = "[" * bool(shape.arrays) + "{" * bool(shape.objects)
        starts += "-0123456789" * _has_step(shape)
        return [self._ended(f"{self._raw.characters(ranges_of(starts))} {ANY_TEXT}")]


def _has_step(shape: Shape) -> bool:
    return any(each.step for each in shape.numbers)


def _overlapping(root: Shape, shape: Shape, key: str | None) -> Iterable[Shape]:
    """The shapes that the same argument may have, across all cases of the root object."""
    yield shape
    for obj in root.objects if len(root.objects) > 1 else ():
        named = [member.value for member in obj.members if key is None or member.key == key]
        yield from named
        if key is None or not named:
            yield from (value for _, value in obj.others)


def _may_look_like_json(shape: Shape) -> bool:
    starts = tuple("[{-0123456789")
    texts = (each for each in shape.scalars.values() if isinstance(each, str))
    return (
        shape.is_anything or bool(shape.strings) or any(each.startswith(starts) for each in texts)
    )


def _to_lark(piece: Piece) -> str:
    parts: list[str] = []
    for is_token, group in groupby(piece, lambda part: isinstance(part, int)):
        run = list(map(str, group))
        parts += [f"<[{token}]>" for token in run] if is_token else [literal("".join(run))]
    return " ".join(parts)
