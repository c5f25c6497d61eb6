"""From a jaxpr to the graph of just the outputs that are wanted."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jinit._engine import ops
from jinit._engine.folding import fold
from jinit._engine.loops import Scan
from jinit._engine.pointwise import repeated, simplified
from jinit._engine.shardings import (
    stacked_sharding,
    with_requested_shardings,
    with_sharding,
)
from jinit._engine.values import Node, Value, next_serial
from jinit._jax.jaxprs import callee, is_literal, opened, scan_counts
from jinit._random.keys import is_key_dtype, to_host
from jinit._random.sampling import SMALL_SIZE
from jinit._random.threefry import is_partitionable

# These change no value. Placement is settled once, for the finished leaf.
_PASSED_THROUGH = {
    "copy",
    "device_put",
    "mesh_cast",
    "name",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
}


def known(array: Any, aval: Any) -> Value:
    sharding = None
    if is_key_dtype(aval.dtype):
        array = to_host(array)
    elif not isinstance(array, jax.Array):
        array = np.asarray(getattr(array, "val", array), aval.dtype)
    elif array.committed and array.ndim:
        sharding = array.sharding
    return Value(tuple(aval.shape), aval.dtype, data=array, sharding=sharding)


def unknown(aval: Any) -> Value:
    return Value(tuple(aval.shape), aval.dtype)


def interpret(
    closed: Any, arguments: Sequence[Any], wanted: Sequence[bool]
) -> list[Any]:
    """A value for each wanted output of a jaxpr, and None for the others."""
    jaxpr, constants = opened(closed)
    outputs = [
        var for var, is_wanted in zip(jaxpr.outvars, wanted, strict=True) if is_wanted
    ]
    live = {var for var in outputs if not is_literal(var)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if not live.isdisjoint(equation.outvars):
            equations.append(equation)
            live.update(v for v in equation.invars if not is_literal(v))

    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, constant in zip(jaxpr.constvars, constants, strict=True):
        if var in live:
            values[var] = known(constant, var.aval)

    def value_of(var: Any) -> Any:
        return known(var.val, var.aval) if is_literal(var) else values[var]

    for equation in reversed(equations):
        used = [var in live for var in equation.outvars]
        results = _apply(equation, [value_of(var) for var in equation.invars], used)
        values.update(zip(equation.outvars, results, strict=True))
    pairs = zip(jaxpr.outvars, wanted, strict=True)
    return [value_of(var) if is_wanted else None for var, is_wanted in pairs]


def _apply(equation: Any, inputs: list[Value], used: list[bool]) -> list[Any]:
    name = equation.primitive.name
    if count := _loop_constants(equation):
        inputs = [*map(_inlined_fill, inputs[:count]), *inputs[count:]]
    if (inner := callee(equation)) is not None:
        results = interpret(inner, inputs, used)
    elif name == "scan":
        results = _scan(equation, inputs, used)
    elif name in _PASSED_THROUGH:
        results = inputs
    else:
        results = _compute(equation, inputs)
    return with_requested_shardings(equation, inputs, results)


def _compute(equation: Any, inputs: list[Value]) -> list[Value]:
    name = equation.primitive.name
    op = _primitive(equation, inputs)
    avals = [var.aval for var in equation.outvars]
    if (folded := fold(op, inputs, avals)) is not None:
        pairs = zip(avals, folded, strict=True)
        return [
            Value(aval.shape, aval.dtype, data=np.asarray(data)) for aval, data in pairs
        ]
    # Other scalars become arguments; these would cost time as anything but constants.
    if name in ("shift_left", "shift_right_logical", "pow", "rem"):
        inputs = [inputs[0], _inlined(inputs[1])]
    node = Node(op, inputs)
    return [Value(aval.shape, aval.dtype, node, n) for n, aval in enumerate(avals)]


def _inlined(value: Value) -> Value:
    if value.data is None or value.shape:
        return value
    literal = ops.Literal(value.dtype, np.asarray(value.data).tobytes())
    return Value((), value.dtype, Node(literal, ()))


def _loop_constants(equation: Any) -> int:
    if equation.primitive.name == "while":
        return int(equation.params["cond_nconsts"] + equation.params["body_nconsts"])
    return scan_counts(equation)[0] if equation.primitive.name == "scan" else 0


def _inlined_fill(value: Value) -> Value:
    """In a loop, XLA works on one element of a fill only if it knows the number."""
    if value.size <= SMALL_SIZE or value.sharding is not None:
        return value
    simple = simplified(value)
    is_known = simple.data is not None and not simple.shape
    return repeated(_inlined(simple), value.shape) if is_known else value


def _primitive(equation: Any, inputs: list[Value]) -> ops.Primitive:
    params = tuple(
        (name, None if isinstance(value, jax.sharding.NamedSharding) else value)
        for name, value in equation.params.items()
    )
    is_random = equation.primitive.name.startswith("random_")
    if not (is_random and is_key_dtype(inputs[0].dtype)):
        return ops.Primitive(equation.primitive, params)
    with equation.ctx.manager:
        return ops.Primitive(
            equation.primitive, params, inputs[0].dtype, is_partitionable()
        )


def _scan(equation: Any, inputs: list[Value], used: list[bool]) -> list[Any]:
    constants, carry_count = scan_counts(equation)
    body = equation.params["jaxpr"]
    changing = [unknown(var.aval) for var in opened(body)[0].invars[constants:]]
    operands = dict(zip(changing, inputs[constants:], strict=True))
    begins = next_serial()
    wanted = [True] * carry_count + used[carry_count:]
    results = interpret(body, [*inputs[:constants], *changing], wanted)
    length, reverse = equation.params["length"], equation.params["reverse"]
    scan = Scan(operands, results, carry_count, length, reverse, begins)

    def placed(number: int) -> Any:
        sharding = results[number].sharding
        sharding = sharding if number < carry_count else stacked_sharding(sharding)
        return with_sharding(
            scan.result(number, equation.outvars[number].aval.shape), sharding
        )

    return [placed(number) if is_used else None for number, is_used in enumerate(used)]
