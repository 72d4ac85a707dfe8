"""Results as JSON and CSV files."""

from __future__ import annotations

import csv
import io
import json
import math
from itertools import repeat
from typing import Any

import numpy as np

from fgdsl.display.frames import Summary, header, summaries
from fgdsl.files.text import PathLike, extension_among, write_text
from fgdsl.runtime.results import Result

FORMATS = (".json", ".csv")
_ACCOUNT = (
    "log_evidence log_joint normalised exact approximations converged iterations remarks observed ignored history"
)
_FORMULA = ("=", "+", "-", "@", "\t", "\r", "\n")  # a spreadsheet would run a cell that begins so


def write(result: Result[Any], path: PathLike) -> None:
    write_text(path, as_json(result) if extension_among(FORMATS, path) == ".json" else as_csv(result))


def as_json(result: Result[Any]) -> str:
    """Strict JSON, with null for what is infinite or undefined."""
    content = {
        "variables": {each.name: _entry(each) for each in summaries(result, list(result))},
        "params": {name: _finite(value) for name, value in result.params.items()},
        **{key: _finite(getattr(result, key)) for key in _ACCOUNT.split() if hasattr(result, key)},
    }
    return json.dumps(content, ensure_ascii=False, allow_nan=False, default=str) + "\n"


def _entry(summary: Summary) -> dict[str, Any]:
    entry: dict[str, Any] = {"axes": {axis: list(labels) for axis, labels in summary.axes.items()}}
    entry |= {} if summary.states is None else {"states": summary.states}
    return entry | {statistic: _finite(values) for statistic, values in summary.statistics.items()}


def _finite(value: Any) -> Any:
    array = np.asarray(value)
    return (np.where(np.isfinite(array), array, np.array(None)) if array.dtype.kind == "f" else array).tolist()


def as_csv(result: Result[Any]) -> str:
    """The table of `to_frame`."""
    tables = [summary.columns() for summary in summaries(result)]
    names, text = header(tables), io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(_cell, names))
    for table in tables:
        columns = (map(_cell, table[name].tolist()) if name in table else repeat(None) for name in names)
        writer.writerows(zip(*columns, strict=False))
    return text.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, str):
        return f"'{value}" if value.lstrip(" ").startswith(_FORMULA) else value
    return None if isinstance(value, float) and math.isnan(value) else value
