"""What Linen and NNX have in common: convolutions, weight norm and partitioning."""

import dataclasses
import math
from typing import Any

from flax import linen
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding

from jinit._core.geometry import Geometry, Shape, int_if_whole
from jinit._params import stock


def conv(module: Any, shape: Shape) -> Geometry:
    """The geometry of a `Conv`'s kernel: its axes, groups, dilation and padding."""
    kernel = stock.conv(shape, module.feature_group_count)
    spacing = math.prod(stock.as_tuple(module.input_dilation, len(shape) - 2))
    kernel = dataclasses.replace(kernel, input_dilation=spacing)
    return stock.with_padding(kernel, module.padding, module.kernel_dilation)


def conv_local(module: Any, shape: Shape) -> Geometry:
    """The geometry of a `ConvLocal`'s kernel: (*positions, inputs * taps, outputs).

    A tap is one place in the window. The shape doesn't show the window, so the fans are
    counted here. Input dilation puts zeros between the inputs, which lowers the fan in.
    """
    window = stock.as_tuple(module.kernel_size)
    spacing = math.prod(stock.as_tuple(module.input_dilation, len(window)))
    fans = (int_if_whole(shape[-2] / spacing), math.prod(window) * shape[-1])
    kernel = stock.dense(shape, batch=len(window))
    kernel = dataclasses.replace(kernel, fixed_fans=fans, window=window)
    return stock.with_padding(kernel, module.padding, module.kernel_dilation)


def conv_transpose(module: Any, shape: Shape) -> Geometry:
    """The geometry of a `ConvTranspose`'s kernel: its axes, stride and padding.

    `transpose_kernel` both swaps the inputs with the outputs and mirrors the window.
    """
    flip, padding = module.transpose_kernel, module.padding
    kernel = stock.transposed(
        stock.conv(shape), module.strides, swapped=flip, flipped=flip
    )
    # A padding by name, such as "SAME", crops the output, while numbers pad the input.
    # The exception is a mirrored "CIRCULAR", which Flax wraps from the other side.
    crops = isinstance(padding, str) and not (flip and padding == "CIRCULAR")
    return stock.with_padding(kernel, padding, module.kernel_dilation, crops=crops)


def feature_axes(weight_norm: Any) -> Shape:
    """The kernel's axes along which a `WeightNorm` has separate magnitudes."""
    axes = weight_norm.feature_axes
    return () if axes is None else stock.as_tuple(axes)


@dataclasses.dataclass(frozen=True)
class Partitioned:
    """A leaf's partitioning metadata. Given the mesh in force, it is a sharding."""

    names: Any  # one for each axis of the leaf, or a whole sharding
    mesh: Mesh | None
    rules: Any  # from logical axis names to those of the mesh
    is_logical: bool = False  # Linen's kind, where a name without a rule is replicated

    def __call__(self, current_mesh: Mesh | None) -> Sharding | None:
        """The sharding on the leaf's mesh, or else the current one, or else None."""
        if isinstance(self.names, Sharding):
            return self.names
        mesh = current_mesh if self.mesh is None else self.mesh
        if mesh is None:
            return None
        if self.is_logical:
            spec = linen.logical_to_mesh_axes(self.names, self.rules)
            return NamedSharding(mesh, spec or PartitionSpec())
        rules = dict((*linen.get_logical_axis_rules(), *(self.rules or ())))
        axes = (rules.get(name, name) for name in self.names)
        return NamedSharding(mesh, PartitionSpec(*axes))
