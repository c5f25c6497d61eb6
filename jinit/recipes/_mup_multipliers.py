"""What muP changes in training (Yang et al., 2022, table 8; Dey et al., 2025)."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Literal

from jinit._core.errors import bullets, check_choice, in_context
from jinit._display.warnings import warn
from jinit._model.reading import parameter_shapes, read_params
from jinit._model.tree import Tree
from jinit._params.param import Param, context_of, parts, spec_of
from jinit._rules.advice import HOW_TO_READ
from jinit._rules.selectors import SelectorLike, as_selector
from jinit.recipes._mup import UNTOLD_KERNELS
from jinit.recipes._mup_base import Growth, Pairing, base_shapes, is_read
from jinit.recipes._mup_forward import (
    Unknown,
    attention_factor,
    branch_factor,
)
from jinit.recipes._recipe import KERNELS, WEIGHTS, fans_of


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Multipliers:
    """An Optax transformation that scales each update, and the model's own factors.

    A factor that the given models don't tell raises when it is read.

    Attributes:
        learning_rate: The tree of the factors that it applies.
        readout: What to multiply the readout layer's input by.
    """

    learning_rate: Any
    readout: float
    _by_path: Mapping[str, float]
    _attention: float | Unknown | None
    _branch: float | Unknown

    @property
    def attention(self) -> float | None:
        """The factor on q·k, in place of 1/√d. None if the model has no attention."""
        return None if self._attention is None else _known(self._attention)

    @property
    def branch(self) -> float:
        """What to multiply each residual branch's output by."""
        return _known(self._branch)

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

    def __repr__(self) -> str:
        return (
            f"Multipliers(readout={self.readout}, attention={self._attention}, "
            f"branch={self._branch}, learning_rate={self.learning_rate})"
        )


def _known(factor: float | Unknown) -> float:
    if isinstance(factor, Unknown):
        raise ValueError(factor.reason)
    return factor


def _described(model: object) -> dict[str, Param]:
    """`model` if it is what `describe` returns, else nothing."""
    if isinstance(model, Mapping) and all(isinstance(p, Param) for p in model.values()):
        return dict(model)
    return {}


def _tells_more(like: Param, leaf: Param) -> bool:
    """Whether the base's computation adds to what is known of the model's leaf."""
    if context_of(leaf) or not context_of(like) or len(like.shape) != len(leaf.shape):
        return False
    agrees = (like.role, like.in_axis) == (leaf.role, leaf.in_axis)
    return agrees or spec_of(leaf).inferred


def _growths(
    pairing: Pairing, base: Mapping[str, Param], optimizer: str
) -> dict[str, Growth]:
    """Where only the base's computation was read, it speaks for the model too."""
    found = {}
    for path, leaf in pairing.leaves.items():
        is_needed = optimizer == "sgd" or WEIGHTS(parts(leaf)[-1])
        if path not in pairing.partners and not is_needed:
            continue  # Adam's rate for a vector is the same at any size
        try:
            growth = pairing.growth(path)
            like = base.get(pairing.partners[path])
            if like and _tells_more(like, leaf):
                like = dataclasses.replace(like, path=path)
                growth = Growth(like, like.shape, leaf.shape)
            if WEIGHTS(part := parts(growth.param)[-1]):
                fans_of(part)
        except ValueError as error:
            raise in_context(error, repr(path)) from None
        found[path] = growth
    return found


def _readouts(
    growths: Mapping[str, Growth], readout: SelectorLike | None
) -> dict[str, float]:
    """m, by the path of each readout."""
    selector = None if readout is None else as_selector(readout)
    found = {}
    for path, growth in growths.items():
        part = parts(growth.param)[-1]
        is_chosen = growth.is_readout if selector is None else selector(part)
        if is_chosen and WEIGHTS(part):
            found[path] = growth.inputs(part.role)
    if len(set(found.values())) > 1:
        raise ValueError(
            f"The readouts have grown by different factors: {found}. Select those "
            "that get the multiplier with readout=."
        )
    if selector is not None and not found:
        raise ValueError(
            f"readout={readout!r} matches no kernel. Select the output layer's kernel, "
            f"among paths such as {list(growths)[-3:]}."
        )
    return found


def _is_hidden_matrix(growth: Growth) -> bool:
    """Two axes that grow alike need the same rate, whichever holds the inputs."""
    sizes = [growth.along([axis]) for axis in growth.axes]
    return len(sizes) == 2 and sizes[0] == sizes[1]


def _is_unplaced(growth: Growth) -> bool:
    leaf = growth.param
    is_matrix = len(leaf.shape) - len(leaf.batch_axis) > 1
    is_open = not context_of(leaf) or len(growth.axes) > 1
    is_other = leaf.role == "other" and leaf.layer != "lora"
    return is_other and is_matrix and is_open and bool(growth.axes)


