"""Plans keep what the weights do not decide, and never what they do."""

from collections import Counter
from pathlib import Path

import examples_discrete
import examples_learning
import numpy as np
import pytest
from numpy.testing import assert_allclose

import fgdsl
from fgdsl.regions import discrete
from fgdsl.regions.discrete import layout, lowering, memory, planner
from fgdsl.regions.discrete.chain import paths
from fgdsl.regions.discrete.junction import cliques
from fgdsl.regions.discrete.loopy import graph
from fgdsl.runtime.options import Options

MODELS = Path(__file__).parents[2] / "models"
EXAMPLES = examples_discrete.EXAMPLES | examples_learning.EXAMPLES


@pytest.fixture
def made(monkeypatch):
    """How often each part of a plan is made, when every structure is too large to be kept between runs."""
    counts = Counter()

    def count(owner, method, name):
        original = getattr(owner, method)
        monkeypatch.setattr(owner, method, lambda *given: counts.update([name]) or original(*given))

    count(planner.Plan, "solve", "solves")
    count(layout.Layout, "__init__", "layout")
    count(paths.Paths, "__init__", "paths")
    count(paths.Paths, "place_singles", "emissions")
    count(cliques, "by_elimination", "cliques")
    count(graph.Graph, "__init__", "graph")
    monkeypatch.setattr(lowering, "REMEMBERED_ELEMENTS", 0)
    memory._between_runs.cache_clear()
    return counts


@pytest.mark.filterwarnings("ignore::fgdsl.ConvergenceWarning")
@pytest.mark.parametrize(
    ("name", "options", "parts"),
    [
        ("hmm", {"learn": ["A", "B"]}, ["paths", "emissions"]),
        ("hmm_gaussian", {"learn": ["mu"]}, ["paths", "emissions"]),
        ("hmm_time_varying", {"learn": ["A"]}, ["paths", "emissions"]),
        ("bayesian_hmm", {}, ["paths", "emissions"]),
        ("hmm_factorial", {"learn": ["A", "wa"]}, ["cliques"]),
        ("hmm", {"learn": ["A"], "factorize": ["s"]}, ["graph"]),
    ],
)
def test_a_fit_plans_once(made, name, options, parts):
    data = EXAMPLES[name](np.random.default_rng(0), 60)
    fgdsl.load(MODELS / f"{name}.fg").infer(data, tol=0, max_iterations=4, **options)
    assert made.pop("solves") >= 4
    assert made == dict.fromkeys(["layout", *parts], 1)


def test_a_region_that_reads_no_parameter_is_planned_before_the_fit():
    model = fgdsl.parse((MODELS / "hmm.fg").read_text() + "z ~ Normal(m, var=1)")
    source = model.compile({**EXAMPLES["hmm"](np.random.default_rng(0), 9), "z": 1.0, "m": 0.0}, learn=["m"]).source
    assert source.index("discrete.plan(") < source.index("def given(")


@pytest.mark.parametrize("backend", ["chain", "junction", "loopy"])
@pytest.mark.parametrize("limit", [0, 1000])
def test_memory_never_stands_in_for_what_has_changed(monkeypatch, backend, limit):
    monkeypatch.setattr(lowering, "REMEMBERED_ELEMENTS", limit)
    rng, kept = np.random.default_rng(0), {}
    for turn in range(24):
        order = np.random.default_rng(turn // 8).permutation(6)
        steps, emissions = 1 + turn // 4 % 2, 2 + turn // 2 % 2
        s = discrete.variable("s", (6,), range(3))
        items = [
            discrete.table(
                rng.normal(size=(3, 3, steps)), s[order[1:]], s[order[:-1]], which=rng.integers(steps, size=5)
            ),
            discrete.table(rng.normal(size=(3, emissions)), s, which=rng.integers(emissions, size=6)),
            discrete.clamp(s, np.where(rng.random(6) < 0.3, rng.integers(3, size=6), -1)),
        ]
        found = discrete.plan(*items, backend=backend, memory=kept).solve(Options())
        exact = discrete.plan(*items, backend="enumeration").solve(Options())
        assert_allclose(found.log_evidence, exact.log_evidence, atol=1e-9)
        for table in items[:2]:
            assert_allclose(found.counts(table), exact.counts(table), atol=1e-9)


@pytest.mark.parametrize("first", [np.s_[::-1], np.s_[5:1:-2], np.s_[1:], np.s_[:0], np.s_[-9::-1]])
@pytest.mark.parametrize("second", [np.s_[:], np.s_[::-1], np.s_[1::2], np.s_[:-1]])
def test_slices_of_a_vector_are_listed_as_numpy_would(first, second):
    picked, expected = discrete.variable("s", (7,), [0, 1])[first][second], np.arange(7)[first][second]
    assert picked.shape == expected.shape
    assert picked.maps[0].tolist() == expected.tolist()
    if len(expected):
        assert picked[-1].maps[0] == expected[-1]
