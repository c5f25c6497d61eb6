"""Initializers that are plain functions: JAX's, Flax's and the user's own."""

import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jinit._core import registry
from jinit._core.arguments import fingerprint, show
from jinit._core.draws import Draw, Slot, Traits, draw_type, static
from jinit._core.factory import definition_behind, factory
from jinit._core.geometry import Geometry
from jinit._core.scheme import (
    Action,
    Definition,
    Resolver,
    Scheme,
    arguments_of,
    uncalled_factory,
)
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType
from jinit._schemes.arranged import Arranged, in_flax_layout
from jinit._schemes.basic import ones, zeros
from jinit._schemes.deferred import Deferred


@dataclasses.dataclass(frozen=True)
class _Call:
    """A function and its static options, compared by value."""

    identity: Hashable
    function: Callable[..., Any] = dataclasses.field(compare=False)
    options: dict[str, Any] = dataclasses.field(compare=False)


@draw_type
class Foreign(Draw):
    own_traits = Traits("fci")
    traced_options: dict[str, Any]
    call: _Call = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        function = self.call.function
        options = self.call.options | self.traced_options
        try:
            result = function(key, slot.shape, slot.working, **options)
        except Exception as error:
            error.add_note(f"{show(function)} was called with shape {slot.shape}.")
            raise
        if callable(result):
            raise uncalled_factory(show(function))
        # Unwraps a metadata box, as from nn.with_partitioning.
        leaves = jax.tree.leaves(result)
        shapes = [jnp.shape(leaf) for leaf in leaves]
        if shapes != [slot.shape]:
            got = f"shape {shapes[0]}" if len(shapes) == 1 else type(result).__name__
            raise ValueError(
                f"{show(function)} returned {got} when asked for shape {slot.shape}. "
                "An initializer must return one array of the shape that it is given."
            )
        return slot.finish(leaves[0])


def _resolver(function: Callable[..., Any], options: dict[str, Any]) -> Resolver:
    traced = {name: v for name, v in options.items() if is_traced(*jax.tree.leaves(v))}
    fixed = {name: v for name, v in options.items() if name not in traced}
    draw = Foreign(traced, _Call(fingerprint((function, fixed)), function, fixed))

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        if weight.has_axes:
            return in_flax_layout(draw, weight)
        if weight.kernel is not None:
            return Arranged(draw, (math.prod(weight.shape),), weight.flax_order)
        return draw

    return resolver


class _Wrapped(Scheme):
    """A plain function in the role of a scheme. It prints as itself."""

    __slots__ = ()

    def __repr__(self) -> str:
        return show(arguments_of(self)["function"])


_WRAPPER = Definition(lambda function: _resolver(function, {}), "function")


def _check_signature(function: Callable[..., Any]) -> None:
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:
        return
    try:
        signature.bind("key", "shape", "dtype")
    except TypeError:
        if not signature.parameters:
            raise uncalled_factory(show(function)) from None
        raise TypeError(
            f"{show(function)} takes {signature}, "
            "but an initializer takes (key, shape, "
            "dtype). For a function of a Param, write jinit.per_param(f)."
        ) from None


def as_scheme(init: Any) -> Scheme:
    """A scheme from a scheme, its name, or any other initializer."""
    if isinstance(init, Scheme):
        return init
    if isinstance(init, str):
        named: Scheme = registry.lookup(init)()
        return named
    if isinstance(init, Action):
        return _Wrapped(
            _WRAPPER, {"function": init}, lambda weight, _: Deferred(init, weight.shape)
        )
    if not callable(init):
        advice = f" Write constant({init})." if isinstance(init, int | float) else ""
        raise TypeError(
            f"{init!r} is not an initializer: a function (key, shape, dtype) -> array, "
            f"or a scheme's name.{advice}"
        )
    if definition := definition_behind(init):
        raise uncalled_factory(definition.name)
    name = getattr(init, "__name__", "")
    if getattr(jax.nn.initializers, name, None) is init:
        if name not in ("zeros", "ones"):
            raise uncalled_factory(name)
        return zeros if name == "zeros" else ones
    _check_signature(init)
    return _Wrapped(_WRAPPER, {"function": init}, _resolver(init, {}))


def checked(init: Any) -> Any:
    """`as_scheme`, except that a plain function stays itself."""
    found = as_scheme(init)
    return init if isinstance(found, _Wrapped) else found


def scheme(function: Callable[..., ArrayLike]) -> Callable[..., Scheme]:
    """Turns `f(key, shape, dtype, *, options)` into a factory like the built-in ones.

    `f` is called with float32 for any narrower dtype, and its result is rounded once.
    In a tree it sees Flax's layout. Its name works in rules and in rule files.

    Args:
        function: Returns an array of the given shape. Its options are keyword-only.

    Returns:
        A function from the options to a `Scheme`.

    Examples:
        >>> @jinit.scheme
        ... def signs(key, shape, dtype, *, size=1.0):
        ...     return size * jax.random.rademacher(key, shape, dtype)
        >>> signs(size=0.5)
        signs(size=0.5)
        >>> abs(signs(size=0.5)(key, (2,)))
        Array([0.5, 0.5], dtype=float32)
    """
    parameters = list(inspect.signature(function).parameters.values())
    call, options = parameters[:3], parameters[3:]
    if (
        len(call) < 3
        or any(each.kind > each.POSITIONAL_OR_KEYWORD for each in call)
        or any(each.kind is not each.KEYWORD_ONLY for each in options)
    ):
        raise TypeError(
            f"@jinit.scheme needs {function.__name__}(key, shape, dtype, *, options), "
            f"but it takes {inspect.signature(function)}. Put a * before the options."
        )

    @functools.wraps(function)
    def build(**given: Any) -> Resolver:
        return _resolver(function, given)

    vars(build)["__signature__"] = inspect.Signature(options)
    return factory(build)
