"""muP's factors in the forward pass, as far as the two models tell them."""

import dataclasses
import math
from collections import Counter
from collections.abc import Iterable, Mapping

from jinit._core.geometry import Shape
from jinit._params.param import Param, context_of, parts, spec_of, stack_axes_of
from jinit.recipes._mup_base import Growth, Pairing, family_of, is_read
from jinit.recipes._recipe import KERNELS

_DESCRIBE_BOTH = (
    "Pass inputs for both models: base=jinit.describe(narrow, x) and "
    "layers=jinit.describe(wide, x)."
)


@dataclasses.dataclass(frozen=True, repr=False)
class Unknown:
    """Stands for a factor that can't be told, which is an error only if it is used."""

    reason: str

    def __repr__(self) -> str:
        return "unknown"


def _query(leaf: Param) -> Param | None:
    kernels = (part for part in parts(leaf) if part.role == "kernel")
    return next((part for part in kernels if part.projection == "query"), None)


def _head_size(leaf: Param | None) -> int | None:
    query = leaf and _query(leaf)
    site = query and context_of(query)
    return site.head_size if site else None


def _head_sizes(
    growth: Growth, narrow: int | None, wide: int | None
) -> tuple[int, int] | None:
    """Completes what the computations tell, if the kernel's shape allows."""
    if narrow and wide:
        return narrow, wide
    if (known := narrow or wide) and growth.outputs == 1:
        return known, known
    axes = growth.param.out_axis or ()
    if len(axes) < 2:  # more heads and larger ones look alike
        return None
    sizes = growth.narrow[axes[-1]], growth.wide[axes[-1]]
    return sizes if narrow in (None, sizes[0]) and wide in (None, sizes[1]) else None


def attention_factor(
    pairing: Pairing, base: Mapping[str, Param], growths: Mapping[str, Growth]
) -> float | Unknown | None:
    """√d₀/d. `base` is empty unless the base was described."""
    unknown = Unknown(f"Only the computation tells the head sizes. {_DESCRIBE_BOTH}")
    factors: dict[float, str] = {}
    for path, growth in growths.items():
        if _query(growth.param):
            narrow = _head_size(base.get(pairing.partners[path]))
            sizes = _head_sizes(growth, narrow, _head_size(pairing.leaves[path]))
            if sizes is None:
                return unknown
            factors[sizes[0] ** 0.5 / sizes[1]] = path
    if len(factors) > 1:
        listed = ", ".join(f"{f:.3g} at {path!r}" for f, path in factors.items())
        return Unknown(
            f"The attention layers need different factors: {listed}. Give each √d₀/d, "
            "for its head size d and the base's d₀."
        )
    if factors:
        return next(iter(factors))
    return None if is_read(pairing.leaves) or is_read(base) else unknown


def _depths(leaves: Iterable[Param]) -> set[int]:
    contexts = (site for leaf in leaves for site in spec_of(leaf).contexts)
    return {site.depth for site in contexts if site.depth is not None}


def _layer_counts(
    shapes: Mapping[str, Shape], read: Mapping[str, Param]
) -> Counter[str]:
    """How many layers each family has, if its stacks lie as they do in `read`."""
    namesakes = {family_of(path): leaf for path, leaf in read.items()}
    counts: Counter[str] = Counter()
    for path, shape in shapes.items():
        if like := read.get(path) or namesakes.get(family_of(path)):
            stack = stack_axes_of(like)
            if len(shape) < len(like.shape):
                stack = ()
            elif len(shape) > len(like.shape):
                stack = tuple(range(len(shape) - len(like.shape)))
            counts[family_of(path)] += math.prod(shape[axis] for axis in stack)
    return counts


def _deepening(read: Mapping[str, Param], other: Mapping[str, Shape]) -> set[float]:
    """How many times as often `other` has each kind of kernel that is in a branch."""
    kernels = {path: leaf for path, leaf in read.items() if KERNELS(leaf)}
    inside = {path: leaf.shape for path, leaf in kernels.items() if _depths([leaf])}
    ours = _layer_counts({path: leaf.shape for path, leaf in read.items()}, read)
    theirs = _layer_counts(other, read)
    return {
        (count + theirs[name] - ours[name]) / count
        for name, count in _layer_counts(inside, read).items()
    }


def branch_factor(pairing: Pairing, base: Mapping[str, Param]) -> float | Unknown:
    """1/n. With one computation, the other model's branches are counted by its kernels,
    provided that all kinds of them have multiplied alike."""
    leaves = pairing.leaves
    shapes = {path: leaf.shape for path, leaf in leaves.items()}
    factors = set()
    if is_read(leaves) and is_read(base):
        narrow, wide = len(_depths(base.values())), len(_depths(leaves.values()))
        return narrow / wide if narrow and wide else 1.0
    if is_read(leaves):
        factors = _deepening(leaves, pairing.base) or {1.0}
    elif is_read(base):
        factors = {1 / n if n else 0 for n in _deepening(base, shapes)} or {1.0}
    elif _layer_counts(shapes, leaves) == _layer_counts(pairing.base, leaves):
        factors = {1.0}
    if len(factors) == 1 and min(factors) > 0:
        return factors.pop()
    return Unknown(f"Only the computation tells the branches. {_DESCRIBE_BOTH}")
