import re

import duckdb
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fgdsl.errors import DataError
from fgdsl.files import data


def write_parquet(path, query):
    with duckdb.connect() as connection:
        connection.sql(query).write_parquet(str(path))


def test_parquet_gives_the_types_of_a_text_table(tmp_path):
    rows = "(1, 2, 1.5, 'a', date '2024-01-31', true, [1, 2]), (2, null, null, null, null, null, [3])"
    write_parquet(tmp_path / "t.parquet", f"from (values {rows}) t(n, k, x, team, day, won, members)")
    (tmp_path / "t.CSV").write_text("n,k,x,team,day,won\n1,2,1.5,a,2024-01-31,1\n2,,,,,\n")
    columns = data.read_named(tmp_path / "t.parquet")
    assert columns.pop("members") == [[1, 2], [3]]
    for name, expected in data.read_named(tmp_path / "t.CSV").items():
        assert_array_equal(columns[name], expected, strict=True)


def test_a_parquet_path_is_neither_a_pattern_nor_a_column(tmp_path):
    folder = tmp_path / "year=2024"
    folder.mkdir()
    write_parquet(folder / "t[1].parquet", "select 1 a, 2 b, 9 __index_level_0__")
    write_parquet(folder / "t1.parquet", "select 3 a, 4 b")
    assert data.read_array(folder / "t[1].parquet").tolist() == [[1, 2]]


def test_json_objects_records_and_values(tmp_path):
    path = tmp_path / "d.json"
    path.write_text('\ufeff{"y": [1, null], "S": 25}', encoding="utf-8")
    assert data.read_named(path) == {"y": [1, None], "S": 25}
    path.write_text('[{"x": 1, "y": 2}, {"x": 3}]')
    assert data.read_named(path) == {"x": [1, 3], "y": [2, None]}
    path.write_text("[[0, 1], [2]]")
    assert data.read_array(path) == [[0, 1], [2]]


def test_numpy_files(tmp_path):
    np.save(tmp_path / "x.npy", np.eye(2))
    np.savez(tmp_path / "one.npz", x=np.eye(2))
    np.savez_compressed(tmp_path / "two.npz", x=np.eye(2), team=["a", "b"])
    assert_array_equal(data.read_array(tmp_path / "x.npy"), np.eye(2))
    assert_array_equal(data.read_array(tmp_path / "one.npz"), np.eye(2))
    assert data.read_named(tmp_path / "two.npz")["team"].tolist() == ["a", "b"]
    with pytest.raises(DataError, match=r"2 arrays \(x, team\)"):
        data.read_array(tmp_path / "two.npz")
    with pytest.raises(DataError, match="no names"):
        data.read_named(tmp_path / "x.npy")


def test_objects_are_not_unpickled(tmp_path):
    np.savez(tmp_path / "d.npz", x=np.array([1, None]))
    with pytest.raises(DataError, match="never unpickled"):
        data.read_named(tmp_path / "d.npz")


def test_alist(tmp_path):
    (tmp_path / "h.alist").write_text("3 2\n2 2\n1 2 1\n2 2\n1 0\n1 2\n2 0\n1 2\n2 3\n")
    assert_array_equal(data.read_array(tmp_path / "h.alist").toarray(), [[1, 1, 0], [0, 1, 1]])


@pytest.mark.parametrize("content", [None, b"", b"PK\x03\x04\xff\xfe"])
@pytest.mark.parametrize("extension", [*data.FORMATS, ".xlsx"])
@pytest.mark.parametrize("read", [data.read_named, data.read_array])
def test_absent_empty_and_damaged_files_are_named(tmp_path, read, extension, content):
    path = tmp_path / f"d{extension}"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(DataError, match=re.escape(path.name)):
        read(path)


@pytest.mark.parametrize(("text", "complaint"), [('{"y": 1, "y": 2}', "'y' twice"), ('{\n"y": NA}', "line 2")])
def test_bad_json(tmp_path, text, complaint):
    (tmp_path / "d.json").write_text(text)
    with pytest.raises(DataError, match=complaint):
        data.read_named(tmp_path / "d.json")
