"""Which layer of a deep model a parameter belongs to."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from jinit._params.param import Param

_NUMBERED = re.compile(r"(.*?)(\d*)")
_SET_APART = re.compile(r"(?:^|[/_.-])(\d+)/")
_WAY_OUT = "Put your own rule first, with jinit.per_param."


def _loop_numbers(parts: Sequence[Param], segment: int = 0) -> dict[str, int]:
    """For each path, the first number in which it differs from its namesakes."""
    namesakes: dict[str, dict[Param, str]] = defaultdict(dict)
    for part in parts:
        names = part.path.split("/")[:-1]
        # Inside a stack, the last number only tells one block's layers apart.
        if segment < len(names) - bool(part._stack):
            name, number = _NUMBERED.fullmatch(names[segment]).groups()  # type: ignore[union-attr]
            namesakes[name + "#" * bool(number)][part] = number
    found: dict[str, int] = {}
    for numbers in namesakes.values():
        if len(set(numbers.values())) == 1:
            found |= _loop_numbers(list(numbers), segment + 1)
        elif all(part._stack for part in numbers):
            raise ValueError(
                "These kernels are both numbered and stacked, and either could be the "
                f"depth. {_WAY_OUT}"
            )
        else:
            found |= {part.path: int(number) for part, number in numbers.items()}
    return found


def depth_finder(parts: Sequence[Param]) -> Callable[[Param], int]:
    """Finds each part's layer number, from 0: in its path, or else in its stack."""
    numbers = _loop_numbers(list({part.path: part for part in parts}.values()))
    ranks = [len(part._stack) for part in parts if part.path not in numbers]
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
            return part.index // math.prod(part._stack[min(ranks) :])
        if len(alone := set(_SET_APART.findall(part.path))) == 1:
            return int(alone.pop())
        raise ValueError(
            "The path has no clear layer number, as in 'layers/3/...', and the leaf is "
            f"no stack. For a scanned Linen model, pass layers=. Otherwise: {_WAY_OUT}"
        )

    return depth
