"""Sums of many discrete unknowns: selections, assignments and counts along chains."""

from pathlib import Path

import numpy as np
import pytest
from discrete_oracle import Exhaustive
from examples_discrete import EXAMPLES, clusters, similarities
from numpy.testing import assert_allclose
from scipy.optimize import linear_sum_assignment, minimize_scalar
from scipy.stats import binom, poisson

import fgdsl

MODELS = Path(__file__).parents[2] / "models"
HMM = (MODELS / "hmm.fg").read_text()
CHOICES = "c[i] in 0:3; factor exp(h[i, c[i]])\n"


def load(name):
    return fgdsl.load(MODELS / f"{name}.fg")


def exemplars(S, best):
    e = best["e"]
    assert (e.sum(axis=1) == 1).all() and (e <= e.diagonal()).all()
    assert best.log_joint == pytest.approx(S[e == 1].sum())
    return np.flatnonzero(e.diagonal()).tolist()


def test_affinity_propagation_on_a_few_points_is_exact():
    data = EXAMPLES["affinity_propagation"](np.random.default_rng(0), 16)

    def log_weight(e):
        valid = (e.sum(axis=1) == 1).all(axis=0) & (e <= e[range(4), range(4)]).all(axis=(0, 1))
        return np.einsum("ij,ijc->c", data["S"], e) + np.log(valid)

    Exhaustive(log_weight, e=((4, 4), 2)).check(load("affinity_propagation"), data)


@pytest.mark.parametrize(("points", "count"), [(60, 6), (300, 5), (400, 20)])
def test_affinity_propagation_finds_the_medoids_of_separated_clusters(points, count):
    x, labels = clusters(np.random.default_rng(points), points, count)
    S = similarities(x)
    members = [np.flatnonzero(labels == label) for label in range(count)]
    best = load("affinity_propagation").most_probable({"S": S})
    assert best.converged and not best.exact
    assert exemplars(S, best) == sorted(own[S[np.ix_(own, own)].sum(axis=0).argmax()] for own in members)
    assert_allclose(np.take_along_axis(best.max_marginals["e"], best["e"][..., None], 2), best.log_joint)
    assert best.max_marginals["e"].max() == best.log_joint


@pytest.mark.filterwarnings("ignore::fgdsl.ConvergenceWarning")
@pytest.mark.parametrize("options", [{}, {"max_iterations": 1}])
def test_affinity_propagation_with_ties_and_forbidden_pairs_is_valid(options):
    rng = np.random.default_rng(0)
    S = similarities(rng.integers(4, size=(80, 2)) * 1.0)
    exemplars(S, load("affinity_propagation").most_probable({"S": S}, **options))
    allowed = (rng.random(S.shape) < 0.3) | np.eye(80, dtype=bool)
    model = fgdsl.parse((MODELS / "affinity_propagation.fg").read_text() + "constrain e[i, j] <= allowed[i, j]")
    best = model.most_probable({"S": S, "allowed": allowed}, **options)
    assert exemplars(S, best) and (best["e"] <= allowed).all()


def test_no_opening_closing_or_exchange_improves_a_choice_of_sites():
    rng = np.random.default_rng(1)
    cost, rent = np.abs(rng.random((200, 1, 2)) - rng.random((12, 2))).sum(axis=2), rng.uniform(3, 5, 12)
    model = fgdsl.parse("""
        open[j] in {0, 1}; uses[i, j] in {0, 1}
        factor exp(-rent[j] * open[j]); factor exp(-cost[i, j] * uses[i, j])
        constrain sum(uses[i, :]) == 1; constrain open[j] >= uses[i, j]
    """)
    best = model.most_probable({"cost": cost, "rent": rent}, factorize="uses")
    choices = (np.arange(1, 4096)[:, None] >> np.arange(12)) % 2 == 1
    opened, closed = (choices > best["open"]).sum(axis=1), (choices < best["open"]).sum(axis=1)
    near = choices[(opened <= 1) & (closed <= 1)]
    assert -best.log_joint == pytest.approx(min(rent[c].sum() + cost[:, c].min(axis=1).sum() for c in near))


