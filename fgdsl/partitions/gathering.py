"""One result from those of all partitions. What lies along the rows stays with them."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from fgdsl.arrays import Array, Shape
from fgdsl.errors import InferenceError
from fgdsl.partitions.pools import Kept, Piece, stretches
from fgdsl.partitions.rows import Job, Rows, located
from fgdsl.rules.predict import Estimate
from fgdsl.runtime.axes import Along
from fgdsl.runtime.results import Discrete, MaxMarginals, Mode, Posterior, Real, Result

Solve = Callable[..., Result[Any]]  # from a job, a piece, its first row and what it keeps


class _Summary(NamedTuple):
    """Of one partition."""

    rest: Any  # its result, with no rows
    layout: dict[Any, tuple[Shape, Any]]  # the shape and type of each array that it keeps


class Gathering:
    def __init__(self, rows: Rows, solves: Sequence[Solve], *kept: Sequence[Any]) -> None:
        self.rows, self._solves, self._kept = rows, solves, kept

    def result(self, local: Sequence[str], hub: Posterior | None = None) -> Any:
        """The `local` answers, with the hub's others. Without a hub, the partitions are independent."""
        summaries, kept = self._pass(partial(_hollowed, local, self.rows.job.axis))
        parts = [summary.rest for summary in summaries]
        whole = self._independent(parts) if hub is None else hub
        for name in local:
            along = whole.axes[name] if isinstance(whole, Mode) else parts[0][name].along
            axis = [each.name for each in along].index(self.rows.job.axis)
            arrays = {key[1]: self._joined(summaries, kept, key, axis) for key in summaries[0].layout if key[0] == name}
            whole.answers[name] = self._answer(name, axis, arrays, [part[name] for part in parts])
        if isinstance(whole, Mode):
            makers = {name: partial(self._max_marginal, whole, name) for name in whole.max_marginals}
            whole.max_marginals = MaxMarginals(makers)
        whole.converged = all(each.converged for each in (whole, *parts))
        whole.approximations = list(dict.fromkeys(note for each in (*parts, whole) for note in each.approximations))
        whole.back_ends = [f"{each}, in {len(parts):,} partitions" for each in parts[0].back_ends or ["node rules"]]
        return whole

    def _independent(self, parts: Sequence[Any]) -> Any:
        whole = copy.copy(parts[0])
        total = "log_joint" if isinstance(whole, Mode) else "log_evidence"
        setattr(whole, total, math.fsum(getattr(part, total) for part in parts))
        whole.answers, whole.iterations = dict(whole.answers), max(part.iterations for part in parts)
        whole.params = {
            name: np.concatenate([part.params[name] for part in parts], self.rows.places[name])
            if name in self.rows.places
            else value
            for name, value in whole.params.items()
        }
        longest = max(len(part.history) for part in parts)
        padded = (part.history + part.history[-1:] * (longest - len(part.history)) for part in parts)
        whole.history = list(map(math.fsum, zip(*padded, strict=True)))
        starts = (rows.start for rows in stretches(self.rows.lengths))
        whole.remarks = [located(each, at) for part, at in zip(parts, starts, strict=True) for each in part.remarks]
        return whole

    def _answer(self, name: str, axis: int, arrays: dict[str, Any], hollow: list[Any]) -> Any:
        belief = copy.copy(hollow[0])
        if belief is None:
            return arrays["values"]
        vars(belief).update(arrays, shape=(*belief.shape[:axis], self.rows.count, *belief.shape[axis + 1 :]))
        if isinstance(belief, Real):
            cov = partial(self._later, axis, partial(_cov, name))
            belief.estimate = Estimate(belief.mean, belief.var, cov)._replace(
                quantile=lambda share: self._later(axis, partial(_quantile, name, share))
            )
        elif any(other.states != belief.states for other in hollow):
            raise InferenceError(f"{name} takes other values in each partition; leave it out of the query")
        return belief

    def _max_marginal(self, whole: Mode, name: str) -> Any:
        axis = [each.name for each in whole.axes[name]].index(self.rows.job.axis)
        return self._later(axis, partial(_max_marginal, name, whole.log_joint))

    def _later(self, axis: int, read: Callable[[Any], Array | None]) -> Any:
        """One more array, for which each partition is solved again."""
        summaries, kept = self._pass(partial(_one, read))
        return self._joined(summaries, kept, "", axis) if all(each.layout for each in summaries) else None

    def _pass(self, split: Callable[[Any, int], tuple[Any, Kept]]) -> tuple[list[_Summary], list[Any]]:
        return self.rows.each([partial(_summarised, solve, split) for solve in self._solves], *self._kept)

    def _joined(self, summaries: Sequence[_Summary], kept: Sequence[Any], key: Any, axis: int) -> Any:
        shapes, types = zip(*(summary.layout[key] for summary in summaries), strict=True)
        return self.rows.pool.joined(kept, key, shapes, np.result_type(*types), axis)


def _summarised(solve: Solve, split: Any, job: Job, piece: Piece, first: int, *kept: Kept) -> tuple[_Summary, Kept]:
    rest, arrays = split(solve(job, piece, first, *kept), first)
    return _Summary(rest, {key: (array.shape, array.dtype) for key, array in arrays.items()}), arrays


def _hollowed(local: Sequence[str], axis: str, result: Any, first: int) -> tuple[Any, Kept]:
    def bare(along: Sequence[Along]) -> tuple[Along, ...]:
        return tuple(each._replace(labels=None) if each.name == axis else each for each in along)

    rest, arrays = copy.copy(result), {}
    rest.answers = {} if first else dict(result.answers)  # what is not along the rows is the same everywhere
    for name in local:
        if isinstance(answer := result[name], Real | Discrete):
            none = tuple(slice(0 if each.name == axis else None) for each in answer.along)
        if isinstance(answer, Discrete):
            arrays[name, "probs"] = answer.probs
            rest.answers[name] = Discrete(answer.probs[none].copy(), answer.states, bare(answer.along))
        elif isinstance(answer, Real):
            arrays[name, "mean"], arrays[name, "var"] = answer.mean, answer.var
            estimate = Estimate(answer.mean[none].copy(), answer.var[none].copy(), lambda: None)
            rest.answers[name] = Real(estimate, bare(answer.along), answer.vector)
        else:
            rest.answers[name], arrays[name, "values"] = None, answer
    if isinstance(result, Mode):
        rest.axes = {name: bare(along) for name, along in result.axes.items()}
        rest.max_marginals = dict.fromkeys(name for name in result.max_marginals if name in local)
    vars(rest).update(rest.__getstate__(), effective_sample_size=None)
    return rest, arrays


def _one(read: Callable[[Any], Array | None], result: Any, first: int) -> tuple[None, Kept]:
    return None, {} if (array := read(result)) is None else {"": np.asarray(array)}


def _cov(name: str, result: Posterior) -> Array | None:
    return result[name].estimate.cov()


def _quantile(name: str, share: float, result: Posterior) -> Array:
    return result[name].interval(max(abs(2 * share - 1), 1e-12))[int(share > 0.5)]


def _max_marginal(name: str, log_joint: float, result: Mode) -> Array:
    return result.max_marginals[name] + (log_joint - result.log_joint)
