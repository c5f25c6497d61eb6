"""What jinit asks of a library of layers.

To add one, subclass `Adapter` in a file of its own, and name it in `registry.py`.
"""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax

from jinit._core.geometry import Shape
from jinit._frameworks.record import LayerRecord
from jinit._frameworks.walk import Builder, NodePosition, TreeVisitor
from jinit._params.stock import Specs

# A key, keys by name, or a library's own source of keys, such as `nnx.Rngs`.
Rngs: TypeAlias = jax.Array | Mapping[str, jax.Array] | Callable[[], jax.Array]
# forward(tree, *inputs, **kwargs) gives the model's output, and changes nothing.
Forward: TypeAlias = Callable[..., Any]


class Adapter:
    """One library. Its layers are known in one of two ways.

    A module that holds its arrays is found in the tree, and `specs` reads it. One that
    holds none is watched by `recording` while its init is traced.
    """

    modules: tuple[type, ...] = ()  # classes that hold their parameters
    definitions: tuple[type, ...] = ()  # those that are called with their parameters
    boxes: tuple[type, ...] = ()  # those that wrap an array in metadata
    containers: tuple[type, ...] = ()  # other nodes that `visit` must see
    outputs_first = False  # how a matrix in the user's own module is taken to lie

    def visit(self, visitor: TreeVisitor, node: Any, position: NodePosition) -> Builder:
        """Shows `visitor` the arrays in one of this library's nodes."""
        if isinstance(node, self.modules):
            position = visitor.enter_module(node, position)
        return visitor.visit_children(node, position)

    def specs(
        self, module: Any, parent: Any, name: str, shapes: Mapping[str, Shape]
    ) -> Specs:
        """The specs of a module's own leaves, if it is a stock layer.

        The module is the child `name` of `parent`, and `shapes` are as stored.
        """
        return {}

    def magnitudes(self, module: Any) -> dict[str, tuple[str, Shape]]:
        """For a weight norm: each magnitude's kernel, and the axes that it runs along.

        Paths start at the module, and axes count in one layer's kernel.
        """
        return {}

    def recording(self, record: LayerRecord) -> contextlib.AbstractContextManager[None]:
        """While it is open, layers note in `record` the parameters that they create."""
        return contextlib.nullcontext()

    def look_again(
        self,
        record: LayerRecord,
        model: object,
        shapes: Mapping[str, Shape],
        retrace: Callable[[], Any],
    ) -> None:
        """Adds to `record` what it missed. `retrace` runs the init on shapes."""

    def forward(self, model: Any, rngs: Rngs | None) -> Forward | None:
        """The model's forward pass, or None if only its user knows how to run it."""
        if isinstance(model, self.modules) and callable(model):
            return lambda tree, /, *inputs, **kwargs: tree(*inputs, **kwargs)
        return None

    def for_evaluation(self, model: Any) -> Any:
        """The model without dropout and batches' own statistics. It may be changed."""
        return model
