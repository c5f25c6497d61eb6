"""Turns a jaxpr into the engine's graph, keeping only what the wanted outputs need.

This is where a model's forward pass is dropped: no parameter depends on it. Calls such
as `jit` and `remat` are inlined, keys are folded, and a scan is taken apart.

The graph leaves out `with_sharding_constraint`, `device_put` and the like. What they
ask for is noted on the values instead, and a leaf gets the sharding that reaches it.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jinit._engine import ops
from jinit._engine.folding import fold
from jinit._engine.graph import LoweringError, Step, Value, computed, next_serial
from jinit._engine.loops import Scan
from jinit._engine.pointwise import repeated, simplified
from jinit._jax import primitives
from jinit._jax.jaxprs import callee, is_literal, opened
from jinit._jax.primitives import Prim
from jinit._jax.tracers import is_traced
from jinit._random.keys import is_key_dtype, to_host
from jinit._random.sampling import SMALL_SIZE
from jinit._random.threefry import is_partitionable


def known(array: Any, aval: Any) -> Value:
    """The value of a concrete array, whose shape and dtype `aval` gives."""
    if is_traced(array):
        raise LoweringError("The init depends on a value of the caller's trace.")
    sharding = None
    if is_key_dtype(aval.dtype):
        array = to_host(array)
    elif not isinstance(array, jax.Array):
        # JAX may wrap a Python number or a NumPy array, and keep it in `val`.
        array = np.asarray(getattr(array, "val", array), aval.dtype)
    elif array.committed and array.ndim:
        sharding = array.sharding
    return Value(tuple(aval.shape), aval.dtype, data=array, sharding=sharding)


def placeholder(aval: Any) -> Value:
    """A value of this shape and dtype, whose contents are supplied later."""
    return Value(tuple(aval.shape), aval.dtype)


def interpret(
    closed_jaxpr: Any, arguments: Sequence[Value], wanted: Sequence[bool]
) -> list[Any]:
    """A value for each wanted output of a jaxpr, and None for the others."""
    jaxpr, constants = opened(closed_jaxpr)
    outputs = list(zip(jaxpr.outvars, wanted, strict=True))

    # Walk backwards to find the equations and the variables that are needed.
    needed = {var for var, is_wanted in outputs if is_wanted and not is_literal(var)}
    equations = []
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            equations.append(equation)
            needed.update(var for var in equation.invars if not is_literal(var))

    values = dict(zip(jaxpr.invars, arguments, strict=True))
    for var, constant in zip(jaxpr.constvars, constants, strict=True):
        if var in needed:
            values[var] = known(constant, var.aval)

    def read(var: Any) -> Value:
        return known(var.val, var.aval) if is_literal(var) else values[var]

    for equation in reversed(equations):
        inputs = list(map(read, equation.invars))
        is_needed = [var in needed for var in equation.outvars]
        results = _interpret_equation(equation, inputs, is_needed)
        values.update(zip(equation.outvars, results, strict=True))
    return [read(var) if is_wanted else None for var, is_wanted in outputs]


def _interpret_equation(
    equation: Any, inputs: list[Value], wanted: list[bool]
) -> list[Any]:
    """The values of one equation's results. An unwanted one may be None."""
    name, called = equation.primitive.name, callee(equation)
    if called is not None:
        results = interpret(called, inputs, wanted)
    elif name == Prim.SCAN:
        results = _interpret_scan(equation, inputs, wanted)
    elif name in primitives.IDENTITIES:
        results = inputs
    else:
        results = _interpret_primitive(equation, inputs)
    requests = _requested_shardings(equation, inputs)
    if len(requests) != len(results):
        return results
    return list(map(_with_sharding, results, requests))


def _interpret_primitive(equation: Any, inputs: list[Value]) -> list[Value]:
    """Known values if the primitive can be folded, and else those of a new step."""
    op = _as_op(equation, inputs)
    avals = [var.aval for var in equation.outvars]
    # A token has no dtype. A write to a mutable reference would be pruned as unused.
    if any(hasattr(aval, "inner_aval") or not hasattr(aval, "dtype") for aval in avals):
        raise LoweringError(f"The init uses {op.name}, whose result is no plain array.")
    folded = fold(op, inputs, avals[0])
    if folded is not None:
        return [
            Value(aval.shape, aval.dtype, data=np.asarray(data))
            for aval, data in zip(avals, folded, strict=True)
        ]
    if op.name in primitives.NEEDS_CONSTANT:
        inputs = [inputs[0], _inline_scalar(inputs[1])]
    elif op.name == Prim.WHILE:
        count = op.param("cond_nconsts") + op.param("body_nconsts")
        inputs = [*map(_inline_fill, inputs[:count]), *inputs[count:]]
    step = Step(op, inputs)
    return [
        Value(aval.shape, aval.dtype, step, output) for output, aval in enumerate(avals)
    ]


