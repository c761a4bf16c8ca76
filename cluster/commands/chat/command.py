"""`baton chat`: sends one message to a model, or starts an interactive chat."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from baton.errors import SetupError
from cluster.client import DEFAULT_URL, Client
from cluster.commands.chat.conversation import Conversation, user_message
from cluster.commands.chat.inputs import (
    read_format,
    read_image,
    read_pipe,
    read_tools,
    served_model,
)
from cluster.commands.chat.repl import Repl
from cluster.commands.options import ApiKey, Url
from cluster.output.terminal import escape_controls

# Before its stream starts, a request may wait for a model that has scaled to zero to load.
_TIMEOUT_SECONDS = 3600


def chat(
    words: Annotated[
        list[str] | None,
        Argument(metavar="[MESSAGE]", help="Ask once and exit. Piped input is added to it."),
    ] = None,
    model: Annotated[str | None, Option(help="Needed if the cluster has several.")] = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    tools: Annotated[Path | None, Option(help="A JSON file with a list of tools.")] = None,
    tool_choice: Annotated[
        Literal["auto", "required", "none"], Option(help="required forces a call each turn.")
    ] = "auto",
    parallel_calls: Annotated[bool, Option(help="Allow several calls in a reply.")] = True,
    schema: Annotated[Path | None, Option(help="A JSON Schema file for the replies.")] = None,
    image: Annotated[list[Path] | None, Option(help="An image. May be repeated.")] = None,
    reasoning: Annotated[bool, Option(help="Let a reasoning model think.")] = True,
    temperature: Annotated[float | None, Option(help="0 is greedy.", min=0, max=2)] = None,
    top_p: Annotated[float | None, Option(help="Nucleus sampling.", min=0, max=1)] = None,
    max_tokens: Annotated[int | None, Option(help="The limit for each reply.", min=1)] = None,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    url: Url = DEFAULT_URL,
    api_key: ApiKey = None,
) -> None:
    """Talk to a model, with the time, cached tokens, cost and workers of each reply."""
    if tool_choice == "required" and not tools:
        raise SetupError("--tool-choice required needs --tools.")
    fields = {
        "tools": tools and read_tools(tools),
        "tool_choice": tools and tool_choice,
        "parallel_tool_calls": tools and parallel_calls,
        "response_format": schema and read_format(schema),
        "thinking": {"type": "enabled" if reasoning else "disabled"},
        "temperature": temperature,
        "top_p": top_p,
        "max_tokens": max_tokens,
        "seed": seed,
    }
    images = list(map(read_image, image or ()))
    is_interactive = not words and sys.stdin is not None and sys.stdin.isatty()
    text = "\n\n".join(filter(None, [" ".join(words or ()), read_pipe()]))
    if not (is_interactive or text.strip() or images):
        raise SetupError("There is no message. Give it as an argument or on standard input.")
    served = served_model(Client(url, api_key, timeout=10), model)
    conversation = Conversation(Client(url, api_key, _TIMEOUT_SECONDS), served, system, fields)
    if is_interactive:
        return Repl(conversation, images).run()
    try:
        reply = conversation.send([user_message(text, images)])
    except SetupError as error:
        raise SetupError(escape_controls(str(error))) from None
    if reply.finish == "length" and (schema or tools):
        raise SetupError("The reply is not whole. Raise --max-tokens.")
    return None
