"""Users' own distributions."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from fgdsl.errors import Error, OptionError
from fgdsl.rules import distributions
from fgdsl.rules.distributions import Law
from fgdsl.rules.messages import Moments, Tilted

VALUES = ("real", "binary", "count")
CHECKS = (None, "positive", "non_negative", "probability", "count")


class Registered(NamedTuple):
    law: type[Law]
    values: str
    checks: dict[str, str | None]  # for each parameter, in order


class _Nodes(dict[str, Registered]):
    def __missing__(self, name: str) -> Registered:
        raise Error(f"this program needs the node {name}; import the module that registers it first")


NODES = _Nodes()


def node(values: str = "real", checks: Mapping[str, str] | None = None) -> Callable[[type[Law]], type[Law]]:
    """Register a subclass of `Law` as a distribution of scalars. Its annotated fields are the parameters."""

    def register(law: type[Law]) -> type[Law]:
        if not issubclass(law, Law) or law.log_density is Law.log_density or hasattr(distributions, law.__name__):
            raise OptionError(f"{law.__name__} must subclass fgdsl.Law, define log_density, and have a new name")
        made: Any = dataclass(law)
        own = {field.name: (checks or {}).get(field.name) for field in fields(made)}
        if (
            values not in VALUES
            or not own
            or not (checks or {}).keys() <= own.keys()
            or not set(own.values()) <= set(CHECKS)
        ):
            raise OptionError(
                f"a node needs parameters, values from {VALUES}, and checks from {CHECKS[1:]} by parameter"
            )
        NODES[law.__name__] = Registered(made, values, own)
        return made

    return register


def tilted(cavity: Moments, rule: Callable[..., Any], *parameters: Any) -> Tilted:
    """From a node's own rule, which gives the log weight, mean and variance of the cavity times its factor."""
    widened = Moments(cavity.mean, np.where(cavity.var > 0, cavity.var, 1e-12))
    log_weight, mean, var = np.broadcast_arrays(*rule(widened, *parameters), cavity.mean)[:3]
    shrink = var / widened.var
    return Tilted(log_weight, (mean - cavity.mean) / widened.var, (1 - shrink) / widened.var, shrink)