@pytest.mark.parametrize("shape", [(4, 5), (30, 30), (40, 60), (100, 100)])
def test_matching_agrees_with_the_hungarian_method(shape):
    W = np.random.default_rng(0).random(shape)
    best = load("matching").most_probable({"W": W})
    assert best["takes"].argmax(axis=1).tolist() == linear_sum_assignment(-W)[1].tolist()
    assert best["takes"].sum() == shape[0]


def test_too_few_jobs_are_refused():
    with pytest.raises(fgdsl.InferenceError, match="impossible"):
        load("matching").most_probable({"W": np.zeros((4, 3))})


@pytest.mark.filterwarnings("ignore::fgdsl.ConvergenceWarning")
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_a_latin_square_in_both_spellings(noise):
    w = noise * np.random.default_rng(0).normal(size=(7, 7, 7))
    bits = fgdsl.parse("""
        x[i, j, k] in {0, 1}; factor exp(w[i, j, k] * x[i, j, k])
        constrain sum(x[:, j, k]) == 1 and sum(x[i, :, k]) == 1 and sum(x[i, j, :]) == 1
    """)
    x = bits.most_probable({"w": w})["x"]
    assert all((x.sum(axis) == 1).all() for axis in range(3))
    symbols = fgdsl.parse("""
        index k < 7; c[i, j] in 0:7; factor exp(w[i, j, c[i, j]])
        constrain sum(c[i, :] == k) == 1; constrain sum(c[:, j] == k) == 1
    """)
    c = symbols.most_probable({"w": w})["c"]
    assert (np.sort(c, axis=1) == np.arange(7)).all() and (np.sort(c.T, axis=1) == np.arange(7)).all()


def test_a_factor_of_a_long_sum():
    n, model = 3000, fgdsl.parse("z[i] ~ Bernoulli(p[i]); y ~ Poisson(1 + sum(z))")
    post = model.infer({"p": np.full(n, 0.3), "y": 1000})
    weights = binom.pmf(np.arange(n + 1), n, 0.3) * poisson.pmf(1000, 1 + np.arange(n + 1))
    assert post.log_evidence == pytest.approx(np.log(weights.sum()))
    assert_allclose(post["z"].mean, weights @ np.arange(n + 1) / weights.sum() / n)


def test_learning_through_a_counting_factor():
    model = fgdsl.parse("z[i] ~ Bernoulli(p[i]); y[g] ~ Poisson(rate * (1 + sum(z[members[g]])))")
    data = {"p": np.full(12, 0.3), "members": [[0, 1, 2], [], list(range(3, 12))], "y": [9, 2, 4], "rate": 1.0}

    def loss(rate):
        k, groups = np.arange(13), zip([3, 0, 9], data["y"], strict=True)
        return -sum(np.log(binom.pmf(k, n, 0.3) @ poisson.pmf(y, rate * (1 + k))) for n, y in groups)

    fitted = model.infer(data, learn="rate", factorize="z").params["rate"]
    assert fitted == pytest.approx(minimize_scalar(loss, bounds=(0.1, 9)).x, rel=1e-3)


def forward_with_visits(data):
    """The weight of the observations with each number of visits to state 1."""
    weights = np.zeros((len(data["y"]) + 1, len(data["p0"])))
    weights[0] = data["p0"]
    for t, y in enumerate(data["y"]):
        weights = (weights @ data["A"] if t else weights) * data["B"][:, y]
        weights[:, 1] = np.roll(weights[:, 1], 1)
    return weights.sum(axis=1)


