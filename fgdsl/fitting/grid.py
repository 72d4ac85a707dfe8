"""One or two scalars integrated out on a grid, with the rest of the model solved at each node.

The grid lies in log or logit units. It is centred on the mode, scaled by the curvature there, stretched towards the
tails, and grown until the weights vanish. The trapezoid rule on it converges geometrically; its step is halved until
every second node gives the same answer. Several modes each get such a grid, and share the weight smoothly.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import compress, product
from typing import Any, NamedTuple, cast

import numpy as np
from scipy import special

from fgdsl.arrays import Floats
from fgdsl.errors import InferenceError
from fgdsl.fitting import mixing, points
from fgdsl.fitting.averaged import Averaged
from fgdsl.fitting.keeping import Keeper
from fgdsl.fitting.sweep import State, Sweep
from fgdsl.runtime.results import Posterior, Real

DEPTH = 15.0  # nodes whose log weight is this far below the top are the last
STRETCH = 3.0  # deviations over which the grid is nearly even
AGREEMENT = 0.02  # between a grid and its every second node; the finer one errs by about its square
APART = 3.0  # deviations, beyond which a second peak gets a grid of its own
UNDERFLOW = -700.0  # a log weight that ends below this has met no bound
HALVINGS, MOST_NODES, MOST_PEAKS = 3, 5000, 4
_SCAN = np.array([-14, -10, -7, -5, -3.5, -2, -1, 0, 1, 2, 3.5, 5, 7, 10, 14])


class Scalar(NamedTuple):
    name: str
    values: str = "real"  # or "positive", or "probability"
    fewest: int = 0  # nodes along it
    origin: float = 0.0
    unit: float = 1.0

    def value(self, free: Any) -> Any:
        bound = {"real": np.positive, "positive": np.exp, "probability": special.expit}[self.values]
        return self.origin + self.unit * bound(free)

    def log_slope(self, free: float) -> float:
        own = {"real": 0.0, "positive": free, "probability": -abs(free) - 2 * np.log1p(np.exp(-abs(free)))}
        return own[self.values] + np.log(abs(self.unit))

    def within(self, log_weight: Callable[[Floats], Floats]) -> Scalar:
        """In log units from a bound of this weight's support, or in logit units between two."""
        sizes = np.geomspace(1e-12, 1e12, 100_000)
        places = np.concatenate([-sizes[::-1], [0], sizes])
        logs = np.broadcast_to(log_weight(places), places.shape)
        inside = np.flatnonzero(logs > -np.inf)

        def bound(last: int, beyond: int) -> float | None:
            if not 0 <= beyond < len(places) or logs[last] < UNDERFLOW:
                return None
            ends = places[[last, beyond]]
            for _ in range(64):
                ends[int(not log_weight(ends.mean(keepdims=True)) > -np.inf)] = ends.mean()
            return float(ends[0])

        if not len(inside):
            return self
        low, high = bound(inside[0], inside[0] - 1), bound(inside[-1], inside[-1] + 1)
        if low is not None and high is not None:
            return self._replace(values="probability", origin=low, unit=high - low)
        if low is not None:
            return self._replace(values="positive", origin=low)
        return self if high is None else self._replace(values="positive", origin=high, unit=-1.0)


class _Node(NamedTuple):
    log_weight: float
    free: Floats
    sweep: Sweep | None
    posterior: Posterior | None = None  # in its place, if no input is learned


class _Peak(NamedTuple):
    top: float
    centre: Floats
    root: Floats  # of the inverse curvature

    def squared_distance(self, free: Floats) -> float:
        return float(np.sum(np.linalg.solve(self.root, free - self.centre) ** 2))

    def log_claim(self, free: Floats) -> float:
        """The peaks share each place in proportion to their claims, which are smooth."""
        return self.top - 10 * np.log1p(self.squared_distance(free) / 20)


