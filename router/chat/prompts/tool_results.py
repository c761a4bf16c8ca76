"""Arranges tool results for formats without call ids, where only its place shows a result's call.

Clients send results as they finish, and may leave some out.
"""

from collections import defaultdict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from router.chat.prompts.template_probe import Json, TemplateFeatures
from router.thread_pool.checkpoints import checked

_NO_RESULT = "[This call has no result.]"


@dataclass
class _Round:
    """Adjacent messages that make calls, or one that makes none, and the results that follow."""

    messages: list[Json]
    results: list[Json] = field(default_factory=list)

    @property
    def calls(self) -> list[Json]:
        return [call for message in self.messages for call in message.get("tool_calls", ())]


def with_results_in_place(messages: list[Json], features: TemplateFeatures) -> list[Json]:
    if features.prints_parallel_calls and features.prints_ids:
        return messages
    arrange = _in_call_order if features.prints_parallel_calls else _one_call_each
    arranged: list[Json] = []
    past: dict[str, int] = {}  # by id, a number that rises with each call
    count = 0
    for each in _rounds(messages):
        for call in checked(each.calls):
            past[call["id"]], count = count, count + 1
        answers, others = _match(each, past)
        arranged += arrange(each, answers)
        arranged += sorted(others, key=lambda result: past.get(_id_of(result), count))
    return arranged


def _rounds(messages: list[Json]) -> Iterator[_Round]:
    current = _Round([])
    for message in checked(messages):
        is_open = current.messages and current.messages[-1].get("tool_calls")
        if message["role"] == "tool":
            current.results.append(message)
        elif is_open and not current.results and message.get("tool_calls"):
            current.messages.append(message)
        else:
            yield current
            current = _Round([message])
    yield current


def _match(each: _Round, past: dict[str, int]) -> tuple[dict[int, Json], list[Json]]:
    """The results by the index of their call, and those that answer none of this round's calls.

    Some clients give all calls one id, or send results with ids of their own. A result whose id
    no call has goes by the tool's name, or else to the first call that is left.
    """
    answers: dict[int, Json] = {}
    results = each.results
    for by in ("id", "name", "place"):
        waiting: dict[str, deque[int]] = defaultdict(deque)
        for index, call in enumerate(checked(each.calls)):
            if index not in answers:
                keys = {"id": call["id"], "name": call["function"]["name"]}
                waiting[keys.get(by, "")].append(index)
        left = []
        for result in checked(results):
            keys = {"id": _id_of(result), "name": result.get("name") or _id_of(result)}
            if (by == "id" or keys["id"] not in past) and (calls := waiting[keys.get(by, "")]):
                answers[calls.popleft()] = result
            else:
                left.append(result)
        results = left
    return answers, results


def _id_of(result: Json) -> str:
    return result.get("tool_call_id", "")


def _in_call_order(each: _Round, answers: dict[int, Json]) -> Iterator[Json]:
    """A note stands in for a missing result, or the next one would be read as that call's."""
    yield from each.messages
    for index, call in enumerate(checked(each.calls[: max(answers, default=-1) + 1])):
        note = {"role": "tool", "content": _NO_RESULT, "tool_call_id": call["id"]}
        yield answers.get(index, note)


def _one_call_each(each: _Round, answers: dict[int, Json]) -> Iterator[Json]:
    """Gives each call an assistant's turn of its own, followed by its result if it has one."""
    index = 0
    for message in each.messages:
        if not (calls := message.get("tool_calls")):
            yield message
        for call in checked(calls or ()):
            yield message | {"tool_calls": [call]}
            if index in answers:
                yield answers[index]
            message, index = {"role": "assistant", "content": ""}, index + 1
