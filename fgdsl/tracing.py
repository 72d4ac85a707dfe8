"""Arrays that remember how they were computed from parameters, so that messages can be sent back to those.

A gradient message follows the operations backwards. A variational message is a gradient too: that of the expected log
weight with respect to a parameter's expected statistics. So `np.log(p[k] * 2)` does not take the log of a mean; it asks
`p` for its expected log, and applies the subscript and the factor to that.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import special

from fgdsl.arrays import Floats, Shape, summed_to


class Statistic(NamedTuple):
    kind: str
    power: float = 0


MEAN, RECIPROCAL = Statistic("power", 1), Statistic("power", -1)
LOG, LOG_COMPLEMENT = Statistic("log"), Statistic("log(1 - x)")
INVERSE, LOG_DET = Statistic("inverse"), Statistic("log det")


class Flow(NamedTuple):
    """What reaches an array from behind. Where it is a Normal's mean, EM moves it by `pull / weight`."""

    slope: Any
    pull: Any = None
    weight: Any = None

    def plus(self, other: Flow) -> Flow:
        return Flow(*(a if b is None else b if a is None else a + b for a, b in zip(self, other, strict=True)))


Back = Callable[[Flow], Flow]
_clock = count()


@dataclass(eq=False)
class Traced(NDArrayOperatorsMixin):
    value: Any
    inputs: Sequence[tuple[Traced, Back]] = ()
    through: Callable[[Statistic], Any] | None = None  # a statistic of it from those of its inputs, or None

    def __post_init__(self) -> None:
        self.value, self.time = np.asarray(self.value), next(_clock)
        self.shape, self.ndim, self.size = self.value.shape, self.value.ndim, self.value.size

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(hasattr(x, "__array_ufunc__") and not isinstance(x, Traced | np.ndarray) for x in inputs):
            return NotImplemented
        if ufunc in _UFUNCS:
            return _UFUNCS[ufunc](*inputs)
        return _elementwise(ufunc, *inputs) if ufunc in _SLOPES else _truth(ufunc(*map(plain, inputs)))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function in (np.shape, np.ndim):
            return function(self.value)
        return _FUNCTIONS[function](*args, **options)

    def __getitem__(self, key: Any) -> Traced:
        return _rearranged(lambda array: array[key], self)

    def reshape(self, shape: Shape) -> Traced:
        return _rearranged(lambda array: array.reshape(shape), self, lambda g: g.reshape(self.shape))

    def swapaxes(self, one: int, other: int) -> Traced:
        return _rearranged(lambda array: array.swapaxes(one, other), self, lambda g: g.swapaxes(one, other))

    def sum(self, axis: Any = None, keepdims: bool = False) -> Traced:
        kept = self.value.sum(axis, keepdims=True)
        back = _linear(lambda g, power: np.broadcast_to(g.reshape(kept.shape), self.shape))
        return Traced(kept if keepdims else kept.squeeze(axis), [(self, back)])


class Source(Traced):
    """A whole parameter. It keeps each statistic that was asked of it, since its messages arrive there."""

    def __init__(self, expected: Callable[[Statistic], Traced]) -> None:
        mean, asked = expected(MEAN), dict[Statistic, Traced]()
        self._asked = asked
        super().__init__(
            mean.value, mean.inputs, lambda which: asked.get(which) or asked.setdefault(which, expected(which))
        )

    def messages(self, flows: dict[int, Flow]) -> dict[Statistic, Flow]:
        nodes: dict[Statistic, Traced] = {MEAN: self, **self._asked}
        return {which: flows[node.time] for which, node in nodes.items() if node.time in flows}


def plain(array: Any) -> Any:
    return array.value if isinstance(array, Traced) else array


def floats(array: Any) -> Any:
    return array if isinstance(array, Traced) else np.asarray(array, dtype=float)


def node(value: Any, *inputs: tuple[Any, Back], through: Any = None) -> Any:
    """`value`, traced back to those of its inputs that are traced."""
    traced = [pair for pair in inputs if isinstance(pair[0], Traced)]
    return Traced(value, traced, through) if traced else value


def joint_node(value: Any, inputs: Sequence[Any], back: Callable[[Flow], Sequence[Flow]]) -> Any:
    """A `node` whose inputs' flows share their work: `back` gives them all."""
    flows: list[Flow] = []

    def own(number: int, flow: Flow) -> Flow:
        if number == first:
            flows[:] = back(flow)
        return flows[number]

    first = next((n for n, each in enumerate(inputs) if isinstance(each, Traced)), None)
    return node(value, *((each, partial(own, number)) for number, each in enumerate(inputs)))


def backward(seeds: Iterable[tuple[Any, Any]]) -> dict[int, Flow]:
    """Send each seed's flow, or bare slope, back from its array. Gives the total at every array, by its `time`."""
    flows: dict[int, Flow] = {}
    waiting: dict[int, Traced] = {}

    def arrive(array: Traced, flow: Flow) -> None:
        parts = (None if part is None else summed_to(np.asarray(part), array.shape) for part in flow)
        flows[array.time] = flows[array.time].plus(Flow(*parts)) if array.time in flows else Flow(*parts)
        waiting[array.time] = array

    for array, flow in seeds:
        if isinstance(array, Traced):
            arrive(array, flow if isinstance(flow, Flow) else Flow(np.broadcast_arrays(flow, array.value)[0]))
    while waiting:
        array = waiting.pop(max(waiting))
        for source, back in array.inputs:
            arrive(source, back(flows[array.time]))
    return flows


