"""Results go to standard output, and all else to standard error."""

import json
import math
from itertools import islice
from typing import Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Table
from rich.text import Text

Result = dict[str, Any]

_SHOWN = 20  # entries of a long list; JSON has all


def note(message: str) -> None:
    typer.echo(message, err=True)


def _plain(value: Any) -> Any:
    """As JSON can hold it."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value


def _words(value: Any) -> str:
    if isinstance(value, list):
        more = [f"and {len(value) - _SHOWN:,} more"] * (len(value) > _SHOWN)
        return ", ".join([*map(_words, value[:_SHOWN]), *more])
    text = f"{value:.6g}" if isinstance(value, float) else str(value)
    return text if text.isprintable() else repr(text)  # no control codes reach the terminal


def show(result: Result, as_json: bool) -> None:
    result = _plain(result)
    if as_json:
        typer.echo(json.dumps(result, indent=2, default=str))
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(overflow="fold")
    table.add_column(overflow="fold")
    for name, value in result.items():
        label = Text(name.replace("_", " "), style="bold")
        if not isinstance(value, dict):
            table.add_row(label, Text(_words(value)))
        elif value:
            table.add_row(label)
            for key, item in islice(value.items(), _SHOWN):
                table.add_row(Text(f"  {_words(key)}"), Text(_words(item)))
            if len(value) > _SHOWN:
                table.add_row(f"  and {len(value) - _SHOWN:,} more", "(see --json)")
    Console().print(table)
