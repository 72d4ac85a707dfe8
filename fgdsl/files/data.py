"""Data files, by their extension."""

from __future__ import annotations

import glob
import json
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from fgdsl.arrays import Array
from fgdsl.errors import DataError
from fgdsl.files import tables
from fgdsl.files.text import PathLike, read_text

TABLES = (".csv", ".tsv", ".txt")
ARRAYS = (".npy", ".alist")
FORMATS = (*TABLES, ".parquet", ".json", ".npz", *ARRAYS)


def read_named(path: PathLike, labels: Collection[str] = ()) -> dict[str, Any]:
    """A table's columns, or the keys of a JSON object or an .npz file. A JSON list of objects is a table."""
    extension = _extension(path)
    if extension in TABLES:
        return tables.read_columns(path, labels)
    if extension == ".parquet":
        return _read_parquet(path)
    content = None if extension in ARRAYS else read_array(path) if extension == ".json" else _read_numpy(path)
    if isinstance(content, list) and content and all(isinstance(record, dict) for record in content):
        names = dict.fromkeys(name for record in content for name in record)
        return {name: [record.get(name) for record in content] for name in names}
    if not isinstance(content, dict):
        raise DataError(f"{path} has no names in it; give it one, as in NAME={path}")
    return content


def read_array(path: PathLike) -> Any:
    """The whole file as one value. A table is a matrix, or a vector if it has one column."""
    extension = _extension(path)
    if extension in TABLES:
        return tables.read_matrix(path)
    if extension == ".parquet":
        return tables.side_by_side(_read_parquet(path), path)
    if extension == ".json":
        return _read_json(path)
    if extension == ".alist":
        from fgdsl.files.alist import read_alist

        return read_alist(path)
    content = _read_numpy(path)
    if not isinstance(content, dict):
        return content
    if len(content) != 1:
        raise DataError(f"{path} holds {len(content)} arrays ({', '.join(content)}), where one was expected")
    return next(iter(content.values()))


def _extension(path: PathLike) -> str:
    extension = Path(path).suffix.lower()
    if extension not in FORMATS:
        raise DataError(f"cannot read {path}: a data file's name must end in one of {', '.join(FORMATS)}")
    return extension


def _read_json(path: PathLike) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping = dict(pairs)
        if len(mapping) < len(pairs):
            raise DataError(f"{path} has the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} twice")
        return mapping

    try:
        return json.loads(read_text(path, DataError), object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not valid JSON: {error}") from None


def _read_numpy(path: PathLike) -> Array | dict[str, Array]:
    try:
        with open(path, "rb") as file:
            content = np.load(file, allow_pickle=False)
            return content if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise DataError(
            f"{path} is damaged, is not a numpy file, or holds Python objects, which are never unpickled; "
            "save arrays of numbers or of dtype str"
        ) from None


def _read_parquet(path: PathLike) -> dict[str, Any]:
    import duckdb

    if not Path(path).is_file():
        raise DataError(f"cannot read {path}: No such file")
    try:
        with tables.connect() as connection:
            table = connection.read_parquet(glob.escape(str(Path(path).resolve())), hive_partitioning=False)
            kinds, columns = dict(zip(table.columns, map(str, table.types), strict=True)), table.fetchnumpy()
    except duckdb.Error as error:
        raise DataError(f"cannot read {path} as Parquet: {str(error).splitlines()[0]}") from None
    return {name: _plain(columns[name], kinds[name]) for name in columns if not name.startswith("__index_level_")}


def _plain(column: Any, kind: str) -> Any:
    """A column from DuckDB without its mask, in the types that a text table gives."""
    if column.dtype.kind == "M":
        return np.ma.filled(column, np.datetime64("NaT")).astype("datetime64[D]" if kind == "DATE" else column.dtype)
    if column.dtype.kind in "iu" and not np.ma.is_masked(column) and column.max(initial=0) < 2**63:
        return np.asarray(column, dtype=np.int64)
    if column.dtype.kind in "biuf":
        return np.ma.filled(column.astype(float), np.nan)
    cells = column.tolist()
    if kind.endswith("]"):  # a list in each row
        return [None if cell is None else cell.tolist() for cell in cells]
    return np.array([None if cell is None else str(cell) for cell in cells], dtype=object)
