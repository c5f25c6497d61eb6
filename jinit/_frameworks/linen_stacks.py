"""The axes along which Linen's `scan` and `vmap` stack, where shapes can't tell."""

from typing import Any

import jax
from flax import struct
from flax.core import meta

from jinit._core.geometry import Shape
from jinit._params.paths import key_name, path_of


class AxisProbe(struct.PyTreeNode, meta.AxisMetadata[Any]):
    """A box that `scan` and `vmap` tell of each axis that they add."""

    value: Any
    layer_rank: int = struct.field(pytree_node=False)
    axes: Shape = struct.field(pytree_node=False, default=())

    def unbox(self) -> Any:
        return self.value

    def replace_boxed(self, val: Any) -> "AxisProbe":
        return self.replace(value=val)

    def add_axis(self, index: int, params: dict[Any, Any]) -> "AxisProbe":
        new = index % (self.layer_rank + len(self.axes) + 1)
        axes = tuple(sorted((new, *(axis + (axis >= new) for axis in self.axes))))
        return self.replace(value=meta.add_axis(self.value, index, params), axes=axes)

    def remove_axis(self, index: int, params: dict[Any, Any]) -> "AxisProbe":
        gone = index % (self.layer_rank + len(self.axes))
        axes = tuple(axis - (axis > gone) for axis in self.axes if axis != gone)
        return self.replace(
            value=meta.remove_axis(self.value, index, params), axes=axes
        )


def probed_axes(variables: Any) -> dict[str, Shape]:
    """The stack axes of each leaf that the recorder was asked to probe."""
    entries = jax.tree.leaves_with_path(variables, lambda x: isinstance(x, AxisProbe))
    return {
        path_of(name for name in map(key_name, path) if name != "params"): probe.axes
        for path, probe in entries
        if isinstance(probe, AxisProbe)
    }
