"""EP on corrupted labels against the exact posterior on a grid: python benchmarks/accuracy_ep.py [SEEDS [EP ...]]."""

import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy.special import ndtr

import fgdsl

WEIGHTS, FLIPPED, GRID_POINTS = np.array([1.5, -1.0]), 0.2, 161


class Setting(NamedTuple):
    rows: int
    prior_variance: float
    feature_sd: float


class Accuracy(NamedTuple):
    """Per seed that converged. Each figure is the mean over the two weights."""

    sd_ratio: np.ndarray
    mean_error: np.ndarray  # in exact standard deviations
    evidence_error: np.ndarray
    iterations: np.ndarray
    restrained: np.ndarray  # whether "auto" gave up some of the negative precisions


SETTINGS = [Setting(100, 1.0, 1.0), Setting(100, 10.0, 3.0), Setting(30, 10.0, 3.0)]


def simulate(setting, seed):
    rng = np.random.default_rng(seed)
    x = setting.feature_sd * rng.normal(size=(setting.rows, 2))
    y = (x @ WEIGHTS + rng.normal(size=setting.rows) > 0) ^ (rng.random(setting.rows) < FLIPPED)
    return {"x": x, "y": y, "S": setting.prior_variance, "alpha": FLIPPED}


def exact(data):
    """The mean, standard deviation and log evidence. The grid is finest near 0, where the likelihood turns fastest."""
    warp, step = np.linspace(-3, 3, GRID_POINTS, retstep=True)
    line, widths = (0.6 * np.sqrt(data["S"]) * f(warp) for f in (np.sinh, np.cosh))
    log_prior = np.log(widths * step) - (line**2 / data["S"] + np.log(2 * np.pi * data["S"])) / 2
    grid = np.stack(np.meshgrid(line, line), axis=-1).reshape(-1, 2)
    agreement = ndtr(grid @ (data["x"].T * np.where(data["y"], 1, -1)))
    weights = np.exp(np.add.outer(log_prior, log_prior)).ravel() * (FLIPPED + (1 - 2 * FLIPPED) * agreement).prod(1)
    mean = np.average(grid, 0, weights)
    return mean, np.sqrt(np.average((grid - mean) ** 2, 0, weights)), np.log(weights.sum())


def measure(setting, seeds, ep="auto"):
    model, figures = fgdsl.load(Path(__file__).parent.parent / "models" / "corrupted_labels.fg"), []
    for seed in range(seeds):
        data = simulate(setting, seed)
        try:
            with warnings.catch_warnings(action="error", category=fgdsl.ConvergenceWarning):
                post = model.infer(data, ep=ep, query=["beta"])
        except (fgdsl.InferenceError, fgdsl.ConvergenceWarning):
            continue
        beta, (mean, sd, log_evidence) = post["beta"], exact(data)
        assert np.linalg.eigvalsh(beta.cov).min() > 0
        errors = np.mean(beta.sd / sd), np.mean(abs(beta.mean - mean) / sd), abs(post.log_evidence - log_evidence)
        figures.append((*errors, post.iterations, len(post.approximations) > 1))
    return Accuracy(*np.transpose(figures))


if __name__ == "__main__":
    seeds = int(sys.argv[1]) if len(sys.argv) > 1 else 200
    print("| rows, prior variance, sd of x | ep | converged | restrained | sd ratio: median, worst ", end="")
    print("| mean error | log evidence error | sweeps: median, most |\n" + "| --- " * 8 + "|")
    for setting in SETTINGS:
        for ep in sys.argv[2:] or ("auto", "robust", "plain"):
            ratio, error, evidence, sweeps, restrained = measure(setting, seeds, ep)
            print(
                f"| {', '.join(f'{number:g}' for number in setting)} | {ep} | {len(ratio)} | {restrained.sum():.0f} "
                f"| {np.median(ratio):.2f}, {ratio.min():.2f} | {np.median(error):.2f} | {np.median(evidence):.2f} "
                f"| {np.median(sweeps):.0f}, {sweeps.max():.0f} |",
                flush=True,
            )
