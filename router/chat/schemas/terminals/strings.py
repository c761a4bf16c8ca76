"""The set of strings that a schema allows, as a Lark terminal."""

from dataclasses import dataclass

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.lark import COMPILE_STEPS, Definitions, byte_matcher, repeated
from router.chat.schemas.terminals.patterns import Pattern
from router.chat.schemas.terminals.string_encoder import Escapes, StringEncoder

_MAX_PATTERNS = 16  # llguidance's cost grows far faster than the number that it intersects


@dataclass(frozen=True)
class StringSet:
    least: int = 0
    most: int | None = None
    wanted: tuple[Pattern, ...] = ()
    unwanted: tuple[Pattern, ...] = ()
    excluded: tuple[str, ...] = ()

    @property
    def has_only_lengths(self) -> bool:
        return not (self.wanted or self.unwanted or self.excluded)

    def includes(self, text: str, budget: Budget) -> bool:
        """Raises `TooCostly`."""
        return (
            self.least <= len(text) <= (len(text) if self.most is None else self.most)
            and text not in self.excluded
            and all(pattern.search(text, budget) for pattern in self.wanted)
            and not any(pattern.search(text, budget) for pattern in self.unwanted)
        )

    def to_lark(self, encoder: StringEncoder) -> str:
        """Omits the quotes. Length limits alone give a bare repeat, whose token masks are fast."""
        parts = [f"({encoder.pattern(each.tree)})" for each in self.wanted if each.tree]
        if self.least or self.most is not None or not parts:
            parts.append(repeated(encoder.characters(), self.least, self.most))
        parts += [f"~({encoder.pattern(each.tree)})" for each in self.unwanted if each.tree]
        if self.excluded:
            parts.append(f"~({' | '.join(map(encoder.text, self.excluded))})")
        return parts[0] if len(parts) == 1 else f"({' & '.join(parts)})"

    def is_satisfiable(self, budget: Budget) -> bool:
        """Asks llguidance whether the set has any string. Raises `TooCostly` if that is slow."""
        if len(self.wanted) + len(self.unwanted) > _MAX_PATTERNS:
            raise TooCostly
        definitions = Definitions()
        body = self.to_lark(StringEncoder(definitions, Escapes.ALL))
        rule, lines = definitions.finish(definitions.terminal(f'"a" {body} "a"'))
        budget.charge(len(lines) / 100)
        if "&" not in lines and "[^" not in lines:  # only these can make the set empty
            return True
        budget.charge(COMPILE_STEPS)
        matcher = byte_matcher(rule, lines, is_small=True)
        if "fuel" in matcher.get_error() or "too " in matcher.get_error():
            budget.charge(30 * COMPILE_STEPS)
            raise TooCostly
        return not matcher.is_error() and matcher.validate_tokens([ord("a")]) == 1


ANY_STRING = StringSet()
