"""A progress bar for a terminal or a notebook. It appears at the first report, and leaves no trace."""

from __future__ import annotations

import html
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

Report = Callable[[int, int, str], None]
"""Takes the steps done, the steps in all, and the current step's name."""


@contextmanager
def progress_bar(title: str) -> Iterator[Report]:
    with ExitStack() as stack:
        draw: Report | None = None

        def report(done: int, total: int, step: str) -> None:
            nonlocal draw
            draw = draw or stack.enter_context(_bar(title))
            draw(done, total, step)

        yield report


def _bar(title: str) -> AbstractContextManager[Report]:
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return _notebook_bar(title, shell) if hasattr(shell, "kernel") else _terminal_bar(title)


@contextmanager
def _notebook_bar(title: str, shell: Any) -> Iterator[Report]:
    from uuid import uuid4

    transient = {"display_id": uuid4().hex}

    def report(done: int, total: int, step: str) -> None:
        bar = f'<progress value="{done}" max="{total}"></progress>'
        bundle = {
            "text/plain": f"{title}: {done}/{total} {step}",
            "text/html": f"{html.escape(title)} {bar} {html.escape(step)}",
        }
        shell.display_pub.publish(bundle, transient=transient, update=True)

    shell.display_pub.publish({"text/plain": title}, transient=transient)
    try:
        yield report
    finally:
        # clear_output would also take what the cell printed earlier.
        shell.display_pub.publish({"text/plain": ""}, transient=transient, update=True)


@contextmanager
def _terminal_bar(title: str) -> Iterator[Report]:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console = Console(stderr=True)
    if not console.is_terminal:
        print(f"{title}...", file=sys.stderr, flush=True)
        yield lambda done, total, step: None
        return
    columns = TextColumn(title), BarColumn(), TextColumn("{task.description}", markup=False)
    # A refreshing thread would take a core from what is being measured.
    with Progress(*columns, console=console, transient=True, auto_refresh=False) as bar:
        task = bar.add_task("")
        yield lambda done, total, step: bar.update(
            task, completed=done, total=total, description=step, refresh=True
        )
