"""What a notebook shows for a model, a program and a result."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterable
from html import escape
from typing import Any

from fgdsl.runtime import report
from fgdsl.runtime.results import Posterior, Result

MOST_STATEMENTS = 40  # of a model that is drawn unasked
MOST_LINES = 300


def model_html(model: Any) -> str:
    from fgdsl.display.highlighting import as_html

    return as_html(_shortened(repr(model)), "fg") + _picture(model, len(model._names.statements))


def program_html(program: Any) -> str:
    from fgdsl.display.highlighting import as_html

    source = f"<details><summary>source</summary>{as_html(_shortened(program.source), 'python')}</details>"
    return _picture(program, len(program.names.statements)) + source


def result_html(result: Result[Any]) -> str:
    if isinstance(result, Posterior):
        tables, account = list(report.tables(result)), result._account("log evidence", result.log_evidence)
        values, title = result.params, "learned"
    else:
        tables, account = [], result._account("log joint", getattr(result, "log_joint", None))
        values, title = {**result, **result.params}, "value"
    tables += [[["", title], *([name, report.array(value)] for name, value in values.items())]] * bool(values)
    markup = (f"<table>{_row('th', top)}{''.join(_row('td', row) for row in rows)}</table>" for top, *rows in tables)
    return f"<div>{''.join(markup)}<p>{'<br>'.join(map(_text, account))}</p></div>"


def _text(words: str) -> str:
    """Each dollar sign stands in an element of its own, or MathJax would set what lies between two as a formula."""
    return escape(words).replace("$", "<span>$</span>")


def _row(tag: str, cells: Iterable[str]) -> str:
    marked = "".join(f'<{tag} style="white-space: pre">{_text(cell)}</{tag}>' for cell in cells)
    return f"<tr>{marked}</tr>"


def _shortened(text: str) -> str:
    lines = text.splitlines()
    return "\n".join(lines[:MOST_LINES] + [f"# ... {len(lines) - MOST_LINES:,} more lines"] * (len(lines) > MOST_LINES))


def _picture(owner: Any, statements: int) -> str:
    if statements > MOST_STATEMENTS:
        return ""
    return f'<img alt="the factor graph" src="data:image/svg+xml;base64,{b64encode(owner.draw().encode()).decode()}">'
