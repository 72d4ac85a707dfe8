"""The distributions and functions of the language."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from fgdsl.rules.registry import NODES


@dataclass(frozen=True)
class Distribution:
    """`parameters` maps each name, in positional order, to the check in `runtime.checks` that its value must pass."""

    values: str  # real, binary, category, count, or the check that a value of a parameter's prior passes
    parameters: dict[str, str | None]
    ranks: dict[str, int] = field(default_factory=dict)  # axes of a parameter that are not element by element
    rank: int = 0  # the same for the value
    by_name: bool = False  # conventions differ, so parameters must be named


_BUILT_IN = {
    "Normal": Distribution("real", {"mean": None, "var": "non_negative"}),
    "Bernoulli": Distribution("binary", {"p": "probability"}),
    "Probit": Distribution("binary", {"a": None}),
    "Flip": Distribution("binary", {"z": "binary", "p": "probability"}),
    "Logit": Distribution("binary", {"a": None}),
    "Categorical": Distribution("category", {"p": "simplex"}, {"p": 1}),
    "Poisson": Distribution("count", {"rate": "non_negative"}),
    "Binomial": Distribution("count", {"n": "count", "p": "probability"}),
    "Beta": Distribution("probability", {"a": "positive", "b": "positive"}),
    "Dirichlet": Distribution("simplex", {"a": "positive"}, {"a": 1}, rank=1),
    "Gamma": Distribution("positive", {"shape": "positive", "rate": "positive"}, by_name=True),
    "Wishart": Distribution("definite", {"df": "positive", "scale": "definite"}, {"scale": 2}, rank=2, by_name=True),
    "StudentT": Distribution("real", {"df": "positive", "loc": None, "scale": "positive"}),
    "Laplace": Distribution("real", {"loc": None, "scale": "positive"}),
}


class _Distributions(Mapping[str, Distribution]):
    """The built-in ones, and those that users have registered by now."""

    def __getitem__(self, name: str) -> Distribution:
        return Distribution(NODES[name].values, NODES[name].checks) if name in NODES else _BUILT_IN[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*_BUILT_IN, *NODES])

    def __len__(self) -> int:
        return len(_BUILT_IN) + len(NODES)


DISTRIBUTIONS = _Distributions()

# The ways to give a Normal's spread, with the check for numbers and for a matrix.
SPREADS = {"var": ("non_negative", "covariance"), "sd": ("non_negative", None), "precision": ("positive", "definite")}

COMPARISONS = frozenset({"<", "<=", ">", ">=", "==", "!="})
LOGICAL = COMPARISONS | {"and", "or", "not"}
MATHEMATICAL = frozenset({"exp", "log", "sqrt", "abs", "sin", "cos", "tanh"})
ELEMENTWISE = LOGICAL | MATHEMATICAL | {"+", "-", "*", "/", "^", "neg", "ifelse"}

# The least and the most arguments of each function.
FUNCTIONS = dict.fromkeys(MATHEMATICAL | {"eye", "diag"}, (1, 1)) | {
    "dot": (2, 2),
    "ifelse": (3, 3),
    "sum": (1, 1000),
    "xor": (1, 1000),
    "zeros": (1, 2),
    "ones": (1, 2),
}
