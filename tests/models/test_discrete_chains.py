"""Hidden Markov models through the language, against their formulas and a plain forward-backward pass."""

import tracemalloc
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from discrete_oracle import Exhaustive
from examples_discrete import EXAMPLES, stochastic
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import logsumexp, softmax

import fgdsl

T = 5


@cache
def load(name):
    return fgdsl.load(Path(__file__).parents[2] / "models" / f"{name}.fg")


def example(name, n=T, seed=0, **keywords):
    return EXAMPLES[name](np.random.default_rng(seed), n, **keywords)


def path(p0, A, s):
    return np.log(p0[s[0]]) + np.log(A[s[:-1], s[1:]]).sum(axis=0)


def transitions(name, d, s=None, a=None, b=None):
    if name == "hmm_factorial":
        return path(d["pa"], d["A"], a) + path(d["pb"], d["B"], b)
    if name == "hmm_second_order":
        return path(d["p0"], d["A1"], s[:2]) + np.log(d["A"][s[:-2], s[1:-1], s[2:]]).sum(axis=0)
    if name == "hmm_time_varying":
        return np.log(d["p0"][s[0]]) + np.log(d["A"][d["regime"][1:, None], s[:-1], s[1:]]).sum(axis=0)
    return path(d["p0"], d["A"], s)


EMISSIONS = {  # the probability or density of y at each step
    "hmm": lambda d, y, s: d["B"][s, y],
    "hmm_poisson": lambda d, y, s: stats.poisson.pmf(y, d["rate"][s]),
    "hmm_gaussian": lambda d, y, s: stats.norm.pdf(y, d["mu"][s], np.sqrt(d["v"][s])),
    "hmm_previous_state": lambda d, y, s: d["B"][np.r_[s[:1], s[:-1]], s, y],
    "hmm_second_order": lambda d, y, s: d["B"][s, y],
    "hmm_factorial": lambda d, y, a, b: stats.norm.pdf(y, d["wa"][a] + d["wb"][b], np.sqrt(d["r"])),
    "hmm_time_varying": lambda d, y, s: d["B"][np.arange(T)[:, None], s, y],
}


def exhaustive(name, d, seen):
    def log_weight(**states):
        return transitions(name, d, **states) + np.log(EMISSIONS[name](d, d["y"][:, None], **states))[seen].sum(axis=0)

    return Exhaustive(log_weight, **{"a": ((T,), 2), "b": ((T,), 3)} if name == "hmm_factorial" else {"s": ((T,), 3)})


@pytest.mark.parametrize("missing", [[], [0, 2, 4]])
@pytest.mark.parametrize("name", EMISSIONS)
def test_smoothing_best_path_and_filtering(name, missing):
    d, seen = example(name), ~np.isin(np.arange(T), missing)
    data = {**d, "y": np.where(seen, d["y"], np.nan)} if missing else d
    post, filtered = exhaustive(name, d, seen).check(load(name), data), load(name).filter(data)
    assert filtered.log_evidence == pytest.approx(post.log_evidence)
    for t in range(T):
        past = exhaustive(name, d, seen & (np.arange(T) <= t))
        for state in past.values:
            assert_allclose(filtered[state].probs[t], past.probs(state)[t], atol=1e-10)


@pytest.mark.parametrize("name", ["hmm", "hmm_previous_state", "hmm_second_order", "hmm_time_varying"])
def test_the_next_symbol_is_a_missing_observation(name):
    d, seen = example(name), np.arange(T) < T - 1
    oracle, post = exhaustive(name, d, seen), load(name).infer({**d, "y": np.where(seen, d["y"], np.nan)})
    expected = [EMISSIONS[name](d, y, **oracle.values)[-1] @ oracle.weights for y in range(4)]
    assert_allclose(post["y"].probs, [*np.eye(4)[d["y"][:-1]], expected], atol=1e-12)


