"""Tables in text files, as programs and spreadsheets save them.

DuckDB's sniffer proposes the separator and the header's row. The cells are then read strictly, so that no row with
data in it is dropped and every refusal has a line number.
"""

from __future__ import annotations

import csv
import re
import tempfile
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from fgdsl.arrays import Array
from fgdsl.errors import DataError
from fgdsl.files.text import PathLike, read_text

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

SAMPLE_LINES = 200
NO_TEXT = frozenset(["", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NaT", "NULL"])
NO_NUMBER = NO_TEXT | {"na", "NAN", "null", "None"}
TRUTHS = frozenset(["true", "false", "yes", "no"])
INDEX_NAMES = ("", "Unnamed: 0")


def _number(point: str, group: str) -> re.Pattern[str]:
    whole = rf"\d+|[1-9]\d{{0,2}}(?:[{group}'\u00a0\u202f]\d{{3}})+"
    return re.compile(rf"[-+−]?(?:(?:(?:{whole})(?:[{point}]\d*)?|[{point}]\d+)(?:e[-+]?\d+)?|inf|infinity)", re.I)


NUMBER = {".": _number(".", ","), ",": _number(",", ".")}  # by the decimal mark
TO_PLAIN = {mark: str.maketrans(f"{mark}−", ".-", f"{group}'\u00a0\u202f") for mark, group in (".,", ",.")}
DATE = re.compile(r"\d{4}-\d\d-\d\d(?:[ T]\d\d:\d\d(?::\d\d(?:\.\d{1,9})?)?)?")
TOTAL = re.compile(r"((grand )?totals?|sum):?", re.I)
CODE = re.compile(r"\n0\d+\n|_")  # in cells between newlines: 007 and 2019_1 are labels, though float() takes them
COMMA_IN_NUMBER = re.compile(r"((?:^|[;\t|]) *[-+−]?[\d.]+),(?=\d+(?:[eE][-+]?\d+)? *(?:[;\t|]|$))")


@dataclass
class Table:
    path: PathLike
    rows: list[list[str]]
    lines: list[int]  # each row's, in the file
    gaps: list[tuple[int, int]]  # each empty row's line and number of cells

    def error(self, row: int, message: str) -> DataError:
        return DataError(f"{self.path}, line {self.lines[row]}: {message}")

    def without_first(self, count: int) -> Table:
        return Table(self.path, self.rows[count:], self.lines[count:], self.gaps)


class Columns(dict[str, Array]):
    """Columns by name, with the line of the file on which each row begins."""

    lines: Sequence[int] = ()


def read_columns(path: PathLike, labels: Collection[str] = ()) -> Columns:
    """The columns by the names in the header. Those named in `labels` are text as it stands, even NA or 1001."""
    table = _read_table(path, named=True)
    if all(_is_value(cell) for cell in table.rows[0] if cell):
        raise table.error(0, f"the columns have no names; add a header, or name the whole file, as in NAME={path}")
    return _columns(table, header=True, gaps_may_be_data=False, labels=labels)


def read_matrix(path: PathLike) -> Array:
    """The cells below the header, if there is one: a matrix, or a vector for one column."""
    table = _read_table(path, named=False)
    return side_by_side(_columns(table, _has_header(table), gaps_may_be_data=True), path)


def side_by_side(columns: dict[str, Array], path: PathLike) -> Array:
    if len(columns) == 1:
        return next(iter(columns.values()))
    if not columns or any(isinstance(column, list) for column in columns.values()):
        raise DataError(f"{path} is not a matrix: it needs columns of single values")
    others = [name for name, column in columns.items() if column.dtype.kind not in "if"]
    if others and (len(others) < len(columns) or len({columns[name].dtype.kind for name in others}) > 1):
        column = columns[others[0]]
        word = next((cell for cell in column if cell is not None and not _is_number(str(cell))), column[0])
        raise DataError(f"{path} is not a matrix of numbers: column {others[0]} holds {str(word)!r}")
    return np.column_stack(list(columns.values()))


def connect() -> DuckDBPyConnection:
    import duckdb

    return duckdb.connect(config={"autoinstall_known_extensions": False, "autoload_known_extensions": False})


def _read_table(path: PathLike, named: bool) -> Table:
    """The rows from the header on, with their cells stripped."""
    text = read_text(path, DataError)
    lines = text.split("\n")
    sample = list(islice(filter(str.strip, lines), SAMPLE_LINES))
    separator, preamble = _layout(sample, path, named)
    table = Table(path, [], [], [])
    padding = " " if separator == " " else ""
    reader = csv.reader((line.strip(padding) + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            cells = list(map(str.strip, row))
            if any(cells) or lines[line - 1] == '""':  # the latter is how programs write a lone missing cell
                table.rows.append(cells)
                table.lines.append(line)
            else:
                table.gaps.append((line, len(cells)))
            line = reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"{path}, line {line}: {error}; is a quote left open?") from None
    if not table.rows:
        raise DataError(f"{path} is empty")
    if row and row[-1].endswith("\n") and text.count('"') % 2:
        raise table.error(-1, "a quote is never closed")
    return table.without_first(_title_rows(table.rows, preamble))


def _layout(sample: list[str], path: PathLike, named: bool) -> tuple[str, int]:
    """The separator, and how many rows the sniffer finds above the table."""
    if len(sample) > 1 and "," not in sample[0] and not _is_number(sample[0].strip()):
        below = [line.strip() for line in sample[1:]]
        if "," in "".join(below) and all(line in NO_NUMBER or NUMBER[","].fullmatch(line) for line in below):
            if not named:
                raise DataError(
                    f"{path}: cannot tell if its commas are decimal or part two columns; use decimal points"
                )
            return ";", 0
    if any(re.search(r"[;\t|]", line) for line in sample):
        return _sniff([COMMA_IN_NUMBER.sub(r"\1.", line) if re.search(r"[;\t|]", line) else line for line in sample])
    if len({line.count(",") for line in sample}) > 1 and "," in sample[-1]:
        return _sniff(sample)
    words = sample[-1].split() if sample else []
    return " " if len(words) > 1 and all(word in NO_NUMBER or _is_number(word) for word in words) else ",", 0


def _sniff(sample: list[str]) -> tuple[str, int]:
    import duckdb

    with tempfile.TemporaryDirectory() as folder, connect() as connection:
        file = Path(folder, "sample.csv")  # DuckDB would take the user's path for a pattern
        file.write_text("\n".join(sample) + "\n", encoding="utf-8")
        for options in "", ", ignore_errors=true, null_padding=true":  # the second finds a ragged table's separator
            query = f"select Delimiter, SkipRows, len(Columns) from sniff_csv(?, comment=''{options})"
            try:
                ((separator, skipped, width),) = connection.execute(query, [str(file)]).fetchall()
            except duckdb.Error:
                continue
            if width > 1:
                return separator, skipped
    return ",", 0


def _title_rows(rows: list[list[str]], preamble: int) -> int:
    """The sniffer's preamble if a header follows it, and rows of one word above a wider table, padded or not."""
    followed = preamble + 1 < len(rows) and any(map(_is_value, rows[preamble + 1]))
    count = preamble if followed and not any(map(_is_value, rows[preamble])) else 0
    for first in range(count, len(rows)):
        if any(rows[first][1:]):
            return count if any(map(_is_value, rows[first])) else first
        if _is_value(rows[first][0]):
            break
    return count


def _is_number(cell: str) -> bool:
    return any(pattern.fullmatch(cell) for pattern in NUMBER.values())


def _is_value(cell: str) -> bool:
    """Whether the cell is plainly no column's name."""
    return _is_number(cell) or cell.lower() in TRUTHS or bool(DATE.fullmatch(cell))


def _has_header(table: Table) -> bool:
    first, *below = table.rows
    counting = list(map(str, range(len(first))))  # the names that pandas gives to an array's columns
    if len(first) > 1 and first == ["", *counting[:-1]]:
        return True
    if len(first) > 2 and first == counting and below and not any("".join(row).isdigit() for row in below):
        raise table.error(0, "cannot tell if 0, 1, 2, ... is a header; remove it, or write the data as 0.0, 1.0, 2.0")
    words = [cell for cell in first if cell not in NO_NUMBER and not _is_value(cell)]
    if not words or any(map(_is_value, first)):
        return False
    if not below or any(_is_value(cell) for row in below[:SAMPLE_LINES] for cell in row):
        return True
    if set(words) & {cell for row in below for cell in row}:
        return False
    raise table.error(0, f"cannot tell if {words[0]!r} is a header or a label; bind the file by its columns' names")


def _columns(table: Table, header: bool, gaps_may_be_data: bool, labels: Collection[str] = ()) -> Columns:
    width = _width(table)
    for line, size in table.gaps:
        if table.lines[0] < line < table.lines[-1] and (width == 1 or (gaps_may_be_data and size >= width)):
            raise DataError(f"{table.path}, line {line}: an empty row may be missing data; write NA, or delete the row")
    names = table.rows[0][:width] if header else [str(column + 1) for column in range(width)]
    body = table.without_first(header)
    cells = [[row[column] for row in body.rows] for column in range(width)]
    kept = [column for column in range(width) if names[column] not in INDEX_NAMES]
    for column in range(1, width):
        if not names[column] and any(cells[column]):
            raise table.error(0, f"column {column + 1} has no name")
    for name, count in Counter(names[column] for column in kept).items():
        if count > 1:
            raise table.error(0, f"{count} columns are named {name!r}")
    commas = any(_decimal_marks(column) == [","] for column in cells if "," in "".join(column))
    columns = Columns()
    for column in kept:
        if names[column] in labels:
            columns[names[column]] = np.array([cell or None for cell in cells[column]], dtype=object)
        else:
            columns[names[column]] = _typed(cells[column], body, commas)
    columns.lines = body.lines
    if len(body.rows) > 1 and any(map(TOTAL.fullmatch, body.rows[-1])) and any(map(_ends_in_sum, columns.values())):
        raise body.error(-1, "this row totals the others and would be read as data; delete it")
    return columns


def _ends_in_sum(column: Array) -> bool:
    return column.dtype.kind in "if" and bool(np.isclose(np.nansum(column[:-1]), column[-1], rtol=1e-3))


def _width(table: Table) -> int:
    """The number of columns, not counting trailing separators. Every row must have that many cells."""
    first = table.rows[0]
    width = len(first)
    while width > 1 and not any(any(row[width - 1 : width]) for row in table.rows):
        width -= 1
    for number, row in enumerate(table.rows):
        if len(row) < width or any(row[width:]):
            raise table.error(
                number,
                f"this row has {len(row)} cells, but line {table.lines[0]} has {len(first)}; "
                "write NA for a missing value, and quote a cell that holds the separator",
            )
    return width


def _decimal_marks(cells: Sequence[str]) -> list[str]:
    """The decimal marks with which every cell is a number or missing."""
    return [mark for mark, number in NUMBER.items() if all(c in NO_NUMBER or number.fullmatch(c) for c in cells)]


def _typed(cells: list[str], table: Table, commas: bool) -> Array:
    """Numbers, dates or text, whichever all the cells are. `commas` says that some column has decimal commas."""
    joined = "\n".join(["", *cells, ""])
    if not CODE.search(joined):
        numbers = None if commas and "." in joined else _numbers(cells)
        if numbers is None and (marks := _decimal_marks(cells)):
            mark = marks[0] if len(marks) == 1 else _settle_mark(cells, table, commas)
            numbers = _numbers([cell.translate(TO_PLAIN[mark]) for cell in cells])
        if numbers is not None:
            return numbers
    if all(cell in NO_TEXT or DATE.fullmatch(cell) for cell in cells):
        unit = "us" if ":" in joined else "D"
        try:
            return np.array(["NaT" if cell in NO_TEXT else cell for cell in cells], dtype=f"datetime64[{unit}]")
        except ValueError as error:
            raise DataError(f"{table.path}: {error}") from None
    return np.array([None if cell in NO_TEXT else cell for cell in cells], dtype=object)


def _settle_mark(cells: list[str], table: Table, commas: bool) -> str:
    """For a column that reads with either mark. In 1,234 the comma is decimal only if it is in another column."""
    doubtful = "." if commas else ","
    for row, cell in enumerate(cells):
        if doubtful in cell:
            raise table.error(
                row,
                f"{cell} may be {cell.replace(doubtful, '')} or a number with three decimals; "
                "save the file with decimal points and no thousands separators",
            )
    return "," if commas else "."


def _numbers(cells: list[str]) -> Array | None:
    """Integers if all are, else floats with NaN for missing; None for text, and for ids too long to hold exactly."""
    try:
        return np.array(cells, dtype=np.int64)
    except (ValueError, OverflowError):
        pass
    try:
        numbers = np.array(["nan" if cell in NO_NUMBER else cell for cell in cells], dtype=float)
    except ValueError:
        return None
    long_ids = (np.abs(numbers) > 2**53).any() and all(cell in NO_NUMBER or cell.isdigit() for cell in cells)
    return None if long_ids else numbers
