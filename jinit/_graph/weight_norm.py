"""Finding weight norm, in whichever order its factors are multiplied.

An array is followed for as long as it is a product of powers of parameters and of their
norms. It is weight norm where that product is `magnitude * kernel / norm(kernel)`.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jinit._core.geometry import Shape
from jinit._graph.layout import AxisMap, at_destinations, through
from jinit._graph.nodes import CONTRACTIONS, ENTRYWISE, REARRANGING, Node
from jinit._jax.primitives import compute


class WeightNorm(NamedTuple):
    """How a magnitude scales the leaf `kernel`, along with a fixed `factor`."""

    kernel: int
    axes: tuple[int | None, ...]  # for each of the magnitude's, the kernel's axis
    factor: float
    is_direct: bool  # False if it is a function of the leaf that scales the kernel


class _Factor(NamedTuple):
    """A power of a leaf, or of its norm."""

    leaf: int
    shape: Shape  # the leaf's
    layout: AxisMap
    power: float = 1.0
    spanned: Shape | None = None  # for the leaf's norm, the axes that it sums over
    is_direct: bool = True  # False for another function of the leaf, such as its exp

    def long_axes(self, dims: Sequence[int] | None = None) -> list[int]:
        """The leaf's axes longer than 1 that lie in these dimensions, or in any."""
        return [axis for axis in self.layout.axes(dims) if self.shape[axis] > 1]

    def stack_axes(self) -> list[int]:
        """The axes of a stack, from which one layer was taken."""
        present = self.layout.axes()
        axes = range(len(self.shape))
        return [axis for axis in axes if self.shape[axis] > 1 and axis not in present]


class _Monomial(NamedTuple):
    """A product of factors and a number."""

    factors: tuple[_Factor, ...]
    number: float = 1.0


def _multiplied(
    node: Node, powers: Mapping[int, float], known: Mapping[Node, _Monomial]
) -> _Monomial | None:
    """The product of some of a node's inputs, given as `{side: power}`."""
    merged: dict[object, _Factor] = {}
    number = 1.0
    for side, power in powers.items():
        operand = known.get(node.inputs[side])
        if operand is None:
            return None
        number *= float(np.float_power(abs(operand.number), power))
        for factor in operand.factors:
            layout = through(factor.layout, node, side)
            if layout is None:
                return None
            same = (factor.leaf, factor.spanned, factor.is_direct)
            total = factor.power * power + (merged[same].power if same in merged else 0)
            merged[same] = factor._replace(layout=layout, power=total)
    return _Monomial(tuple(merged.values()), number)


def _function_of(node: Node, known: Mapping[Node, _Monomial]) -> _Monomial | None:
    """An elementwise function as a power, up to an epsilon, or else as a new factor."""
    arrays = [operand for operand in node.inputs if operand.value is None]
    if not all(array in known for array in arrays):
        return None
    probe = np.array([1.0, 4.0, 16.0])
    operands = [
        probe if operand.value is None else operand.value for operand in node.inputs
    ]
    at_1, at_4, at_16 = compute(node.op, operands).tolist()
    if len(arrays) == 1 and at_1 > 0 and at_4 > 0:
        power = round(math.log2(at_4 / at_1)) / 2 if at_4 < math.inf else 0
        if power and math.isclose(at_16, at_1 * 16**power, rel_tol=2e-3):
            result = _multiplied(node, {node.inputs.index(arrays[0]): power}, known)
            scale = at_1 if node.kind == "linear" and not node.op.shift else 1.0
            return result._replace(number=result.number * scale) if result else None
    factors = sum((known[array].factors for array in arrays), ())
    is_of_one = all(
        factor.leaf == factors[0].leaf and factor.spanned is None for factor in factors
    )
    if node.is_data or not is_of_one:
        return None
    return _Monomial((factors[0]._replace(power=1.0, is_direct=False),))


def _monomial(node: Node, known: Mapping[Node, _Monomial]) -> _Monomial | None:
    """What `node` is a product of, if one of its inputs is `known`."""
    if node.kind in REARRANGING:
        return _multiplied(node, {0: 1}, known)
    if node.kind == "product":
        product = _multiplied(node, dict(enumerate(node.op.coefficients)), known)
        return product or _function_of(node, known)
    if node.kind in ENTRYWISE:
        return _function_of(node, known)
    if node.kind in CONTRACTIONS:
        # What the data was multiplied with belongs to an earlier layer.
        sides = [side for side in (0, 1) if not node.inputs[side].is_data]
        return _multiplied(node, {sides[0]: 1}, known) if len(sides) == 1 else None
    if node.kind != "sum" or node.is_data or not node.op.consumed:
        return None
    # A sum of squares is the square of a norm.
    (squares, *others), number = known[node.inputs[0]]
    if others or squares.power != 2 or squares.spanned is not None:
        return None
    spanned = squares.layout.axes(node.op.consumed[0])
    layout = at_destinations(squares.layout, node, 0)
    return _Monomial((squares._replace(layout=layout, spanned=spanned),), number)


def _paired(magnitude: _Factor, kernel: _Factor, spanned: Shape) -> list[int | None]:
    """For each axis of the magnitude, the kernel's axis that it runs along."""
    taken = [axis for axis in kernel.stack_axes() if axis not in spanned]
    pairs = dict(zip(magnitude.stack_axes(), taken, strict=False))
    for dim in range(len(kernel.layout.dims)):
        axes = magnitude.long_axes([dim]), kernel.long_axes([dim])
        pairs.update(zip(*axes, strict=False))
    return [pairs.get(axis) for axis in range(len(magnitude.shape))]


def _as_weight_norm(product: _Monomial) -> tuple[int, WeightNorm] | None:
    """The magnitude's leaf and the weight norm, if that is what a product is."""
    norms = [
        factor
        for factor in product.factors
        if factor.spanned is not None and factor.power == -1
    ]
    plain = {
        factor.leaf: factor
        for factor in product.factors
        if factor.spanned is None and factor.power == 1
    }
    if len(norms) != 1 or len(plain) != 2 or norms[0].leaf not in plain:
        return None
    kernel, spanned = plain.pop(norms[0].leaf), norms[0].spanned or ()
    (magnitude,) = plain.values()
    axes = _paired(magnitude, kernel, spanned)
    # It must have one entry for each norm: a temperature that they share is none.
    spared = {axis for axis, size in enumerate(kernel.shape) if size > 1} - {*spanned}
    sizes = tuple(1 if axis is None else kernel.shape[axis] for axis in axes)
    fits = sizes == magnitude.shape and spared == {*axes} - {None}
    if not (fits and kernel.is_direct and norms[0].is_direct):
        return None
    norm = WeightNorm(kernel.leaf, tuple(axes), product.number, magnitude.is_direct)
    return magnitude.leaf, norm


def find_weight_norms(nodes: Sequence[Node]) -> dict[int, WeightNorm]:
    """The weight norms, by the leaves that are their magnitudes."""
    known: dict[Node, _Monomial] = {}
    weight_norms: dict[int, WeightNorm] = {}
    if not any(node.kind == "sum" and node.is_weight for node in nodes):
        return weight_norms
    for node in nodes:
        product = None
        if node.kind == "parameter":
            whole = _Factor(node.argument, node.shape, AxisMap.whole(node.shape))
            product = _Monomial((whole,))
        elif any(operand in known for operand in node.inputs):
            product = _monomial(node, known)
        if product is None or len(product.factors) > 3:
            continue
        match = _as_weight_norm(product)
        if match is None:
            known[node] = product
        else:
            weight_norms.setdefault(*match)
    return weight_norms
