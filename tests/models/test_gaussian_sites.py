"""Ratings and sites on chains, through the language, against textbook EP and against quadrature."""

from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from examples_gaussian import EXAMPLES
from joint_gaussian import Joint, propagate, tilted
from numpy.testing import assert_allclose
from scipy.special import ndtr

import fgdsl
from fgdsl.regions.gaussian import choice

MODELS = Path(__file__).parents[2] / "models"


@cache
def load(name):
    return fgdsl.load(MODELS / f"{name}.fg")


def made(name, n):
    return EXAMPLES[name](np.random.default_rng(1), n)


def win(lead):
    return ndtr(lead / np.sqrt(2))


def outcomes(lead, margin):
    return np.array([win(-margin - lead), win(margin - lead) - win(-margin - lead), win(lead - margin)])


# Each of these writes its model out by hand. It gives its variables, and the projections with their likelihoods.


def trueskill(joint, d):
    skill = joint.normal(1.0, 5)
    return {"skill": skill}, skill[d.winner] - skill[d.loser], [win] * len(d.winner)


def trueskill_teams(joint, d):
    skill = joint.normal(1.0, 7)
    leads = [skill[won].sum(axis=0) - skill[lost].sum(axis=0) for won, lost in zip(d.winners, d.losers, strict=True)]
    return {"skill": skill}, np.array(leads), [win] * len(leads)


def ratings_through_time(joint, d):
    skill, edge = joint.normal(np.array([1, d.drift, d.drift]), 4, 3).cumsum(axis=1), joint.normal(1.0)
    leads, known = skill[d.home, d.season] - skill[d.away, d.season] + edge, ~np.isnan(d.result)
    likelihoods = [lambda lead, k=int(k): outcomes(lead, d.margin)[k] for k in d.result[known]]
    return {"skill": skill, "edge": edge}, leads[known], likelihoods


def autoregression(joint, phi, q, length):
    x = [joint.normal(1.0)]
    while len(x) < length:
        x.append(phi * x[-1] + joint.normal(q))
    return np.array(x)


def binary_time_series(joint, d):
    x = autoregression(joint, 0.95, 0.1, len(d.y))
    return {"x": x}, x, [lambda u, y=y: 0.05 + 0.9 * ndtr(u if y else -u) for y in d.y]


def stochastic_volatility(joint, d):
    h = autoregression(joint, d.phi, d.q, len(d.y))
    return {"h": h}, h, [lambda u, y=y: np.exp(-(u + y**2 * np.exp(-u)) / 2) / np.sqrt(2 * np.pi) for y in d.y]


@pytest.mark.parametrize("chain", [False, True])
@pytest.mark.parametrize(
    "by_hand", [trueskill, trueskill_teams, ratings_through_time, binary_time_series, stochastic_volatility]
)
def test_the_posterior_is_the_fixed_point_of_ep(by_hand, chain, monkeypatch):
    if chain:
        monkeypatch.setattr(choice.dense, "cost", lambda _: np.inf)
    joint, data = Joint(), made(by_hand.__name__, 25)
    variables, *sites = by_hand(joint, SimpleNamespace(**data))
    mean, cov, log_evidence = propagate(joint, *sites)
    post = load(by_hand.__name__).infer(data)
    assert post.converged and not post.exact and post.back_ends[0].startswith("dense") != chain
    assert post.log_evidence == pytest.approx(log_evidence, abs=1e-6)
    for name, random in variables.items():
        loadings = random[..., 1 : joint.used]
        assert_allclose(post[name].mean, loadings @ mean, atol=1e-5)
        assert_allclose(post[name].var, np.vecdot(loadings @ cov, loadings), rtol=1e-5)


@pytest.mark.parametrize("by_hand", [binary_time_series, stochastic_volatility])
def test_filtering_matches_moments_step_by_step(by_hand):
    data = made(by_hand.__name__, 25)
    (name,), _, likelihoods = by_hand(Joint(), SimpleNamespace(**data))
    post, mean, var, log_evidence = load(by_hand.__name__).filter(data), 0.0, 1.0, 0.0
    for t, likelihood in enumerate(likelihoods):
        log_total, mean, var = tilted(mean, var, likelihood)
        assert_allclose([post[name].mean[t], post[name].var[t]], [mean, var], atol=1e-5)
        mean, var, log_evidence = 0.95 * mean, 0.95**2 * var + 0.1, log_evidence + log_total
    assert post.log_evidence == pytest.approx(log_evidence, abs=1e-5)


def test_ratings_by_name_are_close_to_the_true_posterior():
    games = {"winner": ["ann"] * 4 + ["bo"], "loser": ["bo"] * 4 + ["ann"]}
    post = load("trueskill").infer(games)
    log_total, lead, var = tilted(0.0, 2.0, lambda lead: win(lead) ** 4 * win(-lead))
    assert post["skill"].labels == ["ann", "bo"]
    assert_allclose(post["skill"].mean, [lead / 2, -lead / 2], atol=2e-3)
    assert_allclose(post["skill"].var, (var + 2) / 4, rtol=5e-3)
    assert post.log_evidence == pytest.approx(log_total, abs=5e-3)


def test_a_missing_result_is_predicted():
    joint, data = Joint(), made("ratings_through_time", 25)
    data["result"][-1] = np.nan
    variables, *sites = ratings_through_time(joint, SimpleNamespace(**data))
    mean, cov, _ = propagate(joint, *sites)
    skill = variables["skill"][:, -1]
    lead = (skill[data["home"][-1]] - skill[data["away"][-1]] + variables["edge"])[1 : joint.used]
    below = ndtr((np.array([-np.inf, -0.5, 0.5, np.inf]) - lead @ mean) / np.sqrt(2 + lead @ cov @ lead))
    assert_allclose(load("ratings_through_time").infer(data)["result"].probs[-1], np.diff(below), atol=1e-5)


@pytest.mark.parametrize("name", ["trueskill", "trueskill_teams", "ratings_through_time"])
def test_factorised_ratings_keep_the_means_and_say_that_they_are_too_sure(name):
    data = made(name, 2000)
    joint, apart = (load(name).infer(data, factorize=names) for names in ([], ["skill"]))
    assert apart.converged and any("independent" in note for note in apart.approximations)
    assert not any("independent" in note for note in joint.approximations)
    assert (abs(apart["skill"].mean - joint["skill"].mean) < 0.1 * joint["skill"].sd).all()
    assert (apart["skill"].sd < joint["skill"].sd).all()


def test_ratings_are_factorised_once_the_joint_is_too_costly():
    rng = np.random.default_rng(0)
    winner = rng.integers(10_000, size=50_000)
    post = load("trueskill").infer({"winner": winner, "loser": (winner + rng.integers(1, 10_000, 50_000)) % 10_000})
    assert post.converged and any("too costly" in note for note in post.approximations)


@pytest.mark.parametrize("name", ["binary_time_series", "stochastic_volatility"])
def test_sites_on_a_chain_stay_linear_in_its_length(name):
    post = load(name).infer(made(name, 10_000))
    assert post.converged and post.iterations < 25 and "30,000 steps, state width 1" in post.back_ends[0]