def test_a_missing_count_or_reading_has_the_moments_of_its_mixture():
    for name, mean, var in (("hmm_poisson", "rate", "rate"), ("hmm_gaussian", "mu", "v")):
        d, seen = example(name), np.arange(T) != 2
        probs = exhaustive(name, d, seen).probs("s")[2]
        y = load(name).infer({**d, "y": np.where(seen, d["y"], np.nan)})["y"]
        assert y.mean[2] == pytest.approx(probs @ d[mean])
        assert y.var[2] == pytest.approx(probs @ (d[var] + d[mean] ** 2) - y.mean[2] ** 2)


def forward_backward(p0, A, log_likelihoods):
    """In logs: the evidence, and the filtered and smoothed probabilities."""
    alpha, beta = np.array(log_likelihoods), np.zeros_like(log_likelihoods)
    alpha[0] += np.log(p0)
    for t in range(1, len(alpha)):
        alpha[t] += np.logaddexp.reduce(alpha[t - 1] + np.log(A.T), axis=1)
        beta[-1 - t] = np.logaddexp.reduce(np.log(A) + log_likelihoods[-t] + beta[-t], axis=1)
    return logsumexp(alpha[-1]), softmax(alpha, axis=1), softmax(alpha + beta, axis=1)


def test_a_long_chain_with_an_outlier():
    d = example("hmm_gaussian", 2000, states=5)
    d["y"][700] = 300
    log_likelihoods = stats.norm.logpdf(d["y"][:, None], d["mu"], np.sqrt(d["v"]))
    log_evidence, filtered, smoothed = forward_backward(d["p0"], d["A"], log_likelihoods)
    post = load("hmm_gaussian").infer(d)
    assert post.log_evidence == pytest.approx(log_evidence, rel=1e-12)
    assert_allclose(post["s"].probs, smoothed, atol=1e-9)
    assert_allclose(load("hmm_gaussian").filter(d)["s"].probs, filtered, atol=1e-9)


def test_a_million_steps_do_not_underflow():
    """With equal rows of transitions the steps are independent."""
    d = example("hmm")
    d |= {"A": np.tile(d["p0"], (3, 1)), "y": np.random.default_rng(0).integers(4, size=1_000_000)}
    joint, post = (d["p0"] * d["B"].T)[d["y"]], load("hmm").infer(d)
    assert post.log_evidence == pytest.approx(np.log(joint.sum(axis=1)).sum(), rel=1e-10)
    assert_allclose(post["s"].probs, joint / joint.sum(axis=1, keepdims=True), rtol=1e-10)
    assert load("hmm").most_probable(d).log_joint == pytest.approx(np.log(joint.max(axis=1)).sum(), rel=1e-10)


@pytest.mark.parametrize("name", ["hmm", "hmm_gaussian", "hmm_concatenated"])
@pytest.mark.parametrize("task", ["infer", "filter", "most_probable"])
def test_a_chain_needs_a_few_arrays_of_steps_by_states(name, task):
    d = example(name, 10_000, states=32)
    program = load(name).compile(d, task=task)
    program.run(d)
    tracemalloc.start()
    program.run(d)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * 8 * 10_000 * 32


@pytest.mark.parametrize("labelled", [False, True])
def test_sequences_of_unequal_length_in_a_shuffled_table_with_gaps(labelled):
    d, rng = example("hmm"), np.random.default_rng(1)
    sequences = [rng.integers(4, size=length).astype(float) for length in (7, 1, 4)]
    sequences[0][3] = np.nan
    rows = [("abc"[j] if labelled else j, t, y) for j, ys in enumerate(sequences) for t, y in enumerate(ys)]
    table = pd.DataFrame(rows, columns=["sequence", "step", "y"]).dropna().sample(frac=1, random_state=0)
    data, model = {**d, **table.reset_index(drop=True)}, load("hmm_sequences")
    post, filtered, best = model.infer(data), model.filter(data), model.most_probable(data)
    assert post["s"].labels == (["a", "b", "c"] if labelled else None)
    total = 0.0
    for j, ys in enumerate(sequences):
        log_likelihoods = np.array([np.zeros(3) if np.isnan(y) else np.log(d["B"][:, int(y)]) for y in ys])
        log_evidence, past, smoothed = forward_backward(d["p0"], d["A"], log_likelihoods)
        assert_allclose(post["s"].probs[j, : len(ys)], smoothed)
        assert_allclose(filtered["s"].probs[j, : len(ys)], past)
        total += log_evidence
    assert post.log_evidence == pytest.approx(total)
    assert_allclose(best["s"][0], load("hmm").most_probable({**d, "y": sequences[0]})["s"])


