"""Running a function in small compiled pieces, of which equal ones are compiled once.

XLA takes time for each equation of a program, though a deep model repeats the same few
for every layer. A program that gives results for each layer can be cut at those
results. Its pieces are then mostly equal, and 500 layers compile as quickly as one.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jinit._jax.jaxprs import bind, callee, is_literal, opened


class ProgramPiece:
    """Some equations as a function. Two pieces are equal if they compute the same."""

    def __init__(self, equations: Sequence[Any], inputs: Any, outputs: Any) -> None:
        self._equations, self._inputs, self._outputs = equations, inputs, outputs
        self._signature = _signature(equations, inputs, outputs)
        self._hash = hash(self._signature)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ProgramPiece) and self._signature == other._signature

    @functools.partial(jax.jit, static_argnums=0)
    def run(self, *arrays: Any) -> list[Any]:
        values = dict(zip(self._inputs, arrays, strict=True))
        for equation in self._equations:
            operands = [_value(var, values) for var in equation.invars]
            with equation.ctx.manager:
                results = bind(equation.primitive, equation.params, operands)
            values.update(zip(equation.outvars, results, strict=True))
        return [values[var] for var in self._outputs]


class _PieceCall(NamedTuple):
    """A piece, and the variables of the whole jaxpr that it reads and writes."""

    piece: ProgramPiece
    inputs: list[Any]
    outputs: list[Any]
    released: list[Any]  # the inputs that nothing needs afterwards


def _value(var: Any, values: dict[Any, Any]) -> Any:
    return var.val if is_literal(var) else values[var]


def _signature(equations: Sequence[Any], inputs: Any, outputs: Any) -> Hashable:
    """All that decides what the equations compute, with numbers for the variables."""
    numbers = {var: number for number, var in enumerate(inputs)}

    def name(var: Any) -> Hashable:
        if is_literal(var):
            return var.aval, np.asarray(var.val).tobytes()
        return numbers[var]

    parts: list[Hashable] = [var.aval for var in inputs]
    for equation in equations:
        # Of a call only the body counts, since pieces are not differentiated.
        body = callee(equation)
        params = equation.params if body is None else {"body": body}
        settings = tuple((key, _setting(value)) for key, value in params.items())
        parts.append((equation.primitive, settings, tuple(map(name, equation.invars))))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    return *parts, tuple(map(name, outputs))


def _setting(value: Any) -> Any:
    """An equation's parameter, with a signature in place of each jaxpr."""
    if type(value) is tuple:
        return tuple(map(_setting, value))
    return _jaxpr_signature(value) if hasattr(value, "eqns") else value


@functools.lru_cache(maxsize=64)
def _jaxpr_signature(closed: Any) -> Hashable:
    jaxpr, constants = opened(closed)
    inputs = [*jaxpr.constvars, *jaxpr.invars]
    return _signature(jaxpr.eqns, inputs, jaxpr.outvars), tuple(map(id, constants))


def _cut_at_results(jaxpr: Any) -> list[list[Any]]:
    """Groups of equations. One that gives a result is a group by itself."""
    if any(equation.effects for equation in jaxpr.eqns):
        return [jaxpr.eqns]  # A mutable array can't pass from one piece to the next.
    results = {var for var in jaxpr.outvars if not is_literal(var)}
    groups: list[list[Any]] = [[]]
    for equation in jaxpr.eqns:
        if results.isdisjoint(equation.outvars):
            groups[-1].append(equation)
        else:
            groups += [[equation], []]
    return groups


def _piece_calls(jaxpr: Any) -> list[_PieceCall]:
    """The pieces in running order, without the equations that no result needs."""
    needed = {var for var in jaxpr.outvars if not is_literal(var)}
    distinct: dict[ProgramPiece, ProgramPiece] = {}
    calls = []
    for group in reversed(_cut_at_results(jaxpr)):
        equations, outputs = [], []
        inputs: dict[Any, None] = {}
        for equation in reversed(group):
            results = [
                var for var in equation.outvars if var in needed or var in inputs
            ]
            if results or equation.effects:
                equations.append(equation)
                outputs += [var for var in results if var in needed]
                for var in results:
                    inputs.pop(var, None)
                inputs |= {var: None for var in equation.invars if not is_literal(var)}
        if equations:
            piece = ProgramPiece(equations[::-1], list(inputs), outputs)
            piece = distinct.setdefault(piece, piece)
            released = [var for var in inputs if var not in needed]
            calls.append(_PieceCall(piece, list(inputs), outputs, released))
            needed.update(inputs)
    return calls[::-1]


def jit_in_pieces(function: Callable[[Any], Any], example: Any) -> Callable[[Any], Any]:
    """As `jax.jit(function)`, for arguments of the same types as `example`."""
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(example)
    jaxpr, constants = opened(closed)
    calls = _piece_calls(jaxpr)

    def run(argument: Any) -> Any:
        arrays = [*constants, *jax.tree.leaves(argument)]
        values = dict(zip([*jaxpr.constvars, *jaxpr.invars], arrays, strict=True))
        for call in calls:
            results = call.piece.run(*(values[var] for var in call.inputs))
            values.update(zip(call.outputs, results, strict=True))
            for var in call.released:
                del values[var]
        leaves = [_value(var, values) for var in jaxpr.outvars]
        return jax.tree.unflatten(jax.tree.structure(shapes), leaves)

    return run
