"""A result as static HTML, with no script and no outside request.

Text takes its colour from the page, and rules are translucent grey, so it reads on light and dark themes.
"""

from __future__ import annotations

import base64
from html import escape

import xarray as xr

from advisor_nb.results import integrity
from advisor_nb.views import bars, canvas, report, roofline, roofline_data, text

_NOTEBOOK_ROWS = 12
_PAGE_ROWS = 200
_NAME_WIDTH = 64
_TOOLTIP_WIDTH = 2000

_STYLE = """
.advisor-nb { line-height: 1.45; }
.advisor-nb p { margin: 0.15em 0; }
.advisor-nb .headline { font-size: 1.1em; }
.advisor-nb .warning { border-left: 3px solid #e69f00; padding-left: 0.5em; }
.advisor-nb .note { opacity: 0.75; font-size: 0.9em; }
.advisor-nb img { display: block; max-width: 100%; height: auto; margin: 0.8em 0; border-radius: 4px; }
.advisor-nb .scroll { overflow-x: auto; margin-top: 0.8em; }
.advisor-nb table { border-collapse: collapse; table-layout: auto; margin: 0; color: inherit;
  font-size: 0.9em; font-variant-numeric: tabular-nums; }
.advisor-nb caption { caption-side: top; text-align: left; font-weight: bold; color: inherit;
  padding: 0.3em 0; }
.advisor-nb table th, .advisor-nb table td { padding: 0.2em 0.6em; max-width: none; white-space: nowrap;
  text-align: right; border-bottom: 1px solid rgba(128, 128, 128, 0.3); }
.advisor-nb table .words { text-align: left; }
"""
_PAGE_STYLE = ":root { color-scheme: light dark; } body { font: 15px system-ui, sans-serif; margin: 1.5em; }"


def chart_png(ds: xr.Dataset) -> str | None:
    """The chart that suits the result, in base64, or None if there is nothing to draw."""
    if "offloaded" in ds and ds["offloaded"].any():
        draw = bars.offload
    elif roofline_data.has_float_roofs(ds):
        draw = roofline.draw
    elif not integrity.is_roofs_only(ds) and (ds["self_time"] > 0).any():
        draw = bars.hotspots
    else:
        return None
    return base64.b64encode(canvas.render(lambda: draw(ds, None))).decode("ascii")


def fragment(ds: xr.Dataset, png: str | None) -> str:
    """The summary, the chart from `chart_png` and the tables, for a notebook's output."""
    return _body(report.build(ds, _NOTEBOOK_ROWS), png)


def page(ds: xr.Dataset) -> str:
    """A self-contained document, with longer tables."""
    content = report.build(ds, _PAGE_ROWS)
    return (
        '<!DOCTYPE html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1"><link rel="icon" href="data:,">'
        f"<title>{escape(content.headlines[0])}</title><style>{_PAGE_STYLE}</style></head>\n"
        f"<body>{_body(content, chart_png(ds))}</body></html>\n"
    )


def _body(content: report.Report, png: str | None) -> str:
    parts = [f'<p class="headline"><strong>{_literal(line)}</strong></p>' for line in content.headlines]
    parts += [f"<p>{_literal(line)}</p>" for line in content.facts]
    parts += [f'<p class="warning">Warning: {_literal(line)}</p>' for line in content.warnings]
    if png:
        parts.append(
            f'<img alt="Chart of the figures in the tables below" width="{canvas.WIDTH_PX}" '
            f'src="data:image/png;base64,{png}">'
        )
    parts += [_table(table) for table in content.tables]
    notes = report.legend(column for table in content.tables for column in table.columns)
    parts += [f'<p class="note">{_literal(note)}</p>' for note in notes]
    body = "\n".join(parts)
    return f'<div class="advisor-nb tex2jax_ignore mathjax_ignore"><style>{_STYLE}</style>\n{body}\n</div>'


def _table(table: report.Table) -> str:
    names, *columns = table.columns
    head = "".join(f'<th scope="col"{_align(c)}>{_literal(c.title)}</th>' for c in table.columns)
    rows = []
    for row, name in enumerate(names.cells):
        tooltip = escape(text.elide(name, _TOOLTIP_WIDTH))
        cells = [f'<td class="words" title="{tooltip}">{_literal(text.short_name(name, _NAME_WIDTH))}</td>']
        cells += [f"<td{_align(column)}>{_literal(column.marked[row])}</td>" for column in columns]
        rows.append(f"<tr>{''.join(cells)}</tr>")
    more = f'<p class="note">and {table.rows_left_out:,} more</p>' if table.rows_left_out else ""
    return (
        f'<div class="scroll"><table><caption>{_literal(table.title)}</caption>'
        f"<thead><tr>{head}</tr></thead><tbody>{''.join(rows)}</tbody></table></div>{more}"
    )


def _align(column: report.Column) -> str:
    return "" if column.numeric else ' class="words"'


def _literal(words: str) -> str:
    """Not every front end honours the classes that turn MathJax off, but none pairs `$` across elements."""
    return escape(words).replace("$", "<span>$</span>")
