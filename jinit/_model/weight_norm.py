"""Pairing the magnitudes of stock weight norms with their kernels."""

from collections.abc import Iterator, Mapping

from jinit._core.geometry import Shape
from jinit._frameworks.conventions import normalized_kernels
from jinit._frameworks.registry import adapter_of
from jinit._model.tree import Tree
from jinit._params.paths import join
from jinit._params.spec import Spec
from jinit._params.weight_norm import stock_magnitude


def _pairs(
    tree: Tree, feature_axes: Mapping[str, Shape]
) -> Iterator[tuple[str, str, Shape | None]]:
    """Each magnitude, where its kernel may be, and the feature axes if known."""
    for path, module, _ in tree.modules:
        if adapter := adapter_of(module):
            for own, (kernel, axes) in adapter.magnitudes(module).items():
                yield join(path, own), join(path, kernel), axes
    for leaf in tree.parameters:
        for kernel in normalized_kernels(leaf.names[0]):
            yield leaf.path, kernel, feature_axes.get(leaf.path)


def magnitude_specs(
    tree: Tree,
    shapes: Mapping[str, Shape],
    specs: Mapping[str, Spec],
    feature_axes: Mapping[str, Shape],
) -> dict[str, Spec]:
    found: dict[str, Spec] = {}
    for own, kernel, axes in _pairs(tree, feature_axes):
        if own not in found and own in shapes and kernel in shapes:
            sizes = (shapes[own], kernel, shapes[kernel], specs[kernel])
            # A layer that jinit doesn't know may be a stack, with more axes than told.
            spec = stock_magnitude(*sizes, axes) or stock_magnitude(*sizes, None)
            found |= {own: spec} if spec else {}
    return found
