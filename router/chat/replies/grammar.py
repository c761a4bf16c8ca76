"""Writes the one grammar that holds a whole reply: its reasoning, then content or calls."""

from router.chat.replies.dialects import Dialect, literal
from router.chat.replies.events import Marker
from router.chat.replies.parser import Thought
from router.request import ToolChoice

# A control token is no text, so only the rules that name one let it through.
_TEXT = "TEXT: /(?s:.*)/\nGAP: /\\n\\n/"


def write_grammar(
    dialect: Dialect,
    thought: Thought,
    choice: ToolChoice,
    calls: list[str],
    answer: str | None,
) -> str:
    """`calls` has a rule for each tool that may be called, and `answer` one for the content."""
    token, text = dialect.token(Marker.CALLS), dialect.text_opener
    openers = [f"<[{token}]>"] * (token is not None) + ([literal(text)] if text else [])
    rules = [_TEXT, f"answer: {answer}" if answer else ""]
    if calls:
        rules += [f"opener: {' | '.join(openers)}", f"rest: {dialect.rest(choice.parallel)}"]
        rules.append("call: " + "\n  | ".join(calls))

    if calls and choice.mode == "required":
        bodies = ["opener rest"]
    elif answer:
        bodies = ["answer", *["opener rest"] * bool(calls)]
    elif calls:
        bodies = ["TEXT", *[f"TEXT <[{token}]> rest"] * (token is not None)]
        if text:
            bodies.append("preface rest")
            rules.append(f"preface[lazy]: TEXT {literal(text)}")
    else:
        bodies = ["PROSE"]
        rules.append(f"PROSE: TEXT & ~(TEXT {literal(text)} TEXT)" if text else "PROSE: TEXT")
    is_free = not answer and (not calls or choice.mode == "auto")
    start = _start(dialect, thought, is_free)
    if calls and thought is Thought.OPEN and dialect.calls_end_reasoning:
        start += " | TEXT opener rest"
    return "\n".join([f"start: {start}", f"body: {' | '.join(bodies)}", *rules])


def _start(dialect: Dialect, thought: Thought, is_free: bool) -> str:
    if thought is Thought.NONE:
        return "body"
    begin, end = (f"<[{dialect.token(marker)}]>" for marker in (Marker.THINK, Marker.THINK_END))
    reasoning = f"TEXT {end}{' GAP' * (dialect.trims and not is_free)}"
    return f"{reasoning} body" if thought is Thought.OPEN else f"({begin} {reasoning})? body"
