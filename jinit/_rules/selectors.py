"""Selectors: which parts of a tree a rule is for."""

import contextlib
import dataclasses
import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

from jinit._core.arguments import show
from jinit._core.errors import check_choice, check_flag, is_integer
from jinit._core.scheme import Scheme
from jinit._params.param import Param, context_of, stack_sizes
from jinit._params.spec import (
    GATES,
    LAYERS,
    PROJECTIONS,
    ROLES,
    Gate,
    Layer,
    Projection,
    Role,
)
from jinit._rules.globs import compile_glob

# A glob, a regex, a test such as a `Selector`, or a list of which any may match.
SelectorLike: TypeAlias = (
    str | re.Pattern[str] | Callable[[Param], object] | Sequence["SelectorLike"]
)
_T = TypeVar("_T")
# Not a Collection: to a type checker, any misspelled string is one.
_Several: TypeAlias = list[_T] | tuple[_T, ...] | set[_T] | frozenset[_T]
# The keywords of `where` that take names, and those names.
FIELDS = {"role": ROLES, "layer": LAYERS, "gate": GATES, "projection": PROJECTIONS}
FLAGS = ("residual", "head")
# The keywords that take numbers, and what those count.
NUMBERS = {
    "depth": "branches' numbers, from 0",
    "index": "places in a stack, from 0 or from -1",
    "order": "layers' numbers in running order, from 0 or from -1",
}
# The keywords that only the computation can answer.
PLACES = ("residual", "depth", "head", "order")


class UserFunctionError(TypeError, ValueError):
    """A user's function of a `Param` has failed. What it raised is the cause."""


@contextlib.contextmanager
def blaming_the_user(function: Callable[..., object], param: Param) -> Iterator[None]:
    """Wraps a call of `function`. If a user's one raises, names it and the part."""
    try:
        yield
    except Exception as error:
        module = getattr(function, "__module__", None) or ""
        if module.startswith("jinit."):
            raise
        raise UserFunctionError(
            f"{show(function)} failed on {param!r}: {type(error).__name__}: {error}"
        ) from error


class Selector:
    """A test on a `Param`, which combines with `&`, `|` and `~`."""

    def __call__(self, param: Param) -> bool:
        raise NotImplementedError

    def __and__(self, other: SelectorLike) -> "Selector":
        return AllOf((self, as_selector(other)))

    def __rand__(self, other: SelectorLike) -> "Selector":
        return AllOf((as_selector(other), self))

    def __or__(self, other: SelectorLike) -> "Selector":
        return AnyOf((self, as_selector(other)))

    def __ror__(self, other: SelectorLike) -> "Selector":
        return AnyOf((as_selector(other), self))

    def __invert__(self) -> "Selector":
        return Not(self)

    def __bool__(self) -> bool:
        raise TypeError("Selectors combine with &, | and ~, not with and, or and not.")


@dataclasses.dataclass(frozen=True, repr=False)
class Glob(Selector):
    """Matches a whole path."""

    pattern: str

    def __post_init__(self) -> None:
        compile_glob(self.pattern)  # raises if it is malformed

    def __call__(self, param: Param) -> bool:
        return compile_glob(self.pattern)(param.path)

    def __repr__(self) -> str:
        return repr(self.pattern)


@dataclasses.dataclass(frozen=True, repr=False)
class Regex(Selector):
    """Matches anywhere in a path."""

    pattern: re.Pattern[str]

    def __call__(self, param: Param) -> bool:
        return self.pattern.search(param.path) is not None

    def __repr__(self) -> str:
        return repr(self.pattern)


@dataclasses.dataclass(frozen=True, repr=False)
class Predicate(Selector):
    """Any function of a `Param`."""

    function: Callable[[Param], object]

    def __call__(self, param: Param) -> bool:
        with blaming_the_user(self.function, param):
            return bool(self.function(param))

    def __repr__(self) -> str:
        return show(self.function)


