"""A conversation: sends each turn, prints its reply, and keeps the history."""

import secrets
from contextlib import closing
from typing import Any

from cluster.client import Client
from cluster.commands.chat.inputs import ServedModel
from cluster.commands.chat.printer import Printer
from cluster.commands.chat.reply import Reply

Message = dict[str, Any]


class Conversation:
    def __init__(
        self, client: Client, model: ServedModel, system: str | None, fields: dict[str, Any]
    ) -> None:
        """`fields` go into every request."""
        self._client, self.model, self._fields = client, model, fields
        self._system = [{"role": "system", "content": system}] if system else []
        self.printer = Printer()
        self.restart()

    def restart(self) -> None:
        self._messages: list[Message] = [*self._system]
        self._session = f"ses_{secrets.token_hex(6)}"

    @property
    def pending_calls(self) -> list[dict[str, Any]]:
        """The tool calls that have no results yet."""
        return (self._messages[-1].get("tool_calls") or []) if self._messages else []

    def drop_calls(self) -> None:
        self._messages[-1]["tool_calls"] = None

    def send(self, new_messages: list[Message]) -> Reply:
        """A partial reply is added to the history. With no reply, the history does not change."""
        reply, body = Reply(), self._body(new_messages)
        try:
            with closing(reply.stream(self._client, body, self._session)) as pieces:
                for kind, text in pieces:
                    self.printer.piece(kind, text)
        finally:
            if reply.finish or reply.ttft is not None:
                self._messages += [*new_messages, reply.message()]
                self._print_summary(reply)
        return reply

    def _body(self, new_messages: list[Message]) -> dict[str, Any]:
        body = self._fields | {
            "model": self.model.name,
            "messages": [*self._messages, *new_messages],
        }
        if new_messages[-1]["role"] == "tool" and body.get("tool_choice") == "required":
            body["tool_choice"] = "auto"  # otherwise the model could never answer
        return body

    def _print_summary(self, reply: Reply) -> None:
        for call in reply.complete_calls:
            self.printer.call(call.name, call.arguments)
        if reply.finish == "length":
            self.printer.info("Cut off at the token limit.")
        self.printer.info(reply.stats(self.model.price))


def user_message(text: str, images: list[dict[str, Any]]) -> Message:
    content = [*images, {"type": "text", "text": text}] if images else text
    return {"role": "user", "content": content}
