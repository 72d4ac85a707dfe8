import numpy as np
import pytest

from fgdsl.errors import ModelError
from fgdsl.files import bif

TEXT = """network lawn {
}
variable rain {
  type discrete [ 2 ] { yes, no };
}
variable age {
  type discrete [ 3 ] { <5, 5-12, 12+ };
}
variable wet {
  type discrete [ 2 ] { Asy/Patch, >=7.5 };
}
probability ( rain ) {
  table 0.2, 0.8;
}
probability ( age ) {
  table 0.333333, 0.333333, 0.333333;
}
probability ( wet | rain, age ) {
  (yes, <5) 0.1, 0.9;
  (no, <5) 0.4, 0.6;
  (yes, 5-12) 0.2, 0.8;
  (no, 5-12) 0.5, 0.5;
  (yes, 12+) 0.3, 0.7;
  (no, 12+) 1, 0;
}
"""
ROWS = TEXT[TEXT.index("  (yes, <5)") : TEXT.rindex("}")]
WET = [[[0.1, 0.9], [0.2, 0.8], [0.3, 0.7]], [[0.4, 0.6], [0.5, 0.5], [1, 0]]]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("\n", "\r\n"),
        ("\n", " "),
        (" ", "\t"),
        (",", " "),
        ("| ", ""),
        ("rain", '"rain"'),
        ("12+", '"12+"'),
        ("0.8", "8E-1"),
        (";\n", "; // a comment; with {\n"),
        ("{\n", "{/* two\nlines */\n"),
        ("{\n", '{\n property "a; b" ;\n property url = http://x.org/(1, 2) ;\n'),
        ("(no, 12+)", "default"),
        (ROWS, "table .1 .2 .3 .4 .5 1 .9 .8 .7 .6 .5 0;"),
    ],
)
def test_spellings(old, new):
    network = bif.parse(TEXT.replace(old, new), "lawn.bif")
    assert network.states == {"rain": ("yes", "no"), "age": ("<5", "5-12", "12+"), "wet": ("Asy/Patch", ">=7.5")}
    assert [table.scope for table in network.tables] == [("rain",), ("age",), ("rain", "age", "wet")]
    for table, expected in zip(network.tables, [[0.2, 0.8], [1 / 3] * 3, WET], strict=True):
        assert table.conditional
        np.testing.assert_allclose(table.values, expected, rtol=1e-14)


def test_keywords_are_names_and_tables_may_come_first():
    text = "probability (property) { default 1 0; } variable property { type discrete[2] {table, property}; }"
    assert bif.parse(text, "x").states == {"property": ("table", "property")}


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("0.4, 0.6", "0.4, 0.5", 20, "sum to 0.9"),
        ("0.4, 0.6", "1e308, 1e308", 20, "sum to inf"),
        ("0.4, 0.6", "-0.4, 1.4", 20, "not negative"),
        ("0.4, 0.6", "nan, 1", 20, "finite"),
        ("0.4, 0.6", "0.4, 0.3, 0.3", 20, "expected 2 probabilities"),
        ("(no, <5) 0.4, 0.6;", "", 18, r"row \(no, <5\)"),
        ("(no, <5)", "(yes, <5)", 20, "already given, on line 19"),
        ("(no, <5)", "(No, <5)", 20, "Did you mean `no`"),
        ("(no, <5)", "(no)", 20, "a state for each"),
        ("rain, age", "rain, aeg", 18, "not a declared variable"),
        ("rain, age", "rain, wet", 18, "listed twice"),
        ("[ 3 ]", "[ 4 ]", 7, "4 states are announced"),
        ("variable age", "variable rain", 6, "already declared"),
        ("( rain ) {\n  table", "( rain | wet ) {\n  default", 12, "cycle"),
        ("probability ( rain ) {\n  table 0.2, 0.8;\n}", "", 3, "`rain` has no table"),
        ("network lawn {\n", "probability (rain) { table 1 0;\n", 12, "already has a table"),
        ("variable age", "/* variable age", 6, r"found `/\*`"),
    ],
)
def test_refusals(old, new, line, message):
    with pytest.raises(ModelError, match=message) as caught:
        bif.parse(TEXT.replace(old, new), "lawn.bif")
    assert (caught.value.file, caught.value.line) == ("lawn.bif", line)


def test_every_truncation_is_refused():
    for stop in range(len(TEXT) - 1):
        with pytest.raises(ModelError):
            bif.parse(TEXT[:stop], "lawn.bif")


def test_a_default_cannot_fill_memory():
    names = [f"v{k}" for k in range(31)]
    text = "".join(f"variable {name} {{ type discrete [2] {{a, b}}; }}" for name in names)
    with pytest.raises(ModelError, match="too large"):
        bif.parse(text + f"probability ({' '.join(names)}) {{ default 0.5 0.5; }}", "wide.bif")
