"""The formulas of `checkpoint(leaves=...)`, which `port` writes.

A formula is text such as `<h.{i}.attn.c_attn.weight>.chunk(3, 1)[0].T`. Angle brackets
hold a tensor's name, and `{i}` stands for each layer's number. The text is parsed, and
never run as code. It becomes a `Lazy`, so nothing is read until it is needed.
"""

import ast
import functools
import itertools
import math
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from jinit._checkpoints.lazy import Computed, Lazy, joined, stacked
from jinit._core.geometry import with_size

_TENSOR = re.compile(r"<([^<>]+)>")
# {i}, {2*i+1}, or {_i}, which is "_3" for 3 and nothing for 0.
_NUMBER = re.compile(r"\{(_?)(?:(\d+)\*)?i(?:\+(\d+))?\}")


def with_number(template: str, layer: int) -> str:
    """Fills a layer's number into each `{i}` of the template."""

    def spelled(place: re.Match[str]) -> str:
        underscore, factor, offset = place.groups()
        number = int(factor or 1) * layer + int(offset or 0)
        return "" if underscore and not number else f"{underscore}{number}"

    return _NUMBER.sub(spelled, template)


def layer_numbers(formula: str, names: Collection[str]) -> list[int]:
    """The numbers for which the formula's first tensor with `{i}` exists."""
    numbered = [name for name in _TENSOR.findall(formula) if "{i}" in name]
    if not numbered:
        return []
    pattern = re.compile(r"(\d+)".join(map(re.escape, numbered[0].split("{i}", 1))))
    return sorted(int(match[1]) for match in map(pattern.fullmatch, names) if match)


def with_formulas(
    tensors: Mapping[str, Lazy], leaves: object
) -> tuple[dict[str, Lazy], set[str]]:
    """Evaluates `leaves`. Returns the arrays by path, and the names that they use."""
    if not isinstance(leaves, Mapping) or not all(
        isinstance(text, str) for text in (*leaves, *leaves.values())
    ):
        raise TypeError("leaves= must be a dict from paths to formulas, as port gives.")
    reader = _FormulaReader(tensors, _absent_prefix(tensors, leaves.values()))
    made: dict[str, Lazy] = {}
    for key, formula in leaves.items():
        by_path = {key: formula}
        if _NUMBER.search(key):
            numbers = layer_numbers(formula, reader.names)
            by_path = {with_number(key, n): with_number(formula, n) for n in numbers}
        for path, text in by_path.items():
            if path in made:
                raise ValueError(
                    f"leaves= has two formulas for {path!r}. Its names don't repeat by "
                    "layer, so port a model of this depth."
                )
            try:
                made[path] = reader.read(text)
            except (SyntaxError, TypeError, ValueError, IndexError) as error:
                raise ValueError(
                    f"leaves= can't make {path!r} as {text!r}: {error}"
                ) from error
    return made, reader.used


def _absent_prefix(names: Collection[str], formulas: Collection[str]) -> str:
    """The first segment of the formulas' names, if the source leaves it out.

    transformers' GPT2LMHeadModel has "transformer." before each name of its file.
    """
    wanted = itertools.chain.from_iterable(map(_TENSOR.findall, formulas))
    prefixes = {name.partition(".")[0] + "." for name in wanted if "." in name}
    absent = prefixes - {name.partition(".")[0] + "." for name in names if "." in name}
    return absent.pop() if len(absent) == 1 else ""


class _FormulaReader:
    """Evaluates formulas over a source's tensors.

    Attributes:
        names: From each name that a formula may use, with or without `prefix`, to the
            source's name.
        used: The source's names that the formulas have used so far.
    """

    def __init__(self, tensors: Mapping[str, Lazy], prefix: str) -> None:
        self._tensors = tensors
        self.names = {prefix + name: name for name in tensors}
        self.names |= {name: name for name in tensors}
        self.used: set[str] = set()

    def read(self, formula: str) -> Lazy:
        """The value of a formula. Only within `stack(...)` may it still have `{i}`."""
        if formula.startswith("stack(") and formula.endswith(")"):
            layer = formula[len("stack(") : -1]
            numbers = layer_numbers(layer, self.names)
            if not numbers:
                raise ValueError("the source has no such tensors.")
            return stacked([self.read(with_number(layer, n)) for n in numbers])
        code = _TENSOR.sub(lambda name: repr(name[1]), formula)
        return self._value(ast.parse(code, mode="eval").body)

    def _value(self, node: ast.expr) -> Lazy:
        """The value of one parsed expression, in which a string names a tensor."""
        match node:
            case ast.Constant(str(name)):
                if name not in self.names:
                    raise ValueError(f"the source has no tensor {name!r}.")
                self.used.add(self.names[name])
                return self._tensors[self.names[name]]
            case ast.Attribute(operand, "T"):
                return _transposed(self._value(operand), 1, 0)
            case ast.BinOp(left, ast.Add(), ast.Constant(float(amount))):
                return _sum([self._value(left)], amount)
            case ast.BinOp(left, ast.Sub(), ast.Constant(float(amount))):
                return _sum([self._value(left)], -amount)
            case ast.BinOp(left, ast.Add(), right):
                return _sum([self._value(left), self._value(right)], 0.0)
            case ast.Call(
                ast.Name("concat"), [ast.List(items), ast.Constant(int(axis))]
            ):
                return _concat(list(map(self._value, items)), axis)
            case ast.Subscript(
                ast.Call(ast.Attribute(operand, "chunk"), arguments), index
            ):
                numbers = map(ast.literal_eval, [*arguments, index])
                return _chunk(self._value(operand), *numbers)
            case ast.Call(ast.Attribute(operand, name), arguments) if name in _METHODS:
                numbers = map(ast.literal_eval, arguments)
                return _METHODS[name](self._value(operand), *numbers)
        raise ValueError(f"{ast.unparse(node)} is no operation of a formula.")


