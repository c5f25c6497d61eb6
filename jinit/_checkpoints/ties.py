"""One weight under several names: a tie of ours, or a table that a file holds twice.

The values must be equal. A tree's are compared at once, and a file's as they are read.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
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


def _is_twin_now(*tensors: Lazy) -> bool:
    """As `_is_twin`, for tensors in memory. Traced ones can't be told apart."""
    arrays = [tensor.in_jax() for tensor in tensors]
    return is_traced(*arrays) or arrays[0] is arrays[1] or _is_twin(*arrays)


def agreeing(
    source: Checkpoint, values: Lazy, twins: Sequence[Lazy], paths: Sequence[str]
) -> Lazy:
    """The values for a tie, for whose other paths the source has `twins`."""
    complaint = "tied here, but different in the source. Name all but one in ignore="
    for twin in twins:
        if twin.shape != values.shape:
            raise MisfitError(complaint)
        if not source.is_tree:
            message = f"{' = '.join(paths)}: {complaint}."
            values = checked(values, [twin], _is_twin, message)
        elif not _is_twin_now(values, twin):
            raise MisfitError(complaint)
    return values


def with_copies_checked(
    source: Checkpoint, tables: Collection[str], unused: Collection[str]
) -> tuple[dict[str, Lazy], set[str]]:
    """Finds the unused tensors that repeat a used table, as a tied head's does.

    Returns:
        The tables that must be compared with such a copy as they are read, and the
        names of the copies.
    """
    alike = defaultdict(list)
    for name in sorted(set(tables) & source.tensors.keys()):
        alike[source.tensors[name].shape, source.tensors[name].dtype].append(name)
    checked_tables: dict[str, Lazy] = {}
    copies = set()
    for name in sorted(unused):
        copy = source.tensors[name]
        table_names = alike.get((copy.shape, copy.dtype))
        is_in_block = any(segment.isdecimal() for segment in segments_of(name)[1:])
        if not table_names or is_in_block:
            continue
        table, *others = (source.tensors[table_name] for table_name in table_names)
        if source.is_tree:
            if _is_twin_now(table, copy, *others):
                copies.add(name)
            continue
        complaint = (
            f"Nothing uses {name}. It has the shape of {table_names[0]}, but other "
            "values, so it is no copy of a tied weight. Give the model a parameter "
            "for it, or name it in ignore=."
        )
        table = checked_tables.get(table_names[0], table)
        table = checked(table, [copy, *others], _is_twin, complaint)
        checked_tables[table_names[0]] = table
        copies.add(name)
    return checked_tables, copies
