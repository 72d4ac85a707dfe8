import pytest

from fgdsl.errors import DataError
from fgdsl.files.alist import read_alist

TEXT = "4 2\n2 3\n1 2 1 1\n3 2\n1 0\n1 2\n2 0\n1 0\n1 2 4\n2 3 0\n"


def read(tmp_path, text):
    (tmp_path / "code.alist").write_bytes(text.encode())
    return read_alist(tmp_path / "code.alist")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        (" 0", ""),
        (" ", "\t"),
        ("\n", " \r\n\r\n"),
        ("4 2\n", "\ufeff# a code\n4 2\n"),
        ("1 2 4\n2 3 0\n", ""),
    ],
)
def test_spellings(tmp_path, old, new):
    assert read(tmp_path, TEXT.replace(old, new)).toarray().tolist() == [[1, 1, 0, 1], [0, 1, 1, 0]]


def test_empty_column(tmp_path):
    assert read(tmp_path, "2 1\n1 1\n0 1\n1\n\n1\n2\n").toarray().tolist() == [[0, 1]]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TEXT, "", "line 1: the file ends"),
        ("4 2\n", "999999999 2\n", "line 10: the file ends"),
        ("2 0", "-2 0", "line 7: .* found `-2`"),
        ("2 0", "3 0", "line 7: column 3 lists row 3"),
        ("2 0", "1 0", "line 7: .* disagree about row 1, column 3"),
        ("2 0", "2 1", "line 7: column 3 has weight 1, but lists 2"),
        ("1 2 4", "1 2 2", "line 9: row 1 lists column 2 twice"),
        ("1 2 1 1", "1 7 1 1", "line 3: column 2 has weight 7"),
        ("2 3 0\n", "", "line 9: the file ends"),
        ("2 3 0\n", "2 3 0\n1\n", "line 11: there are more entries"),
    ],
)
def test_refusals(tmp_path, old, new, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, TEXT.replace(old, new))


def test_missing_file(tmp_path):
    with pytest.raises(DataError, match="cannot read"):
        read_alist(tmp_path / "none.alist")
