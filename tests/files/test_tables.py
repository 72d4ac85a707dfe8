import numpy as np
import pytest
from numpy.testing import assert_array_equal

from fgdsl.errors import DataError
from fgdsl.files import tables

NAN = np.nan


@pytest.fixture
def saved(tmp_path):
    def save(text):
        path = tmp_path / "table [1].csv"
        path.write_bytes(text.encode())
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        "x,n,team\n1.5,1,a b\n,2,é\n-2,3,\n",
        "\ufeffx,n,team\r\n1.5,1,a b\r\nNA,2,é\r\n-2,3,NA",
        "x;n;team\n1,5;1;a b\n;2;é\n−2;3;\n",
        "sep=;\nx;n;team\n1,5;1;a b\n;2;é\n-2;3;\n",
        "x\tn\tteam\n1,5\t1\ta b\n\t2\té\n-2\t3\t\n",
        "Results, spring\n\nx;n;team\n1,5;1;a b\n#N/A;2;é\n-2;3;\n",
        "Results,,\n,,\nx,n,team\n1.5,1,a b\n,,\n\n,2,é\n-2,3,\n,,\n",
        "Results\nExported,2024-01-02\nx,n,team\n1.5,1,a b\n,2,é\n-2,3,\n",
        ' x , n , team \n 1.5 , 1 , "a b" \n , 2 , é \n -2 , 3 , \n',
        '"","x","n","team"\n"1","1,5",1,"a b"\n"2",NA,2,"é"\n"3",-2,3,NA\n',
        "x,n,team,,\n1.5,1,a b,,\n,2,é,,\n-2,3,,,\n",
        "x,n,team\n1.5,1,a b,\n,2,é,\n-2,3,,\n",
    ],
)
def test_spellings_of_one_table(saved, text):
    columns = tables.read_columns(saved(text))
    assert list(columns) == ["x", "n", "team"]
    assert_array_equal(columns["x"], np.array([1.5, NAN, -2]), strict=True)
    assert_array_equal(columns["n"], np.array([1, 2, 3], dtype=np.int64), strict=True)
    assert columns["team"].tolist() == ["a b", "é", None]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["007", "12"], np.array(["007", "12"], dtype=object)),
        (["2019_1", "2019_2"], np.array(["2019_1", "2019_2"], dtype=object)),
        (["12345678901234567890", "1"], np.array(["12345678901234567890", "1"], dtype=object)),
        (["yes", "no", "NA"], np.array(["yes", "no", None], dtype=object)),
        (["1.5", "oops"], np.array(["1.5", "oops"], dtype=object)),
        (["2024-01-31", "NA"], np.array(["2024-01-31", "NaT"], dtype="datetime64[D]")),
        (["1", '""', "3", '""'], np.array([1, NAN, 3, NAN])),
        (["1,5", "2", "1,234"], np.array([1.5, 2, 1.234])),
        (['"1,234.5"', "2"], np.array([1234.5, 2])),
        (["1.234,5", "2"], np.array([1234.5, 2])),
        (["1.234", "1e-3"], np.array([1.234, 1e-3])),
        ([], np.zeros(0, dtype=np.int64)),
    ],
)
def test_one_column(saved, cells, expected):
    assert_array_equal(tables.read_columns(saved("\n".join(["y", *cells, "", ""])))["y"], expected, strict=True)


def test_another_column_settles_a_decimal_comma(saved):
    assert tables.read_columns(saved("a;b\n1,234;0,5\n"))["a"].tolist() == [1.234]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("\n", "is empty"),
        ("1,2\n3,4\n", "line 1: the columns have no names"),
        ("x,y\n1,2\n3\n4,5\n", "line 3: this row has 1 cells"),
        ("x;y\n1;2\n3\n4;5\n", "line 3: this row has 1 cells"),
        ("x,y\n1,2\n3,4,5\n6,7,8\n", "line 3: this row has 3 cells"),
        ("x,y\n1\n3,4\n", "line 2: this row has 1 cells"),
        ("x,y\n" + "1,2\n" * 500 + "1,2,3\n", "line 502"),
        ("x,y, x\n1,2,3\n", "2 columns are named 'x'"),
        ("x,,y\n1,2,3\n", "column 2 has no name"),
        ("y\n1\n\n2\n", "line 3: an empty row may be missing data"),
        ('x,y\n1,2\n"1,234",2\n', "line 3: 1,234 may be 1234"),
        ("x;y\n1.234;2,5\n", "line 2: 1.234 may be 1234"),
        ('x,y\n1,"a\n2,b\n', "line 2: a quote is never closed"),
        ("team,y\na,1\nb,2\nTotal,3\n", "line 4: this row totals the others"),
        ("day,y\n2024-02-30,1\n", "2024-02-30"),
    ],
)
def test_refused_tables(saved, text, complaint):
    with pytest.raises(DataError, match=rf"table \[1\].csv.*{complaint}"):
        tables.read_columns(saved(text))


@pytest.mark.parametrize(
    "text",
    [
        "1.5,2\n3,NA\n",
        "a,b\n1.5,2\n\n3,\n",
        "1,5;2\n3;\n",
        "1.5;2;\n3;;\n",
        ",0,1\n0,1.5,2\n1,3,\n",
        "Title\n,a,b\nfirst,1.5,2\nsecond,3,\n",
        "  1.5e+00   2\n  3 nan \n",
    ],
)
def test_spellings_of_one_matrix(saved, text):
    assert_array_equal(tables.read_matrix(saved(text)), np.array([[1.5, 2], [3, NAN]]), strict=True)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1\n2\n", [1, 2]),
        ("y\n1\n2\n", [1, 2]),
        ("NA\n2\n", [NAN, 2]),
        ("1,2,3\n", [[1, 2, 3]]),
        ("y\nyes\nno\n", ["yes", "no"]),
        ("a\nb\na\n", ["a", "b", "a"]),
    ],
)
def test_vectors_and_single_rows(saved, text, expected):
    assert_array_equal(tables.read_matrix(saved(text)), expected)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("1,oops\n3,4\n", "column 2 holds 'oops'"),
        ("1,2\n,\n3,4\n", "line 2: an empty row"),
        ("1\n2,3\n4,5\n", "line 2: this row has 2 cells"),
        ("y\n1,5\n2,5\n", "commas are decimal"),
        ("0,1,2\n0.5,0.1,0.2\n", "is a header"),
        ("team\na\nb\n", "'team' is a header or a label"),
    ],
)
def test_refused_matrices(saved, text, complaint):
    with pytest.raises(DataError, match=complaint):
        tables.read_matrix(saved(text))
