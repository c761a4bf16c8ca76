"""Compiles one JSON schema to rules, as completely as the room in a grammar allows."""

from dataclasses import dataclass
from typing import Any

from router.chat.schemas.json_rules import JsonRules
from router.chat.schemas.lark import Definitions
from router.chat.schemas.reading import Reading, TooLarge
from router.chat.schemas.schema import ANYTHING, Schema
from router.chat.schemas.shapes import Shape
from router.chat.schemas.shaping import Shaping
from router.chat.schemas.tagged import TaggedArguments, TaggedRules
from router.chat.schemas.values import OBJECT
from router.errors import invalid

# llguidance numbers a grammar's symbols in 16 bits, and compares each lexeme with all the others.
ROOM = 16_000

_STEPS_PER_PART = 60


@dataclass(frozen=True)
class JsonArguments:
    """The arguments are one JSON object."""


# None is for a format, which keeps the declared order.
Style = JsonArguments | TaggedArguments | None


@dataclass(frozen=True)
class Compiled:
    rule: str
    definitions: str
    unenforced: tuple[str, ...]
    root: Shape
    size: float


class Source:
    """A schema as a request gave it. If it `must_hold`, what is wrong with it is a 400."""

    def __init__(
        self, given: Any, field: str, place: str, style: Style, must_hold: bool, steps: int
    ) -> None:
        self.field, self._place, self._style = field, place, style
        self.must_hold, self._steps = must_hold, steps
        self._kind = Schema(place, {"type": OBJECT}) if style else ANYTHING
        try:
            reading = Reading(given, place)
        except TooLarge as error:
            self._give_up(str(error))
            return
        if must_hold and reading.malformed:
            raise invalid(field, next(iter(reading.malformed.values())))
        self.schemas = (self._kind, reading.root)
        self._dropped = (*reading.malformed, *reading.ignored)
        self._steps += _STEPS_PER_PART * reading.parts

    def compile(self, room: float) -> Compiled:
        shaping = Shaping(self.schemas, room, self._steps)
        if not shaping.root.is_possible:
            self._give_up(f"no {'object' if self._style else 'value'} is valid by it")
            return self.compile(room)
        lost, definitions = dict.fromkeys([*self._dropped, *shaping.lost]), Definitions()

        def lose(*places: str) -> None:
            lost.update(dict.fromkeys(places))

        if isinstance(self._style, TaggedArguments):
            rule = TaggedRules(definitions, lose, self._style).arguments(shaping.root)
        else:
            rules = JsonRules(definitions, lose, is_ordered=self._style is None)
            rule = rules.value(shaping.root)
            rules.finish()
        if definitions.is_too_deep(rule):
            return self.compile(min(room, shaping.size) / 2)
        return Compiled(*definitions.finish(rule), tuple(lost), shaping.root, shaping.size)

    def _give_up(self, reason: str) -> None:
        if self.must_hold:
            raise invalid(self.field, f"the schema cannot be enforced: {reason}")
        self.schemas, self._dropped = (self._kind, ANYTHING), (self._place,)
