"""Running a jaxpr with taps on some of its arrays, inside loops and calls too.

A *tap* applies a *meter*, such as a function that takes the mean, to an array as it is
computed. It finds the array by an *address*: the number of an equation in the jaxpr,
then that of one in the jaxpr which this calls, and so on.

To measure a gradient, the array passes an identity with an extra argument, a *probe*.
The probe's gradient is defined as what the meter reads on the way back, so that
`jax.grad` carries it out of any loop.
"""

import dataclasses
import functools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinit._diagnostics.measuring import Meter
from jinit._graph.nodes import Node
from jinit._jax.jaxprs import bind, callee, is_literal, opened
from jinit._jax.primitives import has_custom_derivative, loop_of, operation_of

# For each loop around an array: its step in one over layers, or all of one over time.
LoopSteps: TypeAlias = tuple[int | slice, ...]
# By the taps' numbers. Each array has a leading axis for each loop around its tap.
TapReadings: TypeAlias = dict[int, Any]
_TappedResults: TypeAlias = tuple[list[Any], TapReadings]


@dataclasses.dataclass(frozen=True)
class Tap:
    """Measures the result of the equation at a node's address, or one of its operands.

    With no address, `operand` is the place of an argument of the jaxpr.
    """

    address: tuple[int, ...]
    meter: Meter
    operand: int | None = None
    gradient_meter: Meter | None = None
    # The layers of a loop share one tap, and each reads its own step.
    steps: LoopSteps = dataclasses.field(default=(), compare=False)

    def own_steps(self, reading: Sequence[Any]) -> list[Any]:
        """The part of a reading, on the host, that belongs to `steps`."""
        return [array[self.steps] for array in reading]


def _locate(closed: Any, address: Sequence[int]) -> tuple[Any, list[int]]:
    """The equation at an address, or None, and the lengths of the loops around it."""
    lengths: list[int] = []
    remaining = list(address)
    while remaining:
        equation = opened(closed)[0].eqns[remaining.pop(0)]
        if not remaining:
            return equation, lengths
        kind = operation_of(equation).kind
        if kind == "cond":
            closed = equation.params["branches"][remaining.pop(0)]
        elif kind == "loop":
            loop = loop_of(equation)
            if not loop.length:
                break  # A while loop has no room for a reading from each step.
            closed = loop.body
            lengths.append(loop.length)
        else:
            closed = callee(equation)
    return None, lengths


def can_tap(closed: Any, node: Node) -> bool:
    """Whether a node holds floats, and is an equation's result outside while loops."""
    equation, _ = _locate(closed, node.address)
    if equation is None or not node.size or not node.is_float:
        return False
    return [var.aval.shape for var in equation.outvars] == [node.shape]


def probes_for(closed: Any, taps: Sequence[Tap]) -> TapReadings:
    """Zeros, whose gradient is what the taps measure on the way back."""
    probes = {}
    for number, tap in enumerate(taps):
        if tap.gradient_meter:
            equation, lengths = _locate(closed, tap.address)
            aval = equation.outvars[0].aval
            gradient = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
            probes[number] = _zeros(tap.gradient_meter, gradient, tuple(lengths))
    return probes


@functools.lru_cache(maxsize=256)
def _zeros(meter: Meter, array: Any, lengths: tuple[int, ...]) -> Any:
    """Zeros in the shapes of what a meter reads of `array` in these loops."""

    def zeros(reading: Any) -> np.ndarray:
        return np.broadcast_to(np.zeros((), reading.dtype), (*lengths, *reading.shape))

    return jax.tree.map(zeros, jax.eval_shape(meter, array))


@functools.cache
def _gradient_watcher(meter: Meter) -> Any:
    """The identity, with a second argument whose gradient is what `meter` reads."""
    watch = jax.custom_vjp(lambda array, probe: array)
    watch.defvjp(lambda array, probe: (array, None), lambda _, dy: (dy, meter(dy)))
    return watch


def evaluate(
    closed: Any, taps: Sequence[Tap], arguments: Sequence[Any], probes: TapReadings
) -> _TappedResults:
    """The jaxpr's outputs, and what the taps measure."""
    inner_taps = {number: tap for number, tap in enumerate(taps) if tap.address}
    outputs, readings = _run(closed, inner_taps, arguments, probes)
    for number, tap in enumerate(taps):
        if not tap.address and tap.operand is not None:
            readings[number] = tap.meter(arguments[tap.operand])
    return outputs, readings


def _by_first_step(taps: Mapping[int, Tap]) -> dict[int, dict[int, Tap]]:
    """Groups taps by the first number of their addresses, and drops that number."""
    groups: dict[int, dict[int, Tap]] = defaultdict(dict)
    for number, tap in taps.items():
        inner_tap = dataclasses.replace(tap, address=tap.address[1:])
        groups[tap.address[0]][number] = inner_tap
    return groups


