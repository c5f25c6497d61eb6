"""Running a jaxpr with taps on some of its arrays, in scans, conds and remat too."""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jinit._graph.nodes import Node
from jinit._jax.jaxprs import bind, callee, is_literal, opened, scan_counts
from jinit._jax.primitives import has_custom_derivative, loop_of, operation_of

Address: TypeAlias = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class Tap:
    """Measures the result of an equation, or one of its operands."""

    address: Address
    measure: Callable[[jax.Array], Any]
    operand: int | None = None
    measure_gradient: Callable[[jax.Array], Any] | None = None


# By the taps' numbers. Each array has a leading axis for each scan around its tap.
Readings: TypeAlias = dict[int, Any]


def _body(equation: Any) -> Any:
    if operation_of(equation).kind != "loop":
        return callee(equation)
    loop = loop_of(equation)
    return None if loop.length is None else loop.body


def _descend(closed: Any, address: Address) -> tuple[Any, tuple[int, ...]] | None:
    """The equation at an address, and the lengths of the scans around it."""
    lengths: list[int] = []
    remaining = list(address)
    while remaining:
        equation = opened(closed)[0].eqns[remaining.pop(0)]
        if not remaining:
            return equation, tuple(lengths)
        if operation_of(equation).kind == "cond":
            closed = equation.params["branches"][remaining.pop(0)]
        elif (closed := _body(equation)) is None:
            break  # A while loop has no room for a reading from each step.
        elif operation_of(equation).kind == "loop":
            lengths.append(equation.params["length"])
    return None


def can_tap(closed: Any, node: Node) -> bool:
    found = _descend(closed, node.address)
    if found is None or 0 in (*found[1], *node.shape) or not node.is_float:
        return False
    return [var.aval.shape for var in found[0].outvars] == [node.shape]


def can_tap_operands(closed: Any, node: Node) -> bool:
    """Whether a node's inputs are its equation's operands, and were not rewritten."""
    found = _descend(closed, node.address)
    shapes = [var.aval.shape for var in found[0].invars] if found else None
    return shapes == [operand.shape for operand in node.inputs]


def probes_for(closed: Any, taps: Sequence[Tap]) -> Readings:
    """Zeros, whose gradient is what the taps measure on the way back."""
    probes = {}
    for number, tap in enumerate(taps):
        if tap.measure_gradient and (found := _descend(closed, tap.address)):
            equation, lengths = found
            aval = equation.outvars[0].aval
            like = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
            probes[number] = _zeros(jax.eval_shape(tap.measure_gradient, like), lengths)
    return probes


def _zeros(shapes: Any, lengths: tuple[int, ...] = ()) -> Any:
    return jax.tree.map(lambda x: jnp.zeros((*lengths, *x.shape), x.dtype), shapes)


@functools.cache
def _on_the_way_back(measure: Callable[[jax.Array], Any]) -> Any:
    watched = jax.custom_vjp(lambda x, probe: x)
    watched.defvjp(lambda x, probe: (x, None), lambda _, grad: (grad, measure(grad)))
    return watched


def evaluate(
    closed: Any, taps: Sequence[Tap], arguments: Sequence[Any], probes: Readings
) -> tuple[list[Any], Readings]:
    """The jaxpr's outputs, and what the taps measure."""
    return _run(closed, dict(enumerate(taps)), arguments, probes)


def _by_first_step(taps: Mapping[int, Tap]) -> dict[int, dict[int, Tap]]:
    """The taps under the start of their addresses, with the rest of those."""
    found: dict[int, dict[int, Tap]] = defaultdict(dict)
    for number, tap in taps.items():
        first, *rest = tap.address
        found[first][number] = dataclasses.replace(tap, address=tuple(rest))
    return found


def _among(probes: Readings, numbers: Iterable[int]) -> Readings:
    return {number: probes[number] for number in numbers if number in probes}


