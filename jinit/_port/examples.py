"""The inputs on which both models are run: the user's, and a second set like them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jinit._port.comparing import rearrangements
from jinit._random.precision import kind_of


class Example(NamedTuple):
    """The same inputs, as each of the two models takes them."""

    ours: Sequence[Any]  # the arrays among the JAX model's inputs
    theirs: Sequence[Any]  # the PyTorch model's arguments, with NumPy's arrays


def _is_float(value: Any) -> bool:
    """Whether a value is an array of several floats."""
    return hasattr(value, "dtype") and kind_of(value.dtype) == "f" and value.size > 1


def starts_with_a_constant(example: Example) -> bool:
    """Whether the first input is like `jnp.ones`, which tells no features apart."""
    return any(_is_float(first) and not np.ptp(first) for first in example.ours[:1])


def varied(example: Example) -> Example | None:
    """The example with other floats. None if it has none that both sides share.

    Integers stay, as they may be lengths or positions, and so do masks of floats.
    """
    rng = np.random.default_rng(0)
    ours = list(example.ours)
    theirs, structure = jax.tree.flatten(list(example.theirs))
    unpaired = [number for number, value in enumerate(theirs) if _is_float(value)]
    has_changed = False
    for number, value in enumerate(ours):
        if not _is_float(value):
            continue
        old = np.asarray(value)
        may_be_mask = len(np.unique(old)) <= 2 or not np.isfinite(old).all()
        if may_be_mask and not (number == 0 and starts_with_a_constant(example)):
            continue
        new = _other_floats(old, rng)
        for place in unpaired:
            arranged = _arranged_alike(old, new, theirs[place])
            if arranged is not None:
                ours[number], theirs[place], has_changed = new, arranged, True
                unpaired.remove(place)
                break
        else:
            return None
    return Example(ours, jax.tree.unflatten(structure, theirs)) if has_changed else None


def _other_floats(old: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Values like these: positions trade places, and each feature keeps its range."""
    if not np.ptp(old):
        return np.asarray(rng.uniform(0, 1, old.shape), old.dtype)
    new = rng.permuted(old.reshape(-1, old.shape[-1]), axis=0).reshape(old.shape)
    if (old == np.round(old)).all():  # Whole numbers may be counts, and so stay whole.
        return new
    return (new * rng.uniform(0.7, 1, old.shape)).astype(old.dtype)


def magnified(example: Example, factor: int) -> Example:
    """The example with all its floats multiplied by a factor."""

    def scaled(value: Any) -> Any:
        return value * factor if _is_float(value) else value

    return Example(*jax.tree.map(scaled, (list(example.ours), list(example.theirs))))


def _arranged_alike(old: np.ndarray, new: np.ndarray, theirs: np.ndarray) -> Any:
    """`new`, rearranged as `theirs` is from `old`. None if it is no such thing."""
    if old.size != theirs.size:
        return None
    befores, afters = (
        rearrangements(old, theirs.shape),
        rearrangements(new, theirs.shape),
    )
    for before, after in zip(befores, afters, strict=True):
        if np.allclose(np.float64(before), theirs, rtol=1e-6, atol=0):
            return after
    return None
