"""`Scheme`, the type of every initializer in jinit.

A scheme becomes an array in two steps. First its *resolver* looks at the weight's
shape and dtype, in plain Python, and returns a `Draw`: a distribution with all its
numbers worked out. Then one jitted function samples that draw. A plan takes only the
first step, which is how it can report means and stds without drawing anything.
"""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NoReturn, Protocol, TypeAlias, overload, runtime_checkable

import jax
from jax.typing import ArrayLike, DTypeLike

from jinit._core import registry
from jinit._core.arguments import fingerprint, show_call
from jinit._core.axes import as_shape
from jinit._core.draws import Draw, Moments, Slot, sample
from jinit._core.errors import in_context
from jinit._core.geometry import Geometry, Shape
from jinit._core.sharding import as_sharding, sharded_call
from jinit._jax.tracers import is_traced
from jinit._random.keys import as_key
from jinit._random.precision import DType, as_dtype, check_range, kind_of

Resolver: TypeAlias = Callable[[Geometry, DType], Draw]
OutSharding: TypeAlias = jax.sharding.Sharding | jax.sharding.PartitionSpec | None


@runtime_checkable
class Initializer(Protocol):
    """The call signature that every initializer has, ours and JAX's."""

    def __call__(
        self,
        key: Any,
        shape: Sequence[int],
        dtype: Any = None,
        out_sharding: Any = None,
    ) -> jax.Array: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Definition:
    """What all schemes from one factory, such as `he_normal`, have in common."""

    # Takes the arguments and returns a resolver. Two schemes are equal if they have
    # the same builder and equal arguments, whatever their names.
    build: Callable[..., Any]
    name: str

    @functools.cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.build)


class Action:
    """What a rule does: a `Scheme`, or the result of `per_param` or `copy_from`."""

    __slots__ = ()


class Scheme(Action):
    """An initializer `(key, shape, dtype=None, out_sharding=None) -> array`.

    It is immutable, equal by value, and prints as the call that built it.

    Examples:
        >>> init = jinit.he_normal(mode="fan_out")
        >>> init, init(key, (3, 4)).shape
        (he_normal(mode='fan_out'), (3, 4))
    """

    __slots__ = ("__weakref__", "_arguments", "_definition", "_hash", "_resolver")
    _definition: Definition
    _arguments: dict[str, Any]
    _resolver: Resolver
    _hash: int

    def __init__(
        self,
        definition: Definition,
        arguments: dict[str, Any],
        resolver: "Resolver | Scheme",
    ) -> None:
        if isinstance(resolver, Scheme):  # a preset, which draws as another scheme does
            resolver = resolver._resolver
        object.__setattr__(self, "_definition", definition)
        object.__setattr__(self, "_arguments", arguments)
        object.__setattr__(self, "_resolver", resolver)

    def __call__(
        self,
        key: ArrayLike | None,
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        out_sharding: OutSharding = None,
    ) -> jax.Array:
        """Draws an array. `key` may be None if the scheme is not random."""
        try:
            weight = Geometry(as_shape(shape))
            dtype = as_dtype(self._default_dtype() if dtype is None else dtype)
            draw = resolve(self, weight, dtype)
            if draw.traits.reads_old:
                raise TypeError(
                    "This needs a parameter's present values, so it works only as "
                    "the action of a rule, in jinit.reinit or jinit.init."
                )
            if key is not None or draw.traits.is_random:
                key = as_key(key)
            sharding = as_sharding(out_sharding)
        except (TypeError, ValueError) as error:
            raise in_context(error, repr(self)) from None
        return _jitted_sampler(sharding)(draw, key, weight.shape, dtype)

    def _default_dtype(self) -> Any:
        """The dtype given to the factory. A combinator takes its inner scheme's."""
        inner = self._arguments.get("init")
        if isinstance(inner, Scheme):
            return inner._default_dtype()
        return self._arguments.get("dtype")

    def _identity(self) -> Hashable:
        """What `==` and `hash` go by."""
        return self._definition.build, fingerprint(self._arguments)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Scheme):
            return NotImplemented
        try:
            return self is other or self._identity() == other._identity()
        except TypeError:  # an argument is traced
            return False

    def __hash__(self) -> int:
        if not hasattr(self, "_hash"):
            object.__setattr__(self, "_hash", hash(self._identity()))
        return self._hash

    def __repr__(self) -> str:
        return show_call(
            self._definition.name, self._definition.signature, self._arguments
        )

    def __setattr__(self, name: str, value: object = None) -> NoReturn:
        raise AttributeError(f"{self!r} is immutable. Build a new one instead.")

    __delattr__ = __setattr__

    def __deepcopy__(self, memo: object) -> "Scheme":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        module = self._definition.build.__module__
        return _unpickle, (module, self._definition.name, self._arguments)


# A scheme, a scheme's name, or any function `(key, shape, dtype) -> array`.
InitializerLike: TypeAlias = Scheme | str | Callable[..., ArrayLike]


class BareScheme(Scheme):
    """A scheme without arguments, which works with and without parentheses."""

    __slots__ = ()

    @overload
    def __call__(self) -> "BareScheme": ...
    @overload
    def __call__(
        self,
        key: ArrayLike | None,
        shape: Sequence[int],
        dtype: DTypeLike | None = None,
        out_sharding: OutSharding = None,
    ) -> jax.Array: ...
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(*args, **kwargs) if args or kwargs else self

    def __repr__(self) -> str:
        return self._definition.name


def definition_of(scheme: Any) -> Definition:
    """The name and signature of a factory, or of the one that built a scheme."""
    definition: Definition = scheme._definition
    return definition


def arguments_of(scheme: Scheme) -> Mapping[str, Any]:
    """The arguments that built `scheme`, with the defaults filled in."""
    return scheme._arguments


def _unpickle(module: str, name: str, arguments: dict[str, Any]) -> Any:
    """Builds a pickled scheme again. Pickles name this function, so it can't move."""
    if not registry.is_registered(name):
        importlib.import_module(module)
    return registry.lookup(name)(**arguments)


def expected_moments(draw: Draw) -> Moments | None:
    """The mean and std of a draw, or None if its numbers are traced or unknown."""
    return None if is_traced(*jax.tree.leaves(draw)) else draw.moments()


def resolve(scheme: Scheme, weight: Geometry, dtype: DType) -> Draw:
    """What `scheme` draws for this weight, checked against the dtype."""
    draw = scheme._resolver(weight, dtype)
    kind = kind_of(dtype)
    if kind not in draw.traits.kinds:
        real = "real " if kind == "c" else ""
        raise TypeError(
            f"dtype={dtype} cannot hold this draw. Use a {real}floating-point dtype."
        )
    if kind == "f" and 0 not in weight.shape:
        moments = expected_moments(draw)
        if moments is not None:
            check_range(moments.mean, moments.std, dtype)
    return draw


@functools.lru_cache(maxsize=64)
def _jitted_sampler(sharding: Any) -> Callable[..., jax.Array]:
    """The function `(draw, key, shape, dtype) -> array` for arrays in `sharding`."""

    def initialize(draw: Draw, key: Any, shape: Shape, dtype: DType) -> Any:
        fill = functools.partial(sample, slot=Slot(shape, dtype))
        return sharded_call(fill, sharding, draw, key)

    # An abstract mesh has no devices to place the output on.
    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    placement = None if is_abstract else sharding
    return jax.jit(initialize, static_argnums=(2, 3), out_shardings=placement)
