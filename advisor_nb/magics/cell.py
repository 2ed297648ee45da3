"""A Python cell as a function that runs it in the user's namespace.

The cell is compiled and evaluated here, because a nested `run_cell` reports success after an exception.
"""

from __future__ import annotations

import ast
import inspect
from types import CodeType, TracebackType
from typing import Any

from advisor_nb.errors import UsageError


class Cell:
    """Compiled on creation, so that a syntax error comes before any collection."""

    def __init__(self, shell: Any, text: str) -> None:
        self.__qualname__ = "cell"
        self.value: object = None
        """What the cell would display: its last expression, unless a semicolon ends it."""
        self._shell = shell
        source = shell.transform_cell(text)
        # IPython 9 moves the count on before a cell runs, and IPython 8 after; the history is right in both.
        number = len(shell.history_manager.input_hist_raw) - 1 if shell.history_manager else 0
        self._file = shell.compile.cache(source, number, raw_code=text)
        statements = shell.transform_ast(shell.compile.ast_parse(source, self._file)).body
        last = None
        ends_in_expression = statements and isinstance(statements[-1], ast.Expr)
        if ends_in_expression and not shell.displayhook.semicolon_at_end_of_expression(source):
            last = statements.pop().value
        # One by one, as IPython does: a __future__ import need not come first, and a string is no docstring.
        self._statements = [self._compiled(ast.Module([node], []), "exec") for node in statements]
        self._last = last and self._compiled(ast.Expression(last), "eval")

    def _compiled(self, tree: ast.AST, mode: str) -> CodeType:
        with self._shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT):
            code: CodeType = self._shell.compile(tree, self._file, mode)
        if code.co_flags & inspect.CO_COROUTINE:
            raise UsageError("A measured cell cannot await. Await in an earlier cell, and measure the rest.")
        return code

    def __call__(self) -> None:
        namespaces = self._shell.user_global_ns, self._shell.user_ns
        for code in self._statements:
            exec(code, *namespaces)
        if self._last is not None:
            self.value = eval(self._last, *namespaces)

    def own_frames(self, traceback: TracebackType | None) -> TracebackType | None:
        """The traceback from the cell's first frame on, or None if it does not pass through the cell."""
        while traceback is not None and traceback.tb_frame.f_code.co_filename != self._file:
            traceback = traceback.tb_next
        return traceback
