"""Initializers that are plain functions: JAX's, Flax's and the user's own.

`as_scheme` turns whatever a user may pass as an initializer into a `Scheme`, so that
the rest of jinit deals with one type. `@scheme` also gives a function a name.
"""

import contextlib
import dataclasses
import functools
import inspect
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jinit._core import registry
from jinit._core.arguments import fingerprint, freeze, show
from jinit._core.axes import Axes
from jinit._core.draws import Draw, Slot, Traits, draw_type, static
from jinit._core.factory import factory, uncalled_factory
from jinit._core.geometry import Geometry, Shape
from jinit._core.scheme import Action, Definition, Resolver, Scheme, arguments_of
from jinit._jax.tracers import is_traced
from jinit._random.keys import to_host
from jinit._random.precision import DType
from jinit._schemes.arranged import Arranged, in_flax_layout
from jinit._schemes.basic import ones, zeros

_AXIS_ARGUMENTS = ("in_axis", "out_axis", "batch_axis")
_JAX_DEFAULT_AXES = Axes(-2, -1, ())
_MOST_WRAPPERS = 2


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
        if is_traced(key):
            self._check_is_pure(key, slot)
        return slot.finish(self._call(key, slot))

    def has_one_size_for(self, shape: Shape, other: Shape) -> bool:
        """Whether its values are as large for one small shape as for the other."""
        return not self.traced_options and _has_one_size_for(self.call, shape, other)

    def _check_is_pure(self, key: jax.Array, slot: Slot) -> None:
        """Raises if two traces hold different arrays. One trace serves many weights."""

        def constants() -> list[Any]:
            # The lambda is a new function each time, or JAX would use its cache.
            jaxpr = jax.make_jaxpr(lambda key: self._call(key, slot))(key)
            return [value for value in jaxpr.consts if not is_traced(value)]

        first = constants()
        second = constants() if first else []
        for one, other in zip(first, second, strict=False):
            if one is not other and to_host(one).tobytes() != to_host(other).tobytes():
                raise ValueError(
                    f"{show(self.call.function)} is random but ignores its key, as "
                    "with np.random, so all leaves of a shape would be equal. "
                    "Draw from the key with jax.random."
                )

    def _call(self, key: jax.Array, slot: Slot) -> Any:
        """The one array that the function returns."""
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
        return leaves[0]


@functools.lru_cache(maxsize=64)
def _has_one_size_for(call: _FunctionWithOptions, shape: Shape, other: Shape) -> bool:
    """Runs a function on two shapes with equally many entries, and compares norms."""
    norms = []
    for sizes in (shape, other):
        # The user's function may refuse a shape in any way.
        with contextlib.suppress(Exception), jax.ensure_compile_time_eval():
            slot = Slot(sizes, np.dtype("float32"))
            values = Foreign({}, call).sample(jax.random.key(0), slot)
            norms.append(np.linalg.norm(np.asarray(values)))
    if not norms:  # It is written for the stored shape alone, and counts no fans.
        return True
    return len(norms) == 2 and bool(np.isclose(norms[0], norms[1]))


def _axes_given_to_jax(function: Any, depth: int = _MOST_WRAPPERS) -> Axes | None:
    """The axes of a `variance_scaling` of JAX's, if they are not its defaults.

    It may be inside `function`, as in `nn.with_partitioning` or a lambda.
    """
    function = inspect.unwrap(getattr(function, "func", function))
    if not inspect.isfunction(function):
        return None
    variables = inspect.getclosurevars(function)
    if (function.__module__ or "").startswith("jax."):
        if not all(name in variables.nonlocals for name in _AXIS_ARGUMENTS):
            return None
        axes = Axes(*(freeze(variables.nonlocals[name]) for name in _AXIS_ARGUMENTS))
        return None if axes == _JAX_DEFAULT_AXES else axes
    if depth == 0:
        return None
    used = [*variables.nonlocals.values(), *variables.globals.values()]
    inner_axes = (
        _axes_given_to_jax(inner, depth - 1) for inner in filter(callable, used)
    )
    return next(filter(None, inner_axes), None)


def names_axes(init: object) -> bool:
    """Whether the user has told this scheme or function where a weight's axes are."""
    if not isinstance(init, Scheme):
        return _axes_given_to_jax(init) is not None
    arguments = arguments_of(init)
    return any(arguments.get(name) is not None for name in (*_AXIS_ARGUMENTS, "layout"))


def _as_stored(draw: Draw, axes: Axes, weight: Geometry) -> Draw:
    """A function's draw in the shape that its `axes` count in: layer or leaf."""
    shape = weight.as_stack_of_one if axes.numbers_whole_leaf(weight) else weight.shape
    return Arranged(draw, shape, tuple(range(len(weight.shape))))


def _is_flattened(axes: Axes, weight: Geometry) -> bool:
    """Whether `axes` count in the matrix that a `DenseGeneral` flattens to."""
    has_matrix_axes = {axes.in_axis, axes.out_axis} <= {0, 1, -2, -1}
    is_general = len(weight.in_axes or ()) > 1 or len(weight.out_axes or ()) > 1
    return is_general and has_matrix_axes and axes.batch_axis in ((), None)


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
    axes = _axes_given_to_jax(function)

    def resolver(weight: Geometry, dtype: DType) -> Draw:
        if axes is not None and weight.in_tree and not _is_flattened(axes, weight):
            return _as_stored(draw, axes, weight)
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
    definition = getattr(init, "_definition", None)
    if isinstance(definition, Definition):  # a factory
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