def statistic(array: Any, which: Statistic) -> Any:
    """A function of the array; under a belief in its parameters, the expectation of that function."""
    if which == MEAN:
        return array
    found = array.through(which) if isinstance(array, Traced) and array.through else None
    return directly(array, which) if found is None else found


def directly(array: Any, which: Statistic) -> Any:
    """The function of the array's value."""
    x = np.asarray(plain(array), dtype=float)
    if which == INVERSE:
        inverse = np.linalg.inv(x)
        return node(inverse, (array, lambda flow: Flow(-inverse.mT @ flow.slope @ inverse.mT)))
    if which == LOG_DET:
        return node(np.linalg.slogdet(x)[1], (array, lambda f: Flow(f.slope[..., None, None] * np.linalg.inv(x).mT)))
    if which == LOG:
        return node(np.log(x), (array, _scaling(lambda: 1 / x)))
    if which == LOG_COMPLEMENT:
        return node(np.log1p(-x), (array, _scaling(lambda: 1 / (x - 1))))
    return node(x**which.power, (array, _scaling(lambda: which.power * x ** (which.power - 1))))


def times(weight: Any, array: Any) -> Any:
    """Their product, in which 0 times anything is 0."""
    product = weight * array
    undefined = np.isnan(plain(product))
    return np.where(undefined & (plain(weight) == 0), 0.0, product) if undefined.any() else product


def _truth(result: Any) -> Any:
    if np.asarray(result).dtype != bool:
        raise TypeError("this operation has no derivative")
    return result


def _linear(transpose: Callable[[Any, int], Any]) -> Back:
    """`transpose(g, power)` applies the transposed Jacobian with its entries raised to `power`."""
    return lambda flow: Flow(*(None if g is None else transpose(g, p) for g, p in zip(flow, (1, 1, 2), strict=True)))


def _scaling(slope: Callable[[], Any]) -> Back:
    return _linear(lambda g, power: times(g, slope() ** power))


def _elementwise(ufunc: np.ufunc, *inputs: Any, through: Any = None) -> Any:
    values = [plain(x) for x in inputs]
    result = ufunc(*values)
    backs = (_scaling(lambda slope=slope: slope(result, *values)) for slope in _SLOPES[ufunc])  # type: ignore[misc]
    return node(result, *zip(inputs, backs, strict=True), through=through)


