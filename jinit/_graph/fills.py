"""Which outputs of a traced init hold one number throughout, whatever the key."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from jinit._graph.elementwise import FUNCTIONS, evaluate
from jinit._graph.nodes import REARRANGING
from jinit._jax.jaxprs import callee, is_literal, opened, scan_counts
from jinit._jax.tracers import is_traced
from jinit._random.precision import kind_of

# Maps an array's place to the number that fills it, or to None if none is known to.
Fills: TypeAlias = Callable[[int], float | None]
_MOST_ENTRIES = 2**20  # a larger array is not worth fetching from its device


def fill_of(array: Any) -> float | None:
    if is_traced(array) or not 0 < np.size(array) <= _MOST_ENTRIES:
        return None
    try:
        values = np.asarray(array)
    except (RuntimeError, TypeError):  # deleted, on other hosts, or a key
        return None
    is_real = values.dtype != object and kind_of(values.dtype) in ("f", "i")
    if not is_real or (values != values.flat[0]).any():
        return None
    return float(values.flat[0])


class _Frame:
    """A jaxpr, read backwards. `of_argument` answers for its caller."""

    def __init__(self, closed: Any, of_argument: Fills) -> None:
        self._jaxpr, constants = opened(closed)
        self._constants = dict(zip(self._jaxpr.constvars, constants, strict=True))
        self._of_argument = of_argument
        self._makers = {v: eqn for eqn in self._jaxpr.eqns for v in eqn.outvars}
        self._called: dict[int, _Frame] = {}
        self._known: dict[Any, float | None] = {}

    def output(self, number: int) -> float | None:
        return self._fill(self._jaxpr.outvars[number])

    def _fill(self, var: Any) -> float | None:
        if is_literal(var):
            return fill_of(var.val)
        if var not in self._known:
            if var in self._constants:
                self._known[var] = fill_of(self._constants[var])
            elif var in self._makers:
                self._known[var] = self._made(var, self._makers[var])
            else:
                self._known[var] = self._of_argument(self._jaxpr.invars.index(var))
        return self._known[var]

    def _made(self, var: Any, equation: Any) -> float | None:
        op, operands = equation.primitive.name, equation.invars
        if op in REARRANGING and op != "optimization_barrier":
            return self._fill(operands[0])
        if op in ("concatenate", "stack"):
            pieces = set(map(self._fill, operands))
            return pieces.pop() if len(pieces) == 1 else None
        if op in FUNCTIONS and "y" not in equation.params:
            factors = {"mul": operands, "div": operands[:1]}.get(op, [])
            if 0 in map(self._fill, factors):
                return 0.0
            if None in map(self._fill, operands):
                return None
            return float(evaluate(op, [*map(self._fill, operands)]))
        inner, place = callee(equation), equation.outvars.index(var)
        carried = range(0)
        if op == "scan":
            first, count = scan_counts(equation)
            carried = range(first, first + count)
            inner = equation.params["jaxpr"] if place >= count else None
        if inner is None:
            return None
        if id(equation) not in self._called:
            self._called[id(equation)] = _Frame(
                inner, lambda n: None if n in carried else self._fill(operands[n])
            )
        return self._called[id(equation)].output(place)


def output_fills(jaxpr: Any) -> Fills:
    frame = _Frame(jaxpr, lambda _: None)

    def fill(number: int) -> float | None:
        try:
            return frame.output(number)
        except RecursionError:  # so long a chain has run layers on data
            return None

    return fill
