"""The decorators that turn a function into a scheme's public factory."""

import functools
import re
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol

from jinit._core import registry
from jinit._core.scheme import BareScheme, Definition, Resolver, Scheme, definition_of

_P = ParamSpec("_P")


class _Decorator(Protocol):
    """Keeps a function's parameters, so that type checkers and editors see them."""

    def __call__(
        self, build: Callable[_P, Resolver | Scheme], /
    ) -> Callable[_P, Scheme]: ...


def _publish(
    build: Callable[_P, Resolver | Scheme], **options: Any
) -> Callable[_P, Scheme]:
    name = build.__name__
    if framework := re.match(r"jinit\.(compat\.\w+)", build.__module__):
        name = f"{framework[1]}.{name}"
    definition = Definition(build, name, **options)

    @functools.wraps(build)
    def make(*args: _P.args, **kwargs: _P.kwargs) -> Scheme:
        return definition(*args, **kwargs)

    public = definition.signature.replace(return_annotation=Scheme)
    vars(make).update(__signature__=public, _definition=definition)
    registry.register(name, make)
    return make


def factory(build: Callable[_P, Resolver | Scheme]) -> Callable[_P, Scheme]:
    """Makes a scheme's factory from a function that checks its arguments.

    That function returns a resolver `(weight, dtype) -> Draw`, or another scheme.
    """
    return _publish(build)


def factory_with(hint: str = "", **coerce: Callable[[Any], Any]) -> _Decorator:
    """`factory`, with advice for a second number that lands on `dtype`, and with
    functions that bring the arguments they are named after into one form."""
    return functools.partial(_publish, hint=hint, coerce=coerce)


def alias_of(original: Callable[..., Scheme]) -> _Decorator:
    """`factory`, for a second name whose schemes equal those of `original`."""
    return functools.partial(_publish, identity=vars(original)["_definition"].identity)


def bare(
    build: Callable[[], Resolver], declared: Callable[..., Any] | None = None
) -> BareScheme:
    """Makes a scheme without arguments from a function that returns its resolver."""
    declared = declared or build
    namespace = {"__slots__": (), "__doc__": declared.__doc__}
    definition = Definition(build, declared.__name__)
    scheme: BareScheme = type("BareScheme", (BareScheme,), namespace)(
        definition, {}, build()
    )
    registry.register(definition.name, scheme)
    return scheme


def bare_with(resolver: Resolver) -> Callable[[Callable[..., Any]], BareScheme]:
    """`bare`, for a function that only declares the call, so that editors show it."""
    return functools.partial(bare, lambda: resolver)


def definition_behind(make: object) -> Definition | None:
    """The definition of a factory or a scheme, and None for anything else."""
    if isinstance(make, Scheme):
        return definition_of(make)
    found = getattr(make, "_definition", None)
    return found if isinstance(found, Definition) else None
