"""The maximal-update parametrization for Adam (Yang et al., 2022)."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from jinit._core.errors import in_context, is_integer
from jinit._core.geometry import Shape
from jinit._core.scheme import Scheme
from jinit._model.reading import parameter_shapes, read_params
from jinit._model.tree import Tree
from jinit._params.param import Param, parts
from jinit._rules.actions import PerParam, Scope
from jinit._rules.selectors import SelectorLike, as_selector
from jinit._schemes.basic import normal
from jinit.recipes._recipe import (
    DEFAULTS,
    EMBEDDINGS,
    KERNELS,
    WEIGHTS,
    Pairs,
    chosen,
    fans_of,
    recipe,
)


def base_shapes(base: Any) -> dict[str, Shape]:
    """Paths and shapes from a model, its tree, `describe`'s result, or such a dict."""
    if isinstance(base, Mapping) and base:
        shapes = {
            path: each.shape if isinstance(each, Param) else each
            for path, each in base.items()
        }
        if all(
            isinstance(s, list | tuple) and all(map(is_integer, s))
            for s in shapes.values()
        ):
            return {str(path): tuple(shape) for path, shape in shapes.items()}
    if found := parameter_shapes(Tree(base)):
        return found
    raise TypeError(
        f"base, a {type(base).__name__}, holds no parameters. Pass the narrow model's "
        "variables, the model itself if it holds them, or jinit.describe(model, x)."
    )


@dataclasses.dataclass(frozen=True)
class _Base:
    shapes: Mapping[str, Shape]

    def __hash__(self) -> int:
        return len(self.shapes)

    def widening(self, part: Param, leaf: Param) -> float:
        """m: how many times more inputs this weight has than in the base model."""
        fans_of(part)
        base = self.shapes.get(part.path)
        if base is None or len(base) != len(leaf.shape):
            found = (
                "has no such parameter" if base is None else f"has shape {base} there"
            )
            raise ValueError(
                f"The base model {found}. It must be the same model, only narrower."
            )
        narrow, wide = _inputs(leaf, base), _inputs(part, part.shape)
        if wide != _inputs(leaf, leaf.shape):
            # This LSTM holds the rows for its input and its state in one matrix.
            hidden = base[-1] // 4
            narrow = hidden if part.role == "recurrent_kernel" else narrow - hidden
        return wide / narrow


def _inputs(param: Param, shape: Shape) -> int:
    axes = param.out_axis if param.role == "embedding" else param.in_axis
    return math.prod(shape[axis] for axis in axes or ())


def whole_leaves(scope: Scope) -> Mapping[str, Param]:
    return scope.leaves


def _lecun(
    part: Param, base: _Base, at_base_width: bool, leaves: Mapping[str, Param]
) -> Scheme:
    widening = base.widening(part, leaves[part.path])
    return normal((fans_of(part)[0] / (widening if at_base_width else 1)) ** -0.5)


@recipe(base=base_shapes, readout=as_selector)
def mup(base: Any, *, readout: SelectorLike) -> Pairs:
    """muP's initialization, which at the base width is N(1/√fan_in) throughout.

    At m times that width, hidden kernels get the base std over √m, and the readout and
    embeddings keep the base std. Train with `mup_multipliers`.

    Args:
        base: The narrow model, its variables or its `describe`. Only shapes are kept.
        readout: Selects the output layer's kernel.

    Returns:
        The rules.

    Examples:
        >>> narrow, wide = ({"head": jnp.zeros((width, 2))} for width in (4, 64))
        >>> jinit.plan(wide, jinit.recipes.mup(narrow, readout="head"))["head"][0].std
        0.5
    """
    narrow = _Base(base)
    same = PerParam(_lecun, "the base std", (narrow, True), whole_leaves)
    return [
        (chosen("readout", readout, WEIGHTS), same),
        (EMBEDDINGS, same),
        (KERNELS, PerParam(_lecun, "the base std/√m", (narrow, False), whole_leaves)),
        *DEFAULTS,
    ]


@dataclasses.dataclass(frozen=True, eq=False)
class Multipliers:
    """An Optax transformation that scales each update. Chain it after Adam.

    Attributes:
        learning_rate: The tree of the factors that it applies.
        readout: What to multiply the readout layer's input by.
    """

    learning_rate: Any
    readout: float
    _by_path: Mapping[str, float] = dataclasses.field(repr=False)

    def init(self, params: Any) -> tuple[()]:
        return ()

    def update(self, updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        tree = Tree(updates)
        if unknown := parameter_shapes(tree).keys() - self._by_path.keys():
            raise ValueError(
                f"The updates have {min(unknown)!r}, which the model given to "
                "mup_multipliers lacks. Give it the tree that is being trained."
            )
        trained = set(tree.parameters)
        scaled = [
            leaf.value * self._by_path[leaf.path] if leaf in trained else leaf.value
            for leaf in tree.leaves
        ]
        return tree.skeleton.fill(scaled), state


def mup_multipliers(
    model: Any,
    base: Any,
    *,
    readout: SelectorLike,
    layers: Mapping[str, Param] | None = None,
) -> Multipliers:
    """What muP changes in training: Adam's rate for hidden kernels, and the readout.

    Both are divided by m. The result is an Optax transformation, to chain after Adam.
    Its `readout` is the factor for the readout layer's input, and its `learning_rate`
    the tree of factors.

    Args:
        model: The wide model, or its variables.
        base: As for `mup`.
        readout: As for `mup`.
        layers: `describe(model, x)`, for a tree that doesn't know its layers.

    Returns:
        The transformation.

    Examples:
        >>> def mlp(width):
        ...     sizes = [(3, width), (width, width), (width, 2)]
        ...     return [{"kernel": jnp.zeros(size)} for size in sizes]
        >>> scales = jinit.recipes.mup_multipliers(mlp(32), mlp(8), readout="2/kernel")
        >>> scales.learning_rate, scales.readout
        ([{'kernel': 1.0}, {'kernel': 0.25}, {'kernel': 1.0}], 0.25)
    """
    tree, narrow = Tree(model), _Base(base_shapes(base))
    is_readout = as_selector(readout) & WEIGHTS
    rates, readouts = {}, set()
    for path, param in read_params(tree, layers).items():
        part = parts(param)[-1]
        try:
            widening = narrow.widening(part, param) if WEIGHTS(part) else 1.0
        except ValueError as error:
            raise in_context(error, repr(path)) from None
        if is_readout(part):
            readouts.add(widening)
        rates[path] = 1 / widening if KERNELS(part) and not is_readout(part) else 1.0
    if len(readouts) != 1:
        problem = "kernels of different widths" if readouts else "no kernel"
        raise ValueError(
            f"readout={readout!r} matches {problem}. Select the output layer's kernel, "
            f"among paths such as {list(rates)[-3:]}."
        )
    factors = [max(rates.get(path, 1.0) for path in leaf.paths) for leaf in tree.leaves]
    return Multipliers(tree.skeleton.overlay(factors, 1.0), 1 / readouts.pop(), rates)
