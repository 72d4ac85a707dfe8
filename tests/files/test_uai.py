import numpy as np
import pytest

from fgdsl.errors import ModelError
from fgdsl.files import uai

TEXT = """BAYES
2
2 3
2
1 0
2 0 1

2
0.25 0.75
6
0.1 0.2 0.7
0.333333 0.333333 0.333333
"""


@pytest.mark.parametrize(
    ("old", "new"), [("", ""), ("\n", " \r\n"), ("\n", "\t"), ("\n", " # note\n"), ("0.1", "1e-1")]
)
def test_spellings(old, new):
    network = uai.parse(TEXT.replace(old, new), "x.uai")
    assert network.states == {"0": 2, "1": 3}
    assert [(table.scope, table.conditional) for table in network.tables] == [(("0",), True), (("0", "1"), True)]
    np.testing.assert_allclose(network.tables[1].values, [[0.1, 0.2, 0.7], [1 / 3] * 3], rtol=1e-14)


def test_markov_tables_stay_as_written():
    pair, constant = uai.parse("MARKOV 3 2 3 4 2 2 1 0 0 6 1 2 3 4 5 0 1 7", "x.uai").tables
    assert (pair.scope, pair.conditional, pair.values.tolist()) == (("1", "0"), False, [[1, 2], [3, 4], [5, 0]])
    assert (constant.scope, constant.values.tolist()) == ((), 7)


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ("BAYES", "BAYS", 1, "MARKOV or BAYES"),
        ("2 3", "2 0", 3, "states of variable 1"),
        ("2 3", "2 99999999999", 3, "states of variable 1"),
        ("2 3", "2 99999999", 10, "too large"),
        ("2 0 1", "2 0 2", 6, "0 to 1"),
        ("2 0 1", "2 1 1", 6, "twice"),
        ("6\n", "5\n", 10, "needs 6 entries"),
        ("0.7\n", "0.6\n", 10, "sum to 0.9"),
        ("0.7\n", "inf\n", 11, "finite"),
        ("0.7\n", "0,7\n", 11, "found `0,7`"),
        ("0.7\n", "\n", 12, "found the end of the file"),
        ("3333\n", "3333\n1", 13, "expected the end of the file"),
        ("2\n2 3", "3\n2 3 2", 3, "`2` has no table"),
    ],
)
def test_refusals(old, new, line, message):
    with pytest.raises(ModelError, match=message) as caught:
        uai.parse(TEXT.replace(old, new), "x.uai")
    assert caught.value.line == line


def test_cycle():
    with pytest.raises(ModelError, match="cycle"):
        uai.parse("BAYES 2 2 2 2 2 0 1 2 1 0 4 1 0 0 1 4 1 0 0 1", "x.uai")