def _rearranged(move: Callable[[Any], Any], array: Any, undo: Callable[[Any], Any] | None = None) -> Any:
    """An operation that only picks and moves entries. Every statistic passes through it."""

    def scatter(g: Floats) -> Any:
        places = move(np.arange(array.size).reshape(array.shape))
        return np.bincount(np.ravel(places), g.ravel(), array.size).reshape(array.shape)

    def through(which: Statistic) -> Any:
        if which not in (INVERSE, LOG_DET):
            return _rearranged(move, statistic(array, which), undo)
        places, size = move(np.arange(array.size).reshape(array.shape)), array.shape[-1] if array.ndim > 1 else 0
        if places.shape[-2:] != (size, size) or (places % size**2 != np.arange(size**2).reshape(size, size)).any():
            return None  # the matrices are taken apart
        each = statistic(array, which)
        return each.reshape((-1, *each.shape[array.ndim - 2 :]))[places[..., 0, 0] // size**2]

    return node(move(plain(array)), (array, _linear(lambda g, power: (undo or scatter)(g))), through=through)


def _where(condition: Any, one: Any, other: Any) -> Any:
    holds = np.asarray(plain(condition)) != 0

    def through(which: Statistic) -> Any:
        if which in (INVERSE, LOG_DET) and holds.shape[-2:] not in ((), (1, 1)):
            return None
        chosen = holds[..., 0, 0] if which == LOG_DET and holds.ndim else holds
        return _where(chosen, statistic(one, which), statistic(other, which))

    backs = _linear(lambda g, power: np.where(holds, g, 0.0)), _linear(lambda g, power: np.where(holds, 0.0, g))
    return node(np.where(holds, plain(one), plain(other)), (one, backs[0]), (other, backs[1]), through=through)


def _stack(items: Sequence[Any], axis: int) -> Any:
    def through(which: Statistic) -> Any:
        return None if which in (INVERSE, LOG_DET) else _stack([statistic(item, which) for item in items], axis)

    backs = (_linear(lambda g, power, n=n: g.take(n, axis)) for n in range(len(items)))  # type: ignore[misc]
    return node(np.stack([plain(item) for item in items], axis), *zip(items, backs, strict=True), through=through)


def _multiply(left: Any, right: Any) -> Any:
    def through(which: Statistic) -> Any:
        if which in (INVERSE, LOG_DET):
            scale, matrix = sorted((left, right), key=lambda side: np.shape(side)[-2:] not in ((), (1, 1)))
            if np.shape(scale)[-2:] not in ((), (1, 1)) or np.ndim(matrix) < 2:
                return None
            if which == INVERSE:
                return statistic(matrix, which) / scale
            return statistic(matrix, which) + matrix.shape[-1] * np.log(scale[..., 0, 0] if np.ndim(scale) else scale)
        if which == LOG_COMPLEMENT or any(np.min(plain(side), initial=0) < 0 for side in (left, right)):
            return None
        return (np.add if which == LOG else np.multiply)(statistic(left, which), statistic(right, which))

    return _elementwise(np.multiply, left, right, through=through)


def _subtract(left: Any, right: Any) -> Any:
    def through(which: Statistic) -> Any:
        swapped = {LOG: LOG_COMPLEMENT, LOG_COMPLEMENT: LOG}.get(which)
        return statistic(right, swapped) if swapped and np.isscalar(left) and left == 1 else None

    return _elementwise(np.subtract, left, right, through=through)


def _power(base: Any, exponent: Any) -> Any:
    if not np.isscalar(exponent):
        return _elementwise(np.float_power, base, exponent)
    power = float(np.asarray(exponent))

    def through(which: Statistic) -> Any:
        if np.min(plain(base), initial=0) < 0 or not (which == LOG or which.kind == "power"):
            return None
        return power * np.log(base) if which == LOG else statistic(base, Statistic("power", power * which.power))

    return _alias(statistic(base, Statistic("power", power)), through)


def _inverse(matrix: Any) -> Any:
    def through(which: Statistic) -> Any:
        return matrix if which == INVERSE else -statistic(matrix, which) if which == LOG_DET else None

    return _alias(statistic(matrix, INVERSE), through)


def _alias(array: Any, through: Any) -> Any:
    return node(plain(array), (array, lambda flow: flow), through=through)


def _matmul(left: Any, right: Any) -> Any:
    a, b = plain(left), plain(right)
    return node(a @ b, (left, _linear(lambda g, p: g @ b.mT**p)), (right, _linear(lambda g, p: a.mT**p @ g)))


def _xlog(which: Statistic) -> Callable[[Any, Any], Any]:
    return lambda weight, x: times(weight, statistic(x, which))


xlog, xlog_complement = _xlog(LOG), _xlog(LOG_COMPLEMENT)

# The derivative by each argument, from the result and the arguments.
_SLOPES: dict[Any, tuple[Callable[..., Any], ...]] = {
    np.add: (lambda r, a, b: 1.0, lambda r, a, b: 1.0),
    np.subtract: (lambda r, a, b: 1.0, lambda r, a, b: -1.0),
    np.negative: (lambda r, a: -1.0,),
    np.multiply: (lambda r, a, b: b, lambda r, a, b: a),
    np.float_power: (lambda r, a, b: b * np.float_power(a, b - 1), lambda r, a, b: special.xlogy(r, a)),
    np.minimum: (lambda r, a, b: 1.0 * (a <= b), lambda r, a, b: 1.0 * (a > b)),
    np.exp: (lambda r, a: r,),
    np.log1p: (lambda r, a: 1 / (1 + a),),
    np.absolute: (lambda r, a: np.where(a > 0, 1.0, -1.0),),
    np.sin: (lambda r, a: np.cos(a),),
    np.cos: (lambda r, a: -np.sin(a),),
    np.tanh: (lambda r, a: 1 - r * r,),
    special.gammaln: (lambda r, a: special.digamma(a),),
    special.betaln: (
        lambda r, a, b: special.digamma(a) - special.digamma(a + b),
        lambda r, a, b: special.digamma(b) - special.digamma(a + b),
    ),
    special.log_ndtr: (lambda r, a: np.exp(-a * a / 2 - r) / np.sqrt(2 * np.pi),),
}

_UFUNCS: dict[Any, Callable[..., Any]] = {
    np.multiply: _multiply,
    np.subtract: _subtract,
    np.divide: lambda left, right: _multiply(left, _power(right, -1)),
    np.power: _power,
    np.float_power: _power,
    np.sqrt: lambda x: _power(x, 0.5),
    np.log: lambda x: statistic(x, LOG),
    np.matmul: _matmul,
    np.matvec: lambda matrix, vector: _matmul(matrix, vector[..., None])[..., 0],
    np.vecmat: lambda vector, matrix: _matmul(vector[..., None, :], matrix)[..., 0, :],
    np.vecdot: lambda left, right: _matmul(left[..., None, :], right[..., None])[..., 0, 0],
}


def _broadcast_to(array: Any, shape: Shape) -> Any:
    return _rearranged(lambda values: np.broadcast_to(values, shape), array, lambda g: g)


_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _where,
    np.stack: _stack,
    np.sum: Traced.sum,
    np.broadcast_to: _broadcast_to,
    np.broadcast_arrays: lambda *items: [_broadcast_to(x, np.broadcast_shapes(*map(np.shape, items))) for x in items],
    np.diagonal: lambda array, **axes: _rearranged(lambda values: np.diagonal(values, **axes), array),
    np.linalg.inv: _inverse,
}