def _sides(growth: Growth) -> tuple[float, float]:
    """How a weight's inputs and outputs have grown. A vector has only outputs."""
    part = parts(growth.param)[-1]
    if KERNELS(part) or (part.layer == "lora" and part.in_axis):
        return growth.inputs(part.role), growth.outputs
    if part.role == "embedding":
        return 1.0, growth.outputs
    if _is_unplaced(growth) and _is_hidden_matrix(growth):
        return growth.along(growth.axes[:1]), growth.along(growth.axes[1:])
    return 1.0, growth.along(growth.axes)


def _rate(growth: Growth, optimizer: str, branch: float | Unknown) -> float:
    inputs, outputs = _sides(growth)
    if optimizer == "adam":
        return 1 / inputs
    # The factor on a branch shrinks its gradients, which only Adam undoes by itself.
    contexts = spec_of(growth.param).contexts
    is_outside = contexts and all(site.depth is None for site in contexts)
    return outputs / inputs / (1 if is_outside else _known(branch))


def _warn_of_unplaced(growths: Mapping[str, Growth]) -> None:
    unplaced = [
        path
        for path, growth in growths.items()
        if _is_unplaced(growth) and not _is_hidden_matrix(growth)
    ]
    if unplaced:
        warn(
            "mup_multipliers can't tell which axes of these weights are inputs, so "
            f"they get a vector's rate:{bullets(unplaced, 30)}\n{HOW_TO_READ} Or say "
            "what one is, with param.replace(...) in layers=."
        )


def mup_multipliers(
    model: object,
    base: object,
    *,
    readout: SelectorLike | None = None,
    layers: Mapping[str, Param] | None = None,
    optimizer: Literal["adam", "sgd"] = "adam",
) -> Multipliers:
    """What muP changes in training: each parameter's rate, and three factors.

    The result is an Optax transformation, to chain after `scale_by_adam` and before
    any weight decay. Its `learning_rate` is the tree of factors. Your model applies
    the others: `readout` to the readout layer's input, `attention` to q·k in place of
    1/√d, and `branch` to the output of each residual branch.

    Args:
        model: The wide model, its variables or its `describe`.
        base: As for `mup`. If it is a `describe`, its computation serves both models.
        readout: As for `mup`.
        layers: `describe(model, x)`, for a tree that doesn't know its layers.
        optimizer: "adam", also for AdamW and others that normalize each entry's
            update, or "sgd", with or without momentum.

    Returns:
        The transformation.

    Examples:
        >>> def mlp(width):
        ...     net = nn.Sequential([nn.Dense(width), nn.Dense(width), nn.Dense(2)])
        ...     return jinit.describe(net, jnp.ones((1, 3)))
        >>> scales = jinit.recipes.mup_multipliers(mlp(32), mlp(8))
        >>> [scales.learning_rate[f"layers_{n}/kernel"] for n in range(3)]
        [1.0, 0.25, 1.0]
        >>> scales.readout
        0.25
    """
    check_choice("optimizer", optimizer, ("adam", "sgd"))
    leaves, narrow, tree = _described(model), _described(base), None
    if not leaves:
        tree = Tree(model)
        leaves = read_params(tree, layers)
    elif layers is not None:
        raise TypeError("The model is a describe already. Leave layers= out.")
    if not leaves:
        raise TypeError(
            f"model, a {type(model).__name__}, holds no parameters. Pass its "
            "variables, or jinit.describe(model, x)."
        )
    if readout is None and not is_read(leaves) and not is_read(narrow):
        raise ValueError(UNTOLD_KERNELS.complaint("mup_multipliers"))

    pairing = Pairing(leaves, base_shapes(base))
    growths = _growths(pairing, narrow, optimizer)
    _warn_of_unplaced(growths)
    readouts, branch = _readouts(growths, readout), branch_factor(pairing, narrow)
    rates = dict.fromkeys(leaves, 1.0)
    for path, growth in growths.items():
        if path not in readouts:
            rates[path] = _rate(growth, optimizer, branch)
        elif optimizer == "sgd":
            rates[path] = readouts[path]

    learning_rate: Any = dict(rates)
    if tree is not None:
        for leaf in tree.parameters:  # a tie is a table or a readout under some path
            rates |= dict.fromkeys(leaf.paths, max(rates[p] for p in leaf.paths))
        factors = [rates.get(leaf.path, 1.0) for leaf in tree.leaves]
        learning_rate = tree.skeleton.overlay(factors, 1.0)
    attention = attention_factor(pairing, narrow, growths)
    widening = next(iter(readouts.values()), 1.0)
    return Multipliers(learning_rate, 1 / widening, rates, attention, branch)