class _Patch:
    """The nodes round one peak."""

    def __init__(self, axes: Sequence[Scalar], at: Callable[[Floats], _Node], peak: _Peak, peaks: list[_Peak]) -> None:
        self.axes, self._at, self._peak, self._peaks = axes, at, peak, peaks
        self._step, self._nodes = 0.5 if len(axes) == 1 else 1.0, dict[tuple[float, ...], _Node]()
        for halvings in range(HALVINGS * 3):
            self._grow()
            self.converged = len(self._nodes) < MOST_NODES and self._is_resolved()
            enough = len(self._nodes) ** (1 / len(axes)) >= max(axis.fewest for axis in axes)
            if (enough and (self.converged or halvings >= HALVINGS)) or len(self._nodes) * 2 ** len(axes) > MOST_NODES:
                break
            self._step /= 2
        cell = len(axes) * np.log(self._step) + np.linalg.slogdet(peak.root)[1]
        self.nodes = [node._replace(log_weight=node.log_weight + cell) for node in self._nodes.values()]

    def _node(self, place: tuple[float, ...]) -> _Node:
        scaled = np.array(place) / STRETCH
        node = self._at(self._peak.centre + self._peak.root @ (STRETCH * np.sinh(scaled)))
        share = self._peak.log_claim(node.free) - np.logaddexp.reduce([p.log_claim(node.free) for p in self._peaks])
        return node._replace(log_weight=node.log_weight + share + np.log(np.cosh(scaled)).sum())

    def _grow(self) -> None:
        """Add the neighbours of every node that counts, for the weight or for a positive scalar's variance."""
        nodes, size = self._nodes, len(self.axes)
        moves = [move for move in product((-1, 0, 1), repeat=size) if sum(map(abs, move)) == 1]
        is_positive = np.array([axis.values == "positive" for axis in self.axes])
        pending, top = [*nodes] or [(0.0,) * size], max((n.log_weight for n in nodes.values()), default=-np.inf)
        known = set(pending)
        for place in pending:
            if place not in nodes:
                nodes[place] = self._node(place)
            node = nodes[place]
            top, squares = max(top, node.log_weight), 2 * (node.free - self._peak.centre).clip(0) @ is_positive
            if node.log_weight + squares > top - DEPTH and len(nodes) < MOST_NODES:
                near = (tuple(p + self._step * m for p, m in zip(place, move, strict=True)) for move in moves)
                pending += (new := [other for other in near if other not in known])
                known.update(new)

    def _is_resolved(self) -> bool:
        """Whether the two halves of a chequerboard agree on the weight and the mean."""
        places, free = np.array(list(self._nodes)), np.array([node.free for node in self._nodes.values()])
        weights = special.softmax([node.log_weight for node in self._nodes.values()])
        signs = (-1.0) ** np.round(places / self._step).sum(axis=1)
        spread = free - weights @ free
        standard = spread / np.sqrt(weights @ spread**2 + 1e-300)
        return bool(max(abs(weights @ signs), *np.abs((weights * signs) @ standard)) < AGREEMENT)


