"""The settings under which routers check grammars and workers run them."""

from llguidance import LLParserLimits

# Above llguidance's own, which a few hundred tools would pass.
LIMITS = LLParserLimits(
    max_items_in_row=10_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=2_000_000,
    step_max_items=500_000,
    max_grammar_size=5_000_000,
    verbose_errors=False,
)

# Sets of tokens that a mask can take whole. llguidance has only three lengths of string, which
# leaves one with a short `maxLength` to be checked token by token. Angle brackets are left out,
# since they end the keys and raw strings of arguments that are written between tags.
_IN_STRING = r'[^"\\<>\x00-\x1F\x7F]'
SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_IN_STRING}{{1,{length}}}" for length in (3, 5, 7, 10, 14, 30)),
    f"{_IN_STRING}+",
]


def complaint(error: str) -> str:
    """What llguidance objects to, without the place in a grammar that the client never saw."""
    lines = [line.strip() for line in error.splitlines() if line.strip()] or [""]
    cause = next((line for line in lines if line.startswith("error: ")), "").removeprefix("error:")
    return (lines[0].rpartition("failed to compile JSON schema: ")[2] + cause)[:300].rstrip(".")
