"""Results go to standard output, and all else to standard error."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Column, Table


def note(text: str) -> None:
    print(_printable(text), file=sys.stderr, flush=True)


def show_json(value: Any) -> None:
    show_bytes(msgspec.json.format(msgspec.json.encode(value)) + b"\n")


def show_bytes(data: bytes) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(data)
    sys.stdout.flush()


def show_table(titles: Sequence[str], rows: Iterable[Sequence[Any]], text_columns: int) -> None:
    """Never wraps, so ids and amounts stay whole. Columns after `text_columns` are numeric."""
    columns = [
        Column(title, justify="left" if index < text_columns else "right")
        for index, title in enumerate(titles)
    ]
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(f"{c:,}" if isinstance(c, int) else _printable(c) for c in row))
    Console(markup=False, emoji=False, highlight=False, width=10_000).print(table)


def _printable(text: str) -> str:
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
