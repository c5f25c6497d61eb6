"""The decorators that define a scheme.

A scheme is written as a *builder*: a function that checks the scheme's arguments and
returns another scheme or a *resolver*. That is a function `(weight, dtype) -> Draw`,
which gives the distribution for one weight.

`@factory` makes the public function from a builder, such as `he_normal`. That function
returns a `Scheme`, which remembers the call so that it can be printed, compared and
pickled.
"""

import functools
import inspect
import numbers
import re
from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, Protocol

import numpy as np

from jinit._core import registry
from jinit._core.arguments import freeze
from jinit._core.errors import in_context
from jinit._core.scheme import BareScheme, Definition, Resolver, Scheme
from jinit._jax.tracers import is_traced
from jinit._random.keys import looks_like_key
from jinit._random.precision import DType, as_dtype

_P = ParamSpec("_P")


class _FactoryDecorator(Protocol):
    """Keeps a builder's parameters, so that type checkers and editors see them."""

    def __call__(
        self, build: Callable[_P, Resolver | Scheme], /
    ) -> Callable[_P, Scheme]: ...


def factory(
    build: Callable[_P, Resolver | Scheme],
    *,
    dtype_hint: str = "",
    converters: Mapping[str, Callable[[Any], Any]] = {},
    same_as: Callable[..., Scheme] | None = None,
) -> Callable[_P, Scheme]:
    """Makes a scheme's public function from its builder, and registers its name.

    Args:
        build: The builder.
        dtype_hint: Advice for a call that has a number in the place of `dtype`.
        converters: By argument name, a function that brings the argument into one
            form, so that two spellings give equal schemes.
        same_as: The factory for which this one is a second name. Its builder is used,
            and `build` only supplies the name, signature and docstring.
    """
    name = build.__name__
    # Frameworks share names, so theirs get a prefix: compat.torch.xavier_uniform.
    framework = re.match(r"jinit\.(compat\.\w+)", build.__module__)
    if framework:
        name = f"{framework[1]}.{name}"
    definition = Definition(inspect.unwrap(same_as) if same_as else build, name)

    @functools.wraps(build)
    def make_scheme(*args: Any, **kwargs: Any) -> Scheme:
        """Brings the arguments into one form, and calls the builder with them."""
        if args and looks_like_key(args[0]) and (len(args) > 1 or "shape" in kwargs):
            raise uncalled_factory(name)
        try:
            call = definition.signature.bind(*args, **kwargs)
            call.apply_defaults()
            arguments = freeze(call.arguments)
            for argument, convert in converters.items():
                arguments[argument] = convert(arguments[argument])
            if arguments.get("dtype") is not None:
                arguments["dtype"] = _checked_dtype(arguments["dtype"], dtype_hint)
            built = definition.build(**arguments)
        except (TypeError, ValueError) as error:
            raise in_context(error, name) from error.__cause__
        return Scheme(definition, arguments, built)

    public_signature = definition.signature.replace(return_annotation=Scheme)
    vars(make_scheme).update(__signature__=public_signature, _definition=definition)
    registry.register(name, make_scheme)
    return make_scheme


def factory_with(
    hint: str = "", **converters: Callable[[Any], Any]
) -> _FactoryDecorator:
    """`@factory`, with `hint` as its `dtype_hint`, and with these `converters`."""
    return functools.partial(factory, dtype_hint=hint, converters=converters)


def alias_of(original: Callable[..., Scheme]) -> _FactoryDecorator:
    """`@factory`, for a second name of `original`. The function needs no body."""
    return functools.partial(factory, same_as=original)


def bare_with(resolver: Resolver) -> Callable[[Callable[..., Any]], BareScheme]:
    """Defines a scheme without arguments, such as `zeros`.

    The decorated function is never called. It gives the scheme its name and its
    docstring, and shows editors how to call it.
    """

    def define(stub: Callable[..., Any]) -> BareScheme:
        definition = Definition(lambda: resolver, stub.__name__)
        # A scheme has no __dict__, so its docstring needs a class to live on.
        namespace = {"__slots__": (), "__doc__": stub.__doc__}
        documented_class = type("BareScheme", (BareScheme,), namespace)
        scheme: BareScheme = documented_class(definition, {}, resolver)
        registry.register(definition.name, scheme)
        return scheme

    return define


def uncalled_factory(name: str) -> TypeError:
    """The error for `kernel_init=he_normal`, where the parentheses are missing."""
    return TypeError(
        f"{name} builds an initializer, and is not one itself. Write {name}(), with "
        "the parentheses."
    )


def _checked_dtype(dtype: Any, hint: str) -> DType:
    """A factory's `dtype` argument as a NumPy dtype. A number raises, with `hint`."""
    if isinstance(dtype, numbers.Number) or is_traced(dtype):
        raise TypeError(f"The number {dtype!r} stands where dtype goes. {hint}")
    canonical = as_dtype(dtype)
    # JAX turns float64 into float32 while 64-bit mode is off. A wide type is kept as
    # given, since that mode may be on by the time the scheme is called.
    return canonical if canonical.itemsize < 4 else np.dtype(dtype)
