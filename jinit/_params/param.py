"""`Param`: what selectors and `per_param` see of a parameter."""

import dataclasses
import math
from types import EllipsisType
from typing import Any

from jinit._core.geometry import Shape
from jinit._params.context import LayerContext
from jinit._params.correction import Axes, corrected
from jinit._params.spec import Layer, ModuleRules, Projection, Role, Spec, split


@dataclasses.dataclass(frozen=True, repr=False)
class Param:
    """A parameter, or a part of one: a layer of a stack, a gate, a fused projection.

    `describe` gives whole leaves. Rules see parts, whose shape and axes are those of
    the part alone. Fans always count one part.

    `residual`, `depth` and `head` come from the model's computation. Where that was
    not read, or a leaf's parts differ in one of them, it is False or None.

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
        return self._spec.gates[0] if len(self._spec.gates) == 1 else None

    @property
    def projection(self) -> str | None:
        """query, key, value or output in attention; up or down in a feed-forward
        block; else None."""
        spec = self._spec
        if spec.fused:
            own = spec.fused.labels
            labels = set(own) if spec.share is None else {own[spec.share]}
            return labels.pop() if len(labels) == 1 else None
        if spec.projection is not None:
            return "output" if spec.projection == "out" else spec.projection
        found: str | None = self._in_every_layer("projection")
        return found

    @property
    def residual(self) -> bool:
        """Whether it ends a branch that is added to a stream: the last kernel, a scale
        after that, or the bias of one of them."""
        return bool(self._in_every_layer("residual"))

    @property
    def depth(self) -> int | None:
        """The number of the branch that it is in, from 0 in running order, or None."""
        found: int | None = self._in_every_layer("depth")
        return found

    @property
    def head(self) -> bool:
        """Whether its layer maps features to the model's output."""
        return bool(self._in_every_layer("head"))

    @property
    def offset(self) -> float:
        """What the model adds to the stored value: 1 for `1 + scale`."""
        cell = self._spec.cell
        is_forget_bias = self.role == "bias" and self.gate == "forget"
        return cell.forget_offset if cell and is_forget_bias else self._spec.offset

    @property
    def norm(self) -> str | None:
        """The kind of norm: batch, layer, group, instance or rms. Else None."""
        return self._spec.norm

    @property
    def in_axis(self) -> Shape | None:
        """The input axes, or None for a vector or an ambiguous shape."""
        return self._stored(self._spec.weight.in_axes)

    @property
    def out_axis(self) -> Shape | None:
        """The output axes, or None for a vector or an ambiguous shape."""
        return self._stored(self._spec.weight.out_axes)

    @property
    def batch_axis(self) -> Shape:
        """The axes that hold independent weights, those of a stack included."""
        own = self._stored(self._spec.weight.batch_axes) or ()
        return tuple(sorted((*self._stack_axes, *own)))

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
    def _fans(self) -> tuple[float | None, float | None]:
        fans = {each.weight.fans for each in split(self._spec)}
        if self._spec.fused and len(fans) > 1:
            return self._spec.weight.fans or (None, None)
        return split(self._spec)[0].weight.fans or (None, None)

    def _in_every_layer(self, field: str) -> Any:
        values = {getattr(site, field) for site in self._spec.contexts}
        return values.pop() if len(values) == 1 else None

    @property
    def _stack_axes(self) -> Shape:
        return self._spec.weight.stack_axes if self.index is None else ()

    def _stored(self, axes: Shape | None) -> Shape | None:
        own = [axis for axis in range(len(self.shape)) if axis not in self._stack_axes]
        return None if axes is None else tuple(own[axis] for axis in axes)

    def replace(
        self,
        *,
        role: Role | EllipsisType = ...,
        layer: Layer | EllipsisType = ...,
        in_axis: Axes | EllipsisType = ...,
        out_axis: Axes | EllipsisType = ...,
        batch_axis: Axes | EllipsisType = ...,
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
        given = {name: v for name, v in locals().items() if v is not ...}
        del given["self"]
        if self.index is not None or self._spec.corner or self._spec.share is not None:
            raise ValueError("Only a whole leaf, as describe gives it, can be changed.")
        return with_spec(self, corrected(self._spec, self.shape, given))

    def __repr__(self) -> str:
        shown = [f"{self.path!r}", f"shape={self.shape}", f"dtype={self.dtype}"]
        for name in ("layer", "role", "fan_in", "fan_out", "index", "gate"):
            if (value := getattr(self, name)) is not None:
                shown.append(f"{name}={value!r}")
        if self.depth is not None:
            shown.append(f"depth={self.depth}")
        for name in ("projection", "residual", "head", "offset"):
            if value := getattr(self, name):
                shown.append(f"{name}={value!r}")
        return f"Param({', '.join(shown)})"


def spec_of(param: Param) -> Spec:
    return param._spec


def with_spec(param: Param, spec: Spec) -> Param:
    return dataclasses.replace(param, _spec=spec)


def context_of(param: Param) -> LayerContext | None:
    """Where a part sits in the computation, or None if that was not read."""
    return next(iter(param._spec.contexts), None)


def owners_of(param: Param) -> tuple[ModuleRules, ...]:
    """The rules of the modules around a parameter, the innermost first."""
    return param._owners


def stack_axes_of(leaf: Param) -> Shape:
    return leaf._stack_axes


def stack_sizes(param: Param) -> Shape:
    """The sizes of the stack that a leaf is, or that a part belongs to."""
    return param._stack or tuple(param.shape[axis] for axis in param._stack_axes)


def parts(leaf: Param) -> list[Param]:
    """A leaf's parts: layer by layer, and within a layer block by block."""
    stack = tuple(leaf.shape[axis] for axis in leaf._stack_axes)
    specs = split(leaf._spec)
    if not stack and len(specs) == 1:
        return [leaf]
    indices = range(max(math.prod(stack), 1)) if stack else [None]
    found = []
    for index in indices:
        for spec in specs:
            if len(spec.contexts) > 1:
                spec = dataclasses.replace(spec, contexts=(spec.contexts[index or 0],))
            shape = spec.weight.shape
            found.append(
                Param(leaf.path, shape, leaf.dtype, spec, index, stack, leaf._owners)
            )
    return found
