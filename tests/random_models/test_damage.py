"""Damaged files, text that looks like code, and sizes beyond the limits all end in a result or an fgdsl.Error."""

import ast
import os
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from random_models.mutation import BIF, read_and_run

import fgdsl

SEEDS = range(*map(int, os.environ.get("FGDSL_SEEDS", "0:240").split(":")))
CANARY = "canary()"
CODE_LIKE = [f"{quote}+{CANARY}+{quote}" for quote in ("'", '"', "\\'", '\\"', "'''")]
CODE_LIKE += [f"{{{CANARY}}}", f"{CANARY}\\", *(f"{end}{CANARY}#" for end in "\n\r\f\x85\u2028\0")]

PRIOR = "~ Normal(0, 1)"
GROUPS = f"a[j] {PRIOR}; y[i] ~ Normal(a[g[i]], 1)"
TOO_LARGE = {
    "an id": (GROUPS, {"g": [10**12], "y": [1]}, "ids as text"),
    "a smaller id": (GROUPS, {"g": [10**9 - 1], "y": [1]}, "as text"),
    "two ids": (f"a[j, k] {PRIOR}; y[i] ~ Normal(a[g[i], g[i]], 1)", {"g": [10**6], "y": [1]}, "as text"),
    "an index": (f"index t < 10^9; x[0] {PRIOR}; x[t] ~ Normal(x[t-1], 1)", {}, "elements"),
    "a size in the data": (f"x[t] {PRIOR}", {"t": 10**9}, "elements"),
    "a bound in the data": (f"index t < T; x[t] {PRIOR}", {"T": 1e300}, "at most"),
    "a position": (f"x[999999999] {PRIOR}", {}, "elements"),
    "a shift": (f"x[0] {PRIOR}; x[t] ~ Normal(x[t - 1e30], 1); index t < 3", {}, "at most"),
    "a window": (f"x[t] {PRIOR}; y[t] ~ Normal(sum(x[t-999999999:t]), 1)", {"y": [1, 2]}, "elements"),
    "zeros": ("x ~ Normal(sum(zeros(10^9)), 1)", {}, "elements"),
    "eye": ("x ~ Normal(0, eye(n))", {"n": 10**5}, "elements"),
    "states": ("x in 0:10^9", {}, "elements"),
    "a plate": (f"index i < 10^5; x[i] {PRIOR}; factor exp(-(x[i] - x[j])^2)", {}, "elements"),
    "a table": ("x[i] in {0, 1}; factor abs(sin(dot(w, x)))", {"w": np.sqrt(np.arange(60))}, "2\\^60"),
    "brackets": ("x = " + "(" * 10_000 + "1" + ")" * 10_000, {}, "nest"),
    "subscripts": ("x = a" + "[0]" * 100, {"a": 1}, "subscripts"),
    "indices": ("factor " + " + ".join(f"a[i{n}]" for n in range(70)), {"a": [1]}, "indices"),
    "doubling": ("a0 = [1, 2]; " + "".join(f"a{n + 1} = a{n} + a{n}; " for n in range(60)) + "factor a60", {}, "parts"),
}


def test_damaged_files(tmp_path):
    counts = Counter()
    for seed in SEEDS:
        try:
            read_and_run(seed, tmp_path)
            counts["ran"] += 1
        except fgdsl.Error as error:
            counts["refused"] += bool(str(error))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert counts.total() == len(SEEDS) and min(counts["ran"], counts["refused"]) > len(SEEDS) / 10


def calls_no_canary(program):
    return not any(isinstance(node, ast.Name) and node.id == "canary" for node in ast.walk(ast.parse(program.source)))


@pytest.mark.parametrize("text", CODE_LIKE)
def test_text_stays_text(text, tmp_path):
    """As a state, a label, a comment, a file's name, a network's names, and data."""
    plain = text.replace("\n", "").replace("\r", "").replace("'" if '"' in text else '"', "")
    quoted = f"'{plain}'" if '"' in plain else f'"{plain}"'
    lines = [
        f"s in {{{quoted}, 'b'}}; s ~ Categorical([0.5, 0.5]); constrain s == {quoted}",
        f"a[j] {PRIOR}; y[i] ~ Normal(a[g[i]] + a[{quoted}] * (sex[i] == {quoted}), var=1 + (s == {quoted}))",
        f"x[0] {PRIOR}; x[t] ~ Normal(x[t - lag] + (s == {quoted}) * 0, 1); index t < 2; lag = 1 # {plain}",
    ]
    data = {"g": [plain, text + "other"], "sex": [plain, "f"], "y": [1, 2], text: 1}
    program = fgdsl.parse("\n".join(lines), file=text).compile(data)
    assert calls_no_canary(program) and program.run(data)["s"].states == [plain, "b"]

    name = plain.replace('"', "'")
    path = tmp_path / "lawn.bif"
    path.write_text(BIF.replace("hose", f'"{name}"').replace("a little", name), "utf-8")
    program = fgdsl.load(path).compile({"wet": "yes"})
    assert calls_no_canary(program) and program.run({"wet": "yes"})[name].states[1] == name


@pytest.mark.parametrize("case", TOO_LARGE)
def test_sizes_beyond_the_limits_are_refused_before_allocating(case):
    text, data, message = TOO_LARGE[case]
    tracemalloc.start()
    try:
        with pytest.raises(fgdsl.Error, match=message):
            fgdsl.parse(text).infer(data)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
