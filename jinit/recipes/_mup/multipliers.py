"""What muP changes in training (Yang et al., 2022, table 8; Dey et al., 2025).

Each parameter's rate follows from how its inputs and outputs have grown. For Adam the
factor is 1 / inputs, and for SGD it is outputs / inputs. Vectors and embeddings count
as having only outputs. The readout has its own rule, since the model scales its input.

Some optimizers take steps in proportion to a weight's size. A kernel's size is already
1 / √inputs, so for them the factor is the other 1 / √inputs.

Growth is measured against the *base*, the narrow model. The *readout* is the output
layer. A matrix is *unplaced* if it is not known which of its axes are inputs.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Literal, TypeAlias, get_args

from jinit._core.errors import bullets, check_choice, in_context
from jinit._model.reading import parameter_shapes, read_params
from jinit._model.tree import Tree
from jinit._params.param import Param
from jinit._rules.selectors import SelectorLike, as_selector
from jinit.recipes._mup.factors import (
    UnknownFactor,
    attention_factor,
    branch_factor,
    branches_of,
    require_known,
)
from jinit.recipes._mup.growth import (
    BaseComparison,
    Growth,
    described,
    has_computation,
    read_base,
)
from jinit.recipes._mup.weights import TRACED_KERNELS
from jinit.recipes._recipe import KERNELS, WEIGHTS, fans_of

OptimizerName: TypeAlias = Literal["adam", "sgd", "adafactor", "lamb", "lars"]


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
    _rates: Mapping[str, float]
    _attention: float | UnknownFactor | None
    _branch: float | UnknownFactor

    @property
    def attention(self) -> float | None:
        """The factor on q·k, in place of 1/√d. None if the model has no attention."""
        return None if self._attention is None else require_known(self._attention)

    @property
    def branch(self) -> float:
        """What to multiply each residual branch's output by."""
        return require_known(self._branch)

    def init(self, params: Any) -> tuple[()]:
        """The transformation's state, which is empty."""
        return ()

    def update(self, updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        """Multiplies each parameter's update by its factor."""
        tree = Tree(updates)
        unknown_paths = parameter_shapes(tree).keys() - self._rates.keys()
        if unknown_paths:
            raise ValueError(
                f"The updates have {min(unknown_paths)!r}, which the model given to "
                "mup_multipliers lacks. Give it the tree that is being trained."
            )
        parameters = set(tree.parameters)
        scaled = [
            leaf.value * self._rates[leaf.path] if leaf in parameters else leaf.value
            for leaf in tree.leaves
        ]
        return tree.skeleton.fill(scaled), state

    def __repr__(self) -> str:
        return (
            f"Multipliers(readout={self.readout}, attention={self._attention}, "
            f"branch={self._branch}, learning_rate={self.learning_rate})"
        )


def mup_multipliers(
    model: object,
    base: object,
    *,
    readout: SelectorLike | None = None,
    layers: Mapping[str, Param] | None = None,
    optimizer: OptimizerName = "adam",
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
        optimizer: The one that it is chained after. "adam" also stands for AdamW,
            Lion and RMSProp, whose steps don't depend on the size of a gradient or a
            weight. "sgd" may have momentum. "adafactor", "lamb" and "lars" take steps
            in proportion to each weight's size. For Adafactor with
            `multiply_by_parameter_scale=False`, say "adam".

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
    check_choice("optimizer", optimizer, get_args(OptimizerName))
    leaves, base_leaves = described(model), described(base)
    if leaves and layers is not None:
        raise TypeError("The model is a describe already. Leave layers= out.")
    tree = None if leaves else Tree(model)
    if tree is not None:
        leaves = read_params(tree, layers)
    if not leaves:
        raise TypeError(
            f"model, a {type(model).__name__}, holds no parameters. Pass its "
            "variables, or jinit.describe(model, x)."
        )
    if readout is None and not any(map(has_computation, (leaves, base_leaves))):
        raise ValueError(TRACED_KERNELS.complaint("mup_multipliers"))

    comparison = BaseComparison(leaves, read_base(base))
    growths = _growths(comparison, base_leaves, optimizer)
    _refuse_unplaced(growths)
    readouts = _readouts(growths, readout)
    attention = attention_factor(comparison, base_leaves, growths)
    branch = branch_factor(comparison, base_leaves)

    rates = dict.fromkeys(leaves, 1.0)
    for path, growth in growths.items():
        if path not in readouts:
            rates[path] = _rate(growth, optimizer, branch)
        elif optimizer == "sgd":
            rates[path] = readouts[path]

    learning_rate: Any = dict(rates)
    if tree is not None:
        for leaf in tree.parameters:
            # A tied leaf takes the rate of the embedding or readout among its paths,
            # which is the largest.
            rate = max(rates[path] for path in leaf.paths)
            rates |= dict.fromkeys(leaf.paths, rate)
        leaf_rates = [rates.get(leaf.path, 1.0) for leaf in tree.leaves]
        learning_rate = tree.skeleton.overlay(leaf_rates, 1.0)
    readout_growth = max(readouts.values(), default=1.0)
    return Multipliers(learning_rate, 1 / readout_growth, rates, attention, branch)


def _growths(
    comparison: BaseComparison, base_leaves: Mapping[str, Param], optimizer: str
) -> dict[str, Growth]:
    """The growth of each of the model's leaves. Raises where a rate can't be told."""
    growths = {}
    for path, leaf in comparison.leaves.items():
        # The base may lack a vector, unless its size matters, as it does for SGD.
        is_vector = not WEIGHTS(leaf) and not _is_matrix(leaf)
        if is_vector and optimizer != "sgd" and path not in comparison.partners:
            continue
        try:
            growth = comparison.growth(path)
            base_leaf = base_leaves.get(comparison.partners[path])
            if base_leaf and _base_tells_more(base_leaf, leaf):
                param = dataclasses.replace(base_leaf, path=path)
                growth = Growth(param, base_leaf.shape, leaf.shape)
            if WEIGHTS(growth.param):
                fans_of(growth.param)  # raises if the axes are unknown
        except ValueError as error:
            raise in_context(error, repr(path)) from None
        growths[path] = growth
    return growths


def _base_tells_more(base_leaf: Param, leaf: Param) -> bool:
    """Whether only the base's computation was read, and it can describe `leaf` too."""
    if leaf.traced or not base_leaf.traced or len(base_leaf.shape) != len(leaf.shape):
        return False
    agrees = (base_leaf.role, base_leaf.in_axis) == (leaf.role, leaf.in_axis)
    return agrees or leaf.guessed


def _readouts(
    growths: Mapping[str, Growth], readout: SelectorLike | None
) -> dict[str, float]:
    """The growth of each readout's inputs, by its path. All must have grown alike."""
    readouts = {}
    for path, growth in growths.items():
        part = growth.param.parts[-1]
        is_readout = (
            growth.is_readout if readout is None else as_selector(readout)(part)
        )
        if is_readout and WEIGHTS(part):
            readouts[path] = growth.of_inputs(part.role)
    if len(set(readouts.values())) > 1:
        raise ValueError(
            f"The readouts have grown by different factors: {readouts}. Select those "
            "that get the multiplier with readout=."
        )
    if readout is not None and not readouts:
        raise ValueError(
            f"readout={readout!r} matches no kernel. Select the output layer's kernel, "
            f"among paths such as {list(growths)[-3:]}."
        )
    return readouts


def _rate(growth: Growth, optimizer: str, branch: float | UnknownFactor) -> float:
    """The factor on the learning rate of any leaf but a readout."""
    inputs, outputs = _input_and_output_growth(growth)
    if optimizer == "adam":
        return 1 / inputs
    if optimizer != "sgd":
        return 1 / math.sqrt(inputs)
    if growth.param.traced and not branches_of(growth.param):
        return outputs / inputs
    # The factor on a branch shrinks its gradients, which only Adam undoes by itself.
    return outputs / inputs / require_known(branch)


def _input_and_output_growth(growth: Growth) -> tuple[float, float]:
    """How a weight's inputs and outputs have grown. A vector has only outputs."""
    # If one matrix has an LSTM's rows for input and state, the latter set the rate.
    part = growth.param.parts[-1]
    if KERNELS(part) or (part.layer == "lora" and part.in_axis):
        return growth.of_inputs(part.role), growth.of_outputs
    if part.role == "embedding":
        return 1.0, growth.of_outputs
    if _is_unplaced(growth):  # then it has grown alike on two axes
        widening = growth.along(growth.grown_axes[:1])
        return widening, widening
    return 1.0, growth.along(growth.grown_axes)


def _is_matrix(leaf: Param) -> bool:
    """Whether each layer or expert in the leaf has two axes or more."""
    return len(leaf.shape) - len(leaf.batch_axis) > 1


def _is_unplaced(growth: Growth) -> bool:
    """Whether it is a matrix that has grown, and may be a kernel of unknown axes."""
    leaf = growth.param
    if KERNELS(leaf):
        # Only Flax's name says in which order a bare kernel has its axes.
        is_a_guess = leaf.guessed and not leaf.path.endswith("kernel")
        return is_a_guess and bool(growth.grown_axes)
    is_lora = leaf.layer == "lora" and leaf.in_axis is not None
    if leaf.role != "other" or is_lora or not _is_matrix(leaf):
        return False
    # Where the computation shows no kernel, one grown axis makes it like a vector.
    is_no_kernel = leaf.traced and not leaf.guessed
    return len(growth.grown_axes) >= (2 if is_no_kernel else 1)


def _grows_alike_on_two_axes(growth: Growth) -> bool:
    """Whether just two axes have grown, and by the same factor.

    Such a matrix needs a hidden kernel's rate, whichever axis holds its inputs.
    """
    factors = [growth.along([axis]) for axis in growth.grown_axes]
    return len(factors) == 2 and factors[0] == factors[1]


def _refuse_unplaced(growths: Mapping[str, Growth]) -> None:
    """Raises for the matrices whose rate depends on axes that are unknown."""
    # A bias grows as its layer's outputs do, and so confirms which axis those are.
    bias_growths = {
        path.rpartition("/")[0]: growth.along(growth.grown_axes)
        for path, growth in growths.items()
        if growth.param.role == "bias"
    }
    unplaced = []
    for path, growth in growths.items():
        if not _is_unplaced(growth) or _grows_alike_on_two_axes(growth):
            continue
        bias_growth = bias_growths.get(path.rpartition("/")[0])
        if not KERNELS(growth.param) or bias_growth != growth.of_outputs:
            unplaced.append(path)
    if unplaced:
        raise ValueError(
            "mup_multipliers can't tell which axes of these weights are inputs, and "
            f"their rates depend on it:{bullets(unplaced, 30)}\nPass "
            "layers=jinit.describe(model, x). Where that doesn't tell, correct it with "
            "param.replace(role='kernel', in_axis=...)."
        )
