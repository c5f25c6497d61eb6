"""Finding weight norm, in whichever order its factors are multiplied.

An array is followed for as long as it is a product of powers of parameters and of their
norms. It is weight norm where that product is `magnitude * kernel / norm(kernel)`.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jinit._core.geometry import Shape
from jinit._graph.elementwise import FUNCTIONS
from jinit._graph.layout import Layout, Run, through
from jinit._graph.nodes import REARRANGING, Node

_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "abs": 1.0, "real": 1.0}
_LARGEST_EPSILON = 1e-3


@dataclasses.dataclass(frozen=True)
class _Factor:
    leaf: int
    shape: Shape  # the leaf's
    layout: Layout
    power: float = 1.0
    spanned: Shape | None = None  # for the leaf's norm, the axes that it sums over
    is_direct: bool = True  # False for another function of the leaf, such as its exp

    @property
    def absent(self) -> list[int]:
        """The axes of a stack, from which one layer was taken."""
        present = self.layout.axes()
        return [a for a, size in enumerate(self.shape) if size > 1 and a not in present]


class _Product(NamedTuple):
    factors: tuple[_Factor, ...] = ()
    number: float = 1.0

    def to_the(self, power: float) -> "_Product":
        factors = (dataclasses.replace(f, power=f.power * power) for f in self.factors)
        return _Product(tuple(factors), abs(self.number) ** power)


class WeightNorm(NamedTuple):
    kernel: int
    axes: tuple[int | None, ...]  # for each of the magnitude's, the kernel's axis
    factor: float
    is_direct: bool  # False if it is a function of the leaf that scales the kernel


def _convolved(layout: Layout, node: Node) -> Layout:
    numbers = node.params["dimension_numbers"]
    dims = [(Run(size),) for size in node.shape]
    outputs = layout.dims[numbers.rhs_spec[0]]
    return layout.placed(
        outputs if n == numbers.out_spec[1] else d for n, d in enumerate(dims)
    )


def _moved(product: _Product, node: Node, side: int) -> _Product | None:
    factors = []
    for factor in product.factors:
        if node.op == "conv_general_dilated":
            layout: Layout | None = _convolved(factor.layout, node)
        else:
            layout = through(factor.layout, node, side)
        if layout is None:
            return None
        factors.append(dataclasses.replace(factor, layout=layout))
    return _Product(tuple(factors), product.number)


def _multiplied(products: Iterable[_Product]) -> _Product:
    merged: dict[object, _Factor] = {}
    number = 1.0
    for product in products:
        number *= product.number
        for factor in product.factors:
            same = (factor.leaf, factor.spanned, factor.is_direct)
            power = factor.power + (merged[same].power if same in merged else 0)
            merged[same] = dataclasses.replace(factor, power=power)
    return _Product(tuple(merged.values()), number)


def _summed(product: _Product, node: Node) -> _Product | None:
    factor, *others = product.factors
    if node.is_data or others or factor.power != 2 or factor.spanned is not None:
        return None
    dims = node.params["axes"]
    rest = (dim for n, dim in enumerate(factor.layout.dims) if n not in dims)
    norm = dataclasses.replace(
        factor, layout=factor.layout.placed(rest), spanned=factor.layout.axes(dims)
    )
    return _Product((norm,), product.number)


def _exponent(node: Node) -> float | None:
    if node.op == "integer_pow":
        return float(node.params["y"])
    return node.inputs[1].value if node.op == "pow" else _POWERS.get(node.op)


def _product(node: Node, products: Mapping[Node, _Product]) -> _Product | None:
    known = {n: products[x] for n, x in enumerate(node.inputs) if x in products}
    numbers = [each.value for each in node.inputs if each.value is not None]
    if node.op == "reduce_sum":
        return _summed(known[0], node)
    if node.op in ("dot_general", "conv_general_dilated"):
        # What the data was multiplied with belongs to an earlier layer.
        sides = [n for n in known if not node.inputs[n].is_data]
        is_layer = len(sides) == 1 and (sides[0] or node.op == "dot_general")
        return _moved(known[sides[0]], node, sides[0]) if is_layer else None
    if node.op in ("mul", "div"):
        operands = []
        for side, each in enumerate(node.inputs):
            own = _moved(known[side], node, side) if side in known else None
            if own is None and not (each.value and each.value > 0):
                return None
            own = own or _Product((), each.value)
            operands.append(own.to_the(-1) if side and node.op == "div" else own)
        return _multiplied(operands)
    side, product = next(iter(known.items()))
    if (power := _exponent(node)) is not None:
        return product.to_the(power)
    is_small = bool(numbers) and abs(numbers[0]) <= _LARGEST_EPSILON
    if node.op in REARRANGING or (node.op in ("add", "max") and is_small):
        return _moved(product, node, side)
    return None


def _function_of_one(node: Node, products: Mapping[Node, _Product]) -> _Product | None:
    """An elementwise function of a single leaf, as a factor of its own."""
    operands = [each for each in node.inputs if each.value is None]
    if node.op not in FUNCTIONS or not all(each in products for each in operands):
        return None
    factors = [factor for each in operands for factor in products[each].factors]
    is_one = all(f.leaf == factors[0].leaf and f.spanned is None for f in factors)
    if node.is_data or not is_one:
        return None
    return _Product((dataclasses.replace(factors[0], power=1.0, is_direct=False),))


def _paired(magnitude: _Factor, kernel: _Factor, spanned: Shape) -> list[int | None]:
    """For each axis of the magnitude, the kernel's axis that it runs along."""
    taken = [axis for axis in kernel.absent if axis not in spanned]
    pairs = dict(zip(magnitude.absent, taken, strict=False))
    for dim in range(len(kernel.layout.dims)):
        own = [a for a in magnitude.layout.axes([dim]) if magnitude.shape[a] > 1]
        theirs = [a for a in kernel.layout.axes([dim]) if kernel.shape[a] > 1]
        pairs.update(zip(own, theirs, strict=False))
    return [pairs.get(axis) for axis in range(len(magnitude.shape))]


