"""In every spelling of a random model, what is reported exact agrees with the oracle, and the rest with itself.

For a longer search, set FGDSL_SEEDS to a range such as 0:5000.
"""

import os

import numpy as np
import pytest
from random_models import comparison, invariance

import fgdsl

SEEDS, CURVED_SEEDS = (range(*map(int, os.environ.get("FGDSL_SEEDS", s).split(":"))) for s in ("100:150", "500:520"))


def test_exact_answers_agree_with_the_oracle():
    counts = comparison.tally(SEEDS)
    print(dict(counts))
    assert counts["exact"] > 2 * len(SEEDS) * 0.8 and counts["refused"] < 0.03 * counts.total()


def test_approximate_answers_do_not_depend_on_the_spelling():
    counts = invariance.tally(CURVED_SEEDS)
    print(dict(counts))
    assert counts["same"] > len(CURVED_SEEDS) / 2 and counts["not converged"] < 0.05 * counts.total()


def test_a_step_with_hundreds_of_components_predicts_exactly():
    assert comparison.tally([3595])["exact"]


def test_a_table_may_read_a_slice_of_a_named_gather():
    model = fgdsl.parse(
        "v[j] = 2 * a[g[j]]; s[t] in {0, 1}; s[t] ~ Bernoulli(0.5); factor exp(s[t] * s[k[t]] * sum(v[1:]))"
    )
    post = model.infer({"a": [0.1, 0.4], "g": [0, 1, 0], "k": [0, 1]})
    assert post["s"].mean == pytest.approx([np.e / (1 + np.e)] * 2)


def test_a_filter_predicts_a_vector_that_reads_two_steps():
    model = fgdsl.parse("u[0] ~ Normal(0, 1); u[t] ~ Normal(u[t-1], 1); y[t] ~ Normal(u[t], 1); w[t] = [u[t], u[t-1]]")
    assert model.filter({"y": [0, 5, 9]})["w"].mean[0] == pytest.approx([3, 1])


@pytest.mark.parametrize("task", ["infer", "most_probable"])
def test_a_normal_may_share_its_gate_with_a_tie(task):
    model = fgdsl.parse("z ~ Bernoulli(0.5); x ~ Normal(20 * z, var=1); y ~ Normal(ifelse(z, x, 2), var=1)")
    result = getattr(model, task)({"y": 22.0})
    assert (result["x"].mean if task == "infer" else result["x"]) == pytest.approx(21)


def test_a_branch_that_is_not_taken_may_be_infinite():
    model = fgdsl.parse("b ~ Normal(0, var=1); y[i] ~ Normal(ifelse(x[i] > 0, b * log(x[i]) + b / x[i], 0), var=1)")
    slope = np.log(2) + 1 / 2
    assert model.infer({"x": [0, 2], "y": [1, 1]})["b"].mean == pytest.approx(slope / (1 + slope**2))
    with pytest.raises(fgdsl.DataError, match="finite"):
        fgdsl.parse("b ~ Normal(0, 1); y[i] ~ Normal(ifelse(x[i] >= 0, b / x[i], 0), 1)").infer({"x": [0], "y": [1]})


def test_a_filter_that_knows_nothing_yet_gives_even_odds():
    model = fgdsl.parse("x[0] in Real; x[t] ~ Normal(x[t-1], 1); y[t] ~ Normal(x[t], 1); above[t] = x[t] > 0")
    post = model.filter({"y": [None, 1, 2]})
    assert post["above"].probs[0] == pytest.approx([0.5, 0.5]) and not post.normalised


def test_whole_numbers_may_have_a_decimal_point():
    post = fgdsl.parse("index i < 2.0; x[i] ~ Normal(i, var=1); y ~ Normal(x[1.0], var=1)").infer({"y": 3})
    assert post["x"].mean == pytest.approx([0, 2])


def test_the_seen_entries_of_a_mixed_vector_tell_of_the_others():
    model = fgdsl.parse("z ~ Bernoulli(0.5); y[i] ~ Normal([0, z], [[1, 0.5], [0.5, 1]])")
    post = model.infer({"y": [[2, np.nan]]})
    assert (post["y"].mean[0, 1], post["y"].var[0, 1]) == pytest.approx((0.5 + 1, 0.25 + 0.75))


def test_a_filter_does_not_see_a_later_factor():
    model = fgdsl.parse("x[0] ~ Normal(0, var=1); x[t] ~ Normal(x[t-1], var=1); factor exp(-(x[t-1] - y[t])^2 / 2)")
    assert model.filter({"y": [0, 4]})["x"].mean == pytest.approx([0, 2])


def test_a_slice_of_an_abbreviation_is_a_vector_of_scalars():
    model = fgdsl.parse("b ~ Normal(0, var=1); m[i] = b * x[i]; y ~ Normal(dot([1, 1], m) + dot([1], m[1:]), var=1)")
    assert model.infer({"x": [1, 1], "y": 10})["b"].mean == pytest.approx(3)
