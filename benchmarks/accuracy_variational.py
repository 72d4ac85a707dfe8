"""Each Bayesian model against a long MCMC run: python benchmarks/accuracy_variational.py [MODEL ...]."""

import sys
from collections import defaultdict
from itertools import islice

import numpy as np
import samplers
from timing import MODELS

import fgdsl

sys.path.append(str(MODELS.parent / "tests"))
import examples_learning
import examples_other

EXAMPLES = examples_learning.EXAMPLES | examples_other.EXAMPLES

WARM_UP, DRAWS = 2000, 30_000
ROWS = {
    "ab_test": 100,
    "regression_unknown_noise": 30,
    "eight_schools": 8,
    "unknown_flip_rate": 300,
    "missing_covariate": 200,
    "crowd_labels": 1000,
    "bayesian_mixture": 300,
    "bayesian_hmm": 300,
    "item_response": 2000,
    "probabilistic_pca": 200,
    "factor_analysis": 300,
    "low_rank": 100,
}
LABELLED = ("bayesian_mixture", "bayesian_hmm")  # the sampler starts from fgdsl's numbering of the states


def moments(draws):
    sums = defaultdict(float)
    for draw in islice(draws, WARM_UP, WARM_UP + DRAWS):
        for name, value in draw.items():
            sums[name] += np.array([value, np.square(value)]) / DRAWS
    return {name: (mean, np.sqrt(np.maximum(square - mean**2, 0))) for name, (mean, square) in sums.items()}


def compare(model):
    rng = np.random.default_rng(0)
    data = EXAMPLES[model](rng, ROWS[model])
    if model in ("probabilistic_pca", "low_rank"):
        data["y"][rng.random(data["y"].shape) < 0.1] = np.nan
    post = fgdsl.load(MODELS / f"{model}.fg").infer(data)
    draws = getattr(samplers, model)(rng, **data, **({"start": post} if model in LABELLED else {}))
    for name, (mean, sd) in moments(draws).items():
        if hasattr(post[name], "probs"):
            errors = np.abs(post[name].probs - mean).max(axis=-1)
            cells = f"probabilities: {errors.mean():.3f} ({errors.max():.2f}) | "
        else:
            unknown = np.isnan(data[name]) if name in data else np.ones(mean.shape, bool)
            errors = np.abs(post[name].mean - mean)[unknown] / sd[unknown]
            ratios = np.asarray(post[name].sd)[unknown] / sd[unknown]
            cells = f"{np.median(errors):.2f} ({errors.max():.2f}) | {np.median(ratios):.2f} ({ratios.min():.2f})"
        print(f"| `{model}` | {ROWS[model]} | `{name}` | {cells} |", flush=True)


if __name__ == "__main__":
    print(
        "| model | rows | unknown | error of the mean, in sds (worst) | sd over the true sd (worst) |\n"
        + "| --- " * 5
        + "|"
    )
    for model in sys.argv[1:] or ROWS:
        compare(model)