def _run(
    closed: Any, taps: Mapping[int, Tap], arguments: Sequence[Any], probes: Readings
) -> tuple[list[Any], Readings]:
    jaxpr, constants = opened(closed)
    variables = (*jaxpr.constvars, *jaxpr.invars)
    values = dict(zip(variables, (*constants, *arguments), strict=True))
    readings: Readings = {}
    by_equation = _by_first_step(taps)

    def read(variables: Sequence[Any]) -> list[Any]:
        return [v.val if is_literal(v) else values[v] for v in variables]

    for place, equation in enumerate(jaxpr.eqns):
        inputs, own = read(equation.invars), by_equation.get(place, {})
        inner = {number: tap for number, tap in own.items() if tap.address}
        with equation.ctx.manager:
            if inner:
                outputs, found = _enter(equation, inner, inputs, _among(probes, inner))
                readings |= found
            else:
                outputs = bind(equation.primitive, equation.params, inputs)
            for number in sorted(own.keys() - inner.keys()):
                tap = own[number]
                array = outputs[0] if tap.operand is None else inputs[tap.operand]
                readings[number] = tap.measure(lax.stop_gradient(array))
                if number in probes:
                    watch = _on_the_way_back(tap.measure_gradient)
                    outputs = [watch(array, probes[number])]
        values.update(zip(equation.outvars, outputs, strict=True))
    return read(jaxpr.outvars), readings


def _enter(
    equation: Any, taps: Mapping[int, Tap], inputs: list[Any], probes: Readings
) -> tuple[list[Any], Readings]:
    kind = operation_of(equation).kind
    if kind == "loop":
        return _scan(equation, taps, inputs, probes)
    if kind == "cond":
        return _cond(equation, taps, inputs, probes)
    if has_custom_derivative(equation):
        return _custom(equation, taps, inputs, probes)
    run: Any = functools.partial(_run, callee(equation), taps)
    if "policy" in equation.params:
        # Recomputed as in training, so that it needs no more memory than training.
        run = jax.checkpoint(run, policy=equation.params["policy"])
    outputs, readings = run(inputs, probes)
    return outputs, readings


def _scan(
    equation: Any, taps: Mapping[int, Tap], inputs: list[Any], probes: Readings
) -> tuple[list[Any], Readings]:
    first, count = scan_counts(equation)
    params = equation.params

    def step(carry: list[Any], scanned: tuple[list[Any], Readings]) -> tuple[Any, Any]:
        entries, own_probes = scanned
        arguments = [*inputs[:first], *carry, *entries]
        outputs, readings = _run(params["jaxpr"], taps, arguments, own_probes)
        return outputs[:count], (outputs[count:], readings)

    start, scanned = inputs[first : first + count], inputs[first + count :]
    carry, (stacked, readings) = lax.scan(
        step, start, (scanned, probes), params["length"], params["reverse"]
    )
    return [*carry, *stacked], readings


def _cond(
    equation: Any, taps: Mapping[int, Tap], inputs: list[Any], probes: Readings
) -> tuple[list[Any], Readings]:
    """The taps of the branches that are not taken read zeros."""
    which, *operands = inputs
    by_branch = _by_first_step(taps)
    branches = [
        functools.partial(_run, branch, by_branch.get(number, {}))
        for number, branch in enumerate(equation.params["branches"])
    ]
    blank: Readings = {}
    for branch in branches:
        blank |= jax.eval_shape(branch, operands, {})[1]

    def run(branch: Any, operands: list[Any], probes: Readings) -> Any:
        outputs, readings = branch(operands, probes)
        return outputs, _zeros(blank) | readings

    cases = [functools.partial(run, branch) for branch in branches]
    outputs, readings = lax.switch(which, cases, operands, probes)
    return outputs, readings


def _custom(
    equation: Any, taps: Mapping[int, Tap], inputs: list[Any], probes: Readings
) -> tuple[list[Any], Readings]:
    """A custom derivative stays whole, so only its results have a gradient to tap."""
    outputs = bind(equation.primitive, equation.params, inputs)
    body = callee(equation)
    _, readings = _run(body, taps, lax.stop_gradient(inputs), {})
    for number, probe in probes.items():
        if (place := _result_at(body, taps[number].address)) is not None:
            watch = _on_the_way_back(taps[number].measure_gradient)
            outputs[place] = watch(outputs[place], probe)
    return outputs, readings


def _result_at(closed: Any, address: Address) -> int | None:
    """Which of a jaxpr's results the equation at an address makes, if any."""
    jaxpr = opened(closed)[0]
    equation, place = jaxpr.eqns[address[0]], 0
    if address[1:]:
        body = callee(equation)
        if body is None or (inner := _result_at(body, address[1:])) is None:
            return None
        place = inner
    made = equation.outvars[place]
    return next((n for n, var in enumerate(jaxpr.outvars) if var is made), None)
