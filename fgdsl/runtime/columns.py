"""Users' containers (lists, arrays, dicts, pandas, polars, sparse matrices) brought to one form."""

from __future__ import annotations

import re
import sys
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np

from fgdsl.arrays import Array, Integers, Mask
from fgdsl.caching import cached_property
from fgdsl.errors import DataError

Labels = list[Any]

MOST_COPIED = 1 << 14  # numbers under one name
_ISO_DATE = re.compile(r"\d{4}-\d\d(-\d\d([T ]\d\d:\d\d(:\d\d)?)?)?")  # they sort by time


@dataclass(eq=False)
class Column:
    """One named value of the data."""

    values: Array  # numbers with NaN for missing, or objects (labels) with None
    keys: tuple[Any, ...] = ()  # for each leading axis, the keys of a dict or the index of a Series
    aligned: bool = False  # it is in the order of its axes, whatever their labels
    keyed: bool = False  # it is a dict, so its order means nothing
    categories: Labels | None = None
    ordered: bool = False  # its labels have an order in time
    row_lengths: Integers | None = None  # set for ragged rows, which `values` holds end to end
    width: int | None = None  # the number of columns of the sparse matrix that marked them

    @property
    def rank(self) -> int:
        return self.values.ndim if self.row_lengths is None else 2

    @property
    def labelled(self) -> bool:
        return self.values.dtype.kind == "O"

    @cached_property
    def missing(self) -> Mask:
        if self.labelled:
            return np.asarray(np.equal(self.values, np.array(None)))
        return np.isnan(self.values) if self.values.dtype.kind == "f" else np.zeros(self.values.shape, bool)


class Data:
    """The data of one run. Values are converted when first asked for, so that unused ones may be anything."""

    def __init__(self, source: Any) -> None:
        if isinstance(source, np.ndarray) and source.dtype.names:
            source = {name: source[name] for name in source.dtype.names}
        if not (hasattr(source, "keys") or hasattr(source, "columns")):
            raise DataError(
                f"data must map names to values, as a dict or a DataFrame does; got {type(source).__name__}"
            )
        self.source = source
        keys = list(source.columns if hasattr(source, "columns") else source.keys())
        self.names: dict[str, Any] = {str(key): key for key in keys}
        if len(self.names) < len(keys):
            twice = next(name for name in self.names if sum(str(key) == name for key in keys) > 1)
            raise DataError(f"the data has two columns named {twice!r}")
        self._columns: dict[str, Column] = {}
        self._borrowed: dict[str, tuple[Array, bytes]] = {}

    @classmethod
    def of(cls, source: Any) -> Data:
        return source if isinstance(source, cls) else cls({} if source is None else source)

    def including(self, values: Mapping[str, Any]) -> Data:
        """With these values in place of its own. Plain arrays among them are in the order of their axes already."""
        return self.overlaid(
            {n: replace(_column(value), aligned=not hasattr(value, "keys")) for n, value in values.items()}
        )

    def raw(self, name: str) -> Any:
        """The value as the user gave it."""
        return self.source[self.names[name]]

    def overlaid(self, columns: Mapping[str, Column]) -> Data:
        data = Data({name: self.raw(name) for name in self.names} | dict(columns))
        data._columns = self._columns | dict(columns)
        return data

    def keyed_like(self, name: str, values: Any, labels: list[Any]) -> Any:
        """New values for a name, as a dict, Series or DataFrame if it came as one. `labels` orders their axes."""
        if name not in self.names:
            return values
        source = self.raw(name)
        keys = [own if order is None else order for own, order in zip(self[name].keys, labels, strict=False)]
        if hasattr(source, "reindex_like"):
            return type(source)(values, *keys).reindex_like(source)
        return _nested(values, keys)

    def repeat(self, names: Container[str], count: int) -> None:
        """Make columns of the scalars among these names."""
        for name in self.names:
            if name in names and not self[name].rank:
                self._columns[name] = Column(np.repeat(self[name].values, count))

    def detach(self, names: Iterable[str]) -> None:
        """Let the caller reuse these arrays: the small ones are copied, and a sample is kept of the others."""
        if type(self.source) is dict:
            self.source = self.source.copy()
        for name in names:
            if name in self.names:
                column = self[name]
                if column.values.size <= MOST_COPIED:
                    column.values = column.values.copy("K")
                else:
                    self._borrowed[name] = column.values, _fingerprint(column.values)

    def require_unchanged(self, names: Iterable[str]) -> None:
        for name in self._borrowed.keys() & names:
            values, fingerprint = self._borrowed[name]
            if _fingerprint(values) != fingerprint:
                raise DataError(f"{name} was too large to copy, and has changed since the run; pass a copy of it")

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def __getitem__(self, name: str) -> Column:
        if name not in self._columns:
            try:
                self._columns[name] = _column(self.raw(name))
            except (TypeError, ValueError, OverflowError) as error:
                raise DataError(f"{name} is not an array of numbers or labels: {error}") from None
        return self._columns[name]


