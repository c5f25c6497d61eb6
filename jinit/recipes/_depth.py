"""Which layer of a deep model a parameter belongs to."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from jinit._layers.param import Param

_NUMBER = re.compile(r"\d+")


def _above_own_layer(part: Param) -> str:
    """The path without the layer's own name, whose number counts within a block."""
    return "/".join(part.path.split("/")[:-2])


def depth_finder(parts: Sequence[Param]) -> Callable[[Param], int]:
    """Finds each part's layer number, from 0, by comparing it with the others.

    It is the first number that differs among paths of the same form. Failing that it
    is the place in the stack, or else the path's first number.
    """
    seen: dict[str, list[list[str]]] = defaultdict(list)
    for block in {_above_own_layer(part) for part in parts}:
        seen[_NUMBER.sub("#", block)].append(_NUMBER.findall(block))
    varying = {
        form: next(
            (
                n
                for n, column in enumerate(zip(*rows, strict=True))
                if len(set(column)) > 1
            ),
            None,
        )
        for form, rows in seen.items()
    }
    # Stack axes beyond those that all parts have hold experts, not depth.
    depth_axes = min((len(part._stack) for part in parts), default=0)

    def depth(part: Param) -> int:
        block = _above_own_layer(part)
        numbers = _NUMBER.findall(block)
        place = varying[_NUMBER.sub("#", block)]
        if place is not None:
            return int(numbers[place])
        if part.index is not None and (depth_axes or not numbers):
            return part.index // math.prod(part._stack[depth_axes or 1 :])
        if numbers := numbers or _NUMBER.findall(part.path):
            return int(numbers[0])
        raise ValueError(
            "The path has no layer number, as in 'layers/3/...', and the leaf is no "
            "stack. For a scanned Linen model, pass layers=jinit.describe(model, x)."
        )

    return depth
