"""Keeping a key's values the same, whether or not the computation was read.

The computation may cut a leaf into other parts than its class or name does. Where the
rules ask the same of it either way, it is drawn as if the computation were unknown.
"""

import inspect
import re
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jinit._apply.assembly import assemble
from jinit._core.draws import Draw
from jinit._core.scheme import resolve
from jinit._jax.tracers import is_traced
from jinit._params.param import Param, parts, spec_of, with_spec
from jinit._rules.matching import Claim
from jinit._schemes.deferred import deferred_in
from jinit._schemes.foreign import as_scheme

# JAX's initializers that count no fans.
_SHAPE_BLIND = re.compile(r"jax\..*:(normal|uniform|truncated_normal)\.<locals>\.init")
_SCALING = re.compile(r"jax\..*:variance_scaling\.<locals>\.init")


def _is_indifferent(action: Any, has_same_fan_in: bool) -> bool:
    """Whether it is one of JAX's initializers, and has one distribution either way."""
    module = getattr(action, "__module__", "")
    name = getattr(action, "__qualname__", "")
    if _SCALING.fullmatch(f"{module}:{name}"):
        mode = inspect.getclosurevars(action).nonlocals.get("mode")
        return has_same_fan_in and mode == "fan_in"
    return _SHAPE_BLIND.fullmatch(f"{module}:{name}") is not None


def _are_equal(a: Draw, b: Draw) -> bool:
    if jax.tree.structure(a) != jax.tree.structure(b):  # type: ignore[operator]
        return False
    return all(map(_are_equal_numbers, jax.tree.leaves(a), jax.tree.leaves(b)))


def _are_equal_numbers(x: Any, y: Any) -> bool:
    return x is y or (not is_traced(x, y) and np.array_equal(x, y))


def as_unread(
    leaf: Param, claims: Sequence[Claim], draws: Sequence[Draw]
) -> Draw | None:
    """The leaf's draw without the computation, if that makes no difference."""
    spec = spec_of(leaf)
    if spec.unread is None:
        return None
    unread = with_spec(leaf, spec.unread)
    if spec.fused and spec_of(claims[0].part).fused is None:
        # The rules saw each layer whole, so all its projections have the same draw.
        return assemble(unread, draws[:: len(spec.fused.sizes)])
    action = claims[0].action
    if not spec.unread.inferred or any(claim.action != action for claim in claims):
        return None
    scheme = as_scheme(action)
    try:
        former = [resolve(scheme, spec_of(p).weight, p.dtype) for p in parts(unread)]
    except ValueError:  # it needs the fans that only the computation gives
        return None
    if list(deferred_in(former[0])):
        return None
    is_same = all(_are_equal(former[0], draw) for draw in {*draws, *former})
    fans_in = {part.fan_in for part in (*parts(unread), *parts(leaf))}
    if is_same or _is_indifferent(action, len(fans_in) == 1):
        return assemble(unread, former)
    return None
