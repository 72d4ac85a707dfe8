"""Networks, codes, lattices and latent classes through the language, against their formulas."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from discrete_oracle import Exhaustive
from examples_discrete import EXAMPLES, disc
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.special import ndtr

import fgdsl


@cache
def load(name):
    return fgdsl.load(Path(__file__).parents[2] / "models" / f"{name}.fg")


def example(name, n, seed=0, **keywords):
    return EXAMPLES[name](np.random.default_rng(seed), n, **keywords)


def bernoulli(value, p):
    return np.log(np.where(value, p, 1 - p))


def channel(y, bits, noise):
    return stats.norm.logpdf(np.asarray(y)[..., None], 1 - 2 * bits, np.sqrt(noise)).sum(axis=0)


def test_sprinkler():
    def log_weight(rain, sprinkler):
        wet = np.array([[0.0, 0.8], [0.9, 0.99]])[sprinkler, rain]
        return bernoulli(rain, 0.2) + bernoulli(sprinkler, np.where(rain, 0.01, 0.4)) + np.log(wet)

    Exhaustive(log_weight, rain=((), 2), sprinkler=((), 2)).check(load("sprinkler"), example("sprinkler", 1))
    with pytest.raises(fgdsl.InferenceError, match="wet is impossible"):
        load("sprinkler").infer({"rain": False, "sprinkler": False, "wet": True})


@pytest.mark.parametrize("rows", [4, 400])
def test_a_network_over_rows_of_evidence(rows):
    table = pd.DataFrame(example("diagnosis", rows, seed=3))
    post, best = load("diagnosis").infer(table), load("diagnosis").most_probable(table)

    @cache
    def patient(known_season, known_fever, sneezing):
        def log_weight(season, illness, allergy):
            total = np.log(np.array([[0.6, 0.25, 0.15], [0.9, 0.09, 0.01]])[season, illness]) + bernoulli(season, 0.6)
            total += bernoulli(allergy, np.where(season, 0.2, 0.02))
            total += bernoulli(sneezing, np.where(allergy | (illness == 1), 0.85, 0.05))
            total += 0 if pd.isna(known_fever) else bernoulli(known_fever, np.array([0.01, 0.2, 0.9])[illness])
            return total + (0 if pd.isna(known_season) else np.log(season == (known_season == "summer")))

        return Exhaustive(log_weight, season=((), 2), illness=((), 3), allergy=((), 2))

    oracles = [patient(*row) for row in table.itertuples(index=False)]
    for name in ("season", "illness", "allergy"):
        assert_allclose(post[name].probs, [oracle.probs(name) for oracle in oracles], atol=1e-12)
    assert post["illness"].states == ["none", "cold", "flu"]
    assert post.log_evidence == pytest.approx(sum(oracle.log_evidence for oracle in oracles))
    assert best.log_joint == pytest.approx(sum(oracle.log_joint for oracle in oracles))


BIF = """network n {}\r
variable age { type discrete [3] { <5, 5-60, >60 }; }\r
variable cough { type discrete [2] { yes, no }; }\r
probability ( age ) { table 0.333333,\t0.333333, 0.333333; }\r
probability ( cough | age ) { (>60) 0.3, 0.7; (<5) 0.6, 0.4; (5-60) 0.0, 1.0; }\r
"""


def test_a_network_from_a_bif_file(tmp_path):
    (tmp_path / "n.bif").write_bytes(BIF.encode())
    model = fgdsl.load(tmp_path / "n.bif")
    oracle = Exhaustive(lambda age: np.log(np.array([0.6, 0.0, 0.3])[age] / 3), age=((), 3))
    assert oracle.check(model, {"cough": "yes"})["age"].states == ["<5", "5-60", ">60"]
    rows = model.infer({"cough": ["yes", None, "no"], "age": [None, ">60", None]})
    assert_allclose(rows["age"].probs, [[2 / 3, 0, 1 / 3], [0, 0, 1], np.array([4, 10, 7]) / 21])
    assert_allclose(rows["cough"].probs[1], [0.3, 0.7])
    with pytest.raises(fgdsl.InferenceError, match="impossible"):
        model.infer({"cough": "yes", "age": "5-60"})


def test_a_field_from_a_uai_file(tmp_path):
    rng, sizes, scopes = np.random.default_rng(0), [2, 3, 2, 4], [(1, 0), (1, 2, 3), (3, 0)]
    tables = [rng.random([sizes[v] for v in scope]) for scope in scopes]
    numbers = [
        4,
        *sizes,
        3,
        *(n for s in scopes for n in (len(s), *s)),
        *(n for t in tables for n in (t.size, *t.flat)),
    ]
    (tmp_path / "n.uai").write_text(f"MARKOV {' '.join(map(str, numbers))}")

    def log_weight(**x):
        return np.log(tables[0][x["1"], x["0"]] * tables[1][x["1"], 1, x["3"]] * tables[2][x["3"], x["0"]])

    Exhaustive(log_weight, **{str(v): ((), sizes[v]) for v in (0, 1, 3)}).check(fgdsl.load(tmp_path / "n.uai"), {2: 1})


HAMMING = [[0, 1, 2, 4], [0, 1, 3, 5], [0, 2, 6]]
MATRIX = np.array([np.isin(np.arange(7), bits) for bits in HAMMING])


@pytest.mark.parametrize("H", [HAMMING, MATRIX, sparse.csr_array(MATRIX.astype(int))], ids=["lists", "mask", "sparse"])
def test_a_short_code_with_ragged_checks_is_decoded_exactly(H):
    y = np.random.default_rng(0).normal(size=(2, 7))

    def log_weight(bit):
        return sum(channel(y[f], bit[f], 0.8) + np.log(MATRIX @ bit[f] % 2 == 0).sum(axis=0) for f in range(2))

    Exhaustive(log_weight, bit=((2, 7), 2)).check(load("ldpc"), {"H": H, "y": y, "noise": 0.8})


def test_a_long_code_corrects_errors_and_erasures():
    d = example("ldpc", 10_000, noise=0.45)
    d["y"][:, ::20] = np.nan
    post = load("ldpc").infer(d)
    assert (d["y"] < 0).mean() > 0.05 and (post["bit"].mean < 0.5).all()
    assert post.converged and post.iterations < 15 and "Bethe" in post.approximations[0]
    assert not load("ldpc").most_probable(d)["bit"].any()


def test_parity_over_many_bits():
    p = np.random.default_rng(0).uniform(0, 0.001, 3000)
    post = fgdsl.parse("b[i] ~ Bernoulli(p[i]); constrain xor(b) == 1").infer({"p": p})
    bias = np.prod(1 - 2 * p)
    assert post.log_evidence == pytest.approx(np.log((1 - bias) / 2))
    assert_allclose(post["b"].mean, p * (1 + bias / (1 - 2 * p)) / (1 - bias))


def test_convolutional_code():
    d = example("convolutional", 12, noise=1.0)

    def log_weight(u):
        outer = u[2:] ^ u[:-2]
        heard = channel(d["y1"][2:], outer ^ u[1:-1], 1.0) + channel(d["y2"][2:], outer, 1.0)
        return heard + np.log(u[0] + u[1] == 0) + 12 * np.log(0.5)

    Exhaustive(log_weight, u=((12,), 2)).check(load("convolutional"), d)


def test_a_short_turbo_code_is_decoded_exactly():
    d = example("turbo", 10)

    def trellis(y, bits):
        states = [np.zeros_like(bits[0])]
        for bit in bits[:-1]:
            states.append(d["next"][states[-1], bit])
        return channel(y, d["out"][states, bits], 1.0)

    def log_weight(u):
        return channel(d["y"], u, 1.0) + trellis(d["ya"], u) + trellis(d["yb"], u[d["shuffle"]]) + 10 * np.log(0.5)

    Exhaustive(log_weight, u=((10,), 2)).check(load("turbo"), d)


def test_a_long_turbo_code_corrects_its_errors():
    u = np.random.default_rng(1).integers(2, size=1000)
    d = example("turbo", 1000, u=u)
    post = load("turbo").infer(d)
    assert ((d["y"] < 0) != u).mean() > 0.13
    assert post.converged and not post.exact and ((post["u"].mean > 0.5) == u).all()


def ising_oracle(d):
    return Exhaustive(lambda s: -d["h"] @ s - d["J"] @ (s[d["left"]] != s[d["right"]]), s=((len(d["h"]),), 2))


def test_ising_exactly_and_by_loopy_messages():
    d = example("ising", 16)
    oracle = ising_oracle(d)
    assert not oracle.check(load("ising"), d).normalised
    loopy = load("ising").infer(d, factorize="s")
    assert loopy.converged and not loopy.exact
    assert_allclose(loopy["s"].probs, oracle.probs("s"), atol=0.005)
    assert loopy.log_evidence == pytest.approx(oracle.log_evidence, abs=0.03)


def test_ising_with_labels_self_loops_and_repeated_edges():
    h, left, right = np.array([0.3, -1.0, 0.5]), np.array([0, 1, 1, 2, 0]), np.array([1, 0, 1, 0, 1])
    d, names = {"h": h, "left": left, "right": right, "J": np.arange(5) / 3 - 0.5}, np.array(list("abc"))
    labelled = {**d, "h": dict(zip("cba", h[::-1], strict=True)), "left": names[left], "right": names[right]}
    assert ising_oracle(d).check(load("ising"), labelled)["s"].labels == ["a", "b", "c"]


def test_denoising():
    y = np.array([[1, 1, 0, np.nan], [1, 0, 0, 0], [np.nan, 1, 1, 0]])
    seen = ~np.isnan(y)

    def log_weight(x):
        agreeing = (x[1:] == x[:-1]).sum(axis=(0, 1)) + (x[:, 1:] == x[:, :-1]).sum(axis=(0, 1))
        return 0.7 * agreeing + bernoulli(x[seen] != y[seen][:, None], 0.2).sum(axis=0)

    Exhaustive(log_weight, x=((3, 4), 2)).check(load("denoising"), {"y": y, "flip": 0.2, "J": 0.7})
    d = example("denoising", 3600)
    assert ((load("denoising").infer(d)["x"].mean > 0.5) != disc(60)).mean() < 0.015
    assert (load("denoising").most_probable(d)["x"] != disc(60)).mean() < 0.015


def check_by_quadrature(name, d, likelihood):
    """`likelihood` takes each item's probability of class 1, on a grid over the two weights. EP is only close."""
    post = load(name).infer(d)
    axes = post["beta"].mean[:, None] + post["beta"].sd[:, None] * np.linspace(-8, 8, 33)
    beta = np.array(np.meshgrid(*axes)).reshape(2, -1)
    p, prior = ndtr(d["x"] @ beta), stats.norm.pdf(beta).prod(axis=0) * np.prod(post["beta"].sd / 2)
    weights = prior * likelihood(p)
    mean = beta @ weights / weights.sum()
    assert post.converged
    assert_allclose(post["beta"].mean, mean, atol=0.02)
    for i in range(5):
        certain = np.where(np.arange(len(p))[:, None] == i, 1.0, p)
        assert post["z"].mean[i] == pytest.approx((prior * p[i]) @ likelihood(certain) / weights.sum(), abs=0.02)
    return post, np.log(weights.sum()), beta**2 @ weights / weights.sum() - mean**2


