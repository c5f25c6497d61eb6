"""A model's init as a function of the key, and other ways to call it if one fails."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import jax
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from jinit._core.sharding import current_mesh, is_explicit, with_auto_axes
from jinit._jax.tracers import is_tracing

_KEY_FIRST = (
    "jinit calls {0}(key, *args). If it takes its key otherwise, pass a function: "
    "lambda key: {0}(..., rngs=nnx.Rngs(key)), or lambda key: {0}(..., key=key)."
)


def _on_auto_axes(value: Any) -> Any:
    if not is_explicit(getattr(value, "sharding", None)):
        return value
    if isinstance(value, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(value.shape, value.dtype)
    return jax.device_put(value, with_auto_axes(value.sharding))


class ModelCall:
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
        self._mesh: Any = None
        self._evaluates_constants = False

    @property
    def model(self) -> object:
        """The object whose method the init is, if any."""
        return getattr(self._init, "__self__", None)

    @property
    def shape_only(self) -> list[jax.ShapeDtypeStruct]:
        """Only these are traced, so that the model may still branch on real arrays."""
        leaves = jax.tree.leaves(self._arguments)
        return [leaf for leaf in leaves if isinstance(leaf, jax.ShapeDtypeStruct)]

    def __call__(self, key: Any, *stand_ins: Any) -> Any:
        args, kwargs = self._arguments
        if stand_ins:
            supply = iter(stand_ins)
            args, kwargs = jax.tree.map(
                lambda x: next(supply) if isinstance(x, jax.ShapeDtypeStruct) else x,
                self._arguments,
            )
        with (
            jax.ensure_compile_time_eval()
            if self._evaluates_constants
            else contextlib.nullcontext()
        ):
            try:
                return self._init(key, *args, **kwargs)
            except (AttributeError, TypeError) as error:
                if isinstance(self._init, type):
                    error.add_note(_KEY_FIRST.format(self._init.__name__))
                raise

    def mesh_context(self) -> contextlib.AbstractContextManager[Any]:
        return (
            contextlib.nullcontext() if self._mesh is None else jax.set_mesh(self._mesh)
        )

    def on_each_mesh(self) -> Iterator[Self]:
        """Linen applies its metadata as a constraint, which Explicit axes refuse."""
        yield self
        mesh = current_mesh()
        if (
            mesh is not None
            and AxisType.Explicit in mesh.axis_types
            and not is_tracing()
        ):
            auto = copy.copy(self)
            auto._mesh = with_auto_axes(NamedSharding(mesh, PartitionSpec())).mesh
            auto.key, auto._arguments = jax.tree.map(
                _on_auto_axes, (self.key, self._arguments)
            )
            yield auto

    def evaluating_constants(self) -> Self:
        """For a model that turns constants into Python numbers, or keeps them aside."""
        eager = copy.copy(self)
        eager._evaluates_constants = True
        return eager
