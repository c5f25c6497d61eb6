"""One weight under several names: a tie of ours, or a table that a file holds twice.

The values must be equal. A tree's are compared at once, and a file's as they are read.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.converting import MisfitError
from jinit._checkpoints.lazy import Lazy, checked
from jinit._checkpoints.names import segments_of
from jinit._jax.tracers import is_traced


def _is_twin(first: Any, twin: Any, *others: Any) -> bool:
    """Whether `twin` equals `first`, or one of the `others`."""
    return any(np.array_equal(twin, array) for array in (first, *others))


def _compared(
    source: Checkpoint, values: Lazy, others: Sequence[Lazy], complaint: str
) -> Lazy | None:
    """`values`, checked by `_is_twin(values, *others)`.

    For a file, reading the result raises `complaint` if the check fails. A tree is
    checked at once, and gives None if it fails. Traced arrays always pass.
    """
    if not source.is_tree:
        return checked(values, others, _is_twin, complaint)
    arrays = [tensor.in_jax() for tensor in (values, *others)]
    is_twin = is_traced(*arrays) or arrays[0] is arrays[1] or _is_twin(*arrays)
    return values if is_twin else None


def agreeing(
    source: Checkpoint, values: Lazy, twins: Sequence[Lazy], paths: Sequence[str]
) -> Lazy:
    """A tied leaf's `values`, checked to equal the `twins` for its other paths."""
    complaint = "tied here, but different in the source. Name all but one in ignore="
    for twin in twins:
        if twin.shape != values.shape:
            raise MisfitError(complaint)
        agreed = _compared(source, values, [twin], f"{' = '.join(paths)}: {complaint}.")
        if agreed is None:
            raise MisfitError(complaint)
        values = agreed
    return values


def with_copies_checked(
    source: Checkpoint,
    tensors: Mapping[str, Lazy],
    tables: Collection[str],
    unused: Collection[str],
) -> tuple[dict[str, Lazy], set[str]]:
    """Finds the unused tensors that repeat a used table, as a tied head's does.

    Args:
        source: The source.
        tensors: Its tensors as they are copied, with their scales folded in.
        tables: The names of the embedding tables that are used.
        unused: The names of the tensors that nothing uses.

    Returns:
        `tensors`, in which a file's tables are compared with their copies as they are
        read. And the names of the copies.
    """
    stored, alike = source.tensors, defaultdict(list)
    for name in sorted(stored.keys() & tables):
        alike[stored[name].shape, stored[name].dtype].append(name)
    checked_tensors, copies = dict(tensors), set()
    for name in sorted(unused):
        table_names = alike.get((stored[name].shape, stored[name].dtype))
        is_in_block = any(segment.isdecimal() for segment in segments_of(name)[1:])
        if not table_names or is_in_block:
            continue
        first, *later = table_names
        complaint = (
            f"Nothing uses {name}. It has the shape of {first}, but other values or "
            "another scale, so it is no copy of a tied weight. Give the model a "
            "parameter for it, or name it in ignore=."
        )
        others = [tensors[other] for other in (name, *later)]
        table = _compared(source, checked_tensors[first], others, complaint)
        if table is not None:
            checked_tensors[first] = table
            copies.add(name)
    return checked_tensors, copies
