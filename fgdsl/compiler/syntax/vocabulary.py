"""The distributions and functions of the language."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Distribution:
    """`parameters` maps each name, in positional order, to the check in `runtime.checks` that its value must pass."""

    rules: str  # the module in `fgdsl.rules`
    values: str  # real, binary, category, count, or the check that a value of a parameter's prior passes
    parameters: dict[str, str | None]
    ranks: dict[str, int] = field(default_factory=dict)  # axes of a parameter that are not element by element
    rank: int = 0  # the same for the value
    by_name: bool = False  # conventions differ, so parameters must be named


DISTRIBUTIONS = {
    "Normal": Distribution("normal", "real", {"mean": None, "var": "non_negative"}),
    "Bernoulli": Distribution("bernoulli", "binary", {"p": "probability"}),
    "Probit": Distribution("probit", "binary", {"a": None}),
    "Flip": Distribution("flip", "binary", {"z": "binary", "p": "probability"}),
    "Logit": Distribution("logit", "binary", {"a": None}),
    "Categorical": Distribution("categorical", "category", {"p": "simplex"}, {"p": 1}),
    "Poisson": Distribution("poisson", "count", {"rate": "non_negative"}),
    "Binomial": Distribution("binomial", "count", {"n": "count", "p": "probability"}),
    "Beta": Distribution("beta", "probability", {"a": "positive", "b": "positive"}),
    "Dirichlet": Distribution("dirichlet", "simplex", {"a": "positive"}, {"a": 1}, rank=1),
    "Gamma": Distribution("gamma", "positive", {"shape": "positive", "rate": "positive"}, by_name=True),
    "Wishart": Distribution(
        "wishart", "definite", {"df": "positive", "scale": "definite"}, {"scale": 2}, rank=2, by_name=True
    ),
    "StudentT": Distribution("student_t", "real", {"df": "positive", "loc": None, "scale": "positive"}),
    "Laplace": Distribution("laplace", "real", {"loc": None, "scale": "positive"}),
}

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
