"""The grammar and the streaming parser of a reply in Harmony, gpt-oss's format.

A reply is a series of messages, each a header and a text: reasoning on the `analysis` channel, a
preamble or a call on `commentary`, and the answer on `final`. `<|end|>` ends only a message. The
reply ends at `<|return|>` or `<|call|>`, which are stop tokens, so it has at most one call.

The prompt ends before a header (`ThinkState.POSSIBLE`, or `CLOSED` if there may be no analysis),
within the analysis (`CONTINUED`), or within the answer (`NONE`).
"""

import re
from collections.abc import Callable, Collection
from functools import partial

from baton.vocabulary.base import Vocabulary
from router.chat.harmony_markers import (
    ANALYSIS,
    ASSISTANT,
    CHANNEL,
    COMMENTARY,
    CONSTRAIN,
    END,
    MARKERS,
    MESSAGE,
    START,
)
from router.chat.replies.events import Channel, Event, Text
from router.chat.replies.grammar import TEXT_RULE, AllowedReply, lark
from router.chat.replies.markers import MarkerCodec, split_at_first
from router.chat.replies.reasoning_parser import ThinkState
from router.chat.replies.state_machine import StateMachine
from router.chat.replies.syntax import ReasoningTokens, ReplyPlan
from router.chat.replies.tool_parser import ToolCallParser
from router.chat.schemas.compiler import Constraint
from router.chat.tool_formats import HARMONY
from router.request import Chat, Request

_RECIPIENT, _FUNCTIONS = " to=", " to=functions."
_READERS = (b"user", b"assistant", b"all")  # the recipients that are not tools
_CHANNELS = (b"analysis", b"commentary", b"final")
_HEADER_WORDS = (*_CHANNELS, _RECIPIENT.encode(), b" json", b" code")
_ADDRESS = re.compile(_RECIPIENT.encode() + rb"([^\s\xff]*)")
_MAX_STRAY_BYTES = 64  # in a header. With more, the model has left out `<|message|>`


class HarmonySyntax:
    def __init__(self, tokenizer: Vocabulary) -> None:
        self.markers = MarkerCodec(tokenizer, MARKERS)
        self._end = tokenizer.control_tokens[END]

    def plan(
        self,
        request: Request,
        chat: Chat,
        think_state: ThinkState,
        calls: dict[str, Constraint],
        answer: Constraint | None,
    ) -> ReplyPlan:
        may_reason = think_state in (ThinkState.POSSIBLE, ThinkState.CONTINUED)
        # A budget forces `<|end|>`, and only the grammar then keeps the model from a new analysis.
        has_budget = may_reason and request.reasoning_limit is not None
        reply = AllowedReply(think_state, chat.tool_choice, calls, (), answer)
        return ReplyPlan(
            grammar=self._grammar(reply) if chat.callable_tools or answer or has_budget else None,
            new_parser=partial(HarmonyParser, self.markers.encode, think_state, calls),
            reasoning=ReasoningTokens(None, self._end, header=ANALYSIS) if may_reason else None,
        )

    def _grammar(self, reply: AllowedReply) -> str:
        def marker(*texts: str) -> str:
            return lark(*self.markers.parts("".join(texts)))

        must_call = bool(reply.calls) and reply.choice.mode == "required"
        text = reply.answer.rule if reply.answer else "TEXT"
        messages = ["final"] * (not must_call) + ["call"] * bool(reply.calls)
        # A preamble is content, so there is none where the content is constrained.
        if reply.calls and reply.is_free:
            messages.append(f"{marker(COMMENTARY)} TEXT (next (final | call))?")
        start = {
            ThinkState.POSSIBLE: f"({marker(ANALYSIS)} TEXT next)? body",
            ThinkState.CONTINUED: "TEXT next body",
            ThinkState.CLOSED: "body",
            ThinkState.NONE: "next call" if must_call else text,
        }
        as_json = "as_json?" * bool(reply.answer)
        rules = [
            f"start: {start[reply.think_state]}",
            f"body: {' | '.join(messages)}",
            f"next: {marker(END, ASSISTANT)}",
            f"final: {marker(CHANNEL, 'final')} {as_json} {marker(MESSAGE)} {text}",
            f'as_json: " "? {marker(CONSTRAIN)} ("json" | " json") | " json"',
            TEXT_RULE,
        ]
        if reply.calls:
            # The recipient may come before the channel or after it. The model is asked to call on
            # `commentary`, but sometimes does on `analysis`, as it would call a built-in tool.
            names = [(lark(name), f"arguments_{n}") for n, name in enumerate(reply.calls)]
            rules += [
                f"call: {lark(_FUNCTIONS)} named_first | channel {lark(_FUNCTIONS)} named_last",
                f'channel: {marker(CHANNEL)} ("commentary" | "analysis")',
                "named_first: " + "\n  | ".join(f"{name} channel {rest}" for name, rest in names),
                "named_last: " + "\n  | ".join(f"{name} {rest}" for name, rest in names),
                f'to_arguments: (as_json | " code")? {marker(MESSAGE)}',
            ]
            constraints = enumerate(reply.calls.values())
            rules += [f"arguments_{n}: to_arguments {each.rule}" for n, each in constraints]
        return "\n".join([*rules, *reply.definitions])


