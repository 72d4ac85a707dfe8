"""One or two scalars integrated out on a grid, with the rest of the model solved at each node.

The grid lies in log or logit units. It is centred on the mode, scaled by the curvature there, stretched towards the
tails, and grown until the weights vanish. The trapezoid rule on it converges geometrically; its step is halved until
every second node gives the same answer.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import special

from fgdsl.arrays import Floats
from fgdsl.errors import InferenceError
from fgdsl.fitting import mixing, points
from fgdsl.fitting.sweep import State, Sweep
from fgdsl.runtime.results import Posterior, Real
from fgdsl.tracing import Flow

DEPTH = 15.0  # nodes whose log weight is this far below the top are the last
STRETCH = 3.0  # deviations over which the grid is nearly even
AGREEMENT = 0.02  # between a grid and its every second node; the finer one errs by about its square
HALVINGS, MOST_NODES = 3, 5000
_SCAN = np.array([-14, -10, -7, -5, -3.5, -2, -1, 0, 1, 2, 3.5, 5, 7, 10, 14])


class Scalar(NamedTuple):
    name: str
    values: str = "real"  # or "positive", or "probability"
    fewest: int = 0  # nodes along it

    def value(self, free: Any) -> Any:
        return {"real": np.positive, "positive": np.exp, "probability": special.expit}[self.values](free)

    def log_slope(self, free: float) -> float:
        return {"real": 0.0, "positive": free, "probability": -abs(free) - 2 * np.log1p(np.exp(-abs(free)))}[
            self.values
        ]


class _Node(NamedTuple):
    log_weight: float
    free: Floats
    sweep: Sweep | None


class Integral:
    """`solve` gives the sweep for a state, or None where the model has no weight."""

    def __init__(
        self, axes: Sequence[Scalar], solve: Callable[[State], Sweep | None], state: State, tick: Callable[[], None]
    ) -> None:
        self.axes, self._solve, self.state, self._tick = axes, solve, state, tick
        self.flows: dict[int, Flow] = {}
        self._centre, self._root = self._mode()
        self._step, self._nodes = 0.5 if len(axes) == 1 else 1.0, dict[tuple[float, ...], _Node]()
        for halvings in range(HALVINGS * 3):
            self._grow()
            self.converged = len(self._nodes) < MOST_NODES and self._is_resolved()
            enough = len(self._nodes) ** (1 / len(axes)) >= max(axis.fewest for axis in axes)
            if (enough and (self.converged or halvings >= HALVINGS)) or len(self._nodes) * 2 ** len(axes) > MOST_NODES:
                break
            self._step /= 2
        self.objective = float(special.logsumexp([node.log_weight for node in self._nodes.values()]))
        self.objective += len(axes) * np.log(self._step) + np.linalg.slogdet(self._root)[1]

    def messages(self, point: points.Real) -> points.Messages:
        return {}

    def _at(self, free: Floats) -> _Node:
        self._tick()
        values = {axis.name: axis.value(s) for axis, s in zip(self.axes, free, strict=True)}
        sweep = self._solve(self.state._replace(values={**self.state.values, **values}))
        if sweep is None:
            return _Node(-np.inf, free, None)
        self.state = sweep.state
        return _Node(
            sweep.objective + sum(axis.log_slope(s) for axis, s in zip(self.axes, free, strict=True)), free, sweep
        )

    def _mode(self) -> tuple[Floats, Floats]:
        """The mode, and a root of the inverse curvature there."""
        from scipy.optimize import minimize

        units = np.eye(len(self.axes))
        best = self._at(np.zeros(len(units)))
        for unit, axis in zip(units, self.axes, strict=True):
            scan = np.sinh(_SCAN / 1.5) / 4 if axis.values == "real" else _SCAN
            best = max([best, *(self._at(best.free + s * unit) for s in scan if s)], key=lambda node: node.log_weight)
        if best.sweep is None:
            raise InferenceError(
                f"no value of {' and '.join(axis.name for axis in self.axes)} gives the data any weight"
            )
        simplex = best.free + np.vstack([0 * units[0], units * (0.5 + 0.1 * np.abs(best.free))])
        options = {"initial_simplex": simplex, "fatol": 0.02, "xatol": 0.2}
        with np.errstate(invalid="ignore"):
            found = minimize(lambda free: -self._at(free).log_weight, best.free, method="Nelder-Mead", options=options)
        centre, top = found.x, -found.fun

        def fall(offset: Floats) -> float:
            drops = [top - self._at(centre + side * offset).log_weight for side in (1, -1)]
            return sum(drops) if np.isfinite(drops).all() else 2 * min(drops)

        widths, falls = np.full(len(units), 0.3), np.ones(len(units))
        for n, unit in enumerate(units):
            for _ in range(20):
                falls[n] = fall(widths[n] * unit)
                if 0.4 < falls[n] < 2.5:
                    break
                widths[n] /= np.clip(np.sqrt(max(falls[n], 0)), 0.25, 10)
        curvature = np.diag(falls.clip(0.4, 2.5))
        if len(units) == 2:
            bound = 0.995 * np.sqrt(curvature[0, 0] * curvature[1, 1])
            cross = (fall(widths) - fall(widths * [1, -1])) / 4
            curvature[0, 1] = curvature[1, 0] = np.clip(np.nan_to_num(cross), -bound, bound)
        return centre, widths[:, None] * np.linalg.cholesky(np.linalg.inv(curvature))

    def _grow(self) -> None:
        """Add the neighbours of every node that counts."""
        nodes, moves = self._nodes, [m for m in product((-1, 0, 1), repeat=len(self.axes)) if sum(map(abs, m)) == 1]
        pending, top = (
            [*nodes] or [(0.0,) * len(self.axes)],
            max((n.log_weight for n in nodes.values()), default=-np.inf),
        )
        for place in pending:
            if place not in nodes:
                scaled = np.array(place) / STRETCH
                node = self._at(self._centre + self._root @ (STRETCH * np.sinh(scaled)))
                nodes[place] = node._replace(log_weight=node.log_weight + np.log(np.cosh(scaled)).sum())
                top = max(top, nodes[place].log_weight)
            node = nodes[place]
            moments = sum(
                2 * max(s - c, 0)
                for a, s, c in zip(self.axes, node.free, self._centre, strict=True)
                if a.values == "positive"
            )
            if node.log_weight + moments > top - DEPTH and len(nodes) < MOST_NODES:
                near = (tuple(p + self._step * m for p, m in zip(place, move, strict=True)) for move in moves)
                pending += [other for other in near if other not in nodes and other not in pending]

    def _is_resolved(self) -> bool:
        """Whether the two halves of a chequerboard agree on the weight and the mean."""
        places, free = np.array(list(self._nodes)), np.array([node.free for node in self._nodes.values()])
        weights = special.softmax([node.log_weight for node in self._nodes.values()])
        signs = (-1.0) ** np.round(places / self._step).sum(axis=1)
        spread = free - weights @ free
        standard = spread / np.sqrt(weights @ spread**2 + 1e-300)
        return bool(max(abs(weights @ signs), *np.abs((weights * signs) @ standard)) < AGREEMENT)

    @cached_property
    def _weighted(self) -> tuple[Floats, list[_Node]]:
        weights = special.softmax([node.log_weight for node in self._nodes.values()])
        nodes = [node for node, weight in zip(self._nodes.values(), weights, strict=True) if weight > 0]
        return weights[weights > 0], nodes

    def posterior(self) -> Posterior:
        weights, nodes = self._weighted
        mixed = mixing.mixture(weights, [node.sweep.posterior() for node in nodes if node.sweep])
        for number, axis in enumerate(self.axes):
            if isinstance(belief := mixed.get(axis.name), Real):
                free = np.array([node.free[number] for node in nodes])
                belief.estimate = belief.estimate._replace(quantile=_quantiles(axis, free, weights))  # type: ignore[call-arg]
        names = " and ".join(axis.name for axis in self.axes)
        mixed.approximations.append(
            f"{names} {'is' if len(self.axes) == 1 else 'are'} integrated on a grid of {len(nodes)} points."
        )
        mixed.log_evidence, mixed.converged = self.objective, mixed.converged and self.converged
        return mixed


def _quantiles(axis: Scalar, free: Floats, weights: Floats) -> Callable[[float], Floats]:
    def quantile(share: float) -> Floats:
        from scipy.interpolate import PchipInterpolator

        places, which = np.unique(free.round(12), return_inverse=True)
        mass = np.bincount(which, weights)
        bends = np.gradient(mass) / 12 if len(mass) > 1 else 0  # Euler and Maclaurin's correction
        scores = special.ndtri((np.cumsum(mass) - mass / 2 - bends).clip(1e-15, 1 - 1e-15))
        scores, kept = np.unique(np.maximum.accumulate(scores), return_index=True)
        return axis.value(PchipInterpolator(scores, places[kept])(np.clip(special.ndtri(share), scores[0], scores[-1])))

    return quantile
