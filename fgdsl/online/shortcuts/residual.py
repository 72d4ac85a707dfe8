"""Partial evaluation of a generated function with one region: what is left to do when only some arguments change."""

from __future__ import annotations

import ast
import copy
import inspect
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

ELAPSED = "_elapsed"  # the residual function's first argument: the steps along `axis` before the run's first
_PLANS = ("gaussian.plan", "discrete.plan")
_UNFORESEEABLE = re.compile(r"\blambda\b|averages\.(?!stepped|probit|Mixture)")  # may refuse some beliefs

Fill = Callable[..., None]  # takes the arguments of a factor's constructor that change, by name


class Unfit(Exception):
    """A model or a batch needs a whole run."""


class Residual:
    """Runs the statements before the region's plan once, and keeps those that read the `varying` arguments.

    `factors` are the region's, without the belief from the past. `asked` holds the query behind each result that is
    just the marginal of a fixed one, or of its last elements.
    """

    def __init__(
        self,
        source: str,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        varying: Collection[str],
        axis: str,
    ) -> None:
        self._scope = {**function.__globals__, **arguments, ELAPSED: arguments["lengths"][axis].elapsed()}
        self._parameters = [ELAPSED, *varying]
        self._moving, self._late = set(self._parameters), {"options"}  # late: known only with the past's belief
        self._values: dict[str, ast.expr] = {}
        self._statements: list[ast.Assign | ast.Expr] = []  # those that read something moving
        source = re.sub(rf'lengths\["{axis}"\]\.(origin|elapsed)\(\)', ELAPSED, source)
        *body, ending = next(
            node.body
            for node in ast.parse(source).body
            if isinstance(node, ast.FunctionDef) and node.name == function.__name__
        )
        for statement in body:
            self._take(statement)
        match ending:
            case ast.Return(ast.Call(args=[ast.Dict() as results, log_evidence])):
                plan, solution, self._log_constant = self._evidence(log_evidence)
            case _:
                raise Unfit
        self._named_factors = self._factors(plan)
        self.factors = list(self._named_factors.values())
        self.asked = self._asked(results, solution)

    def function(self, fills: Mapping[Any, Fill]) -> Callable[..., float]:
        """Of the elapsed steps and the varying arguments.

        It makes every check on them, hands what changes to each factor's fill, and gives the log weight of the
        statements outside the region.
        """
        body: list[ast.stmt] = [ast.Return(self._log_constant)]
        needed = _reads(self._log_constant)
        for statement in reversed(self._statements):
            names = _targets(statement)
            if fill := next(
                (fills[f] for name, f in self._named_factors.items() if name in names and f in fills), None
            ):
                statement = ast.Expr(self._filling(statement.value, fill))
            elif names and needed.isdisjoint(names) and not _checks(statement):
                continue
            body.insert(0, statement)
            needed |= _reads(statement)
        module: Any = ast.parse(f"def _residual({', '.join(self._parameters)}): pass")
        module.body[0].body = [self._hoisted(statement) for statement in body]
        self._execute(*module.body)
        return self._scope["_residual"]

    def _take(self, statement: ast.stmt) -> None:
        if not isinstance(statement, ast.Assign | ast.Expr):
            raise Unfit
        names, reads = _targets(statement), _reads(statement.value)
        if not self._values.keys().isdisjoint(names):
            raise Unfit
        self._values |= dict.fromkeys(names, statement.value)
        if reads & self._late or _called(statement.value) in _PLANS:
            if not names or _UNFORESEEABLE.search(ast.unparse(statement)):
                raise Unfit
            self._late |= names
            for check in _checks(statement):
                self._take(ast.Expr(copy.deepcopy(check)))
            return
        self._execute(statement)
        if reads & self._moving:
            self._moving |= names
            self._statements.append(statement)

    def _evidence(self, log_evidence: ast.expr) -> tuple[ast.Call, str, ast.expr]:
        """The call that makes the plan, the name of its solution, and the other terms of the log evidence."""
        terms = _terms(self._resolved(log_evidence))
        rest: ast.expr = ast.Constant(0.0)
        for term in (term for term in terms if not _reads(term) & self._late):
            rest = ast.BinOp(rest, ast.Add(), term)
        match [term for term in terms if _reads(term) & self._late]:
            case [ast.Attribute(ast.Name(solution) as solved, "log_evidence")]:
                match self._resolved(solved):
                    case ast.Call(ast.Attribute(planned, "solve")):
                        plan = self._resolved(planned)
                        if isinstance(plan, ast.Call) and _called(plan) in _PLANS and not plan.keywords:
                            return plan, solution, rest
        raise Unfit

    def _factors(self, plan: ast.Call) -> dict[str, Any]:
        factors, pasts = {}, 0
        for argument in plan.args:
            match argument:
                case ast.Starred(past) if _called(self._resolved(past)) == "options.past.blocks[0].factors":
                    pasts += not _reads(self._resolved(past)) & self._moving
                case ast.Name(name) if name not in self._late:
                    factors[name] = self._scope[name]
                case _:
                    raise Unfit
        if pasts != 1:
            raise Unfit
        return factors

    def _asked(self, results: ast.Dict, solution: str) -> dict[str, Any]:
        asked = {}
        for key, result in zip(results.keys, results.values, strict=True):
            belief = self._resolved(result.args[0]) if isinstance(result, ast.Call) else None
            match belief:
                case ast.Subscript(whole, ast.Slice(upper=None, step=None)):
                    belief = whole
            match key, belief:
                case ast.Constant(str(name)), ast.Call(args=[ast.Name(query)]) as call:
                    if _called(call) == f"{solution}.marginal" and query not in self._moving | self._late:
                        asked[name] = self._scope[query]
        return asked

    def _filling(self, call: ast.expr, fill: Fill) -> ast.Call:
        """In place of a factor's constructor."""
        if not isinstance(call, ast.Call) or not _called(call).startswith(("gaussian.", "discrete.")):
            raise Unfit
        keywords = {str(keyword.arg): keyword.value for keyword in call.keywords}
        given = inspect.signature(self._evaluated(call.func)).bind(*call.args, **keywords).arguments
        nodes = {name: ast.Tuple(list(value)) if type(value) is tuple else value for name, value in given.items()}
        moving = {name: node for name, node in nodes.items() if _reads(node) & self._moving}
        if not moving.keys() <= inspect.signature(fill).parameters.keys():
            raise Unfit
        return ast.Call(self._constant(fill), [], [ast.keyword(name, value) for name, value in moving.items()])

    def _hoisted(self, node: Any) -> Any:
        """With names for the values of its fixed parts."""
        if isinstance(node, ast.Call | ast.Subscript | ast.BinOp | ast.Attribute) and not _reads(node) & self._moving:
            return self._constant(self._evaluated(node))
        if not isinstance(node, ast.Lambda | ast.ListComp | ast.GeneratorExp):
            for field, value in ast.iter_fields(node):
                if isinstance(value, list | ast.AST):
                    setattr(node, field, [*map(self._hoisted, value)] if type(value) is list else self._hoisted(value))
        return node

    def _constant(self, value: Any) -> ast.Name:
        self._scope[name := f"_fixed_{len(self._scope)}"] = value
        return ast.Name(name, ast.Load())

    def _resolved(self, node: ast.expr) -> ast.expr:
        return self._values.get(node.id, node) if isinstance(node, ast.Name) else node

    def _evaluated(self, node: ast.expr) -> Any:
        return eval(compile(ast.fix_missing_locations(ast.Expression(node)), "<fgdsl stream>", "eval"), self._scope)

    def _execute(self, *statements: ast.stmt) -> None:
        module = ast.fix_missing_locations(ast.Module(list(statements), []))
        exec(compile(module, "<fgdsl stream>", "exec"), self._scope)


def _called(node: ast.expr) -> str:
    return ast.unparse(node.func) if isinstance(node, ast.Call) else ""


def _checks(node: ast.AST) -> list[ast.Call]:
    return [part for part in ast.walk(node) if isinstance(part, ast.Call) and _called(part).startswith("checks.")]


def _reads(*nodes: ast.AST) -> set[str]:
    names = (part for node in nodes for part in ast.walk(node) if isinstance(part, ast.Name))
    return {name.id for name in names if isinstance(name.ctx, ast.Load)}


def _targets(statement: ast.Assign | ast.Expr) -> set[str]:
    targets = getattr(statement, "targets", [])
    if _reads(*targets):  # it writes into an array
        raise Unfit
    return {part.id for target in targets for part in ast.walk(target) if isinstance(part, ast.Name)}


def _terms(node: ast.expr) -> list[ast.expr]:
    return [*_terms(node.left), node.right] if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) else [node]
