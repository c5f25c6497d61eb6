"""Reading jaxprs alike on every supported version of JAX."""

from collections.abc import Sequence
from typing import Any

_CALLS = {
    "jit",
    "closed_call",
    "core_call",
    "eval_jaxpr",
    "remat2",
    "checkpoint",
    "custom_jvp_call",
    "custom_vjp_call",
}


def opened(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """A jaxpr, closed or not, as the jaxpr and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def callee(equation: Any) -> Any:
    """The jaxpr that an equation merely calls, if it does."""
    if equation.primitive.name not in _CALLS:
        return None
    return equation.params.get("jaxpr") or equation.params.get("call_jaxpr")


def scan_counts(equation: Any) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many carries."""
    params = equation.params
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def bind(primitive: Any, params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
    result = primitive.bind(*operands, **primitive.get_bind_params(params))
    return list(result) if primitive.multiple_results else [result]