def test_visits_of_a_long_chain_are_exact():
    data = EXAMPLES["hmm"](np.random.default_rng(0), 100)
    post, weights = fgdsl.parse(HMM + "visits = sum(s == 1)").infer(data), forward_with_visits(data)
    assert post.exact
    assert_allclose(post["visits"].probs, weights / weights.sum(), atol=1e-12)
    odd = fgdsl.parse(HMM + "odd = xor(s == 1)").infer(data)["odd"]
    assert odd.probs[1] == pytest.approx(weights[1::2].sum() / weights.sum())
    few = fgdsl.parse(HMM + "constrain sum(s == 1) <= 3").infer(data)
    assert few.exact and few.log_evidence == pytest.approx(np.log(weights[:4].sum()))


def test_a_knapsack_matches_dynamic_programming():
    rng = np.random.default_rng(0)
    w, v = rng.integers(1, 20, 60), rng.random(60)
    worth = np.zeros(101)
    for weight, value in zip(w, v, strict=True):
        worth[weight:] = np.maximum(worth[weight:], worth[:-weight] + value)
    model = fgdsl.parse("s[i] in {0, 1}; factor exp(v[i] * s[i]); constrain dot(w, s) <= 100")
    best = model.most_probable({"w": w, "v": v})
    assert best.exact and best.log_joint == pytest.approx(worth[100]) and w @ best["s"] <= 100
    with pytest.raises(fgdsl.InferenceError, match="round the terms"):
        model.most_probable({"w": w + 0.5, "v": v})


W = np.array([[1, -2, 0, 3, 1, 1, 2, -1], [0, 1, 1, 0, 2, 1, 0, 1]])
GROUPS = [[0, 1, 2, 3, 4, 5, 6], [2, 7], []]


@pytest.mark.parametrize(
    ("text", "data", "log_weight"),
    [
        ("index k < 3; constrain sum(c == k) <= 3", {}, lambda c: np.log([(c == k).sum(0) <= 3 for k in range(3)])),
        ("constrain sum(c[1:8] != c[0:7]) == 2", {}, lambda c: np.log([(c[1:] != c[:-1]).sum(0) == 2])),
        ("constrain xor(c > 0)", {}, lambda c: np.log([(c > 0).sum(0) % 2])),
        ("factor exp(-dot(W[r], c)^2)", {"W": W}, lambda c: -((W @ c) ** 2)),
        ("factor exp(-dot(W[r], c)^2)", {"W": W / 3}, lambda c: -((W @ c / 3) ** 2)),
        ("factor 1 + sum(u[c])", {"u": [0, 5, 1]}, lambda c: np.log([1 + np.array([0, 5, 1])[c].sum(0)])),
        ("factor 1 + sum(2 + (c == 1))", {}, lambda c: np.log([17 + (c == 1).sum(0)])),
        (
            "y[g] ~ Poisson(1 + sum(c[G[g]] == 2))",
            {"G": GROUPS, "y": [3, 1, 1]},
            lambda c: [poisson.logpmf(y, 1 + (c[g] == 2).sum(0)) for g, y in zip(GROUPS, [3, 1, 1], strict=True)],
        ),
        (
            "y[r] ~ Poisson(1 + abs(dot(W[r], c)))",
            {"W": W / 2, "y": [1, 1]},
            lambda c: poisson.logpmf(1, 1 + abs(W @ c / 2)),
        ),
    ],
)
def test_sums_of_terms_match_enumeration(text, data, log_weight):
    h = np.random.default_rng(0).normal(size=(8, 3))
    answer = Exhaustive(lambda c: np.take_along_axis(h, c, 1).sum(0) + np.sum(log_weight(c), axis=0), c=((8,), 3))
    answer.check(fgdsl.parse(CHOICES + text), {"h": h, **data})


def test_weights_of_a_sum_can_be_learned():
    model = fgdsl.parse("s[r, i] ~ Bernoulli(p[r, i]); y[r] ~ Normal(dot(w, s[r, :]), var=1)")
    data = {"p": np.array([[1.0, 0], [0, 1], [1, 1]]), "y": [1.0, 2, 6], "w": [1.0, 1.0]}
    assert_allclose(model.infer(data, learn="w").params["w"], [2, 3], rtol=1e-3)
