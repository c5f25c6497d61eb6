"""A model as a pure function that marks each layer's output."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jinit._diagnostics.probing import MARK, marked_layers
from jinit._frameworks.adapter import Rngs
from jinit._frameworks.registry import adapter_of, is_definition
from jinit._model.describe import observe
from jinit._model.reading import read_params
from jinit._model.tree import Tree
from jinit._params.param import Param, spec_of


def is_float(value: Any) -> bool:
    return isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)


def _mark(output: Any, path: str) -> Any:
    """Marks the last float array, which for a cell's `(carry, y)` is y."""
    leaves, structure = jax.tree.flatten(output)
    for number in reversed(range(len(leaves))):
        if is_float(leaves[number]) and leaves[number].size:
            leaves[number] = checkpoint_name(leaves[number], MARK + path)
            return jax.tree.unflatten(structure, leaves)
    return output


def _owner(param: Param) -> str:
    """The module whose output a parameter shapes. A cell counts as one layer."""
    levels = 2 if spec_of(param).cell else 1
    return "/".join(param.path.split("/")[:-levels])


def _last_if_bias(param: Param) -> tuple[bool, bool]:
    return param.role != "kernel", param.role == "bias"


class MarkedModel:
    def __init__(
        self,
        model: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        rngs: Rngs | None,
        caller: str,
    ) -> None:
        adapter = adapter_of(model)
        if not (
            adapter and adapter.forward(model, None) and adapter.marking({}, _mark)
        ):
            raise TypeError(
                f"jinit.{caller} supports Flax Linen and NNX modules, and "
                f"{type(model).__name__} is not supported. For Equinox and Haiku, "
                "jinit.plan shows each layer's fans and expected std."
            )
        self._adapter, self._model = adapter, model
        root, kwargs, layers = model, dict(kwargs or {}), None
        starts_with_tree = bool(args) and isinstance(args[0], Mapping)
        if is_definition(model):
            if not starts_with_tree:
                raise TypeError(
                    f"A Linen model needs its variables: jinit.{caller}(model, "
                    "variables, x)."
                )
            root, *args = args
            kwargs.pop("mutable", None)
            layers = observe(model, args, kwargs, rngs).layers
        elif starts_with_tree and adapter_of(args[0]) is adapter:
            raise TypeError(
                f"An NNX model holds its own state: jinit.{caller}(model, x)."
            )
        self.tree = Tree(root)
        self.params = read_params(self.tree, layers)
        self._inputs = Tree((tuple(args), kwargs, rngs))
        # What is reported, by module path: one parameter stands for each layer.
        self.layers: dict[str, Param] = {}
        for param in sorted(self.params.values(), key=_last_if_bias):
            # WeightNorm's scale belongs to the layer that it wraps.
            if (param.layer, param.role) != ("other", "scale"):
                self.layers.setdefault(_owner(param), param)
        if (
            len(self.layers) > 1
            and "" in self.layers
            and self.layers[""].layer in ("other", "embed")
        ):
            del self.layers[""]
        if any(isinstance(each, jax.ShapeDtypeStruct) for each in self.arrays):
            raise TypeError(
                f"jinit.{caller} runs the model, so it needs arrays, not only shapes."
            )

    @property
    def arrays(self) -> list[Any]:
        """The model's arrays, then those of its inputs."""
        return [leaf.value for leaf in (*self.tree.leaves, *self._inputs.leaves)]

    def trace(self, finish: Callable[[Any], Any]) -> Any:
        """The jaxpr of `finish(output)`, as a function of `arrays`."""

        def make() -> Any:
            return jax.make_jaxpr(lambda *arrays: finish(self._forward(arrays)))(
                *self.arrays
            )

        jaxpr = make()
        if is_definition(self._model) and self.layers.keys() - marked_layers(jaxpr):
            # A warm nn.jit cache skips its module's code, and nothing is intercepted.
            with jax.disable_jit():
                retraced = make()
            if marked_layers(retraced) > marked_layers(jaxpr):
                return retraced
        return jaxpr

    def _forward(self, arrays: Sequence[Any]) -> Any:
        count = len(self.tree.leaves)
        root = self.tree.skeleton.fill(arrays[:count])
        args, kwargs, rngs = self._inputs.skeleton.fill(arrays[count:])
        modules = {site.path: site.module for site in Tree(root).sites}
        layers = {
            path: modules.get(path)
            for path in (*modules, *self.layers)
            if path in self.layers
        }
        forward = self._adapter.forward(self._model, rngs)
        marking = self._adapter.marking(layers, _mark)
        assert forward is not None
        assert marking is not None
        with marking:
            return forward(root, *args, **kwargs)
