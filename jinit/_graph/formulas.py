"""Expressions for the elementwise steps between the places of a flow.

`tanh(2 * a + b)` is an expression whose *sources*, a and b, are places in the flow. It
is built up one operation at a time, and finally stored as a flat `Formula`.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from jinit._graph.nodes import reachable
from jinit._jax.primitives import UNKNOWN, Operation, compute
from jinit._params.context import FlowInput, Formula


@dataclasses.dataclass(eq=False)
class Expression:
    """An operation on other expressions, or else the place `source` in the flow."""

    operation: Operation = UNKNOWN
    operands: Sequence["Expression"] = ()
    source: int = -1
    signals: frozenset[int] = frozenset()  # the sources in it that are data
    depth: int = 0


Term: TypeAlias = Expression | float


def as_expression(term: Term) -> Expression:
    """A number becomes an expression without operands."""
    if isinstance(term, Expression):
        return term
    return Expression(Operation("linear", shift=term))


def applied(operation: Operation, terms: Sequence[Term]) -> Term:
    """An operation on terms. It is a number if they all are."""
    if not any(isinstance(term, Expression) for term in terms):
        return float(compute(operation, terms))
    operands = [as_expression(term) for term in terms]
    signals = frozenset[int]().union(*(operand.signals for operand in operands))
    depth = 1 + max(operand.depth for operand in operands)
    return Expression(operation, operands, signals=signals, depth=depth)


def weighted_sum(
    coefficients: Iterable[float], terms: Sequence[Term], shift: float = 0.0
) -> Term:
    operation = Operation("linear", coefficients=tuple(coefficients), shift=shift)
    return applied(operation, terms)


def as_flow_input(term: Term) -> FlowInput:
    """A term as a formula, whose arguments are in the order of the flow."""
    parts = reachable([as_expression(term)], lambda part: part.operands)
    sources = [part for part in parts if part.source >= 0]
    sources.sort(key=lambda part: part.source)
    computed = [part for part in parts if part.source < 0]
    computed.sort(key=lambda part: part.depth)
    places = {part: place for place, part in enumerate(sources + computed)}
    steps = []
    for part in computed:
        operands = tuple(places[operand] for operand in part.operands)
        steps.append((part.operation, operands))
    return FlowInput(Formula(tuple(steps)), tuple(part.source for part in sources))
