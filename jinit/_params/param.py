"""`Param`: what selectors, `per_param` and recipes see of a parameter.

It is the public face of a `Spec`, which the adapters and the reader fill in. The
functions at the end of this file give the rest of jinit what users don't see.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from types import EllipsisType
from typing import Any, cast

import numpy as np

from jinit._core.geometry import Shape, other_axes
from jinit._params.context import LayerContext
from jinit._params.correction import AxisOrAxes, corrected
from jinit._params.spec import Layer, ModuleRules, Projection, Role, Spec, split
from jinit._params.wiring import Wiring


@dataclasses.dataclass(frozen=True, repr=False)
class Param:
    """A parameter, or a part of one: a layer of a stack, a gate, a fused projection.

    `describe` gives whole leaves. Rules see their `parts`, whose shape and axes are
    those of the part alone. Fans always count one part.

    `residual`, `depth`, `head` and `level` come from the model's computation. Where
    that was not read, or a leaf's parts differ in one of them, it is False or None.

    Attributes:
        path: Slash-joined, as in "blocks/3/attn/query/kernel".
        shape: The shape of the leaf, or of the part.
        dtype: The leaf's dtype.
        index: The part's place in its stack, row-major if stacks nest, else None.
    """

    path: str
    shape: Shape
    dtype: Any
    _spec: Spec
    index: int | None = None
    _stack: Shape = ()  # the sizes of the stack that a part belongs to
    _owners: tuple[ModuleRules, ...] = dataclasses.field(default=(), compare=False)

    # What it is.

    @property
    def layer(self) -> str:
        """The kind of layer, by one of the names that `where` lists."""
        return self._spec.layer

    @property
    def role(self) -> str:
        """kernel, recurrent_kernel, bias, embedding, scale or other."""
        return self._spec.role

    @property
    def gate(self) -> str | None:
        """input, forget, cell or output; reset, update or new. None if not one gate."""
        gates = self._spec.gates
        return gates[0] if len(gates) == 1 else None

    @property
    def projection(self) -> str | None:
        """query, key, value or output in attention; up or down in a feed-forward
        block; else None."""
        spec = self._spec
        if spec.fused and spec.share is not None:
            return spec.fused.labels[spec.share]
        if spec.fused:
            labels = set(spec.fused.labels)
            return labels.pop() if len(labels) == 1 else None
        if spec.projection == "out":
            return "output"
        return spec.projection or cast(str | None, self._in_every_layer("projection"))

    @property
    def norm(self) -> str | None:
        """The kind of norm: batch, layer, group, instance or rms. Else None."""
        return self._spec.norm

    @property
    def stock_block(self) -> bool:
        """Whether it is in a library's own attention layer or recurrent cell, as
        opposed to one that is written by hand."""
        return self._spec.projection is not None or self._spec.cell is not None

    @property
    def guessed(self) -> bool:
        """Whether its role and axes rest on its name and shape alone."""
        return self._spec.inferred

    # Its place in the model.

    @property
    def traced(self) -> bool:
        """Whether the model's computation was read, or `replace` gave its place."""
        return bool(self._spec.contexts)

    @property
    def residual(self) -> bool:
        """Whether it ends a branch that is added to a stream: the last kernel, a scale
        after that, or the bias of one of them."""
        return bool(self._in_every_layer("residual"))

    @property
    def depth(self) -> int | None:
        """The number of the branch that it is in, from 0 in running order, or None."""
        return cast(int | None, self._in_every_layer("depth"))

    @property
    def head(self) -> bool:
        """Whether its layer maps features to the model's output."""
        return bool(self._in_every_layer("head"))

    @property
    def order(self) -> int | None:
        """Its layer's number in running order, from 0, or None."""
        numbers = self._in_every_layer("numbers") or ()
        return min((number for number in numbers if number >= 0), default=None)

    @property
    def recyclable(self) -> bool:
        """Whether it is a hidden layer's kernel, whose units `recycle` can follow."""
        wirings = hidden_layers_of(self) or {}
        return self.path in wirings and not wirings[self.path].obstacle

    @property
    def level(self) -> int | None:
        """How many kernels lie on the longest way from the input to its layer's
        output, or None. It is 1 for a kernel that no other comes before."""
        return self._in_every_layer("level") or None

    @property
    def calls(self) -> int:
        """How many times its layer runs, one after the other. 1 if not known."""
        return self._in_every_layer("turns") or 1

    @property
    def activated(self) -> bool:
        """For an up projection, whether its output passes a nonlinearity. In a gated
        unit such as SwiGLU, only the gate's does."""
        context, spec = context_of(self), self._spec
        if context is None:
            return False
        if spec.fused and spec.share is not None:
            start = sum(spec.fused.sizes[: spec.share])
            return (spec.fused.axis, start) in context.activated
        return bool(context.activated)

    # What the model does to its value.

    @property
    def offset(self) -> float:
        """What the model adds to the stored value: 1 for `1 + scale`."""
        cell = self._spec.cell
        if cell and self.role == "bias" and self.gate == "forget":
            return cell.forget_offset
        return self._spec.offset

    @property
    def bias_count(self) -> int:
        """How many stored biases add up in each gate of its cell. 1 outside a cell."""
        cell = self._spec.cell
        return cell.biases if cell else 1

    @property
    def output_multiplier(self) -> float:
        """For a head, the size of the fixed numbers that multiply its input and its
        output, together. Else 1."""
        context = context_of(self)
        if not self.head or context is None:
            return 1.0
        return context.head_factor

    # Its axes and sizes.

    @property
    def in_axis(self) -> Shape | None:
        """The input axes, or None for a vector or an ambiguous shape."""
        return self._as_stored(self._spec.weight.in_axes)

    @property
    def out_axis(self) -> Shape | None:
        """The output axes, or None for a vector or an ambiguous shape."""
        return self._as_stored(self._spec.weight.out_axes)

    @property
    def batch_axis(self) -> Shape:
        """The axes that hold independent weights, those of a stack included."""
        in_one_layer = self._as_stored(self._spec.weight.batch_axes) or ()
        return tuple(sorted(self.stack_axis + in_one_layer))

    @property
    def stack_axis(self) -> Shape:
        """The axes along which a leaf stacks layers. A part has none."""
        return self._spec.weight.stack_axes if self.index is None else ()

    @property
    def groups(self) -> int:
        """The groups of a convolution, else 1."""
        weight = self._spec.weight
        return (weight.kernel or weight).groups or 1

    @property
    def fan_in(self) -> float | None:
        """The layer's fan in, which a bias knows too. None if it has none."""
        return self._fans[0]

    @property
    def fan_out(self) -> float | None:
        """The layer's fan out, which a bias knows too. None if it has none."""
        return self._fans[1]

    @property
    def head_size(self) -> int | None:
        """For a query or a key, the size of one attention head. None if not known."""
        size: int | None = self._in_every_layer("head_size")
        if size:
            return size
        # Flax's attention stores these kernels as (features, heads, head size).
        is_query_or_key = self._spec.projection in ("query", "key")
        if is_query_or_key and self.out_axis and len(self.out_axis) == 2:
            return self.shape[self.out_axis[-1]]
        return None

    @property
    def parts(self) -> tuple["Param", ...]:
        """What rules see of a leaf: layer by layer, its gates or fused projections.

        Most leaves are their own single part.
        """
        stack = tuple(self.shape[axis] for axis in self.stack_axis)
        specs = split(self._spec)
        if not stack and len(specs) == 1:
            return (self,)
        # An empty stack still gets a part, so that rules can match it.
        indices = range(max(math.prod(stack), 1)) if stack else [None]
        path, dtype, owners = self.path, self.dtype, self._owners
        pieces = []
        for index in indices:
            for spec in specs:
                if len(spec.contexts) > 1:
                    context = spec.contexts[index or 0]
                    spec = dataclasses.replace(spec, contexts=(context,))
                shape = spec.weight.shape
                pieces.append(Param(path, shape, dtype, spec, index, stack, owners))
        return tuple(pieces)

    @functools.cached_property
    def _fans(self) -> tuple[float | None, float | None]:
        """The fans of one part, or of the whole layer if fused projections differ."""
        part_fans = [spec.weight.fans for spec in split(self._spec)]
        if self._spec.fused and len(set(part_fans)) > 1:
            return self._spec.weight.fans or (None, None)
        return part_fans[0] or (None, None)

    def _in_every_layer(self, field: str) -> Any:
        """This field of `LayerContext`, if all layers of the stack agree. Else None."""
        values = {getattr(context, field) for context in self._spec.contexts}
        return values.pop() if len(values) == 1 else None

    def _as_stored(self, layer_axes: Shape | None) -> Shape | None:
        """Axes of one layer's weight, renumbered to count the stack's axes too."""
        if layer_axes is None:
            return None
        stored_axes = other_axes(len(self.shape), self.stack_axis)
        return tuple(stored_axes[axis] for axis in layer_axes)

    def replace(
        self,
        *,
        role: Role | EllipsisType = ...,
        layer: Layer | EllipsisType = ...,
        in_axis: AxisOrAxes | EllipsisType = ...,
        out_axis: AxisOrAxes | EllipsisType = ...,
        batch_axis: AxisOrAxes | EllipsisType = ...,
        groups: int | EllipsisType = ...,
        projection: Projection | EllipsisType | None = ...,
        residual: bool | EllipsisType = ...,
        depth: int | EllipsisType | None = ...,
        head: bool | EllipsisType = ...,
        offset: float | EllipsisType = ...,
    ) -> "Param":
        """A copy with these fields corrected, to be passed in `layers=`.

        Axes count in the stored shape, and the fans follow from them. If only the
        inputs or only the outputs are named, the axes that remain are the others,
        except in a convolution.

        Returns:
            A new `Param`, which is believed before anything that jinit finds.

        Examples:
            >>> experts = jinit.describe({"w": jnp.zeros((4, 8, 2))})["w"]
            >>> experts.replace(role="kernel", in_axis=1, batch_axis=0).fan_in
            8
        """
        changes = {name: value for name, value in locals().items() if value is not ...}
        del changes["self"]
        if self.index is not None or self._spec.weight.sections:
            raise ValueError("Only a whole leaf, as describe gives it, can be changed.")
        return with_spec(self, corrected(self._spec, self.shape, changes))

    def __repr__(self) -> str:
        shown = [f"{self.path!r}", f"shape={self.shape}", f"dtype={self.dtype}"]
        for name in ("layer", "role", "fan_in", "fan_out", "index", "gate", "depth"):
            if getattr(self, name) is not None:
                shown.append(f"{name}={getattr(self, name)!r}")
        for name in ("projection", "residual", "head", "offset"):
            if getattr(self, name):
                shown.append(f"{name}={getattr(self, name)!r}")
        return f"Param({', '.join(shown)})"