def _as_op(equation: Any, inputs: list[Value]) -> ops.Primitive:
    """An equation's primitive, without the shardings among its parameters."""
    params = tuple(
        (name, None if isinstance(value, NamedSharding) else value)
        for name, value in equation.params.items()
    )
    primitive, name = equation.primitive, equation.primitive.name
    if not (
        name.startswith(primitives.RANDOM_PREFIX) and is_key_dtype(inputs[0].dtype)
    ):
        return ops.Primitive(primitive, name, params)
    with equation.ctx.manager:  # JAX's settings when the equation was traced
        partitionable = is_partitionable()
    return ops.Primitive(primitive, name, params, inputs[0].dtype, partitionable)


def _inline_scalar(value: Value) -> Value:
    """Makes a known scalar part of the program. Otherwise it would be an argument."""
    if value.data is None or value.shape:
        return value
    op = ops.FunctionOp(ops.scalar_from_bytes, (value.data.tobytes(), value.dtype))
    return computed(op, (), (), value.dtype)


def _inline_fill(value: Value) -> Value:
    """Makes a large array that repeats one known number part of the program.

    In a loop, XLA then computes on that one number instead of on every element.
    """
    if value.size <= SMALL_SIZE or value.sharding is not None:
        return value
    scalar = simplified(value)
    if scalar.data is None or scalar.shape:
        return value
    return repeated(_inline_scalar(scalar), value.shape)


def _interpret_scan(equation: Any, inputs: list[Value], wanted: list[bool]) -> Any:
    """Interprets a scan's body once, and makes a loop for each wanted result."""
    loop = primitives.loop_of(equation)
    constant_count, carry_count = loop.carries.start, len(inputs[loop.carries])
    constants = list(map(_inline_fill, inputs[:constant_count]))
    # The carries and the scanned slices change from one pass to the next.
    changing_vars = opened(loop.body)[0].invars[constant_count:]
    changing = [placeholder(var.aval) for var in changing_vars]
    body_start = next_serial()
    # A wanted result may need any carry.
    body_wanted = [True] * carry_count + wanted[carry_count:]
    body_results = interpret(loop.body, constants + changing, body_wanted)
    scan = Scan(
        operands=dict(zip(changing, inputs[constant_count:], strict=True)),
        body_results=body_results,
        carry_count=carry_count,
        length=equation.params["length"],
        reverse=loop.is_reversed,
        body_start=body_start,
    )
    results: list[Any] = [None] * len(wanted)
    for number, var in enumerate(equation.outvars):
        if wanted[number]:
            sharding = body_results[number].sharding
            if number >= carry_count:
                sharding = _stacked_sharding(sharding)
            results[number] = _with_sharding(
                scan.result(number, var.aval.shape), sharding
            )
    return results


def _with_sharding(value: Value | None, request: Any) -> Value | None:
    """Notes a request on a value, if the request is a sharding or a device."""
    # A placeholder must stay the same object, since it is looked up by identity.
    if value is None or (value.step is None and value.data is None):
        return value
    if isinstance(request, jax.Device):
        request = jax.sharding.make_single_device_sharding(request)
    if not isinstance(request, Sharding):
        return value
    return dataclasses.replace(value, sharding=request)


def _stacked_sharding(sharding: Any) -> Any:
    """The sharding of a stack of arrays that each have `sharding`."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    return NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec))


def _requested_shardings(equation: Any, inputs: Sequence[Value]) -> Sequence[Any]:
    """The shardings that an equation asks for or passes on: one a result, or none."""
    name, params = equation.primitive.name, equation.params
    if name in primitives.ELEMENTWISE:
        for value in inputs:
            if value.sharding and value.shape == equation.outvars[0].aval.shape:
                return [value.sharding]
    if name == Prim.TRANSPOSE and isinstance(inputs[0].sharding, NamedSharding):
        mesh_axes = dict(enumerate(inputs[0].sharding.spec))
        spec = PartitionSpec(*map(mesh_axes.get, params["permutation"]))
        return [NamedSharding(inputs[0].sharding.mesh, spec)]
    if name == Prim.SHARD_MAP:
        return [NamedSharding(params["mesh"], spec) for spec in params["out_specs"]]
    if name in primitives.RESHARDING:
        return [params.get("sharding", params.get("dst_sharding"))]
    # `device_put` has the first of these parameters, and `jit` the second.
    return params.get("devices") or params.get("out_shardings") or ()