def _values_of(param: Param, name: str) -> tuple[object, ...]:
    """A part's values for a keyword of `where`. The last index is also -1."""
    if name == "index" and param.index is not None:
        return param.index, param.index - math.prod(stack_sizes(param))
    if name == "order":
        context = context_of(param)
        return tuple(context.numbers) if context else ()
    return (getattr(param, name),)


@dataclasses.dataclass(frozen=True, repr=False)
class Where(Selector):
    """The result of `where`. `fields` pairs each keyword with the values it allows."""

    path: Selector | None
    fields: tuple[tuple[str, tuple[str | int, ...]], ...]

    def __call__(self, param: Param) -> bool:
        for name, allowed in self.fields:
            if not any(value in allowed for value in _values_of(param, name)):
                return False
        return self.path is None or self.path(param)

    def __repr__(self) -> str:
        shown = [] if self.path is None else [f"path={self.path!r}"]
        for name, allowed in self.fields:
            value = allowed[0] if len(allowed) == 1 else allowed
            shown.append(f"{name}={value!r}")
        return f"where({', '.join(shown)})"


def _operand(selector: Selector) -> str:
    """The selector as text, in the parentheses that it needs beside an operator."""
    return f"({selector!r})" if isinstance(selector, AllOf | AnyOf) else repr(selector)


@dataclasses.dataclass(frozen=True, repr=False)
class AllOf(Selector):
    """Matches if every selector does."""

    selectors: tuple[Selector, ...]

    def __call__(self, param: Param) -> bool:
        return all(selector(param) for selector in self.selectors)

    def __repr__(self) -> str:
        return " & ".join(map(_operand, self.selectors))


@dataclasses.dataclass(frozen=True, repr=False)
class AnyOf(Selector):
    """Matches if any selector does."""

    selectors: tuple[Selector, ...]

    def __call__(self, param: Param) -> bool:
        return any(selector(param) for selector in self.selectors)

    def __repr__(self) -> str:
        return " | ".join(map(_operand, self.selectors))


@dataclasses.dataclass(frozen=True, repr=False)
class Not(Selector):
    """Matches if the selector doesn't."""

    selector: Selector

    def __call__(self, param: Param) -> bool:
        return not self.selector(param)

    def __repr__(self) -> str:
        return f"~{_operand(self.selector)}"


@dataclasses.dataclass(frozen=True, repr=False)
class Required(Selector):
    """A selector that the user gave to a recipe. It is an error if it matches nothing.

    Attributes:
        selector: What the user gave.
        kind: The parts that the recipe limits it to, such as kernels.
        argument: What errors call it.
    """

    selector: Selector
    kind: Selector
    argument: str

    @property
    def alternatives(self) -> list[Selector]:
        """The selectors that must each match: several, if the user gave a list."""
        given = self.selector
        listed = given.selectors if isinstance(given, AnyOf) else [given]
        return [selector & self.kind for selector in listed]

    def __call__(self, param: Param) -> bool:
        return self.selector(param) and self.kind(param)

    def __repr__(self) -> str:
        return repr(self.selector & self.kind)


def _with_inline_flags(regex: re.Pattern[str]) -> re.Pattern[str]:
    """The same regex with its flags in its text, where a rules file can hold them."""
    letters = {
        re.ASCII: "a",
        re.IGNORECASE: "i",
        re.MULTILINE: "m",
        re.DOTALL: "s",
        re.VERBOSE: "x",
    }
    flags = "".join(letter for flag, letter in letters.items() if regex.flags & flag)
    if not flags or regex.pattern.startswith(f"(?{flags})"):
        return re.compile(regex.pattern)
    return re.compile(f"(?{flags}){regex.pattern}")


