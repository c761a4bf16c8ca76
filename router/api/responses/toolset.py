"""Tracks which tools are defined, loaded and removed as a conversation's items are read."""

from collections.abc import Iterable
from dataclasses import replace

from msgspec import Struct

from router.api.responses.tools import DeclaredTool, NamedTool, ResponsesTool, declare
from router.errors import invalid
from router.request import ToolChoice
from router.thread_pool import checked

# One reference can stand for a whole namespace, so the size of a request does not bound this.
_MAX_CHANGES = 65_536


class ToolEntry(Struct):
    definition: ResponsesTool | None = None
    reference: NamedTool | None = None


class ToolUpdate(Struct):
    """The `tools` of a `configuration_update` item."""

    add: list[ToolEntry] | None = None
    remove: list[NamedTool] | None = None
    replace: list[ToolEntry] | None = None


class ResponsesToolset:
    def __init__(self, tools: list[ResponsesTool]) -> None:
        self.known: dict[str, DeclaredTool] = {}  # by name, each tool's latest definition
        self._namespaces: dict[str, dict[str, None]] = {}  # each namespace's member names
        self._active: dict[str, None] = {}
        self._removed: set[str] = set()
        self._changes = 0
        given = self._define(tools, "tools")
        can_search = any(each.tool.type == "tool_search" for each in given)
        # These tools are declared at the top of the prompt.
        self.initial = self._enable([d for d in given if not (can_search and d.tool.defer_loading)])

    def load(self, tools: list[ResponsesTool], field: str) -> list[DeclaredTool]:
        return self._enable(self._define(tools, field))

    def load_initial(self, tools: list[ResponsesTool], field: str) -> None:
        """Adds to the tools at the top of the prompt."""
        later = {each.name: each for each in self.load(tools, field)}
        self._count(len(self.initial), field)
        self.initial = [later.pop(each.name, each) for each in self.initial] + list(later.values())

    def load_deferred(self, names: Iterable[str]) -> list[DeclaredTool]:
        waiting = self.known.keys() - self._active.keys() - self._removed
        return self._enable([self.known[name] for name in dict.fromkeys(names) if name in waiting])

    def update(self, update: ToolUpdate, field: str) -> tuple[list[DeclaredTool], list[str]]:
        """Returns the tools that the update adds, and the names of those that it removes."""
        added = self._entries(update.add, f"{field}.add")
        added += self._entries(update.replace, f"{field}.replace")
        dropped = list(self._active) if update.replace is not None else []
        for index, reference in enumerate(checked(update.remove or ())):
            dropped += [each.name for each in self._find(reference, f"{field}.remove[{index}]")]
        for name in dropped:
            self._active.pop(name, None)
        self._removed.update(dropped)
        self._enable(added)
        return added, [name for name in dropped if name in self._removed]

    def restrict(self, choice: ToolChoice) -> ToolChoice:
        """A removed tool stays declared, so the prompt stays cached, but it cannot be called."""
        if not self._removed:
            return choice
        names = self._active if choice.names is None else choice.names
        return replace(choice, names=tuple(name for name in names if name not in self._removed))

    def _define(self, tools: list[ResponsesTool], field: str) -> list[DeclaredTool]:
        found = [
            each for i, tool in enumerate(checked(tools)) for each in declare(tool, f"{field}[{i}]")
        ]
        return self._remember(found)

    def _remember(self, tools: list[DeclaredTool]) -> list[DeclaredTool]:
        for each in tools:
            self.known[each.name] = each
            self._namespaces.setdefault(each.namespace or "", {})[each.name] = None
        return tools

    def _enable(self, tools: list[DeclaredTool]) -> list[DeclaredTool]:
        self._active |= dict.fromkeys(each.name for each in tools)
        self._removed.difference_update(each.name for each in tools)
        return tools

    def _entries(self, entries: list[ToolEntry] | None, field: str) -> list[DeclaredTool]:
        found = []
        for index, entry in enumerate(checked(entries or ())):
            if entry.definition:
                found += self._remember(declare(entry.definition, f"{field}[{index}].definition"))
            elif entry.reference:
                found += self._find(entry.reference, f"{field}[{index}].reference")
            else:
                raise invalid(f"{field}[{index}]", "it needs a `definition` or a `reference`")
        return found

    def _find(self, reference: NamedTool, field: str) -> list[DeclaredTool]:
        if reference.type == "namespace":
            names = list(self._namespaces.get(reference.name, ()) if reference.name else ())
        elif reference.shown_name:
            names = [reference.shown_name]
        else:
            return []  # a hosted tool, which the model never saw
        if not names or names[0] not in self.known:
            raise invalid(field, "it names no tool that has been defined")
        self._count(len(names), field)
        return [self.known[name] for name in names]

    def _count(self, changes: int, field: str) -> None:
        self._changes += changes
        if self._changes > _MAX_CHANGES:
            raise invalid(field, f"the input changes its tools more than {_MAX_CHANGES:,} times")
