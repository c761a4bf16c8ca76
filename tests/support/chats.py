"""Builds chats, and takes a reply's text through the grammar and the parser with no workers."""

import json

from llguidance import LLMatcher

from baton.grammar import LIMITS
from router.request import Chat, Delta, Request, past_call
from tests.support.models import END

ASK = {"role": "user", "content": "Hi"}


def assistant(content="", reasoning=None, calls=()):
    own = [past_call(f"functions.{n}:{i}", n, a) for i, (n, a) in enumerate(calls)]
    given = {"reasoning_content": reasoning, "tool_calls": own}
    return {"role": "assistant", "content": content} | {k: v for k, v in given.items() if v}


def tool_result(call_id, content="ok"):
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def prompt(encoder, *messages, **settings):
    tokens = encoder.encode(Chat(list(messages), **settings), "messages").tokens
    return b"".join(map(encoder.tokenizer.piece, tokens)).decode()


def generate(encoder, text, chat, wanted=None, stop=END):
    """The reasoning, content and calls that a client gets, or None if the grammar forbids it."""
    request = Request(prompt=chat, prompt_field="messages", format=wanted)
    spec = encoder.reply_spec(request, encoder.encode(chat, "messages"))
    tokens = encoder.tokenizer.encode(text)
    if spec.grammar:
        vocabulary = encoder.tokenizer.for_grammars(288, [stop])
        matcher = LLMatcher(vocabulary, spec.grammar, log_level=0, limits=LIMITS)
        assert not matcher.is_error(), matcher.get_error()
        for token in [*tokens, stop]:
            if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                return None
            matcher.consume_token(token)
    processor, reply = spec.new_processor(), Delta(0)
    for token in tokens:
        processor.push(token, reply)
    processor.end(reply)
    return reply.reasoning, reply.text, [(c.name, json.loads(c.arguments)) for c in reply.calls]