def as_selector(selector: SelectorLike) -> Selector:
    """A `Selector` from a glob, a regex, a function, or a list of those."""
    if isinstance(selector, Selector):
        return selector
    if isinstance(selector, str):
        return Glob(selector)
    if isinstance(selector, re.Pattern):
        return Regex(_with_inline_flags(selector))
    if isinstance(selector, list | tuple) and selector:
        return AnyOf(tuple(map(as_selector, selector)))
    if isinstance(selector, Scheme):
        raise TypeError(
            f"{selector!r} is an initializer, not a selector. The selector comes "
            f"first: ('**/kernel', {selector!r})."
        )
    if callable(selector):
        return Predicate(selector)
    raise TypeError(
        f"{selector!r} is not a selector. Use a glob such as '**/{{up,down}}/kernel', "
        "a compiled regex, jinit.where(...), or a function of a Param."
    )


def globs_in(selector: Selector | None) -> list[str]:
    """The globs that a selector asks paths to match. Negated ones don't count."""
    match selector:
        case Glob(pattern):
            return [pattern]
        case Where(path):
            return globs_in(path)
        case AllOf(selectors) | AnyOf(selectors):
            return list(itertools.chain(*map(globs_in, selectors)))
    return []


def places_in(selector: Selector | None) -> list[str]:
    """The keywords that a selector tests and that need the model's computation."""
    match selector:
        case Where(path, fields):
            return [name for name, _ in fields if name in PLACES] + places_in(path)
        case AllOf(selectors) | AnyOf(selectors):
            return list(itertools.chain(*map(places_in, selectors)))
        case Not(negated):
            return places_in(negated)
    return []


def _allowed(name: str, given: Any) -> tuple[str | int, ...]:
    """The values that one keyword of `where` allows: checked, and in a fixed order."""
    if name in FLAGS:
        check_flag(name, given)
        return (bool(given),)
    # An empty list is checked as one value, and so refused.
    is_list = isinstance(given, list | tuple | set | frozenset | range)
    values = list(given) if is_list and given else [given]
    if name in NUMBERS:
        are_whole = all(map(is_integer, values))
        if not are_whole or (name == "depth" and min(values) < 0):
            raise ValueError(f"{name}={given!r} must be {NUMBERS[name]}.")
        return tuple(sorted(set(map(int, values))))
    for value in values:
        check_choice(name, value, FIELDS[name])
    return tuple(choice for choice in FIELDS[name] if choice in values)


def where(
    path: SelectorLike | None = None,
    *,
    role: Role | _Several[Role] | None = None,
    layer: Layer | _Several[Layer] | None = None,
    gate: Gate | _Several[Gate] | None = None,
    projection: Projection | _Several[Projection] | None = None,
    residual: bool | None = None,
    depth: int | _Several[int] | range | None = None,
    head: bool | None = None,
    order: int | _Several[int] | range | None = None,
    index: int | _Several[int] | range | None = None,
) -> Selector:
    """Selects the parts that meet every condition given. Each may list several names.

    Args:
        path: A glob or a compiled regex.
        role: kernel, recurrent_kernel, bias, embedding, scale or other.
        layer: dense, conv, conv_transpose, attention, embed, token, norm, lstm, gru,
            rnn, lora or other.
        gate: input, forget, cell or output; reset, update or new.
        projection: query, key, value or output in attention; up or down in a
            feed-forward block.
        residual: Whether it ends a branch that is added to a stream.
        depth: The number of the branch that it is in, from 0.
        head: Whether its layer makes the model's output.
        order: Its layer's number in running order, from 0. The last is also -1. A
            norm is a layer, and a library's recurrent cell is one layer.
        index: Its place in a stack of layers, from 0. The last is also -1.

    Returns:
        A selector, which combines with others by `&`, `|` and `~`.

    Examples:
        >>> jinit.where(role="kernel") & ~jinit.where("head/**")
        where(role='kernel') & ~where(path='head/**')
    """
    given = {
        "role": role,
        "layer": layer,
        "gate": gate,
        "projection": projection,
        "residual": residual,
        "depth": depth,
        "head": head,
        "order": order,
        "index": index,
    }
    fields = tuple(
        (name, _allowed(name, value))
        for name, value in given.items()
        if value is not None
    )
    return Where(None if path is None else as_selector(path), fields)