def _as_weight_norm(product: _Product) -> tuple[int, WeightNorm] | None:
    norms = [f for f in product.factors if f.spanned is not None and f.power == -1]
    plain = {f.leaf: f for f in product.factors if f.spanned is None and f.power == 1}
    if len(norms) != 1 or len(plain) != 2 or norms[0].leaf not in plain:
        return None
    kernel, spanned = plain.pop(norms[0].leaf), norms[0].spanned or ()
    if not (kernel.is_direct and norms[0].is_direct):
        return None
    (magnitude,) = plain.values()
    axes = _paired(magnitude, kernel, spanned)
    # It must have one entry for each norm: a temperature that they share is none.
    spared = {a for a, size in enumerate(kernel.shape) if size > 1} - {*spanned}
    sizes = tuple(1 if axis is None else kernel.shape[axis] for axis in axes)
    if sizes != magnitude.shape or spared != {*axes} - {None}:
        return None
    norm = WeightNorm(kernel.leaf, tuple(axes), product.number, magnitude.is_direct)
    return magnitude.leaf, norm


def find_weight_norms(nodes: Sequence[Node]) -> dict[int, WeightNorm]:
    """By the leaves that are their magnitudes."""
    products: dict[Node, _Product] = {}
    found: dict[int, WeightNorm] = {}
    for node in nodes:
        product = None
        if node.op == "parameter":
            whole = Layout.whole(node.shape)
            product = _Product((_Factor(node.params["argument"], node.shape, whole),))
        elif any(each in products for each in node.inputs):
            product = _product(node, products) or _function_of_one(node, products)
        if product is None or len(product.factors) > 3:
            continue
        if match := _as_weight_norm(product):
            found.setdefault(*match)
        else:
            products[node] = product
    return found
