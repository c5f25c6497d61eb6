"""How much each of a model's parameters has grown from the base's.

The *base* is the narrow model that muP compares with, and the *readout* is the output
layer.
"""

import dataclasses
import math
from collections.abc import Iterable, Mapping

from jinit._core.errors import is_integer
from jinit._core.geometry import Shape
from jinit._model.reading import parameter_shapes
from jinit._model.tree import Tree
from jinit._params.param import Param
from jinit.recipes._mup.pairing import families, family_of, find_partners


def described(model: object) -> dict[str, Param]:
    """`model` if it is what `describe` returns, else an empty dict."""
    if isinstance(model, Mapping) and all(
        isinstance(leaf, Param) for leaf in model.values()
    ):
        return dict(model)
    return {}


def shapes_of(leaves: Mapping[str, Param]) -> dict[str, Shape]:
    return {path: leaf.shape for path, leaf in leaves.items()}


def has_computation(leaves: Mapping[str, Param]) -> bool:
    """Whether the computation of the model with these leaves was read."""
    return any(leaf.traced for leaf in leaves.values())


def read_base(base: object) -> dict[str, Shape]:
    """The shape at each path: from a model, its tree, its `describe` or a rule file."""
    if described(base):
        return shapes_of(described(base))
    if isinstance(base, Mapping) and base and all(map(_is_shape, base.values())):
        return {str(path): tuple(shape) for path, shape in base.items()}
    shapes = parameter_shapes(Tree(base))
    if not shapes:
        raise TypeError(
            f"base, a {type(base).__name__}, holds no parameters. Pass the narrow "
            "model's variables, the model itself if it holds them, or "
            "jinit.describe(model, x)."
        )
    return shapes


def _is_shape(value: object) -> bool:
    return isinstance(value, list | tuple) and all(map(is_integer, value))


@dataclasses.dataclass(frozen=True)
class Growth:
    """One leaf's shape in the base and in the model. `param` may describe either."""

    param: Param
    narrow: Shape
    wide: Shape

    def along(self, axes: Iterable[int] | None) -> float:
        """How many times as many entries these axes have in the model."""
        narrow = math.prod(self.narrow[axis] for axis in axes or ())
        wide = math.prod(self.wide[axis] for axis in axes or ())
        return wide / narrow if narrow else 1.0

    @property
    def grown_axes(self) -> list[int]:
        """The axes that have changed their size, other than a stack's or experts'."""
        return [
            axis
            for axis in range(len(self.wide))
            if self.wide[axis] != self.narrow[axis]
            and axis not in self.param.batch_axis
        ]

    @property
    def of_outputs(self) -> float:
        """How many times as many outputs the layer has in the model."""
        return self.along(self.param.out_axis)

    def of_inputs(self, role: str) -> float:
        """How many times as many inputs the parts with this role have in the model.

        That is muP's m. For an embedding it is the growth of its width.
        """
        if role == "embedding":
            return self.of_outputs
        # Haiku's LSTM holds its kernel and its recurrent kernel as rows of one matrix.
        leaf = self.param
        if leaf.layer == "lstm" and leaf.parts[0].role != leaf.parts[-1].role:
            return _lstm_rows(self.wide, role) / _lstm_rows(self.narrow, role)
        return self.along(leaf.in_axis)

    @property
    def is_readout(self) -> bool:
        """Whether it is the output layer. A head whose outputs have grown just as its
        inputs have gives features, and so counts as hidden."""
        if not self.param.head or self.param.role == "embedding":
            return self.param.head
        return self.of_outputs == 1 or self.of_outputs != self.of_inputs("kernel")


def _lstm_rows(shape: Shape, role: str) -> int:
    """How many rows have this role, in an LSTM's matrix for both input and state."""
    *_, rows, columns = shape
    hidden = columns // 4
    return hidden if role == "recurrent_kernel" else rows - hidden


class BaseComparison:
    """A model beside its base, which may have any width and depth.

    Attributes:
        leaves: The model's parameters, by path.
        base_shapes: The base's shapes, by path.
        partners: For a path in the model, the corresponding one in the base.
    """

    def __init__(
        self, leaves: Mapping[str, Param], base_shapes: Mapping[str, Shape]
    ) -> None:
        self.leaves = leaves
        self.base_shapes = base_shapes
        self.partners = find_partners(shapes_of(leaves), base_shapes)

    def growth(self, path: str) -> Growth:
        """The growth of the model's leaf at `path`. Raises if the base lacks it."""
        leaf = self.leaves[path]
        if path in self.partners:
            narrow = list(self.base_shapes[self.partners[path]])
            if len(narrow) == len(leaf.shape) - len(leaf.stack_axis):
                # The model is scanned, and the base has a leaf for each layer.
                for axis in leaf.stack_axis:
                    narrow.insert(axis, 1)
            if len(narrow) == len(leaf.shape):
                return Growth(leaf, tuple(narrow), leaf.shape)
        raise ValueError(
            f"The base model {self._mismatch(path)}. It must be the same model, only "
            "narrower or shallower."
        )

    def _mismatch(self, path: str) -> str:
        """Says what the base has in place of a partner that fits."""
        partner = self.partners.get(path)
        if partner == path:
            return f"has shape {self.base_shapes[path]} there"
        lacks = "has no such parameter"
        if partner is not None:
            return f"{lacks}, only {partner!r} of shape {self.base_shapes[partner]}"
        family = families(self.base_shapes).get(family_of(path))
        if family:
            return f"{lacks}, and it is unclear which of {family[:4]} is its like"
        return lacks