def test_several_labellers_of_a_latent_probit():
    d = example("probit_labellers", 180)
    error, heard = d["error"][d["labeller"]], np.ones((2, 60))
    for z in (0, 1):
        np.multiply.at(heard[z], d["item"], np.where(d["y"] == z, 1 - error, error))
    post, log_evidence, var = check_by_quadrature(
        "probit_labellers", d, lambda p: (heard[:1].T * (1 - p) + heard[1:].T * p).prod(axis=0)
    )
    assert post.log_evidence == pytest.approx(log_evidence, abs=0.05)
    assert_allclose(post["beta"].var, var, rtol=0.1)


def test_latent_probits_tied_by_a_table():
    d = example("probit_pools", 1500)

    def likelihood(p):
        clean = np.array([(1 - p[pool]).prod(axis=0) for pool in d["members"]])
        return np.exp(bernoulli(d["y"][:, None], 0.95 - 0.9 * clean).sum(axis=0))

    post, _, _ = check_by_quadrature("probit_pools", d, likelihood)
    assert "independent" in post.approximations[-1]  # which biases the variances and the evidence


def test_probits_of_separate_unknowns_tied_by_a_constraint_are_exact():
    m = np.array([-1.0, 0.3, 0.8])
    post = fgdsl.parse("a[i] ~ Normal(m[i], var=1); z[i] ~ Probit(a[i]); constrain sum(z) == 1").infer({"m": m})
    p = ndtr(m / 2**0.5)[:, None]
    oracle = Exhaustive(lambda z: bernoulli(z, p).sum(axis=0) + np.log(z.sum(axis=0) == 1), z=((3,), 2))
    assert post.log_evidence == pytest.approx(oracle.log_evidence, abs=1e-6)
    assert_allclose(post["z"].probs, oracle.probs("z"), atol=1e-6)


def test_a_table_too_large_for_memory_is_foreseen():
    model = fgdsl.parse("b[i] ~ Bernoulli(0.5); y ~ Normal(dot(w, b), var=1)")
    with pytest.raises(fgdsl.InferenceError, match="too large for memory"):
        model.infer({"w": np.sqrt(np.arange(60)), "y": 1.0})


def test_a_junction_tree_too_large_for_memory_is_foreseen():
    d = example("denoising", 2500)
    assert "loopy" in load("denoising").infer(d).back_ends[0]
    coupled = fgdsl.parse("""
        s[0, m] ~ Bernoulli(0.5); s[t, m] ~ Bernoulli(ifelse(s[t-1, m] and s[t-1, partner[m]], 0.9, 0.2))
        y[t, m] ~ Flip(s[t, m], 0.1)
    """)
    with pytest.raises(fgdsl.InferenceError, match="too large for memory"):
        coupled.filter({"y": d["y"], "partner": np.roll(np.arange(50), 1)})
