"""Initializers that are plain functions: JAX's, Flax's and the user's own.

`as_scheme` turns whatever a user may pass as an initializer into a `Scheme`, so that
the rest of jinit deals with one type. `@scheme` also gives a function a name.
"""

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
from jinit._core.factory import definition_behind, factory, uncalled_factory
from jinit._core.geometry import Geometry
from jinit._core.scheme import Action, Definition, Resolver, Scheme
from jinit._jax.tracers import is_traced
from jinit._random.precision import DType
from jinit._schemes.arranged import Arranged, in_flax_layout
from jinit._schemes.basic import ones, zeros


@dataclasses.dataclass(frozen=True)
class _FunctionWithOptions:
    """A function and its untraced options. Equal ones share a compiled program."""

    identity: Hashable
    function: Callable[..., Any] = dataclasses.field(compare=False)
    options: dict[str, Any] = dataclasses.field(compare=False)


@draw_type
class Foreign(Draw):
    """Calls a plain function `(key, shape, dtype)`, and checks what it returns."""

    own_traits = Traits("fci")
    traced_options: dict[str, Any]
    call: _FunctionWithOptions = static()

    def sample(self, key: jax.Array, slot: Slot) -> jax.Array:
        function = self.call.function
        options = self.call.options | self.traced_options
        try:
            result = function(key, slot.shape, slot.working, **options)
        except Exception as error:
            # Only the user's function ran. Its error passes on, with a note.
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
                "An initializer must return one array of the shape that it is given. "
                "A rule calls it once for each layer, gate or projection of a leaf. "
                "For fixed values, use jinit.constant(array)."
            )
        return slot.finish(leaves[0])


def _function_resolver(function: Callable[..., Any], /, **options: Any) -> Resolver:
    """A resolver that calls `function` with the shape that Flax would give it."""
    traced, fixed = {}, {}
    for name, value in options.items():
        if is_traced(*jax.tree.leaves(value)):
            traced[name] = value
        else:
            fixed[name] = value
    call = _FunctionWithOptions(fingerprint((function, fixed)), function, fixed)
    draw = Foreign(traced, call)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        if weight.has_axes:
            return in_flax_layout(draw, weight)
        if weight.kernel is not None:  # a bias, which Flax draws as a flat vector
            return Arranged(draw, (math.prod(weight.shape),), weight.flax_order)
        return draw

    return resolver


class _UnnamedScheme(Scheme):
    """A plain function or another action in the role of a scheme."""

    __slots__ = ()

    def __repr__(self) -> str:
        return show(self._arguments["function"])

    def __reduce__(self) -> tuple[Any, ...]:
        return as_scheme, (self._arguments["function"],)


_UNNAMED = Definition(_function_resolver, "function")


def _refuse_outside_rule(weight: Geometry, dtype: DType) -> Draw:
    """The resolver of an action such as `copy_from`, which only a plan can resolve."""
    raise TypeError(
        "This needs a parameter, so it works only as the action of a rule, in "
        "jinit.reinit or jinit.init."
    )


def _check_signature(function: Callable[..., Any]) -> None:
    """Requires that `function` can be called as `(key, shape, dtype)`."""
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except ValueError:  # some built-in functions have no signature
        return
    try:
        signature.bind("key", "shape", "dtype")
    except TypeError:
        if not signature.parameters:
            raise uncalled_factory(show(function)) from None
        raise TypeError(
            f"{show(function)} takes {signature}, but an initializer takes "
            "(key, shape, dtype). For a function of a Param, write jinit.per_param(f)."
        ) from None


def as_scheme(init: Any) -> Scheme:
    """A scheme from a scheme, its name, or any other initializer."""
    if isinstance(init, Scheme):
        return init
    if isinstance(init, str):
        named: Scheme = registry.lookup(init)()
        return named
    if isinstance(init, Action):
        return _UnnamedScheme(_UNNAMED, {"function": init}, _refuse_outside_rule)
    if not callable(init):
        advice = f" Write constant({init})." if isinstance(init, int | float) else ""
        raise TypeError(
            f"{init!r} is not an initializer: a function (key, shape, dtype) -> array, "
            f"or a scheme's name.{advice}"
        )
    definition = definition_behind(init)
    if definition is not None:
        raise uncalled_factory(definition.name)
    name = getattr(init, "__name__", "")
    if getattr(jax.nn.initializers, name, None) is init:
        # In jax.nn.initializers, all but these two are factories.
        if name not in ("zeros", "ones"):
            raise uncalled_factory(name)
        return zeros if name == "zeros" else ones
    _check_signature(init)
    return _UnnamedScheme(_UNNAMED, {"function": init}, _function_resolver(init))


def checked(init: Any) -> Any:
    """Checks an initializer, and returns its scheme. A plain function stays itself."""
    converted = as_scheme(init)
    return init if isinstance(converted, _UnnamedScheme) else converted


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
    positional, options = parameters[:3], parameters[3:]
    if (
        len(positional) < 3
        or any(arg.kind > arg.POSITIONAL_OR_KEYWORD for arg in positional)
        or any(option.kind is not option.KEYWORD_ONLY for option in options)
    ):
        raise TypeError(
            f"@jinit.scheme needs {function.__name__}(key, shape, dtype, *, options), "
            f"but it takes {inspect.signature(function)}. Put a * before the options."
        )

    # The builder has the function's name and docstring, but takes only its options.
    build = functools.partial(_function_resolver, function)
    functools.update_wrapper(build, function)
    vars(build)["__signature__"] = inspect.Signature(options)
    return factory(build)
