"""The initializer type, and the definition that each instance is built from."""

import functools
import importlib
import inspect
import numbers
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import (
    Any,
    NoReturn,
    Protocol,
    TypeAlias,
    overload,
    runtime_checkable,
)

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jinit._core import registry
from jinit._core.arguments import fingerprint, freeze, show_call
from jinit._core.axes import as_shape
from jinit._core.draws import Draw, Moments, Slot, sample
from jinit._core.errors import in_context
from jinit._core.geometry import Geometry, Shape
from jinit._core.sharding import as_sharding, sharded_call
from jinit._jax.tracers import is_traced
from jinit._random.keys import as_key, looks_like_key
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


class Definition:
    """A named function from a scheme's arguments to its resolver.

    Schemes are equal if their arguments are, and their definitions' `identity`.
    """

    def __init__(
        self,
        build: Callable[..., Any],
        name: str,
        hint: str = "",
        coerce: Mapping[str, Callable[[Any], Any]] | None = None,
        identity: Hashable = None,
    ) -> None:
        self.build = build
        self.identity = identity or build
        self.name = name
        self.hint = hint
        self.coerce = coerce or {}
        self.signature = inspect.signature(build)

    def __call__(self, *args: Any, **kwargs: Any) -> "Scheme":
        if args and looks_like_key(args[0]) and (len(args) > 1 or "shape" in kwargs):
            raise uncalled_factory(self.name)
        try:
            bound = self.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            arguments = {name: freeze(v) for name, v in bound.arguments.items()}
            arguments |= {name: to(arguments[name]) for name, to in self.coerce.items()}
            if arguments.get("dtype") is not None:
                arguments["dtype"] = self._checked_dtype(arguments["dtype"])
            built = self.build(**arguments)
        except (TypeError, ValueError) as error:
            raise in_context(error, self.name) from error.__cause__
        resolver = built._resolver if isinstance(built, Scheme) else built
        return Scheme(self, arguments, resolver)

    def _checked_dtype(self, dtype: Any) -> DType:
        if isinstance(dtype, numbers.Number) or is_traced(dtype):
            raise TypeError(
                f"The number {dtype!r} stands where dtype goes. {self.hint}"
            )
        canonical = as_dtype(dtype)
        # float64 stays float64, in case 64-bit mode is on by the time of the call.
        return canonical if canonical.itemsize < 4 else np.dtype(dtype)


def uncalled_factory(name: str) -> TypeError:
    return TypeError(
        f"{name} builds an initializer, and is not one itself. Write {name}(), with "
        "the parentheses."
    )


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
        self, definition: Definition, arguments: dict[str, Any], resolver: Resolver
    ) -> None:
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
            key = None if key is None and not draw.traits.is_random else as_key(key)
            sharding = as_sharding(out_sharding)
        except (TypeError, ValueError) as error:
            raise in_context(error, repr(self)) from None
        result: jax.Array = _compiled(sharding)(draw, key, weight.shape, dtype)
        return result

    def _default_dtype(self) -> Any:
        inner = self._arguments.get("init")
        if isinstance(inner, Scheme):
            return inner._default_dtype()
        return self._arguments.get("dtype")

    def _identity(self) -> Hashable:
        return self._definition.identity, fingerprint(self._arguments)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Scheme):
            return NotImplemented
        try:
            return self is other or self._identity() == other._identity()
        except TypeError:
            return False

    def __hash__(self) -> int:
        if not hasattr(self, "_hash"):
            object.__setattr__(self, "_hash", hash(self._identity()))
        return self._hash

    def __repr__(self) -> str:
        definition = self._definition
        return show_call(definition.name, definition.signature, self._arguments)

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"{self!r} is immutable. Build a new one instead.")

    def __delattr__(self, name: str) -> NoReturn:
        self.__setattr__(name, None)

    def __deepcopy__(self, memo: object) -> "Scheme":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        definition = self._definition
        return _unpickle, (
            definition.build.__module__,
            definition.name,
            self._arguments,
        )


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


def definition_of(scheme: Scheme) -> Definition:
    return scheme._definition


def arguments_of(scheme: Scheme) -> Mapping[str, Any]:
    """The arguments that built `scheme`, with the defaults filled in."""
    return scheme._arguments


def _unpickle(module: str, name: str, arguments: dict[str, Any]) -> Any:
    if not registry.is_registered(name):
        importlib.import_module(module)
    return registry.lookup(name)(**arguments)


def expected_moments(draw: Draw) -> Moments | None:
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
    if kind == "f" and 0 not in weight.shape and (moments := expected_moments(draw)):
        check_range(*moments, dtype)
    return draw


@functools.lru_cache(maxsize=64)
def _compiled(sharding: Any) -> Callable[..., Any]:
    def initialize(draw: Draw, key: Any, shape: Shape, dtype: DType) -> Any:
        fill = functools.partial(sample, slot=Slot(shape, dtype))
        return sharded_call(fill, sharding, draw, key)

    is_abstract = isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh)
    placement = None if is_abstract else sharding
    return jax.jit(initialize, static_argnums=(2, 3), out_shardings=placement)
