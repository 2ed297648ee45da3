"""Show results in IPython as a summary, a chart and tables, and leave every other Dataset as it was.

Registering imports neither xarray nor matplotlib, so that loading the extension stays quick.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import xarray as xr

_DATASET = "xarray.core.dataset.Dataset"


@dataclass(frozen=True)
class _Formatter:
    """Gives all of a result's formats at once, so that its chart is drawn once.

    When this returns None, IPython goes on to xarray's own display.
    """

    shell: Any
    previous: Callable[[xr.Dataset], object] | None

    def __call__(self, ds: xr.Dataset) -> object:
        if "advisor_nb_format" in ds.attrs:
            from advisor_nb.results import accessor, integrity  # noqa: F401  (registers `.advisor`)

            if integrity.is_whole(ds):
                return _bundle(ds, rich="text/html" in self.shell.display_formatter.active_types)
        return self.previous(ds) if self.previous else None


def register(shell: Any) -> None:
    """Install the display in an IPython shell. Doing so again changes nothing."""
    unregister(shell)
    formatters = shell.display_formatter.mimebundle_formatter
    previous = formatters.pop(_DATASET, None)
    formatters.for_type_by_name(*_DATASET.rsplit(".", 1), _Formatter(shell, previous))


def unregister(shell: Any) -> None:
    """Put back the display that `register` found."""
    formatters = shell.display_formatter.mimebundle_formatter
    current = formatters.pop(_DATASET, None)
    restored = current.previous if isinstance(current, _Formatter) else current
    if restored is not None:
        formatters.for_type_by_name(*_DATASET.rsplit(".", 1), restored)


def _bundle(ds: xr.Dataset, *, rich: bool) -> tuple[dict[str, str], dict[str, object]]:
    from advisor_nb.views import terminal

    data = {"text/plain": terminal.as_text(ds)}
    metadata: dict[str, object] = {}
    if rich:
        from advisor_nb.views import canvas, html

        png = html.chart_png(ds)
        data["text/html"] = html.fragment(ds, png)
        if png:
            data["image/png"], metadata["image/png"] = png, {"width": canvas.WIDTH_PX}
    return data, metadata
