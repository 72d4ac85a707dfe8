"""The body of a stage as a function of one row. Unknowns have the components along their leading axes."""

from __future__ import annotations

from fgdsl.compiler.schedule.printer import ATOM, POWER, Printer, quoted
from fgdsl.compiler.semantics.expressions import ONE, Expr, apply, is_truth, number
from fgdsl.runtime import checks


class RowPrinter(Printer):
    def mean_and_noise(self, law: Expr, rank: int) -> str:
        mean = self.aligned(law.args[0], rank)
        if law.value == "Certain":
            return f"({mean}, 0.0)"
        form, spread = law.args[1].value, law.args[1].args[0]
        if spread.rank >= 2:
            code = self.aligned(spread, rank + 1)
            return f"({mean}, {code if form == 'var' else f'np.linalg.inv({code})'})"
        variance = {"var": spread, "sd": apply("^", spread, number(2)), "precision": apply("/", ONE, spread)}[form]
        return f"({mean}, {self.aligned(variance, rank)})"

    def _is_linear(self, expr: Expr) -> bool:
        return False

    def _print(self, expr: Expr) -> tuple[str, int]:
        """Only operators and plain subscripts, where those will do, since they also serve a tape."""
        if expr not in self.bound and expr.op == "^" and expr.args[1] not in (number(2), number(3)):
            base, power = (self.aligned(arg, expr.rank, ATOM) for arg in expr.args)
            return f"(1.0 * {base}) ** {power}", POWER
        is_literal = {position.op for position in expr.positions} == {"number"}
        if expr not in self.bound and is_literal and self.varies(expr.base):
            key = ["...", *map(self.code, expr.positions), *[":"] * expr.rank]
            return f"{self.code(expr.base, ATOM)}[{', '.join(key)}]", ATOM
        return super()._print(expr)

    def _check(self, expr: Expr) -> tuple[str, int]:
        """A component that fails a check has no weight."""
        (check, text), value = expr.value, expr.args[0]
        if self.context.unknowns.is_known(value):
            return super()._check(expr)
        if is_truth(value):
            return self.code(value, ATOM), ATOM
        variable = self.context.unknowns.variables.get(value.variable or "")
        kind = "positive" if value.op == "exp" else variable and variable.values
        if kind == check or (kind, check) in (("positive", "non_negative"), ("definite", "covariance")):
            return self._print(value)
        if check in checks.AXES:
            return f"checks.require({quoted(check)}, {self.code(value)}, {quoted(text)})", ATOM
        return f"checks.or_nan({quoted(check)}, {self.code(value)})", ATOM
