"""Results as tables, for pandas, ArviZ and files."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from fgdsl.arrays import Array
from fgdsl.display import optional
from fgdsl.errors import DataError, OptionError
from fgdsl.runtime.beliefs import Belief, Discrete, Real
from fgdsl.runtime.report import plain
from fgdsl.runtime.results import Posterior, Result

STATISTICS = ("value", "mean", "sd", "lower", "upper", "state", "probability", "r_hat", "ess")
_RESERVED = ("variable", "chain", "draw", *STATISTICS)

Axes = dict[str, Sequence[Any]]  # each with its labels, or else its positions


@dataclass(frozen=True)
class Summary:
    """One variable. Each statistic has its axes, and `probability` has the states as one more."""

    name: str
    axes: Axes
    statistics: dict[str, Array]
    states: list[Any] | None = None

    def columns(self) -> dict[str, Array]:
        """A row for each element, or for each state of each element."""
        axes = self.axes if self.states is None else self.axes | {"state": self.states}
        shape = tuple(map(len, axes.values()))
        columns = {"variable": np.full(math.prod(shape), self.name, dtype=object)}
        for (axis, labels), positions in zip(axes.items(), np.indices(shape), strict=True):
            columns[axis] = np.array(labels, dtype=int if isinstance(labels, range) else object)[positions.ravel()]
        for statistic, values in self.statistics.items():
            columns[statistic] = np.broadcast_to(values[(..., *[None] * (len(shape) - values.ndim))], shape).ravel()
        return columns


def axes_of(result: Result[Any], name: str) -> Axes:
    """Under names that differ from each other and from those of the statistics."""
    answer = result[name] if name in result else result.params[name]
    if isinstance(answer, Belief):
        found = answer.axes
    elif along := getattr(result, "axes", {}).get(name):
        found = Belief(np.shape(answer), along).axes
    else:
        found = [(f"{name}_{n}", range(length)) for n, length in enumerate(np.shape(answer))]
    axes: Axes = {}
    for axis, labels in found:
        while axis in axes or axis in _RESERVED or axis in result:
            axis += "_"
        axes[axis] = labels
    return axes


def selected(result: Result[Any], names: str | Iterable[str] | None) -> list[str]:
    chosen = list(result) if names is None else [names] if isinstance(names, str) else list(names)
    try:
        return [name for name in chosen if name in result.params or result[name] is not None]
    except KeyError as error:
        raise OptionError(error.args[0]) from None


def summary(result: Result[Any], name: str, level: float = 0.95) -> Summary:
    answer, states = result[name] if name in result else result.params[name], None
    if isinstance(answer, Real):
        lower, upper = answer.interval(level)
        statistics = {"mean": answer.mean, "sd": answer.sd, "lower": lower, "upper": upper}
    elif isinstance(answer, Discrete):
        statistics, states = {"probability": answer.probs}, list(map(plain, answer.states))
    else:
        statistics = {"value": answer}
    statistics |= {key: value for key in ("r_hat", "ess") if (value := getattr(answer, key, None)) is not None}
    return Summary(name, axes_of(result, name), {key: np.asarray(value) for key, value in statistics.items()}, states)


def summaries(result: Result[Any], names: str | Iterable[str] | None = None, level: float = 0.95) -> Iterator[Summary]:
    """Of these variables, or else of all, and of the learned inputs."""
    for name in dict.fromkeys([*result, *result.params]) if names is None else selected(result, names):
        yield summary(result, name, level)


def header(tables: Iterable[Mapping[str, Array]]) -> list[str]:
    """The variable, the axes, and then the statistics."""
    present = dict.fromkeys(["variable", *(column for table in tables for column in table)])
    return sorted(present, key=lambda column: STATISTICS.index(column) if column in STATISTICS else -1)


def to_frame(result: Result[Any], name: str | Iterable[str] | None = None, level: float = 0.95) -> Any:
    """A long pandas table, with a column for each axis."""
    pandas = optional("pandas", "to_frame")
    tables = [each.columns() for each in summaries(result, name, level)]
    if len({table["value"].dtype for table in tables if "value" in table}) > 1:
        tables = [table | {"value": table["value"].astype(object)} if "value" in table else table for table in tables]
    frames = [pandas.DataFrame(table) for table in tables] or [pandas.DataFrame({"variable": []})]
    frame = pandas.concat(frames, ignore_index=True)[header(tables)]
    whole = [key for key in frame if all(table[key].dtype.kind == "i" for table in tables if key in table) and tables]
    return frame.astype({key: "Int64" for key in whole if frame[key].hasnans})


def to_arviz(posterior: Posterior, draws: int = 1000, rng: Any = 0) -> Any:
    """The chains of Gibbs sampling, or else one chain of joint draws. States that are labels become their positions."""
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # ArviZ announces its next version
        arviz = optional("arviz", "to_arviz")
    xarray = optional("xarray", "to_arviz")
    chains = posterior.draws or {name: values[None] for name, values in posterior.sample(draws, rng=rng).items()}
    arrays: dict[str, Any] = {}
    taken: Axes = {}
    for name in (name for name in posterior if name in chains):
        values, axes, notes = chains[name], dict[str, Any](), {}
        for axis, labels in axes_of(posterior, name).items():
            while axis in axes or taken.setdefault(axis, labels) != labels:  # a variable may skip an axis's first steps
                axis += "_"
            axes[axis] = list(labels)
        if values.dtype.kind not in "biuf":
            states = posterior[name].states
            values, notes = (values[..., None] == np.array(states)).argmax(axis=-1), {"states": list(map(str, states))}
        axes = {"chain": range(values.shape[0]), "draw": range(values.shape[1]), **axes}
        arrays[name] = xarray.DataArray(
            values.astype(int) if values.dtype == bool else values, axes, [*axes], attrs=notes
        )
    dataset = xarray.Dataset(arrays, attrs={"inference_library": "fgdsl"})
    if arviz.__version__.startswith("0."):
        return arviz.InferenceData(posterior=dataset)
    return xarray.DataTree.from_dict({"posterior": dataset})


def compare(posteriors_by_name: Mapping[str, Posterior]) -> Any:
    """A pandas table of models by their evidence, best first. `probability` takes them as equally likely before."""
    if not isinstance(posteriors_by_name, Mapping) or not posteriors_by_name:
        raise OptionError(
            'compare takes posteriors by name, as in {"line": line.infer(data), "flat": flat.infer(data)}'
        )
    first = next(iter(posteriors_by_name))
    for name, posterior in posteriors_by_name.items():
        if not isinstance(posterior, Posterior) or posterior.log_evidence is None:
            raise OptionError(f"{name} has no evidence; compare the results of infer, without Gibbs sampling")
        if not posterior.normalised:
            raise OptionError(f"the evidence of {name} is not normalised, since it has a `factor` or a bare `in`")
        if _seen(posterior) != _seen(posteriors_by_name[first]):
            ours, theirs = (", ".join(p.observations) or "nothing" for p in (posterior, posteriors_by_name[first]))
            raise DataError(f"{name} and {first} cannot be compared: they observe different data ({ours}; {theirs})")
    posteriors = posteriors_by_name.values()
    evidence = np.array([posterior.log_evidence for posterior in posteriors], dtype=float)
    columns = {
        "log_evidence": evidence,
        "log_bayes_factor": evidence - evidence.max(),
        "probability": special.softmax(evidence),
        "exact": [posterior.exact for posterior in posteriors],
        "converged": [posterior.converged for posterior in posteriors],
        "learned": [sum(np.size(value) for value in posterior.params.values()) for posterior in posteriors],
    }
    frame = optional("pandas", "compare").DataFrame(columns, index=list(posteriors_by_name)).rename_axis("model")
    return frame.sort_values("log_evidence", ascending=False, kind="stable")


def _seen(posterior: Posterior) -> list[bytes]:
    """The observations that are not missing, whatever their names and shapes."""
    found = []
    for values in posterior.observations.values():
        if values.dtype == object:
            found.append(repr([cell for cell in values.flat if cell is not None]).encode())
        else:
            found.append((values[~np.isnan(values)].astype(float) + 0.0).tobytes())
    return sorted(filter(None, found))