class HarmonyParser(StateMachine):
    """A reply with no tools, format or budget has no grammar, so any bytes may come."""

    def __init__(
        self, encode: Callable[[str], bytes], think_state: ThinkState, tools: Collection[str]
    ) -> None:
        super().__init__()
        self._encode, self._tools = encode, tools
        self._calls = ToolCallParser(HARMONY, encode, {})
        self._message, self._end = encode(MESSAGE), encode(END)
        self._ends = self._end, encode(START), encode(CHANNEL)
        self._start, self._channel = self._ends[1:]
        self._header_starts = self._start, self._channel, _RECIPIENT.encode()
        start, channel, constrain = (re.escape(encode(m)) for m in (START, CHANNEL, CONSTRAIN))
        self._header_fields = re.compile(
            rb"(?:%b(?:assistant|\w*)|%b| ?%b(?:%b)?| ?%b ?\w*)*"
            % (start, _ADDRESS.pattern, channel, b"|".join(_CHANNELS), constrain)
        )
        self._header = bytearray()
        self.is_reasoning = think_state.is_open
        self._written: set[Channel] = set()
        self._gap = b""  # goes before a message's text, if its channel already has some
        is_in_text = think_state in (ThinkState.NONE, ThinkState.CONTINUED)
        self._state = self._text if is_in_text else self._begin_message

    def end(self) -> list[Event]:
        """Nothing is held back but a header. One that was merely cut short has no text."""
        fields, text = self._split_header()
        if not any(word.startswith(text) for word in _HEADER_WORDS):
            self._begin_text(fields, text)
        return self.push(b"")

    def _begin_message(self) -> bool:
        """Text with no header is content."""
        if self._buffer.startswith(self._header_starts):
            self._state = self._read_header
        elif any(start.startswith(self._buffer) for start in self._header_starts):
            return False
        else:
            self._state = self._text
        return True

    def _read_header(self) -> bool:
        data, found = self._take(self._message, *self._ends)
        self._header += data
        if found == self._message:
            header = bytes(self._header)
            if name := self._called_tool(header):
                self._buffer = name + self._encode(HARMONY.after_name) + self._buffer
                self._state, self._header = self._pass_to_calls, bytearray()
            else:
                self._begin_text(header)
            return True
        is_first_channel = found == self._channel and self._channel not in self._header
        if found and (is_first_channel or (found == self._start and not self._header)):
            self._header += found
            return True
        fields, text = self._split_header()
        if not found and len(text) <= _MAX_STRAY_BYTES:
            return False
        self._begin_text(fields, text + (found or b""))
        return True

    def _split_header(self) -> tuple[bytes, bytes]:
        """The fields of a header that has no `<|message|>` so far, and the text after them."""
        header = bytes(self._header)
        fields = self._header_fields.match(header)
        assert fields
        if self._tools and _FUNCTIONS.encode() in fields[0]:  # a tool's name may have spaces
            return header, b""
        return fields[0], header[fields.end() :]

    def _begin_text(self, header: bytes, text: bytes = b"") -> None:
        # A message to a tool that the request lacks, such as `python`, is no answer to the user.
        is_to_tool = any(name not in _READERS for name in _ADDRESS.findall(header))
        channel = header.partition(self._channel)[2]
        is_final = channel.startswith(b"final")
        self.is_reasoning = channel.startswith(b"analysis") or (is_to_tool and not is_final)
        self._buffer, self._header = text.lstrip() + self._buffer, bytearray()
        self._state, self._gap = self._text, b"\n\n"

    def _called_tool(self, header: bytes) -> bytes | None:
        """A name may have spaces, so it is the longest that a space or a marker follows."""
        recipient = header.partition(_FUNCTIONS.encode())[2].partition(b"\xff")[0] + b" "
        names = (name.encode() for name in self._tools)
        return max((n for n in names if recipient.startswith(n + b" ")), key=len, default=None)

    def _text(self) -> bool:
        data, found = self._take(*self._ends)
        channel = Channel.REASONING if self.is_reasoning else Channel.CONTENT
        # Every API gives the reasoning first.
        if data and not (self.is_reasoning and Channel.CONTENT in self._written):
            self._events.append(Text(channel, self._gap * (channel in self._written) + data))
            self._written.add(channel)
            self._gap = b""
        if found:
            self._buffer = found.removeprefix(self._end) + self._buffer
            self._state, self.is_reasoning = self._begin_message, False
        return bool(found)

    def _pass_to_calls(self) -> bool:
        self._events += self._calls.push(self._buffer)
        self._buffer = b""
        return False

    def _take(self, *markers: bytes) -> tuple[bytes, bytes | None]:
        data, found, self._buffer = split_at_first(self._buffer, markers)
        return data, found
