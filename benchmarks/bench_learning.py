"""Mixtures, Baum-Welch and structural time series, beside scikit-learn, BayesPy, hmmlearn and statsmodels."""

import sys
import warnings

import numpy as np
from timing import MODELS, Row, best

import fgdsl

sys.path.append(str(MODELS.parent / "tests"))
import examples_learning as examples

POINTS, COMPONENTS, STEPS, STATES, MONTHS = 100_000, 5, 100_000, 4, 10_000


def _per_iteration(run, few, many):
    """The difference of two runs leaves out the start, on both sides."""
    with warnings.catch_warnings(action="ignore"):
        (short, _), (long, answer) = best(lambda: run(few), 1), best(lambda: run(many), 1, warm=False)
    return (long - short) / (many - few), answer


def _scikit_learn(data, iterations):
    from sklearn.mixture import BayesianGaussianMixture

    prior = {"weight_concentration_prior_type": "dirichlet_distribution", "weight_concentration_prior": 1}
    return (
        BayesianGaussianMixture(n_components=COMPONENTS, tol=0, max_iter=iterations, random_state=0, **prior)
        .fit(data["y"])
        .means_
    )


def _bayespy(data, iterations):
    from bayespy import nodes
    from bayespy.inference import VB
    from sklearn.cluster import KMeans

    w = nodes.Dirichlet(np.ones(COMPONENTS))
    c = nodes.Categorical(w, plates=(POINTS,))
    mu = nodes.Gaussian(data["m0"], np.linalg.inv(data["V0"]), plates=(COMPONENTS,))
    precision = nodes.Wishart(data["nu"], np.linalg.inv(data["W0"]), plates=(COMPONENTS,))
    y = nodes.Mixture(c, nodes.Gaussian, mu, precision)
    y.observe(data["y"])
    c.initialize_from_value(KMeans(COMPONENTS, n_init=3, random_state=0).fit_predict(data["y"]))
    VB(y, mu, precision, w, c).update(mu, precision, w, c, repeat=iterations, tol=-np.inf, verbose=False)
    return mu.get_moments()[0]


def variational_mixture():
    data = examples.bayesian_mixture(np.random.default_rng(0), POINTS, COMPONENTS, radius=5.0)
    program = fgdsl.load(MODELS / "bayesian_mixture.fg").compile(data)
    seconds, means = _per_iteration(lambda count: program.run(data, tol=0, max_iterations=count)["mu"].mean, 2, 42)
    for name, peer, many, goal in [("scikit-learn", _scikit_learn, 17, 5), ("BayesPy", _bayespy, 12, 15)]:
        peer_seconds, theirs = _per_iteration(lambda count, peer=peer: peer(data, count), 2, many)
        gap = np.abs(means[:, None] - theirs).max(axis=2).min(axis=1).max()
        assert gap < 0.01, gap
        job = f"variational mixture, {POINTS:,} points in 2 dimensions, {COMPONENTS} components, one iteration"
        yield Row(job, seconds, name, peer_seconds, goal, f"means within {gap:.0e}")


def _same_optimum(ours, theirs):
    assert -1e-3 < ours - theirs < 0.05, (ours, theirs)
    return f"log evidence within {abs(ours - theirs):.0e}"


def _baum_welch(model, kind, data, names, attributes):
    program = fgdsl.load(MODELS / f"{model}.fg").compile(data, learn=names)
    seconds, post = best(lambda: program.run(data))

    def peer():
        fitted = kind(STATES, n_iter=1000, tol=1e-6, init_params="", implementation="scaling")
        for attribute, value in attributes.items():
            setattr(fitted, attribute, value.copy())
        return fitted.fit(data["y"][:, None])

    peer_seconds, fitted = best(peer, warm=False)
    note = _same_optimum(post.log_evidence, fitted.score(data["y"][:, None]))
    note += f"; {post.iterations} iterations against {fitted.monitor_.iter}"
    return Row(
        f"Baum-Welch on {model}.fg, {STEPS:,} steps, {STATES} states", seconds, "hmmlearn", peer_seconds, 3, note
    )


def baum_welch():
    from hmmlearn.hmm import CategoricalHMM, GaussianHMM

    rng = np.random.default_rng(0)
    path = examples.states(rng, STEPS, examples.sticky(STATES, 0.9))
    chain = {"p0": np.ones(STATES) / STATES, "A": examples.sticky(STATES, 0.7)}
    theirs = {"startprob_": chain["p0"], "transmat_": chain["A"]}
    y = np.where(rng.random(STEPS) < 0.7, 2 * path + rng.integers(2, size=STEPS), rng.integers(2 * STATES, size=STEPS))
    emissions = np.repeat(examples.sticky(STATES, 0.5), 2, axis=1) / 2
    data, attributes = chain | {"y": y, "B": emissions}, theirs | {"emissionprob_": emissions}
    yield _baum_welch("hmm", CategoricalHMM, data, ["p0", "A", "B"], attributes)
    means, variances = np.linspace(1, 5, STATES), np.full(STATES, 2.0)
    data = chain | {"y": rng.normal(2.0 * path), "mu": means, "v": variances}
    attributes = theirs | {"means_": means[:, None], "covars_": variances[:, None]}
    yield _baum_welch("hmm_gaussian", GaussianHMM, data, ["p0", "A", "mu", "v"], attributes)


def _structural(job, text, data, starts, peer):
    """`starts` is in the order of the peer's parameters."""
    program = fgdsl.parse(text).compile(data | starts, learn=list(starts))
    seconds, post = best(lambda: program.run(data | starts))
    peer.loglikelihood_burn = 0
    peer.ssm.initialize_known(np.zeros(peer.k_states), 1e4 * np.eye(peer.k_states))
    peer_seconds, found = best(
        lambda: peer.fit(list(starts.values()), disp=False, cov_type="none", maxiter=500).params, warm=False
    )
    theirs = program.run(data | dict(zip(starts, found, strict=True)), max_iterations=2000).history[0]
    assert abs(theirs - peer.loglike(found)) < 1, (theirs, peer.loglike(found))  # their first seasons' priors differ
    return Row(
        f"{job}, {MONTHS:,} steps", seconds, "statsmodels", peer_seconds, 5, _same_optimum(post.log_evidence, theirs)
    )


def structural_time_series():
    from scipy.signal import lfilter
    from statsmodels.tsa.statespace.structural import UnobservedComponents

    rng = np.random.default_rng(0)
    y = np.cumsum(0.5 * rng.normal(size=MONTHS)) + rng.normal(size=MONTHS)
    level = (MODELS / "local_level.fg").read_text()
    peer = UnobservedComponents(y, "local level")
    yield _structural("fit a local level", level, {"y": y, "v0": 1e4}, {"r": 2.0, "q": 2.0}, peer)
    y = y + lfilter([1], np.ones(12), 0.2 * rng.normal(size=MONTHS))
    seasons = """
        level[0] ~ Normal(0, var=1e4); level[t] ~ Normal(level[t-1], var=q)
        g[0:11] ~ Normal(0, var=1e4); g[t] ~ Normal(-sum(g[t-11:t]), var=qs)
        y[t] ~ Normal(level[t] + g[t], var=r)"""
    peer = UnobservedComponents(y, "local level", seasonal=12)
    yield _structural("fit a level and 12 seasons", seasons, {"y": y}, {"r": 2.0, "q": 2.0, "qs": 2.0}, peer)


JOBS = [variational_mixture, baum_welch, structural_time_series]
