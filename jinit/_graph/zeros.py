"""Which outputs of a traced init are zeros, whatever the key."""

from collections.abc import Callable
from typing import Any

import numpy as np

from jinit._graph.nodes import REARRANGING
from jinit._jax.jaxprs import callee, is_literal, opened, scan_counts
from jinit._jax.tracers import is_traced

_KEEPS_ZERO = (REARRANGING - {"optimization_barrier"}) | {"div", "neg", "sqrt"}


def _is_zero_number(value: Any) -> bool:
    is_number = not is_traced(value) and np.size(value) == 1
    return is_number and not np.asarray(value).any()


class _Frame:
    """A jaxpr, read backwards. `is_zero_argument` answers for its caller."""

    def __init__(self, closed: Any, is_zero_argument: Callable[[int], bool]) -> None:
        self._jaxpr, constants = opened(closed)
        self._constants = dict(zip(self._jaxpr.constvars, constants, strict=True))
        self._is_zero_argument = is_zero_argument
        self._makers = {v: eqn for eqn in self._jaxpr.eqns for v in eqn.outvars}
        self._called: dict[int, _Frame] = {}
        self._known: dict[Any, bool] = {}

    def output(self, number: int) -> bool:
        return self._is_zero(self._jaxpr.outvars[number])

    def _is_zero(self, var: Any) -> bool:
        if is_literal(var):
            return _is_zero_number(var.val)
        if var not in self._known:
            if var in self._constants:
                self._known[var] = _is_zero_number(self._constants[var])
            elif var in self._makers:
                self._known[var] = self._is_made_zero(var, self._makers[var])
            else:
                self._known[var] = self._is_zero_argument(self._jaxpr.invars.index(var))
        return self._known[var]

    def _is_made_zero(self, var: Any, equation: Any) -> bool:
        op, operands = equation.primitive.name, equation.invars
        if op in _KEEPS_ZERO:
            return self._is_zero(operands[0])
        if op == "mul":
            return any(map(self._is_zero, operands))
        if op in ("add", "concatenate", "stack"):
            return all(map(self._is_zero, operands))
        inner, place = callee(equation), equation.outvars.index(var)
        carried = range(0)
        if op == "scan":
            first, count = scan_counts(equation)
            carried = range(first, first + count)
            inner = equation.params["jaxpr"] if place >= count else None
        if inner is None:
            return False
        if id(equation) not in self._called:
            self._called[id(equation)] = _Frame(
                inner, lambda n: n not in carried and self._is_zero(operands[n])
            )
        return self._called[id(equation)].output(place)


def zero_outputs(jaxpr: Any) -> Callable[[int], bool]:
    """A test of whether the output with a given number is sure to be all zeros."""
    frame = _Frame(jaxpr, lambda _: False)

    def is_zero(number: int) -> bool:
        try:
            return frame.output(number)
        except RecursionError:  # so long a chain has run layers on data
            return False

    return is_zero
