"""The strings that a schema allows, as a terminal."""

from dataclasses import dataclass

from router.chat.schemas.budget import Budget, TooCostly
from router.chat.schemas.lark import COMPILE_STEPS, Definitions, compiled, repeated
from router.chat.schemas.patterns import Pattern
from router.chat.schemas.spellings import Escapes, Spelling


@dataclass(frozen=True)
class Strings:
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
            and all(pattern.is_found(text, budget) for pattern in self.wanted)
            and not any(pattern.is_found(text, budget) for pattern in self.unwanted)
        )

    def written(self, spelling: Spelling) -> str:
        """Without quotes. With only lengths it is a bare repeat, which masks take by slices."""
        parts = [f"({spelling.pattern(each.tree)})" for each in self.wanted if each.tree]
        if self.least or self.most is not None or not parts:
            parts.append(repeated(spelling.characters(), self.least, self.most))
        parts += [f"~({spelling.pattern(each.tree)})" for each in self.unwanted if each.tree]
        if self.excluded:
            parts.append(f"~({' | '.join(map(spelling.text, self.excluded))})")
        return parts[0] if len(parts) == 1 else f"({' & '.join(parts)})"

    def exist(self, budget: Budget) -> bool:
        """Asks llguidance, and raises `TooCostly` if that cannot tell quickly."""
        definitions = Definitions()
        body = self.written(Spelling(definitions, Escapes.ALL))
        rule, lines = definitions.finish(definitions.terminal(f'"a" {body} "a"'))
        budget.note(len(lines) / 100)
        if "&" not in lines and "[^" not in lines:  # only these can leave nothing
            return True
        budget.note(COMPILE_STEPS)
        matcher = compiled(rule, lines, is_small=True)
        if "fuel" in matcher.get_error() or "too " in matcher.get_error():
            budget.note(30 * COMPILE_STEPS)
            raise TooCostly
        return not matcher.is_error() and matcher.validate_tokens([ord("a")]) == 1


ANY_STRING = Strings()
