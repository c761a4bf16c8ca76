"""Writes shapes as the rules of arguments between tags, where a string is raw."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from router.chat.schemas.json_rules import JsonRules
from router.chat.schemas.lark import ANY_TEXT, Definitions, either, literal, repeated
from router.chat.schemas.members import Punctuation
from router.chat.schemas.regexes import inverse, ranges_of
from router.chat.schemas.shapes import Member, Object, Shape
from router.chat.schemas.spellings import Escapes, Spelling
from router.chat.schemas.strings import ANY_STRING, Strings

Piece = tuple[str | int, ...]

PYTHON_LITERALS = {"None": "null", "True": "true", "False": "false"}


@dataclass(frozen=True)
class TaggedArguments:
    """An argument is before_key KEY (before_text raw-string | before_json JSON) after_value.

    Each piece is a tuple of texts and control token ids.
    """

    before_key: Piece
    before_text: Piece
    before_json: Piece
    after_value: Piece  # with any line break that follows each argument
    python_literals: bool = False  # the template shows True, False and None; both spellings pass


@dataclass(frozen=True)
class _Marker:
    """A piece, as its text up to its first token and a Lark expression for what follows."""

    text: str
    rest: str

    @classmethod
    def of(cls, piece: Piece) -> "_Marker":
        count = next((at for at, part in enumerate(piece) if isinstance(part, int)), len(piece))
        return cls("".join(map(str, piece[:count])), _written(piece[count:]))


class TaggedRules:
    """A key, or a value that is no array or object, is one lexeme with the text that ends it."""

    def __init__(
        self, definitions: Definitions, lose: Callable[..., None], style: TaggedArguments
    ) -> None:
        self._definitions, self._lose, self._style = definitions, lose, style
        self._raw = Spelling(definitions, Escapes.NONE)
        self._end = _Marker.of(style.after_value)
        self._end_text = "" if self._end.rest else self._end.text.rstrip() or self._end.text
        # JSON strings cannot hold a line break, so they cannot hold a marker that has one.
        barred = self._end_text * ("\n" not in self._end_text)
        self._json = JsonRules(definitions, lose, barred=barred)
        self._before_text, self._before_json = map(
            _Marker.of, (style.before_text, style.before_json)
        )
        self._is_marked = style.before_text != style.before_json

    def arguments(self, root: Shape) -> str:
        rules = []
        for own in root.objects:
            free = [
                self._argument(partial(self._other_key, strings, own), value, root, None)
                for keys, value in own.others
                for strings in keys or [ANY_STRING]
                if value.is_possible
            ]
            rules.append(self._json.members(own, Punctuation(), partial(self._member, root), free))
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
        return f"{_written(self._style.before_key)} {either(choices)} {self._end.rest}"

    def _other_key(self, strings: Strings, own: Object, marker: _Marker) -> str:
        ends = [each.text for each in (self._before_text, self._before_json) if not each.rest]
        parts = [strings.written(self._raw)]
        parts += [f"~({ANY_TEXT} {literal(end)} {ANY_TEXT})" for end in dict.fromkeys(ends)]
        if own.members:
            parts.append("~" + either(literal(member.key) for member in own.members))
        key = self._definitions.terminal(f"({' & '.join(parts)}) {literal(marker.text)}")
        if strings != ANY_STRING or not marker.text:
            return key
        starts = self._before_text.text[:1] + self._before_json.text[:1]
        return either([key, self._guide(f"{self._raw.characters(inverse(ranges_of(starts)))}*")])

    def _texts(self, shape: Shape) -> list[str]:
        is_free = shape.is_anything or ANY_STRING in shape.strings
        choices = []
        for strings in [ANY_STRING] if is_free else shape.strings:
            choices.append(self._ended(strings.written(self._raw)))
            if strings.has_only_lengths and self._end_text:
                choices += self._guides(strings)
        texts = [literal(each) for each in shape.scalars.values() if isinstance(each, str)]
        return choices + [self._ended(either(texts))] * (not is_free) if texts else choices

    def _ended(self, body: str) -> str:
        if not (end := self._end_text):
            return self._definitions.terminal(f"{body} {literal(self._end.text)}")
        without_end = f"{body} & {self._raw.without(end)}"
        return self._definitions.terminal(f"({without_end}) {literal(self._end.text)}")

    def _guide(self, repeat: str) -> str:
        """A choice that leads nowhere, and makes masks quick.

        A mask takes a slice of the vocabulary whole only if some lexeme is a bare repeat that
        allows it, and otherwise tries every token. So this one shadows a lexeme that is not.
        It must never match more than that one does.
        """
        return f"{self._definitions.terminal(repeat)} {self._raw.characters(())}"

    def _guides(self, strings: Strings) -> list[str]:
        if "<" not in self._end_text:
            return []
        ways = [self._raw.characters(inverse(ranges_of("<")))]
        if strings.most is None:  # it may pass any tag but the closing one
            tag = self._end_text.partition("<")[2].partition("<")[0]
            for at, letter in enumerate(tag):
                other = self._raw.characters(inverse(ranges_of(f"<{letter}")))
                ways.append(f'"<"+ {literal(tag[:at])} {other}')
        return [self._guide(repeated(either(ways), 0, strings.most))]

    def _unquoted(self, shape: Shape) -> list[str]:
        ways = self._json.unquoted(shape)
        if self._style.python_literals:
            ways += [literal(own) for own, same in PYTHON_LITERALS.items() if literal(same) in ways]
        ended = f"({' | '.join(ways)}) {literal(self._end.text)}"
        return [self._definitions.terminal(ended)] if ways else []

    def _compounds(self, shape: Shape, root: Shape, key: str | None) -> list[str]:
        """The lexer would follow a raw string past the `[` of an array that begins in its way."""
        if not (shape.is_anything or shape.arrays or shape.objects or _has_step(shape)):
            return []
        if self._is_marked or not any(map(_may_look_like_json, _rivals(root, shape, key))):
            return [f"{rule} {literal(self._end.text)}" for rule in self._json.compounds(shape)]
        self._lose(*(own.place_of(word) for own in shape.schemas for word in own.keywords))
        starts = "[" * bool(shape.arrays) + "{" * bool(shape.objects)
        starts += "-0123456789" * _has_step(shape)
        return [self._ended(f"{self._raw.characters(ranges_of(starts))} {ANY_TEXT}")]


def _has_step(shape: Shape) -> bool:
    return any(each.step for each in shape.numbers)


def _rivals(root: Shape, shape: Shape, key: str | None) -> Iterable[Shape]:
    """The shapes that a value may have at the same time, by the other cases of the arguments."""
    yield shape
    for own in root.objects if len(root.objects) > 1 else ():
        named = [member.value for member in own.members if key is None or member.key == key]
        yield from named
        if key is None or not named:
            yield from (value for _, value in own.others)


def _may_look_like_json(shape: Shape) -> bool:
    starts = tuple("[{-0123456789")
    texts = (each for each in shape.scalars.values() if isinstance(each, str))
    return (
        shape.is_anything or bool(shape.strings) or any(each.startswith(starts) for each in texts)
    )


def _written(piece: Piece) -> str:
    parts: list[str] = []
    for is_token, group in groupby(piece, lambda part: isinstance(part, int)):
        run = list(map(str, group))
        parts += [f"<[{token}]>" for token in run] if is_token else [literal("".join(run))]
    return " ".join(parts)
