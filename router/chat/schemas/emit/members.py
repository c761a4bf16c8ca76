"""Lark rules for an object's members: each at most once, in any order or in the declared order.

A parametric rule in llguidance carries 64 bits of state. The low bits record which members have
appeared, or the position in the declared order. The high bits count the optional members.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from router.chat.schemas.lark import Definitions

STATE_BITS = 64
# Counted members are right-recursive, which costs llguidance's parser one item for each.
MAX_COUNT = 1000

_POSITION = "[0:16]"


@dataclass(frozen=True)
class Entry:
    rule: str
    is_required: bool = False


@dataclass(frozen=True)
class Punctuation:
    opening: str = ""
    comma: str = ""
    closing: str = '""'


def count_bits(least: int, most: int | None) -> int:
    return max(least, most or 0).bit_length()


class MemberRules:
    """`free` has the rules of the members that may appear any number of times.

    `least` and `most` bound the number of members that are not required. For `in_any_order`, one
    bit per entry plus `count_bits` must fit in `STATE_BITS`.
    """

    def __init__(
        self,
        definitions: Definitions,
        marks: Punctuation,
        entries: list[Entry],
        free: list[str],
        least: int = 0,
        most: int | None = None,
    ) -> None:
        if most == 0:
            entries, free, most = [entry for entry in entries if entry.is_required], [], None
        self._definitions, self._marks = definitions, marks
        self._entries, self._least, self._most = entries, least, most
        self._free = definitions.rule(free) if free else ""
        self._count = f"[{STATE_BITS - count_bits(least, most)}:{STATE_BITS}]"
        self._is_counted = bool(least or most)
        self._has_room = f"lt({self._count}, {most})" if most else ""
        self._has_enough = f"ge({self._count}, {least})" if least else ""

    def in_any_order(self) -> str:
        entries = sorted(self._entries, key=lambda entry: not entry.is_required)
        required = sum(entry.is_required for entry in entries)
        is_complete = f"is_ones([0:{required}])" if required else ""
        ways = [
            (entry, f"bit_clear({bit})", [f"set_bit({bit})"]) for bit, entry in enumerate(entries)
        ]
        has_optional = f"not(is_ones([{required}:{len(entries)}]))" * (len(entries) > required)
        return self._rules(ways, is_complete, has_optional, is_ordered=False)

    def in_order(self) -> str:
        """The free members come after the entries."""
        ways, start = [], 0
        optional = sum(not entry.is_required for entry in self._entries)
        for index, entry in enumerate(self._entries):
            conditions = [f"le({_POSITION}, {index})", f"ge({_POSITION}, {start})" * bool(start)]
            if not self._free and self._least > optional:  # so that the minimum stays reachable
                conditions.append(f"ge({self._count}, {self._least - optional})")
            ways.append((entry, _all(conditions), self._move_to(index + 1)))
            start = index + 1 if entry.is_required else start
            optional -= not entry.is_required
        is_complete = f"ge({_POSITION}, {start})" if start else ""
        has_optional = f"lt({_POSITION}, {len(self._entries)})" * (len(self._entries) > start)
        return self._rules(ways, is_complete, has_optional, is_ordered=True)

    def _rules(
        self,
        ways: list[tuple[Entry, str, list[str]]],
        is_complete: str,
        has_optional: str,
        is_ordered: bool,
    ) -> str:
        """Each of `ways` is an entry, the condition that allows it, and its state changes."""
        definitions, marks = self._definitions, self._marks
        run = self._free and f"{self._free} ({marks.comma} {self._free})*"
        empty = [f"{marks.opening} {marks.closing}"] * (not is_complete and not self._least)
        if not ways and not self._is_counted:
            return definitions.rule(empty + [f"{marks.opening} {run} {marks.closing}"] * bool(run))
        member, after = definitions.new_name(), definitions.new_name()
        counting = [f"incr({self._count})"] * self._is_counted
        choices = []
        for entry, condition, changes in ways:
            if not entry.is_required:
                condition, changes = _all([condition, self._has_room]), changes + counting
            choices.append(_when(self._step(entry.rule, after, changes), condition))
        # A comma is allowed only if some member can follow it.
        has_entry = [f"not({is_complete})"] * bool(is_complete)
        has_entry += [_all([has_optional, self._has_room])] * bool(has_optional)
        closing = _when(marks.closing, _all([is_complete, self._has_enough]))
        goes_on = _any(has_entry)
        if self._free:
            is_open = is_complete * is_ordered
            if self._is_counted:
                wanted = self._has_room or f"not({self._has_enough})"
                changes = self._move_to(len(ways)) * is_ordered + counting
                counted = self._step(self._free, after, changes)
                choices.append(_when(counted, _all([is_open, wanted])))
            if not self._most:
                # A run of free members is left-recursive, so it can have any length.
                rest = marks.closing
                if ways and not is_ordered:
                    named = definitions.rule(choices[: len(ways)], has_state=True)
                    choices[: len(ways)] = [f"{named}::_"]
                    more = _when(f"{marks.comma} {named}::_", _any(has_entry))
                    rest = definitions.rule([more, closing], has_state=True) + "::_"
                choices.append(_when(f"{run} {rest}", _all([is_open, self._has_enough])))
            goes_on = _any([*has_entry, self._has_room]) if self._most else ""
        definitions.define(member, choices, has_state=True)
        following = [_when(f"{marks.comma} {member}::_", goes_on), closing]
        definitions.define(after, following, has_state=True)
        return definitions.rule([*empty, f"{marks.opening} {member}::0"])

    def _step(self, member: str, after: str, changes: list[str]) -> str:
        """A rule reference can make only one state change, so each further change needs a rule.

        The member goes in the innermost rule, as llguidance misjudges when such a rule can be
        empty.
        """
        step = f"{member} {after}::{changes[-1]}"
        for change in changes[-2::-1]:
            # Without a condition the rule could be an alias, whose change would be overwritten.
            step = f"{self._definitions.rule([f'{step} %if ge(_, 0)'], has_state=True)}::{change}"
        return step

    def _move_to(self, position: int) -> list[str]:
        if not self._is_counted:
            return [str(position)]
        return ["bit_and(0xffffffffffff0000)", f"bit_or({position})"]


def _all(conditions: Iterable[str]) -> str:
    return _joined("and", conditions)


def _any(conditions: Iterable[str]) -> str:
    return _joined("or", conditions)


def _joined(operator: str, conditions: Iterable[str]) -> str:
    result = ""
    for condition in filter(None, conditions):
        result = f"{operator}({result}, {condition})" if result else condition
    return result


def _when(choice: str, condition: str) -> str:
    return f"{choice} %if {condition}" if condition else choice
