"""The output items of a response, and the events that stream each."""

from abc import ABC, abstractmethod
from typing import Literal

from msgspec import UNSET, Struct, UnsetType

from router.api.http.types import Json
from router.api.openai.reply_types import TokenLogprob
from router.api.responses.arguments import formatting_suffix, read_arguments
from router.api.responses.builtin import BUILT_INS
from router.api.responses.reasoning import pack_reasoning
from router.api.responses.tools import DeclaredTool
from router.request import CUSTOM_INPUT, Call


class OutputItem(Struct):
    type: Literal[
        "reasoning", "message", "function_call", "custom_tool_call",
        "tool_search_call", "shell_call", "local_shell_call", "apply_patch_call",
    ]  # fmt: skip
    id: str
    status: str
    role: Literal["assistant"] | UnsetType = UNSET
    content: list[Json] | UnsetType = UNSET
    summary: list[Json] | UnsetType = UNSET
    encrypted_content: str | UnsetType = UNSET
    call_id: str | UnsetType = UNSET
    name: str | UnsetType = UNSET
    namespace: str | UnsetType = UNSET
    arguments: str | Json | UnsetType = UNSET
    input: str | UnsetType = UNSET
    action: Json | UnsetType = UNSET
    operation: Json | UnsetType = UNSET
    execution: str | UnsetType = UNSET


class Output(ABC):
    """Streams one output item, whose text grows. `ResponseReply` numbers the events."""

    id_prefix: str
    stem: str  # its text events have the types `STEM.delta` and `STEM.done`
    text_key = "text"  # the key of the whole text in `STEM.done`

    def __init__(self, request_id: str, index: int) -> None:
        self._id, self._index = f"{self.id_prefix}_{request_id}_{index}", index
        self._pieces: list[str] = []
        self.status = "in_progress"

    def item(self) -> OutputItem:
        return OutputItem(id=self._id, status=self.status, **self._fields("".join(self._pieces)))

    def begin(self) -> list[Json]:
        return [self._item_event("added")]

    @property
    def is_listed(self) -> bool:
        """Whether the item appears in the response's `output`."""
        return True

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return [self._event(f"{self.stem}.delta", {"delta": text})]

    def end(self, status: str) -> list[Json]:
        self.status = status
        return [*self._text_done("".join(self._pieces)), self._item_event("done")]

    def _text_done(self, text: str) -> list[Json]:
        return [self._event(f"{self.stem}.done", {self.text_key: text})]

    def _event(self, kind: str, fields: Json) -> Json:
        return {"type": kind, "item_id": self._id, "output_index": self._index} | fields

    def _item_event(self, stage: str) -> Json:
        return {"type": f"output_item.{stage}", "output_index": self._index, "item": self.item()}

    @abstractmethod
    def _fields(self, text: str) -> Json: ...


class _OnePart(Output):
    part_stem, part_index = "content_part", "content_index"

    def begin(self) -> list[Json]:
        return [*super().begin(), self._event(f"{self.part_stem}.added", {"part": self._part("")})]

    def _text_done(self, text: str) -> list[Json]:
        done = self._event(f"{self.part_stem}.done", {"part": self._part(text)})
        return [*super()._text_done(text), done]

    def _event(self, kind: str, fields: Json) -> Json:
        return super()._event(kind, fields) | {self.part_index: 0}

    def _parts(self, text: str) -> list[Json]:
        return [self._part(text)] if text else []

    @abstractmethod
    def _part(self, text: str) -> Json: ...


class Message(_OnePart):
    id_prefix, stem = "msg", "output_text"

    def __init__(self, request_id: str, index: int) -> None:
        super().__init__(request_id, index)
        self._logprobs: list[TokenLogprob] = []

    def add_with_logprobs(self, text: str, logprobs: list[TokenLogprob]) -> list[Json]:
        self._logprobs += logprobs
        return [event | {"logprobs": logprobs} for event in self.add(text)]

    def _fields(self, text: str) -> Json:
        return {"type": "message", "role": "assistant", "content": self._parts(text)}

    def _part(self, text: str) -> Json:
        logprobs = list(self._logprobs)
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}

    def _text_done(self, text: str) -> list[Json]:
        text_done, part_done = super()._text_done(text)
        return [text_done | {"logprobs": self._logprobs}, part_done]


class Reasoning(_OnePart):
    id_prefix, stem = "rs", "reasoning_text"
    parts_key, part_type = "content", "reasoning_text"

    def __init__(self, request_id: str, index: int, is_packed: bool) -> None:
        super().__init__(request_id, index)
        self._is_packed = is_packed

    def _fields(self, text: str) -> Json:
        packed = {"encrypted_content": pack_reasoning(text)} if self._is_packed and text else {}
        return {"type": "reasoning", "summary": []} | {self.parts_key: self._parts(text)} | packed

    def _part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text}


class Summary(Reasoning):
    """Sends the whole reasoning as the summary, for clients that show only summaries."""

    stem, parts_key, part_type = "reasoning_summary_text", "summary", "summary_text"
    part_stem, part_index = "reasoning_summary_part", "summary_index"


class FunctionCall(Output):
    id_prefix, stem, text_key = "fc", "function_call_arguments", "arguments"
    item_type = "function_call"

    def __init__(self, request_id: str, index: int, call: Call, tool: DeclaredTool | None) -> None:
        super().__init__(request_id, index)
        self._head = {"type": self.item_type, "call_id": call.id, "name": call.name}
        if tool and tool.namespace:
            self._head |= {"name": tool.tool.name, "namespace": tool.namespace}

    def _fields(self, text: str) -> Json:
        return self._head | {self.text_key: text}


class _DecodedCall(FunctionCall):
    """A call whose item holds parsed arguments, so its events wait until they are complete."""

    def begin(self) -> list[Json]:
        return []

    def add(self, text: str) -> list[Json]:
        self._pieces.append(text)
        return []

    def end(self, status: str) -> list[Json]:
        written = "".join(self._pieces)
        self._id += formatting_suffix(written)
        events = self._whole_events(written)
        self.status = status
        return [*events, self._item_event("done")]

    def _whole_events(self, written: str) -> list[Json]:
        return [self._item_event("added")]


class CustomCall(_DecodedCall):
    id_prefix, stem, text_key = "ctc", "custom_tool_call_input", "input"
    item_type = "custom_tool_call"

    def _whole_events(self, written: str) -> list[Json]:
        added, text = self._item_event("added"), self._fields(written)["input"]
        added["item"].input = ""
        return [added, self._event(f"{self.stem}.delta", {"delta": text}), *self._text_done(text)]

    def _fields(self, text: str) -> Json:
        return super()._fields(read_arguments(text).get(CUSTOM_INPUT, ""))


class BuiltInCall(_DecodedCall):
    """A call to a built-in tool. Its item cannot hold half a call, so a cut-off call is dropped."""

    id_prefix = "call"

    def __init__(self, request_id: str, index: int, call: Call, tool: DeclaredTool | None) -> None:
        super().__init__(request_id, index, call, tool)
        self._built_in = BUILT_INS[str(call.name)]
        self._head = {"type": f"{call.name}_call", "call_id": call.id}

    @property
    def is_listed(self) -> bool:
        return self.status == "completed"

    def end(self, status: str) -> list[Json]:
        return super().end(status) if status == "completed" else []

    def _fields(self, text: str) -> Json:
        return self._head | self._built_in.item_fields(read_arguments(text))