def _run(
    closed: Any, taps: Mapping[int, Tap], arguments: Sequence[Any], probes: TapReadings
) -> _TappedResults:
    """Interprets a jaxpr, equation by equation, and reads the taps on the way."""
    jaxpr, constants = opened(closed)
    variables = (*jaxpr.constvars, *jaxpr.invars)
    values = dict(zip(variables, (*constants, *arguments), strict=True))
    readings: TapReadings = {}
    taps_at = _by_first_step(taps)

    def read(var: Any) -> Any:
        return var.val if is_literal(var) else values[var]

    for place, equation in enumerate(jaxpr.eqns):
        inputs = list(map(read, equation.invars))
        inner = {number: tap for number, tap in taps_at[place].items() if tap.address}
        with equation.ctx.manager:
            if inner:
                inner_probes = {key: probes[key] for key in inner if key in probes}
                outputs, inner_readings = _enter(equation, inner, inputs, inner_probes)
                readings |= inner_readings
            else:
                outputs = bind(equation.primitive, equation.params, inputs)
        for number in sorted(taps_at[place].keys() - inner.keys()):
            tap = taps_at[place][number]
            array = outputs[0] if tap.operand is None else inputs[tap.operand]
            readings[number] = tap.meter(lax.stop_gradient(array))
            if number in probes:
                outputs = [_gradient_watcher(tap.gradient_meter)(array, probes[number])]
        values.update(zip(equation.outvars, outputs, strict=True))
    return list(map(read, jaxpr.outvars)), readings


def _enter(
    equation: Any, taps: Mapping[int, Tap], inputs: list[Any], probes: TapReadings
) -> _TappedResults:
    """Runs an equation that holds a jaxpr with taps inside."""
    kind = operation_of(equation).kind
    if kind == "loop":
        return _run_loop(equation, taps, inputs, probes)
    if kind == "cond":
        return _run_cond(equation, taps, inputs, probes)
    if has_custom_derivative(equation):
        return _run_custom_derivative(equation, taps, inputs, probes)
    run: Callable[..., _TappedResults] = functools.partial(_run, callee(equation), taps)
    if "policy" in equation.params:
        # Recomputed as in training, so that it needs no more memory than training.
        run = jax.checkpoint(run, policy=equation.params["policy"])
    return run(inputs, probes)


def _run_loop(
    equation: Any, taps: Mapping[int, Tap], inputs: list[Any], probes: TapReadings
) -> _TappedResults:
    """Runs a scan, and stacks the readings of its steps."""
    loop = loop_of(equation)

    def step(carries: list[Any], scanned: Any) -> tuple[Any, Any]:
        entries, step_probes = scanned
        arguments = [*inputs[loop.constants], *carries, *entries]
        outputs, readings = _run(loop.body, taps, arguments, step_probes)
        return outputs[: len(carries)], (outputs[len(carries) :], readings)

    scanned = inputs[loop.carries.stop :], probes
    carries, (stacks, readings) = lax.scan(
        step, inputs[loop.carries], scanned, loop.length, loop.is_reversed
    )
    return [*carries, *stacks], readings


def _run_cond(
    equation: Any, taps: Mapping[int, Tap], inputs: list[Any], probes: TapReadings
) -> _TappedResults:
    """Runs a cond. The taps of the branches that are not taken read zeros."""
    which, *operands = inputs
    branches, taps_in = equation.params["branches"], _by_first_step(taps)
    shapes: TapReadings = {}

    def run_branch(number: int, operands: list[Any], probes: TapReadings) -> Any:
        outputs, readings = _run(branches[number], taps_in[number], operands, probes)
        return outputs, jax.tree.map(jnp.zeros_like, shapes) | readings

    cases = [functools.partial(run_branch, number) for number in range(len(branches))]
    for case in cases:
        shapes |= jax.eval_shape(functools.partial(case, operands, {}))[1]
    results: _TappedResults = lax.switch(which, cases, operands, probes)
    return results


def _run_custom_derivative(
    equation: Any, taps: Mapping[int, Tap], inputs: list[Any], probes: TapReadings
) -> _TappedResults:
    """Runs a call with a custom derivative, and once more for the readings.

    The call must stay whole, so only its results have a gradient to measure.
    """
    outputs = bind(equation.primitive, equation.params, inputs)
    body = callee(equation)
    _, readings = _run(body, taps, lax.stop_gradient(inputs), {})
    for number, probe in probes.items():
        place = _result_place(body, taps[number].address)
        if place is not None:
            watch = _gradient_watcher(taps[number].gradient_meter)
            outputs[place] = watch(outputs[place], probe)
    return outputs, readings


def _result_place(closed: Any, address: Sequence[int]) -> int | None:
    """Which of a jaxpr's results the equation at an address makes, if any."""
    if closed is None:
        return None
    jaxpr, _ = opened(closed)
    equation = jaxpr.eqns[address[0]]
    place = _result_place(callee(equation), address[1:]) if address[1:] else 0
    if place is None or equation.outvars[place] not in jaxpr.outvars:
        return None
    return list(jaxpr.outvars).index(equation.outvars[place])
