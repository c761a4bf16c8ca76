"""The interactive side of `baton chat`: prompts, and the commands that begin with a slash."""

import os
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any

from baton.errors import SetupError
from cluster.commands.chat.conversation import Conversation, Message, user_message
from cluster.commands.chat.inputs import read_image
from cluster.output.terminal import escape_controls

_HELP = """/image FILE adds a picture to the next message, /new starts again, /quit ends.
A line that ends in \\ goes on. Ctrl-C stops a reply, and Ctrl-D ends."""
_COMMAND = re.compile(r"/([a-z]+)(?: +(.*))?")


class Repl:
    def __init__(self, conversation: Conversation, images: list[dict[str, Any]]) -> None:
        """`images` go with the first message."""
        self._conversation, self._printer, self._images = conversation, conversation.printer, images

    def run(self) -> None:
        with suppress(ImportError):  # gives `input` editing and history, and keeps a paste whole
            import_module("readline").parse_and_bind("set enable-bracketed-paste on")
        self._printer.info(f"{self._conversation.model.name}. /help lists the commands.")
        while True:
            try:
                self._turn()
            except SetupError as error:
                self._printer.error(str(error))
            except KeyboardInterrupt:
                self._printer.info("")
            except EOFError:
                return self._printer.info("")

    def _turn(self) -> None:
        if self._conversation.pending_calls:
            return self._send(self._ask_for_results())
        text = _ask("\n> ").strip()
        if command := _COMMAND.fullmatch(text):
            self._run_command(command[1], command[2])
        elif text:
            images, self._images = self._images, []
            self._send([user_message(text, images)])
        return None

    def _send(self, new_messages: list[Message]) -> None:
        try:
            self._conversation.send(new_messages)
        except KeyboardInterrupt:
            self._printer.info("Stopped.")

    def _ask_for_results(self) -> list[Message]:
        try:
            return [_ask_for_result(call) for call in self._conversation.pending_calls]
        except KeyboardInterrupt:
            self._conversation.drop_calls()
            raise

    def _run_command(self, command: str, argument: str | None) -> None:
        if command in ("quit", "exit"):
            raise EOFError
        if command == "new":
            self._conversation.restart()
            self._images = []
            self._printer.info("This is a new conversation.")
        elif command == "image" and argument:
            file = os.path.expanduser(argument)  # noqa: PTH111, since this never raises
            self._images.append(read_image(Path(file)))
            self._printer.info("It will go with the next message.")
        else:
            self._printer.info(_HELP)


def _ask_for_result(call: dict[str, Any]) -> Message:
    result = _ask(f"\nresult of {escape_controls(call['function']['name'])}> ")
    return {"role": "tool", "tool_call_id": call["id"], "content": result}


def _ask(prompt: str) -> str:
    lines = [input(prompt)]
    while lines[-1].endswith("\\"):
        lines[-1:] = lines[-1][:-1], input("  ")
    return "\n".join(lines)
