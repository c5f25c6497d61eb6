"""A model's init as a function of the key, and other ways to call it if one fails."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
from jax.sharding import AxisType, Mesh

from jinit._core.sharding import current_mesh, is_explicit, with_auto_axes
from jinit._jax.tracers import is_tracing

_KEY_FIRST = (
    "jinit calls {0}(key, *args). If it takes its key otherwise, pass a function: "
    "lambda key: {0}(..., rngs=nnx.Rngs(key)), or lambda key: {0}(..., key=key)."
)


class ModelCall:
    """The call `model.init(key, *args, **kwargs)`, or `model(key, ...)` without one."""

    def __init__(
        self,
        model: Any,
        key: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any] | None,
    ) -> None:
        if isinstance(model, type) and hasattr(model, "init"):
            raise TypeError(
                f"{model.__name__} is a class. Pass an instance: {model.__name__}(...)."
            )
        self.key = key
        self._init: Callable[..., Any] = getattr(model, "init", model)
        self._arguments = (args, dict(kwargs or {}))
        self._mesh: Mesh | None = None
        self._context: Callable[[], Any] = contextlib.nullcontext

    @property
    def model(self) -> object:
        """The object whose method the init is, if any."""
        return getattr(self._init, "__self__", None)

    @property
    def shape_only(self) -> list[jax.ShapeDtypeStruct]:
        """The arguments that were given as shapes.

        Only these and the key are traced, so the model may still branch on real arrays.
        """
        return [leaf for leaf in jax.tree.leaves(self._arguments) if _is_shape(leaf)]

    def __call__(self, key: Any, *stand_ins: Any) -> Any:
        """Runs the init, with one of `stand_ins` for each argument in `shape_only`."""
        args, kwargs = self._arguments
        if stand_ins:
            arrays = iter(stand_ins)
            args, kwargs = jax.tree.map(
                lambda leaf: next(arrays) if _is_shape(leaf) else leaf, self._arguments
            )
        try:
            with self._context():
                return self._init(key, *args, **kwargs)
        except (AttributeError, TypeError) as error:
            if isinstance(self._init, type):
                error.add_note(_KEY_FIRST.format(self._init.__name__))
            raise

    def mesh_context(self) -> contextlib.AbstractContextManager[Any]:
        """Sets the mesh of this call, if it is not the one in force."""
        if self._mesh is None:
            return contextlib.nullcontext()
        return jax.set_mesh(self._mesh)

    def on_each_mesh(self) -> Iterator[Self]:
        """This call, and under a mesh with Explicit axes the same call on Auto axes.

        Linen applies its metadata as a sharding constraint, which Explicit axes refuse.
        """
        yield self
        mesh = mesh_with_auto_axes()
        if mesh is not None:
            auto = copy.copy(self)
            auto._mesh = mesh
            auto.key = jax.tree.map(_move_to_auto_axes, self.key)
            auto._arguments = jax.tree.map(_move_to_auto_axes, self._arguments)
            yield auto

    def evaluating_constants(self) -> Self:
        """This call, but computing at once whatever depends on no traced value.

        That suits a model that turns constants into Python numbers, or stores them.
        """
        eager = copy.copy(self)
        eager._context = jax.ensure_compile_time_eval
        return eager


def mesh_with_auto_axes() -> Mesh | None:
    """The mesh in force, with its Explicit axes made Auto.

    None if it has no such axis, or under a transformation, where no mesh can be set.
    """
    mesh = current_mesh()
    if mesh is None or AxisType.Explicit not in mesh.axis_types or is_tracing():
        return None
    return Mesh(mesh.devices, mesh.axis_names)


def _is_shape(value: object) -> bool:
    return isinstance(value, jax.ShapeDtypeStruct)


def _move_to_auto_axes(value: Any) -> Any:
    """An array on the same devices, but on Auto axes. A shape loses its sharding."""
    if not is_explicit(getattr(value, "sharding", None)):
        return value
    if _is_shape(value):
        return jax.ShapeDtypeStruct(value.shape, value.dtype)
    return jax.device_put(value, with_auto_axes(value.sharding))
