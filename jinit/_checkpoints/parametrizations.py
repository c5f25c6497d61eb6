"""Weights that PyTorch stores in pieces, folded into the tensor that its layer uses.

Pruning, weight norm and spectral norm replace a layer's `weight` by several tensors,
such as `weight_v` and `weight_g`. An 8-bit `weight` comes with scales. A *fold* is a
function that computes the weight from those pieces, or returns None if their shapes
don't fit. The pieces stay in the checkpoint too, for a model that stores the same ones.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jinit._checkpoints.lazy import Box, Computed, Lazy, Unreadable, everything, store
from jinit._core.geometry import Shape
from jinit._random.precision import kind_of, working_dtype

_USUAL_BLOCK = 128  # of the scales of 8-bit floats


class FoldedWeight(NamedTuple):
    """A weight as its layer uses it, and the names of the tensors that make it."""

    pieces: tuple[str, ...]
    values: Lazy
    in_transposed_conv: Lazy  # there, spectral norm counts another axis as the outputs


def _pruned(original: Lazy, mask: Lazy) -> Lazy | None:
    """`original * mask`."""
    if mask.shape != original.shape:
        return None

    def masked(values: Any, kept: Any) -> Any:
        return values * kept.astype(values.dtype)

    return Computed(original.shape, original.dtype, (original, mask), masked, True)


def _weight_normed(direction: Lazy, gain: Lazy) -> Lazy | None:
    """`gain * direction / norm(direction)`, over the gain's axes of size 1."""
    sizes = gain.shape or (1,) * direction.ndim
    if len(sizes) != direction.ndim:
        return None
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    if any(size not in (1, direction.shape[axis]) for axis, size in enumerate(sizes)):
        return None
    dtype = working_dtype(direction.dtype)

    def normed(values: Any, gains: Any) -> Any:
        values = values.astype(dtype)
        norms = (abs(values) ** 2).sum(axes, keepdims=True) ** 0.5
        return values * (gains.astype(dtype) / norms)

    return Computed(direction.shape, dtype, (direction, gain), normed)


def _spectral_normed(
    original: Lazy, left: Lazy, right: Lazy, is_transposed: bool = False
) -> Lazy | None:
    """`original / (left @ original @ right)`, as a layer in evaluation mode has it."""
    size = math.prod(original.shape)
    axes = []  # those that may be the rows of the matrix
    for axis, rows in enumerate(original.shape):
        if rows and (left.shape, right.shape) == ((rows,), (size // rows,)):
            axes.append(axis)
    if not axes:
        return None
    axis = 1 if is_transposed and 1 in axes else axes[0]
    dtype = working_dtype(original.dtype)

    def normed(*arrays: Any) -> Any:
        values, u, v = (array.astype(dtype) for array in arrays)
        order = (axis, *(other for other in range(values.ndim) if other != axis))
        matrix = values.transpose(order).reshape(len(u), len(v))
        return values / (u.conj() * (matrix * v).sum(1)).sum()

    return Computed(original.shape, dtype, (original, left, right), normed)


@dataclasses.dataclass(frozen=True, eq=False)
class _BlockScales(Lazy):
    """The scale of each entry of a weight, from one number for each block."""

    block: Shape

    def _spread(self, scales: Any, box: Box) -> Any:
        """The scale of each entry in the box."""
        if scales.dtype == np.uint8:  # bare exponents
            scales = 2.0 ** (scales.astype(self.dtype) - 127)
        for axis, (span, size) in enumerate(zip(box, self.block, strict=True)):
            scales = scales.take(np.arange(span.start, span.stop) // size, axis)
        return scales.astype(self.dtype)

    def fill(self, out: np.ndarray, box: Box) -> None:
        store(out, self._spread(self.inputs[0].read(), box))

    def in_jax(self) -> Any:
        return self._spread(self.inputs[0].in_jax(), everything(self.shape))


def _block_shape(shape: Shape, counts: Shape) -> Shape | None:
    """The shape of the blocks that divide `shape` into `counts`, or None if none do.

    Only a model's config states it. The last block may be cut short, so several sizes
    can give the same count. The usual size then comes first, next that of a square
    block, and last the one that divides evenly.
    """
    options = []
    for size, count in zip(shape, counts, strict=True):
        sizes = [size // count, *(2**power for power in range(size.bit_length() + 1))]
        options.append([n for n in sizes if n and math.ceil(size / n) == count])
    if not all(options):
        return None
    square = set(options[-1]).intersection(*options[-2:])
    block = []
    for sizes in options:
        ranks = [(size != _USUAL_BLOCK, size not in square) for size in sizes]
        block.append(sizes[ranks.index(min(ranks))])
    return tuple(block)


def _dequantized(weight: Lazy, scales: Lazy) -> Lazy | None:
    """An 8-bit float times the scale of its tensor, its row or its block."""
    is_eight_bit = kind_of(weight.dtype) == "f" and weight.dtype.itemsize == 1
    if not is_eight_bit or not 0 < weight.ndim >= scales.ndim or 0 in scales.shape:
        return None
    counts = (*scales.shape, *[1] * (weight.ndim - scales.ndim))
    block = _block_shape(weight.shape, counts)
    if block is None:
        return None
    dtype = np.dtype(np.float32)
    spread = _BlockScales(weight.shape, dtype, (scales.reshaped(counts),), block)

    def scaled(values: Any, factors: Any) -> Any:
        return values.astype(dtype) * factors

    return Computed(weight.shape, dtype, (weight, spread), scaled, True)


# Each fold, and how its pieces' names end. Pruning comes first: it may mask a piece.
_FOLDS: list[tuple[Callable[..., Lazy | None], tuple[str, ...]]] = [
    (_pruned, ("_orig", "_mask")),
    (_weight_normed, ("_v", "_g")),
    (_weight_normed, (".original1", ".original0")),
    (_spectral_normed, ("_orig", "_u", "_v")),
    (_spectral_normed, (".original", ".0._u", ".0._v")),
    (_dequantized, ("", "_scale_inv")),
    (_dequantized, ("", "_scale")),
]


def folded_weights(tensors: Mapping[str, Lazy]) -> dict[str, FoldedWeight]:
    """Each weight that these tensors hold in pieces, under its plain name."""
    known = {
        name: FoldedWeight((name,), tensor, tensor)
        for name, tensor in tensors.items()
        if not isinstance(tensor, Unreadable)
    }
    folded = {}
    for fold, endings in _FOLDS:
        for last_piece in [name for name in known if name.endswith(endings[-1])]:
            stem = last_piece.removesuffix(endings[-1])
            name = "".join(stem.rsplit("parametrizations.", 1))
            if any(stem + ending not in known for ending in endings):
                continue
            pieces = [known[stem + ending] for ending in endings]
            operands = [piece.values for piece in pieces]
            plain = transposed = fold(*operands)
            if fold is _spectral_normed:
                transposed = fold(*operands, is_transposed=True)
            # Only an 8-bit weight has the plain name itself.
            is_free = name not in known or fold is _dequantized
            if plain is not None and transposed is not None and is_free:
                names = sum((piece.pieces for piece in pieces), ())
                known[name] = folded[name] = FoldedWeight(names, plain, transposed)
    return folded
