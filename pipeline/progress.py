"""A progress bar for long fits, where a person is watching."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module

_QUIET_SECONDS = 1.0

Update = Callable[[int, str], None]  # how much is done, and a note


def _open_bar(stack: ExitStack, label: str, total: int, done: int) -> Update:
    from rich import progress
    from rich.console import Console

    console = Console(stderr=True)
    columns = (
        progress.TextColumn(label),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.description}"),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    bar = progress.Progress(*columns, console=console, redirect_stdout=False)
    task = bar.add_task("", total=total, completed=done)
    shown = None
    if console.is_jupyter:  # Rich's own live display would need ipywidgets there
        shown = import_module("IPython.display").display(bar.get_renderable(), display_id=True)
    elif console.is_terminal:
        stack.enter_context(bar)

    def update(done: int, note: str) -> None:
        bar.update(task, completed=done, description=note)
        if shown:
            shown.update(bar.get_renderable())

    return update


@contextmanager
def progress_bar(label: str, total: int, *, show: bool) -> Iterator[Update]:
    """Nothing appears in the first second, or outside a terminal or notebook."""
    began = time.monotonic()
    bar: Update | None = None
    with ExitStack() as stack:

        def update(done: int, note: str) -> None:
            nonlocal bar
            if bar is None and show and done < total and time.monotonic() - began > _QUIET_SECONDS:
                bar = _open_bar(stack, label, total, done)
            if bar is not None:
                bar(done, note)

        yield update
