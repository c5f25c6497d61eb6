"""Samples of a part's weights and of its planned draw, small enough to plot."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jinit._checkpoints.copying import contains_copy
from jinit._core.distributions import Constant
from jinit._core.draws import Draw, Slot, sample
from jinit._core.geometry import Shape, with_size
from jinit._jax.tracers import is_traced
from jinit._params.param import Param, layer_index, spec_of
from jinit._params.spec import positions
from jinit._random.precision import DType
from jinit._rules.actions import ResolvedScheme
from jinit._rules.planned import PlannedPart, draw_of
from jinit._schemes.combinators import Blocks, Rows, Scaled

SAMPLE_SIZE = 2**15
_LARGEST_DRAW = 2**20  # in entries, for a draw that can only be made whole
_LONG_SIDE, _SHORT_SIDE = 2**14, 2**9  # the largest matrix whose spectrum is computed


def _widened(values: Any) -> np.ndarray:
    """The values as float64 or complex128, which NumPy can compute with."""
    wide_dtype = complex if np.iscomplexobj(values) else float
    return np.asarray(values, wide_dtype)


def some_entries(array: np.ndarray, count: int = SAMPLE_SIZE) -> np.ndarray:
    """A vector of all entries, or of `count` random ones if there are more."""
    if array.size <= count:
        return _widened(array).ravel()
    places = np.random.default_rng(0).integers(array.size, size=count)
    return _widened(array[np.unravel_index(places, array.shape)])


def weights_of(part: Param, leaf: np.ndarray) -> np.ndarray:
    """The entries of `leaf` that belong to this part, in the part's shape."""
    return np.asarray(leaf[layer_index(part)][positions(spec_of(part))])


def as_matrix(part: Param, weights: np.ndarray) -> np.ndarray | None:
    """A kernel or table as (inputs, outputs). None if it is neither.

    A convolution's window counts as inputs. Of several experts it is the first.
    """
    weight = spec_of(part).weight
    if not weight.has_axes or len(weight.flax_order) != weights.ndim:
        is_plain_matrix = weights.ndim == 2 and weight.kernel is None
        return weights if is_plain_matrix else None
    first_expert = (0,) * len(weight.batch_axes)
    kernel: np.ndarray = weights.transpose(weight.flax_order)[first_expert]
    return kernel.reshape(-1, weight.size_of(weight.out_axes))


def corner_of(matrix: np.ndarray) -> np.ndarray:
    """The matrix, or a corner of a large one.

    The long side is cut last, so a corner of an orthogonal matrix is orthogonal too.
    """
    if matrix.shape[0] >= matrix.shape[1]:
        return _widened(matrix[:_LONG_SIDE, :_SHORT_SIDE])
    return _widened(matrix[:_SHORT_SIDE, :_LONG_SIDE])


def singular_values(matrix: np.ndarray) -> np.ndarray:
    """From the largest down. The Gram matrix gives them far sooner than an SVD."""
    if matrix.shape[0] < matrix.shape[1]:
        matrix = matrix.T
    squares = np.linalg.eigvalsh(matrix.conj().T @ matrix)[::-1]
    return np.sqrt(squares.clip(min=0))


def _sample_whole(draw: Draw, shape: Shape, dtype: DType) -> np.ndarray:
    """One array from the draw, under a fixed key."""
    key = jax.random.key(0)
    try:
        return np.asarray(ResolvedScheme(draw, "the plan's draw")(key, shape, dtype))
    except jax.errors.JAXTypeError:  # an initializer that needs a real key
        return np.asarray(sample(draw, key, Slot(shape, dtype)))


def _sample_draw(draw: Draw, shape: Shape, dtype: DType) -> np.ndarray | None:
    """Entries that are distributed as the draw's. None if that would cost too much."""
    if isinstance(draw, Constant):
        return some_entries(np.asarray(draw.value).astype(dtype))
    if draw.is_shapeless and not any(map(np.ndim, jax.tree.leaves(draw))):
        return some_entries(_sample_whole(draw, (SAMPLE_SIZE,), dtype))
    if math.prod(shape) <= _LARGEST_DRAW:
        return some_entries(_sample_whole(draw, shape, dtype))
    if isinstance(draw, Scaled):
        inner = _sample_draw(draw.inner, shape, dtype)
        return None if inner is None else inner * draw.factor
    if isinstance(draw, Rows) and len(draw.rows) < draw.length / 1000:
        return _sample_draw(draw.base, shape, dtype)  # so few rows would not show
    if isinstance(draw, Blocks):
        return _sample_blocks(draw, shape, dtype)
    return None


def _sample_blocks(draw: Blocks, shape: Shape, dtype: DType) -> np.ndarray | None:
    """Entries from each block, in proportion to its size."""
    samples = []
    for block, size in zip(draw.blocks, draw.sizes, strict=True):
        entries = _sample_draw(block, with_size(shape, draw.axis, size), dtype)
        if entries is None:
            return None
        samples.append(np.resize(entries, SAMPLE_SIZE * size // sum(draw.sizes)))
    return np.concatenate(samples)


def has_distribution(part: PlannedPart) -> bool:
    """Whether the plan alone says how the part's new values are distributed."""
    draw = draw_of(part)
    if draw.traits.reads_old or contains_copy(draw):
        return False
    follows_kernel = isinstance(part.action, ResolvedScheme)
    return not follows_kernel and not is_traced(*jax.tree.leaves(draw))


def pooled(entries_by_part: Sequence[np.ndarray]) -> np.ndarray:
    """One vector, in which each part has the same share."""
    longest = max(map(len, entries_by_part))
    return np.concatenate([np.resize(entries, longest) for entries in entries_by_part])


def planned_entries(parts: Sequence[PlannedPart]) -> np.ndarray | None:
    """A sample from these parts' draws. None if one would need a very large array."""
    entries_by_part = []
    for part in parts:
        entries = _sample_draw(draw_of(part), part.param.shape, part.param.dtype)
        if entries is None:
            return None
        entries_by_part.append(entries)
    return pooled(entries_by_part)
