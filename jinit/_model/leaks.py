"""Finding what a trace can't stand in for: leaked tracers, and reused NumPy buffers.

A constructor may store a computed array in a closure or a static field. A model that is
rebuilt from its trace would then hold a dead tracer. No pytree function sees such a
place, so this follows the references that the garbage collector knows.

A trace also holds a NumPy array without copying it. If the init refills that array
between two uses, both get its last values.
"""

import gc
import itertools
import types
from typing import Any

import jax
import numpy as np

from jinit._jax.jaxprs import is_literal, opened
from jinit._jax.tracers import is_traced

_MOST_OBJECTS = 500_000


def holds_tracer(root: object) -> bool:
    """Whether a closure, a partial or a static field under `root` has a tracer."""
    seen_ids, pending = {id(root)}, [root]
    while pending and len(seen_ids) < _MOST_OBJECTS:
        for value in _references(pending.pop()):
            if id(value) in seen_ids or isinstance(value, str | int | float | None):
                continue
            if is_traced(value):
                return True
            seen_ids.add(id(value))
            pending.append(value)
    return False


def _references(holder: Any) -> list[Any]:
    """What an object refers to, except for what leads out into the whole program."""
    if isinstance(holder, types.FunctionType):
        return [holder.__closure__, holder.__defaults__, holder.__kwdefaults__]
    if isinstance(holder, type | types.ModuleType | types.FrameType):
        return []
    # JAX's own objects lead into its caches, but a treedef holds the static fields.
    is_jax = (type(holder).__module__ or "").startswith("jax")
    if is_jax and type(holder).__name__ != "PyTreeDef":
        return []
    return gc.get_referents(holder)


def reuses_numpy_buffer(closed: Any) -> bool:
    """Whether a jaxpr's results read the same writable NumPy memory more than once."""
    jaxpr, constants = opened(closed)
    buffers = {}
    for variable, constant in zip(jaxpr.constvars, constants, strict=True):
        if hasattr(constant, "__array__") and not isinstance(constant, jax.Array):
            buffers[variable] = np.asarray(constant)
    if not buffers:
        return False

    extents = []
    for variable in _reads_for_results(jaxpr):
        if variable in buffers and buffers[variable].flags.writeable:
            extents.append(np.lib.array_utils.byte_bounds(buffers[variable]))
    neighbours = itertools.pairwise(sorted(extents))
    return any(start < end for (_, end), (start, _) in neighbours)


def _reads_for_results(jaxpr: Any) -> list[Any]:
    """The variables that the results depend on, once for each place that reads one."""
    reads = [variable for variable in jaxpr.outvars if not is_literal(variable)]
    needed = set(reads)
    for equation in reversed(jaxpr.eqns):
        if not needed.isdisjoint(equation.outvars):
            operands = {var for var in equation.invars if not is_literal(var)}
            reads += operands
            needed |= operands
    return reads
