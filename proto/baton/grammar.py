"""The llguidance settings shared by routers, which check grammars, and workers, which run them."""

from llguidance import LLParserLimits

# These are above llguidance's defaults, which a few hundred tools would exceed.
LIMITS = LLParserLimits(
    max_items_in_row=10_000,
    initial_lexer_fuel=20_000_000,
    step_lexer_fuel=2_000_000,
    step_max_items=500_000,
    max_grammar_size=5_000_000,
    verbose_errors=False,
)

# A slice is a set of tokens that a mask can allow at once. llguidance's defaults have only three
# string lengths, so a string with a short `maxLength` would be checked token by token. Angle
# brackets are left out, since they end the keys and raw strings of XML-style tool arguments.
_IN_STRING = r'[^"\\<>\x00-\x1F\x7F]'
SLICES = [
    r"[\x20\x0A\x0D\x09]+",
    *(f"{_IN_STRING}{{1,{length}}}" for length in (3, 5, 7, 10, 14, 30)),
    f"{_IN_STRING}+",
]


def summarize_error(error: str) -> str:
    """Shortens llguidance's error, dropping positions in a grammar that the client never saw."""
    lines = [line.strip() for line in error.splitlines() if line.strip()] or [""]
    cause = next((line for line in lines if line.startswith("error: ")), "").removeprefix("error:")
    return (lines[0].rpartition("failed to compile JSON schema: ")[2] + cause)[:300].rstrip(".")
