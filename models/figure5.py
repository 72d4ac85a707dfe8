"""Figure 5 of Cox and de Vries' paper on robust EP: python models/figure5.py [figure5.png].

A fifth of 100 labels are inverted. A model that knows so finds the boundary better, and has the higher evidence.
"""

import sys
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import fgdsl

POINTS, FLIPPED, WEIGHTS, BOUNDARIES, REACH = 100, 0.2, np.array([3.0, -2.0]), 30, 3.0


def draw(path: str) -> None:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(POINTS, 2))
    y = (x @ WEIGHTS + rng.normal(size=POINTS) > 0) ^ (rng.permutation(POINTS) < FLIPPED * POINTS)
    model = fgdsl.load(Path(__file__).with_name("corrupted_labels.fg"))

    figure = Figure(figsize=(10, 5.8), layout="constrained")
    for axes, alpha in zip(figure.subplots(1, 2, sharey=True), (0.0, FLIPPED), strict=True):
        post = model.infer({"x": x, "y": y, "S": 10.0, "alpha": alpha}, ep="robust")
        beta = post["beta"]
        for first, second in rng.multivariate_normal(beta.mean, beta.cov, BOUNDARIES):
            sampled = axes.axline((0, 0), (-second, first), color="grey", alpha=0.4, linewidth=0.8)
        true = axes.axline((0, 0), (-WEIGHTS[1], WEIGHTS[0]), color="black", linestyle="--")
        marks = [axes.scatter(*x[y == label].T, marker=marker, zorder=3) for label, marker in ((1, "+"), (0, "."))]
        title = f"α = {alpha:g}: log evidence {post.log_evidence:.1f}"
        axes.set(title=title, xlim=(-REACH, REACH), ylim=(-REACH, REACH), xlabel="$x_1$", aspect="equal")
        print(title)
    figure.axes[0].set_ylabel("$x_2$")
    names = ["y = +1", "y = −1", "boundaries drawn from the posterior", "true boundary"]
    figure.legend([*marks, sampled, true], names, loc="outside lower center", ncols=4, frameon=False)
    figure.savefig(path, dpi=120)


if __name__ == "__main__":
    draw(sys.argv[1] if len(sys.argv) > 1 else "figure5.png")