def _transposed(values: Lazy, *axes: int) -> Lazy:
    if sorted(axes) != list(range(values.ndim)):
        raise ValueError(f"the shape {values.shape} has other axes than {axes}.")
    return values.transposed(axes)


def _reshaped(values: Lazy, *shape: int) -> Lazy:
    if math.prod(shape) != math.prod(values.shape):
        raise ValueError(f"the shape {values.shape} can't become {shape}.")
    return values.reshaped(shape)


def _squeezed(values: Lazy) -> Lazy:
    return values.reshaped(tuple(size for size in values.shape if size != 1))


def _chunk(values: Lazy, count: int, axis: int, index: int) -> Lazy:
    """Number `index` of `count` equal chunks along an axis."""
    if not 0 <= index < count or values.shape[axis] % count:
        raise ValueError(f"the shape {values.shape} has no such chunk.")
    size = values.shape[axis] // count
    return values.cut(axis, index * size, (index + 1) * size)


def _concat(pieces: list[Lazy], axis: int) -> Lazy:
    rests = {piece.shape[:axis] + piece.shape[axis + 1 :] for piece in pieces}
    if len(rests) != 1:
        raise ValueError(f"{[piece.shape for piece in pieces]} can't be joined.")
    return joined(pieces, axis)


def _flipped(values: Lazy, axis: int) -> Lazy:
    size = values.shape[axis]
    return _taken(values, axis, (size - 1, (size, -1)))


def _taken(values: Lazy, axis: int, *grids: Any) -> Lazy:
    """Picks entries along an axis, by one or more grids of indices.

    A grid is a start, and the (count, step) of each nested loop. So (1, (2, 4), (2, 1))
    stands for the indices 1, 2, 5 and 6.
    """
    runs = []
    for start, *loops in grids:
        if math.prod(count for count, _ in loops) > values.shape[axis]:
            raise ValueError(f"the shape {values.shape} has too few entries.")
        steps = [np.arange(count) * step for count, step in loops]
        runs.append(np.ravel(functools.reduce(np.add.outer, steps, start)))
    indices = np.concatenate(runs)
    first, last = int(indices.min()), int(indices.max())
    if first < 0 or last >= values.shape[axis]:
        raise ValueError(f"the shape {values.shape} has too few entries.")
    span = values.cut(axis, first, last + 1)
    if (np.diff(indices) == 1).all():
        return span
    shape = with_size(values.shape, axis, len(indices))
    return Computed(
        shape, values.dtype, (span,), lambda part: part.take(indices - first, axis)
    )


def _sum(terms: list[Lazy], amount: float) -> Lazy:
    """The sum of the terms, plus a constant `amount`."""
    if len({term.shape for term in terms}) != 1:
        raise ValueError(f"{[term.shape for term in terms]} can't be added.")
    # A sum in 16 bits would round away what a wider target can hold.
    dtype = np.dtype(np.float64 if terms[0].dtype.itemsize > 4 else np.float32)

    def add(*arrays: Any) -> Any:
        return sum(array.astype(dtype) for array in arrays) + amount

    return Computed(terms[0].shape, dtype, tuple(terms), add, True)


# The methods that a formula may call. Each checks that its numbers fit the shape.
_METHODS: dict[str, Callable[..., Lazy]] = {
    "transpose": _transposed,
    "reshape": _reshaped,
    "squeeze": _squeezed,
    "flip": _flipped,
    "take": _taken,
}