def spec_of(param: Param) -> Spec:
    """All that jinit knows of a parameter."""
    return param._spec


def with_spec(param: Param, spec: Spec) -> Param:
    """The same parameter, described by another spec."""
    return dataclasses.replace(param, _spec=spec)


def with_spec_fields(param: Param, **changes: Any) -> Param:
    """The same parameter, with these fields of its spec changed."""
    return with_spec(param, dataclasses.replace(param._spec, **changes))


def context_of(param: Param) -> LayerContext | None:
    """Where a part sits in the computation, or None if that was not read."""
    return next(iter(param._spec.contexts), None)


def hidden_layers_of(param: Param) -> Mapping[str, Wiring] | None:
    """The wiring of its model's hidden layers, or None if that was not read."""
    context = context_of(param)
    return context.hidden_layers if context else None


def owners_of(param: Param) -> tuple[ModuleRules, ...]:
    """The rules of the modules around a parameter, the innermost first."""
    return param._owners


def without_owners(param: Param) -> Param:
    """The same parameter, as if no module around it had rules."""
    return dataclasses.replace(param, _owners=()) if param._owners else param


def stack_sizes(param: Param) -> Shape:
    """The sizes of the stack that a leaf is, or that a part belongs to."""
    return param._stack or tuple(param.shape[axis] for axis in param.stack_axis)


def layer_index(part: Param) -> tuple[int | slice, ...]:
    """The index that takes a part's layer out of its leaf, which may be a stack."""
    if part.index is None:
        return ()
    index: list[int | slice] = [slice(None)] * len(part.shape)
    places = np.unravel_index(part.index, part._stack)
    for axis, place in zip(part._spec.weight.stack_axes, places, strict=True):
        index.insert(axis, int(place))
    return tuple(index)
