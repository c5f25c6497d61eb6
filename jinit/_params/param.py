"""`Param`: what selectors and `per_param` see of a parameter."""

import dataclasses
import math
from typing import Any

from jinit._core.geometry import Shape
from jinit._params.spec import ModuleRules, Spec, split


@dataclasses.dataclass(frozen=True, repr=False)
class Param:
    """A parameter, or a part of one: one layer of a stack, one gate of a cell.

    `describe` gives whole leaves. Rules see parts, whose shape and axes are those of
    the part alone. Fans always count one part.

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
        """query, key, value or output in attention, else None."""
        return "output" if self._spec.projection == "out" else self._spec.projection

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
        return split(self._spec)[0].weight.fans or (None, None)

    @property
    def _stack_axes(self) -> Shape:
        return self._spec.weight.stack_axes if self.index is None else ()

    def _stored(self, axes: Shape | None) -> Shape | None:
        own = [axis for axis in range(len(self.shape)) if axis not in self._stack_axes]
        return None if axes is None else tuple(own[axis] for axis in axes)

    def __repr__(self) -> str:
        shown = [f"{self.path!r}", f"shape={self.shape}", f"dtype={self.dtype}"]
        for name in ("layer", "role", "fan_in", "fan_out", "index", "gate"):
            if (value := getattr(self, name)) is not None:
                shown.append(f"{name}={value!r}")
        return f"Param({', '.join(shown)})"


def spec_of(param: Param) -> Spec:
    return param._spec


def owners_of(param: Param) -> tuple[ModuleRules, ...]:
    """The rules of the modules around a parameter, the innermost first."""
    return param._owners


def stack_axes_of(leaf: Param) -> Shape:
    return leaf._stack_axes


def stack_sizes(param: Param) -> Shape:
    """The sizes of the stack that a leaf is, or that a part belongs to."""
    return param._stack or tuple(param.shape[axis] for axis in param._stack_axes)


def parts(leaf: Param) -> list[Param]:
    """A leaf's parts: layer by layer, and within a layer gate by gate."""
    stack = tuple(leaf.shape[axis] for axis in leaf._stack_axes)
    specs = split(leaf._spec)
    if not stack and len(specs) == 1:
        return [leaf]
    indices = range(max(math.prod(stack), 1)) if stack else [None]
    return [
        Param(
            leaf.path, spec.weight.shape, leaf.dtype, spec, index, stack, leaf._owners
        )
        for index in indices
        for spec in specs
    ]
