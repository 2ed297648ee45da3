"""The line and cell magics: parse, call the analysis, display."""

from __future__ import annotations

import keyword
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from IPython.core.magic import needs_local_scope, no_var_expand

from advisor_nb.analyses.api import load
from advisor_nb.analyses.catalog import ANALYSES, Analysis
from advisor_nb.analyses.compiling import LANGUAGES
from advisor_nb.analyses.pipeline import analyse
from advisor_nb.analyses.targets import Source
from advisor_nb.errors import AdvisorError, ProgramError, UsageError
from advisor_nb.magics import words
from advisor_nb.magics.cell import Cell
from advisor_nb.options import AnalysisParser, Request
from advisor_nb.views import notebook


def load_ipython_extension(shell: Any) -> None:
    for analysis in ANALYSES:
        shell.register_magic_function(_magic(shell, analysis), "line_cell", analysis.magic)
    notebook.register(shell)


def unload_ipython_extension(shell: Any) -> None:
    for analysis in ANALYSES:
        for table in shell.magics_manager.magics.values():
            table.pop(analysis.magic, None)
    notebook.unregister(shell)


def _magic(shell: Any, analysis: Analysis) -> Callable[..., object]:
    parser = AnalysisParser(
        f"%{analysis.magic}",
        f"{analysis.summary} As %%{analysis.magic}, the target is the cell.",
        analysis.options,
        output="NAME",
        output_help="a variable to hold the result",
    )

    def magic(line: str, cell: str | None = None, local_ns: dict[str, Any] | None = None) -> object:
        __tracebackhide__ = True
        namespace = ChainMap(local_ns or {}, shell.user_ns, shell.user_global_ns)
        try:
            request = parser.request(words.split(line, namespace))
            return None if request is None else _run(shell, analysis, request, cell, namespace)
        except AdvisorError as error:
            # IPython's hook for showing an error: the message says it all, and our frames would bury it.
            vars(error)["_render_traceback_"] = partial(list, [f"{type(error).__name__}: {error}"])
            raise
        except SyntaxError as error:
            if not hasattr(error, "result"):  # The cell did not compile, so every frame is ours.
                error.__traceback__ = None
            raise

    magic.__doc__ = parser.format_help()
    decorated: Callable[..., object] = no_var_expand(needs_local_scope(magic))
    return decorated


def _run(
    shell: Any, analysis: Analysis, request: Request, cell: str | None, namespace: Mapping[str, Any]
) -> object:
    __tracebackhide__ = True
    variable = request.output
    if variable is not None and (not variable.isidentifier() or keyword.iskeyword(variable)):
        raise UsageError(
            f"In a magic, -o names a variable, and {variable!r} cannot be one. "
            "For a file, write -o run, and then run.advisor.save('run.nc')."
        )
    _check_one_target(analysis, request, cell)
    if request.print_command:
        print(_shell_lines(analysis, request, cell))
        return None

    target = _target(shell, request, cell, namespace)
    outcome = analyse(analysis, target, request.options)
    if variable is not None:
        shell.user_ns[variable] = outcome.result
    failure, value = outcome.failure, None
    if isinstance(target, Cell):
        value = target.value
        if failure is not None:
            failure.__traceback__ = target.own_frames(failure.__traceback__) or failure.__traceback__
    if failure is None and value is None:
        return outcome.result
    if failure is None or isinstance(failure, ProgramError):
        from IPython.display import display

        display(outcome.result)  # type: ignore[no-untyped-call]
    if failure is not None:
        raise failure
    return value


def _check_one_target(analysis: Analysis, request: Request, cell: str | None) -> None:
    if cell is None:
        if not request.earlier and not request.command:
            raise UsageError(
                f"%{analysis.magic} has no target. Give a command after --, or the name of a result, "
                f"or put %%{analysis.magic} at the top of a cell."
            )
    elif request.earlier or (request.command and request.options.lang is None):
        raise UsageError(
            f"%%{analysis.magic} measures its cell, but the line names another target. "
            f"Write %{analysis.magic} for that one, or add --lang if the cell is a program."
        )


def _target(shell: Any, request: Request, cell: str | None, namespace: Mapping[str, Any]) -> Any:
    if cell is not None:
        return Source(cell, request.command) if request.options.lang else Cell(shell, cell)
    if request.earlier is None:
        return request.command
    if request.earlier in namespace:
        return namespace[request.earlier]
    if request.earlier.endswith(".nc"):
        return load(request.earlier)
    raise UsageError(
        f"There is no result named {request.earlier}. A program goes after --, "
        "and Python code goes in the cell below a %% magic."
    )


def _shell_lines(analysis: Analysis, request: Request, cell: str | None) -> str:
    """The request as lines of a job script, in which each variable has become a file of that name."""

    def file(name: str | None) -> str | None:
        return name if name is None or name.endswith(".nc") else f"{name}.nc"

    request = replace(request, output=file(request.output), earlier=file(request.earlier))
    if cell is None:
        return analysis.command_line(request)
    if request.options.lang is None:
        raise UsageError(
            "A Python cell uses the kernel's variables, so no command is equivalent. "
            "Save it as a script, and give -- python script.py to the line magic."
        )
    source = LANGUAGES[request.options.lang].cell_file
    command = analysis.command_line(replace(request, command=(source, *request.command)))
    return f"cat > {source} <<'END_OF_CELL'\n{cell.rstrip()}\nEND_OF_CELL\n{command}"
