"""Running a model's init, abstractly where possible, while its layers are recorded."""

import contextlib
import dataclasses
import importlib
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jinit._core.errors import is_traced
from jinit._core.keys import looks_like_key
from jinit._layers.param import Param
from jinit._layers.paths import is_a
from jinit._layers.reading import parameter_shapes, read_params
from jinit._layers.record import Record
from jinit._layers.tree import Tree, is_array


@dataclasses.dataclass
class Observed:
    """A model's tree and layers. If it was traced, its computed leaves are shapes."""

    tree: Tree
    layers: dict[str, Param]
    jaxpr: Any = None  # from the key's leaves, then the shape-only arguments
    outputs: tuple[int, ...] = ()  # the leaves that the jaxpr computes


def is_built(model: Any) -> bool:
    """Whether this holds its parameters already, unlike a Linen module or function."""
    if is_a(model, "flax.nnx", "Pytree") or is_a(model, "equinox", "Module"):
        return True
    return not callable(model) and not hasattr(model, "init")


class ModelCall:
    """A model's init with its arguments, as a function of the key."""

    def __init__(
        self, model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any] | None
    ) -> None:
        if isinstance(model, type) and hasattr(model, "init"):
            raise TypeError(
                f"{model.__name__} is a class. Pass an instance: {model.__name__}(...)."
            )
        self._init: Callable[..., Any] = getattr(model, "init", model)
        self._arguments = (args, dict(kwargs or {}))
        # Real arrays stay closed over, so that the model may still branch on them.
        self.shape_only = [
            leaf
            for leaf in jax.tree.leaves(self._arguments)
            if isinstance(leaf, jax.ShapeDtypeStruct)
        ]

    def with_arguments(self, change: Callable[[Any], Any]) -> "ModelCall":
        return ModelCall(self._init, *jax.tree.map(change, self._arguments))

    def __call__(self, key: Any, *stand_ins: Any) -> Any:
        args, kwargs = self._arguments
        if stand_ins:
            supply = iter(stand_ins)
            args, kwargs = jax.tree.map(
                lambda x: next(supply) if isinstance(x, jax.ShapeDtypeStruct) else x,
                self._arguments,
            )
        return self._init(key, *args, **kwargs)

    def trace(self, key: Any) -> Observed:
        record, trees = Record(), []
        outputs: list[int] = []

        def flat(key: Any, *stand_ins: Any) -> list[Any]:
            with _recording(record):
                result = self(key, *stand_ins)
            tree = Tree(result, is_haiku=record.is_haiku)
            trees.append(tree)
            outputs.extend(
                n for n, leaf in enumerate(tree.leaves) if is_traced(leaf.value)
            )
            return [tree.leaves[number].value for number in outputs]

        jaxpr = jax.make_jaxpr(flat)(key, *self.shape_only)
        (tree,) = trees
        for number, aval in zip(outputs, jaxpr.out_avals, strict=True):
            tree.leaves[number].value = jax.ShapeDtypeStruct(aval.shape, aval.dtype)
        return Observed(tree, self._layers(key, tree, record), jaxpr, tuple(outputs))

    def run(self, key: Any) -> Observed:
        record = Record()
        with _recording(record):
            # Only a caller's own trace gets here with shapes, and there zeros drop out.
            result = self(key, *(jnp.zeros(x.shape, x.dtype) for x in self.shape_only))
        tree = Tree(result, is_haiku=record.is_haiku)
        return Observed(tree, self._layers(key, tree, record), None)

    def _layers(self, key: Any, tree: Tree, record: Record) -> dict[str, Param]:
        if "flax.linen" in sys.modules and not tree.sites and not record.is_haiku:
            self._look_again(key, tree, record)
        layers = read_params(tree, record=record)
        tree.sites.clear()
        return layers

    def _look_again(self, key: Any, tree: Tree, record: Record) -> None:
        """More traces of a Linen model, for what the first could not see."""
        from jinit._layers import linen

        shapes = parameter_shapes(tree)
        is_linen = is_a(getattr(self._init, "__self__", None), "flax.linen", "Module")
        is_hidden = (
            is_linen or record.seen
        ) and not shapes.keys() <= record.seen.keys()

        def retrace(probed: Collection[str]) -> Any:
            # A warm nn.jit cache skips its module's code, and nothing is intercepted.
            with linen.recording(record, probed), jax.disable_jit(bool(is_hidden)):
                return jax.eval_shape(
                    lambda *inputs: self(*inputs), key, *self.shape_only
                )

        # The first pass has run, so a failure here only leaves more to be inferred.
        if is_hidden:
            with contextlib.suppress(Exception):
                retrace(())
        unsure = {
            p for p, shape in shapes.items() if len(record.candidates(p, shape)) > 1
        }
        if unsure:
            with contextlib.suppress(Exception):
                record.stack_axes |= linen.probed_axes(retrace(unsure))


@contextlib.contextmanager
def _recording(record: Record) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for framework, adapter in (("flax.linen", "linen"), ("haiku", "haiku")):
            if framework in sys.modules:
                module = importlib.import_module(f"jinit._layers.{adapter}")
                stack.enter_context(module.recording(record))
        yield


def describe(
    model: Any,
    /,
    *args: Any,
    model_kwargs: Mapping[str, Any] | None = None,
    rngs: Any = None,
) -> dict[str, Param]:
    """Maps each parameter's path to its `Param`: layer, role, axes and fans.

    Args:
        model: A Linen module, a transformed Haiku function or any function of a key,
            which is traced once with nothing allocated. Or a model or tree that holds
            its parameters already.
        *args: The model's inputs. `jax.ShapeDtypeStruct`s will do.
        model_kwargs: Keyword arguments for the model.
        rngs: A key or a dict of keys, if the model needs particular ones.

    >>> layers = jinit.describe(nn.Conv(8, (3, 3)), jnp.ones((1, 5, 5, 4)))
    >>> layers["bias"].layer, layers["bias"].fan_in, layers["bias"].fan_out
    ('conv', 36, 72)
    """
    if is_array(model):
        given = "a key" if looks_like_key(model) else "an array"
        raise TypeError(f"The first argument is {given}. Write describe(model, x).")
    if is_built(model):
        return read_params(Tree(model))
    call = ModelCall(model, args, model_kwargs)
    key = jax.random.key(0) if rngs is None else rngs
    if isinstance(key, Mapping) and "params" not in key:
        key = {"params": jax.random.key(0), **key}
    try:
        return call.trace(key).layers
    except Exception:
        if call.shape_only:
            raise
    # What can't be traced may still run. A fault of the model's own recurs here.
    return call.run(key).layers
