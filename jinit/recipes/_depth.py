"""Which layer of a deep model a parameter belongs to."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from jinit._params.param import Param, context_of
from jinit._rules.actions import ModelView
from jinit.recipes._recipe import RESIDUAL_KERNELS

_NUMBERED = re.compile(r"(.*?)(\d*)")
_SET_APART = re.compile(r"(?:^|[/_.-])(\d+)/")
_WAY_OUT = "Put your own rule first, with jinit.per_param."


def branch_count(scope: ModelView) -> int:
    """How many branches write to the stream. A shared one counts each time it runs."""
    turns = {}
    for part in filter(RESIDUAL_KERNELS, scope.parts):
        if part.depth is not None and (site := context_of(part)):
            turns[part.depth] = site.turns
    return sum(turns.values())


def layer_of_branch(part: Param) -> int:
    if part.depth is None:
        raise ValueError(f"This kernel is in no residual branch. {_WAY_OUT}")
    return part.depth // 2


def _loop_numbers(parts: Sequence[Param], segment: int = 0) -> dict[str, int]:
    """For each path, the first number in which it differs from its namesakes."""
    namesakes: dict[str, dict[Param, str]] = defaultdict(dict)
    for part in parts:
        names = part.path.split("/")[:-1]
        # Inside a stack, the last number only tells one block's layers apart.
        if segment < len(names) - (part.index is not None):
            name, number = _NUMBERED.fullmatch(names[segment]).groups()  # type: ignore[union-attr]
            namesakes[name + "#" * bool(number)][part] = number
    found: dict[str, int] = {}
    for numbers in namesakes.values():
        if len(set(numbers.values())) == 1:
            found |= _loop_numbers(list(numbers), segment + 1)
        elif all(part.index is not None for part in numbers):
            raise ValueError(
                "These kernels are both numbered and stacked, and either could be the "
                f"depth. {_WAY_OUT}"
            )
        else:
            found |= {part.path: int(number) for part, number in numbers.items()}
    return found


def stack_of(part: Param, leaf: Param) -> list[int]:
    """The axes of `leaf` along which layers like `part` are stacked."""
    count = len(leaf.shape) - len(part.shape)
    for axes in itertools.combinations(leaf.batch_axis, count):
        own = [axis for axis in range(len(leaf.shape)) if axis not in axes]
        if all(leaf.shape[own[axis]] == part.shape[axis] for axis in part.batch_axis):
            return list(axes)
    raise AssertionError(f"{part} is no part of {leaf}")


def depth_finder(scope: ModelView) -> Callable[[Param], int]:
    """Finds each part's layer number in its path or its stack, or else as it runs."""
    if any(part.depth is None for part in scope.matched):
        return _written_numbers(scope)
    try:
        written = _written_numbers(scope)
        for part in scope.matched:
            written(part)
    except ValueError:
        return layer_of_branch
    return written


def _written_numbers(scope: ModelView) -> Callable[[Param], int]:
    parts = {part.path: part for part in scope.matched}
    numbers = _loop_numbers(list(parts.values()))
    stacks = {
        path: [scope.leaves[path].shape[a] for a in stack_of(part, scope.leaves[path])]
        for path, part in parts.items()
    }
    ranks = [len(sizes) for path, sizes in stacks.items() if path not in numbers]
    if any(ranks) and (numbers or not all(ranks)):
        raise ValueError(
            "Some of these kernels are stacked and some are not, so the order of "
            f"their layers is unknown. {_WAY_OUT}"
        )

    def depth(part: Param) -> int:
        if part.path in numbers:
            return numbers[part.path]
        if part.index is not None:
            # Stack axes beyond those that all kernels have hold experts, not depth.
            return part.index // math.prod(stacks[part.path][min(ranks) :])
        if len(alone := set(_SET_APART.findall(part.path))) == 1:
            return int(alone.pop())
        raise ValueError(
            "The path has no clear layer number, as in 'layers/3/...', and the leaf is "
            f"no stack. For a scanned Linen model, pass layers=. Otherwise: {_WAY_OUT}"
        )

    return depth