def _fingerprint(values: Array) -> bytes:
    return values.flat[-64:].tobytes() + values.flat[:: values.size // 64].tobytes()


def _nested(values: Any, keys: list[Labels]) -> Any:
    return {key: _nested(row, keys[1:]) for key, row in zip(keys[0], values, strict=True)} if keys else values


def _column(value: Any) -> Column:
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return Column(value)
    if type(value) is float:
        return Column(np.array(value))
    if isinstance(value, Mapping):
        inner = list(value.values())
        if inner and all(isinstance(row, Mapping) for row in inner):
            keys = list(dict.fromkeys(key for row in inner for key in row))
            return replace(_column([[row.get(k) for k in keys] for row in inner]), keys=(list(value), keys), keyed=True)
        return replace(_column(inner), keys=(list(value),), keyed=True)
    match type(value).__module__.partition(".")[0]:
        case "pandas" if hasattr(value, "to_numpy"):
            return _from_pandas(value)
        case "polars" if hasattr(value, "to_list") and not value.dtype.is_numeric():
            categories = list(value.dtype.categories) if type(value.dtype).__name__ == "Enum" else None
            column = _column(value.to_list())
            return replace(column, categories=categories, ordered=column.ordered or categories is not None)
        case "dask":
            return _column(value.compute())
        case "scipy":
            return _from_sparse(value)
    if isinstance(value, np.ma.MaskedArray):
        numeric = value.dtype.kind in "biuf"
        filler: Any = np.nan if numeric else None
        return _column(np.where(np.ma.getmaskarray(value), filler, value.data.astype(float if numeric else object)))
    try:
        array = np.asarray(value)
    except ValueError:
        return _from_rows(value)
    if array.dtype.kind in "biuf":
        return Column(array)
    if array.dtype.kind == "M":
        dates = array.astype("datetime64[us]")
        days = dates.astype("datetime64[D]")
        return Column((days if np.array_equal(days, dates, equal_nan=True) else dates).astype(object), ordered=True)
    if array.dtype.kind not in "OUT":
        raise TypeError(f"it holds values of type {array.dtype}")
    return _from_objects(np.array(value, dtype=object))


def _from_objects(array: Array) -> Column:
    items = array.ravel().tolist()
    kinds = set(map(type, items))
    if kinds == {str}:
        return Column(array, ordered=all(map(_ISO_DATE.fullmatch, items)))
    if any(issubclass(kind, list | tuple | np.ndarray) for kind in kinds):
        if array.ndim != 1:
            raise ValueError("its rows differ in length")
        return _column([list(row) for row in items])
    absent = getattr(sys.modules.get("pandas"), "NA", None)
    items = [None if item is absent or item != item else item for item in items]
    present = {type(item) for item in items if item is not None}
    if all(issubclass(kind, Real | np.bool_) or kind.__name__ == "Decimal" for kind in present):
        return Column(np.array(items, dtype=float).reshape(array.shape))
    dates = all(hasattr(kind, "year") for kind in present)
    if not dates and not all(issubclass(kind, str | Real) for kind in present):
        raise TypeError(f"it holds {' and '.join(sorted(kind.__name__ for kind in present))}")
    return Column(np.array(items, dtype=object).reshape(array.shape), ordered=dates)


def _from_rows(rows: Any) -> Column:
    flat = _column([item for row in rows for item in row])
    if flat.rank != 1:
        raise ValueError("its rows differ in length")
    return replace(flat, row_lengths=np.array([len(row) for row in rows], dtype=np.intp))


def _from_sparse(matrix: Any) -> Column:
    rows = matrix.tocsr(copy=True)
    rows.sum_duplicates()
    rows.eliminate_zeros()
    if rows.ndim != 2 or (rows.data != 1).any():
        return Column(rows.toarray(), width=rows.shape[-1])
    return Column(rows.indices, row_lengths=np.diff(rows.indptr), width=rows.shape[1])


def _from_pandas(value: Any) -> Column:
    keys = tuple(getattr(value, "axes", ()))
    if getattr(getattr(value, "dtype", None), "name", None) == "category":
        categories = list(value.dtype.categories)
        codes = np.asarray(value.cat.codes if hasattr(value, "cat") else value.codes)
        values = np.array([*categories, None], dtype=object)[codes]
        return Column(values, keys, categories=categories, ordered=bool(value.dtype.ordered))
    return replace(_column(value.to_numpy()), keys=keys)