def test_concatenated_sequences_have_their_own_answers():
    d, model = example("hmm_concatenated", 500), load("hmm_concatenated")
    parts = [{**d, "y": y} for y in np.split(d["y"], np.flatnonzero(d["restart"]))]
    log_evidence, filtered, smoothed = zip(
        *(forward_backward(d["p0"], d["A"], np.log(d["B"].T[part["y"]])) for part in parts), strict=True
    )
    post, modes = model.infer(d), [load("hmm").most_probable(part) for part in parts]
    assert len(parts) > 2 and post.log_evidence == pytest.approx(sum(log_evidence))
    assert_allclose(post["s"].probs, np.concatenate(smoothed))
    assert_allclose(model.filter(d)["s"].probs, np.concatenate(filtered))
    assert model.most_probable(d).log_joint == pytest.approx(sum(mode.log_joint for mode in modes))


def test_named_states_and_symbols():
    d = example("hmm")
    model = fgdsl.parse(f'{load("hmm")}\ns[t] in {{"sun", "cloud", "rain"}}; y[t] in {{"w", "x", "b", "a"}}')
    post = exhaustive("hmm", d, np.ones(T, bool)).check(model, {**d, "y": np.array(list("wxba"))[d["y"]]})
    assert post["s"].states == ["sun", "cloud", "rain"]


def test_some_states_are_observed():
    d = example("hmm")

    def log_weight(s):
        return path(d["p0"], d["A"], s) + np.log(d["B"][s, d["y"][:, None]] * (s[3] == 1)).sum(axis=0)

    Exhaustive(log_weight, s=((T,), 3)).check(load("hmm"), {**d, "s": [None, None, None, 1, None]})


@pytest.mark.parametrize("seed", range(8))
def test_zeros_and_ties(seed):
    rng = np.random.default_rng(seed)
    A, B = (rng.permuted(np.tile([0, 0.5, 0.5], (3, 1)), axis=1) for _ in range(2))
    s = [0]
    for _ in range(T - 1):
        s.append(rng.choice(3, p=A[s[-1]]))
    d = {"p0": np.full(3, 1 / 3), "A": A, "B": B, "y": B[s].argmax(axis=1)}
    exhaustive("hmm", d, np.ones(T, bool)).check(load("hmm"), d)


@pytest.mark.parametrize("task", ["infer", "filter", "most_probable"])
def test_impossible_evidence_names_the_observations(task):
    data = {"p0": [0.5, 0.5], "A": np.eye(2), "B": np.eye(2), "y": [0] * 30 + [1] * 5}
    with pytest.raises(fgdsl.InferenceError, match=r"impossible.*\by\b.*s\[30\]"):
        getattr(load("hmm"), task)(data)


@pytest.mark.parametrize("n", [1, 2])
def test_the_shortest_chains(n):
    d = example("hmm", n)
    expected = forward_backward(d["p0"], d["A"], np.log(d["B"].T[d["y"]]))[0]
    assert load("hmm").infer(d).log_evidence == pytest.approx(expected)


def test_coupled_chains_on_a_plate():
    rng = np.random.default_rng(0)
    d = {"p0": stochastic(rng, 2), "A": stochastic(rng, 3, 2, 2), "w": rng.normal(size=3), "y": rng.normal(size=4)}
    model = fgdsl.parse("""
        s[0, m] ~ Categorical(p0); s[t, m] ~ Categorical(A[m, s[t-1, m]])
        y[t] ~ Normal(dot(w, s[t, :]), var=1)
    """)

    def log_weight(s):
        paths = sum(path(d["p0"], d["A"][m], s[:, m]) for m in range(3))
        return paths + stats.norm.logpdf(d["y"][:, None], d["w"] @ s).sum(axis=0)

    Exhaustive(log_weight, s=((4, 3), 2)).check(model, d)