class Integral(Averaged):
    """`solve` gives the sweep for a state, or None where the model has no weight."""

    def __init__(
        self,
        axes: Sequence[Scalar],
        solve: Callable[[State], Sweep | None],
        state: State,
        tick: Callable[[], None],
        learned: Sequence[points.Point] = (),
    ) -> None:
        super().__init__(learned, state)
        self.axes, self._solve, self.state, self._tick = axes, solve, state, tick
        self._keeper = Keeper(solve)
        peaks = self._peaks()
        patches = [_Patch(axes, self._at if learned else self._kept, peak, peaks) for peak in peaks]
        self._nodes = [node for patch in patches for node in patch.nodes]
        self.converged = all(patch.converged for patch in patches)
        self.objective = float(special.logsumexp([node.log_weight for node in self._nodes]))

    def _terms(self) -> list[tuple[float, Sweep]]:
        return [(node.log_weight, node.sweep) for node in self._nodes if node.sweep]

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

    def _kept(self, free: Floats) -> _Node:
        node = self._at(free)
        with suppress(InferenceError):  # which matters only if the node weighs something
            return node._replace(sweep=None, posterior=self._keeper.kept(node.sweep)) if node.sweep else node
        return self._at(free)

    def _scan(self) -> list[_Node]:
        """The local maxima along a line in each direction, the highest first."""
        best, found = self._at(np.zeros(len(self.axes))), list[_Node]()
        for unit, axis in zip(np.eye(len(self.axes)), self.axes, strict=True):
            steps = np.sinh(_SCAN / 1.5) / 4 if axis.values == "real" else _SCAN
            line = [(self._at(best.free + s * unit) if s else best)._replace(sweep=None) for s in steps]
            logs = np.array([-np.inf, *(node.log_weight for node in line), -np.inf])
            is_high = (logs[1:-1] > logs[:-2]) & (logs[1:-1] >= logs[2:])
            is_inside = np.isfinite(logs[:-2] + logs[2:]) | (
                logs[1:-1] > logs.max() - DEPTH
            )  # not just the rim of a hole
            highs = list(compress(line, is_high & is_inside))
            found = [node for node in found if node is not best] + highs
            best = max(highs, key=lambda node: node.log_weight, default=best)
            found = [best, *(node for node in found if node is not best)] if highs else found
        return sorted(found, key=lambda node: -node.log_weight)

    def _peaks(self) -> list[_Peak]:
        """Those that the scan finds, and the mirror images of the highest."""
        starts, peaks = [node.free for node in self._scan()[:MOST_PEAKS]], list[_Peak]()
        if not starts:
            names = " and ".join(axis.name for axis in self.axes)
            raise InferenceError(f"no value of {names} gives the data any weight")
        for start in starts:
            top, centre = self._climb(start)
            if all(top > peak.top - 2 * DEPTH and peak.squared_distance(centre) > APART**2 for peak in peaks):
                peaks.append(_Peak(top, centre, self._root(top, centre)))
            if start is starts[0]:
                signs = product(*((1, -1) if axis.values == "real" else (1,) for axis in self.axes))
                images = (centre * sign for sign in signs if peaks[0].squared_distance(centre * sign) > APART**2)
                starts += [image for image in images if self._at(image).log_weight > top - DEPTH]
        return [peak for peak in peaks if peak.top > max(other.top for other in peaks) - 2 * DEPTH]

    def _climb(self, start: Floats) -> tuple[float, Floats]:
        from scipy.optimize import minimize

        simplex = start + np.vstack([0 * start, np.diag(np.copysign(0.5 + 0.1 * np.abs(start), start))])
        options = {"initial_simplex": simplex, "fatol": 0.02, "xatol": 0.2}
        with np.errstate(invalid="ignore"):
            found = minimize(lambda free: -self._at(free).log_weight, start, method="Nelder-Mead", options=options)
        return -found.fun, found.x

    def _root(self, top: float, centre: Floats) -> Floats:
        units = np.eye(len(self.axes))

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
        return widths[:, None] * np.linalg.cholesky(np.linalg.inv(curvature))

    def posterior(self) -> Posterior:
        weights = special.softmax([node.log_weight for node in self._nodes])
        weights, nodes = weights[weights > 0], list(compress(self._nodes, weights > 0))
        parts = [node.sweep.posterior() if node.sweep else cast(Posterior, node.posterior) for node in nodes]
        for node, part in zip(nodes, parts, strict=True):
            part.node = {axis.name: axis.value(free) for axis, free in zip(self.axes, node.free, strict=True)}
        mixed = mixing.mixture(weights, parts)
        for number, axis in enumerate(self.axes):
            if isinstance(belief := mixed.get(axis.name), Real):
                mixed.gridded = [*mixed.gridded, axis.name]
                free = np.array([node.free[number] for node in nodes])
                belief.estimate = belief.estimate._replace(quantile=_quantiles(axis, free, weights))  # type: ignore[call-arg]
        names = " and ".join(axis.name for axis in self.axes)
        mixed.approximations.append(
            f"{names} {'is' if len(self.axes) == 1 else 'are'} integrated on a grid of {len(nodes)} points."
        )
        if not self.converged:
            remark = f"The grid of {names} is not resolved: the posterior has a jump, a sharp ridge or many modes."
            mixed.remarks = [*mixed.remarks, remark]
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
        return axis.value(
            PchipInterpolator(scores, places[kept])(
                np.clip(np.sign(axis.unit) * special.ndtri(share), scores[0], scores[-1])
            )
        )

    return quantile
