"""Reading jaxprs alike on every supported version of JAX."""

from collections.abc import Sequence
from typing import Any, cast

import jax
import numpy as np

from jinit._jax.optional import optional
from jinit._jax.primitives import CALLS


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, as the jaxpr and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def is_literal(var: Any) -> bool:
    """Whether an equation's operand is a number, `var.val`, and not a variable."""
    return hasattr(var, "val")


def callee(equation: Any) -> Any:
    """The jaxpr that an equation merely calls, if it does."""
    if equation.primitive.name not in CALLS:
        return None
    return equation.params.get("jaxpr") or equation.params.get("call_jaxpr")


def uses_64_bits(closed: Any) -> bool:
    """Whether a jaxpr, or one inside it, holds what JAX narrows without x64."""
    wide = {np.dtype(name) for name in ("int64", "uint64", "float64", "complex128")}
    seen, pending = set(), [closed]
    while pending:
        jaxpr, _ = opened(pending.pop())
        if id(jaxpr) in seen:
            continue
        seen.add(id(jaxpr))
        variables = list(jaxpr.outvars)
        for equation in jaxpr.eqns:
            variables += [*equation.invars, *equation.outvars]
            for value in equation.params.values():
                items = value if isinstance(value, tuple) else (value,)
                pending += [item for item in items if hasattr(item, "eqns")]
        if not wide.isdisjoint(getattr(var.aval, "dtype", None) for var in variables):
            return True
    return False


def bind(primitive: Any, params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
    """Applies a primitive as an equation would, and returns a list of its results."""
    result = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]


def weakly_typed(array: jax.Array) -> jax.Array:
    """The array with a weak type, like a Python number's or `jnp.array(1.0)`'s."""
    params = {"new_dtype": array.dtype, "weak_type": True, "sharding": None}
    (weak,) = bind(jax.lax.convert_element_type_p, params, [array])
    return cast(jax.Array, weak)


@optional("each leaf is drawn whole, one after the other, and sharded afterwards")
def can_replay() -> bool:
    """Whether a jaxpr's equations can be taken out and run again."""
    vector = jax.ShapeDtypeStruct((2,), np.float32)
    jaxpr, _ = opened(jax.make_jaxpr(jax.lax.sin)(vector))
    equation = jaxpr.eqns[-1]
    with equation.ctx.manager:
        jax.eval_shape(
            lambda operand: bind(equation.primitive, equation.params, [operand]), vector
        )
    return True
