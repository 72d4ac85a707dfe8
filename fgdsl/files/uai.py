"""The UAI format: MARKOV or BAYES, the variables' sizes, every table's scope, then every table's entries."""

from __future__ import annotations

import re
from math import prod

import numpy as np

from fgdsl.arrays import Shape
from fgdsl.errors import ModelError, Span
from fgdsl.files.networks import Network, Scanner, Table, check_bayesian, check_size, normalised

_TOKEN = re.compile(r"(?:\s+|(?:#|//).*|(?m:^c\b).*)*+([^\s#]*)")  # after blanks and comments


def parse(text: str, file: str) -> Network:
    """Variables are named "0", "1", ... by their position."""
    scanner = Scanner(text, file, _TOKEN)
    conditional = scanner.accept("bayes")
    if not (conditional or scanner.accept("markov")):
        raise scanner.unexpected("MARKOV or BAYES")

    sizes: dict[str, int] = {}
    declared: dict[str, Span] = {}
    for name in map(str, range(scanner.integer("the number of variables", least=1))):
        declared[name] = scanner.span()
        sizes[name] = scanner.integer(f"the number of states of variable {name}", least=1)

    scopes = [_scope(scanner, len(sizes), conditional) for _ in range(scanner.integer("the number of tables"))]
    tables = [_table(scanner, scope, tuple(sizes[name] for name in scope), conditional) for scope in scopes]
    if scanner.token:
        raise scanner.unexpected(f"the end of the file after {len(tables)} tables")
    if conditional:
        check_bayesian(declared, tables)
    return Network(dict(sizes), tables)


def _scope(scanner: Scanner, variables: int, conditional: bool) -> tuple[str, ...]:
    span = scanner.span()
    count = scanner.integer("the number of variables in a table", least=int(conditional), most=variables)
    scope = tuple(str(scanner.integer("a variable", most=variables - 1)) for _ in range(count))
    if len(set(scope)) < count:
        raise ModelError("this table lists a variable twice", span)
    return scope


def _table(scanner: Scanner, scope: tuple[str, ...], shape: Shape, conditional: bool) -> Table:
    """The last variable of the scope changes fastest."""
    span = scanner.span()
    check_size(shape, 0, span)  # all entries are written out, so the file's own size bounds the total
    count = scanner.integer("the number of entries in a table")
    if count != prod(shape):
        raise ModelError(
            f"the table over variables ({', '.join(scope)}) needs {prod(shape)} entries, not {count}", span
        )
    values = np.array([scanner.weight("a table's entry") for _ in range(count)]).reshape(shape)
    if conditional:
        hint = "To take the tables as plain weights, begin the file with MARKOV in place of BAYES."
        values = normalised(values, scope[-1], lambda row: span, hint)
    return Table(scope, values, conditional, span)
