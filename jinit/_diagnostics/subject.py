"""A Linen or NNX model as a pure function that marks each layer's output."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from jinit._diagnostics.probing import MARK, marked_layers
from jinit._model.reading import read_params
from jinit._model.tracing import describe
from jinit._model.tree import Tree
from jinit._params.param import Param, spec_of
from jinit._params.paths import is_a

_METHODS = ("__call__", "attend")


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


@functools.cache
def _marking_subclass(cls: Any) -> Any:
    """NNX has no interceptors, but a class survives `split`, `merge` and `scan`."""

    def marking(name: str) -> Callable[..., Any]:
        # With its signature, which nnx.Sequential reads.
        @functools.wraps(getattr(cls, name))
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            return _mark(getattr(cls, name)(self, *args, **kwargs), self._jinit_path)

        return method

    methods = {name: marking(name) for name in _METHODS if name in dir(cls)}
    return type(cls)(cls.__name__, (cls,), methods)


def _owner(param: Param) -> str:
    """The module whose output a parameter shapes. A cell counts as one layer."""
    levels = 2 if spec_of(param).cell else 1
    return "/".join(param.path.split("/")[:-levels])


def _last_if_bias(param: Param) -> tuple[bool, bool]:
    return param.role != "kernel", param.role == "bias"


class Subject:
    def __init__(
        self,
        model: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        rngs: Any,
        caller: str,
    ) -> None:
        self._is_linen = is_a(model, "flax.linen", "Module")
        kwargs, layers = dict(kwargs or {}), None
        if self._is_linen:
            if not args or not isinstance(args[0], Mapping):
                raise TypeError(
                    f"A Linen model needs its variables: jinit.{caller}(model, "
                    "variables, x)."
                )
            self._module, (root, *args) = model, args
            rngs = (
                rngs
                if isinstance(rngs, Mapping)
                else {}
                if rngs is None
                else {"params": rngs}
            )
            rngs = {"params": jax.random.key(0), **rngs}
            kwargs.pop("mutable", None)
            layers = describe(model, *args, model_kwargs=kwargs, rngs=rngs)
        elif is_a(model, "flax.nnx", "Module"):
            root = model
            if args and is_a(args[0], "flax.nnx", "State"):
                raise TypeError(
                    f"An NNX model holds its own state: jinit.{caller}(model, x)."
                )
        else:
            raise TypeError(
                f"jinit.{caller} supports Flax Linen and NNX modules, and "
                f"{type(model).__name__} is not supported. For Equinox and Haiku, "
                "jinit.plan shows each layer's fans and expected std."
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
        if self._is_linen and self.layers.keys() - marked_layers(jaxpr):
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
        return (self._linen if self._is_linen else self._nnx)(root, args, kwargs, rngs)

    def _linen(self, variables: Any, args: Any, kwargs: Any, rngs: Any) -> Any:
        from flax import linen as nn

        from jinit._frameworks.linen import module_path

        running: set[str] = set()

        def intercept(
            method: Callable[..., Any], args: Any, kwargs: Any, context: Any
        ) -> Any:
            is_call = (
                context.method_name in _METHODS and context.module.scope is not None
            )
            path = module_path(context.module) if is_call else None
            # A subclass that calls its base is still one layer.
            if path is None or path not in self.layers or path in running:
                return method(*args, **kwargs)
            running.add(path)
            try:
                return _mark(method(*args, **kwargs), path)
            finally:
                running.remove(path)

        if "params" not in variables:
            variables = {"params": variables}
        with nn.intercept_methods(intercept):
            return self._module.apply(
                variables, *args, rngs=rngs, mutable=nn.DenyList("params"), **kwargs
            )[0]

    def _nnx(self, model: Any, args: Any, kwargs: Any, rngs: Any) -> Any:
        from flax import nnx

        for path, module, _ in Tree(model).sites:
            if path in self.layers and "_jinit_path" not in vars(module):
                vars(module)["_jinit_path"] = path
                marking = _marking_subclass(module.__class__)
                object.__setattr__(module, "__class__", marking)
        if rngs is not None:
            if not isinstance(rngs, nnx.Rngs):
                rngs = nnx.Rngs(**rngs) if isinstance(rngs, Mapping) else nnx.Rngs(rngs)
            kwargs = {**kwargs, "rngs": rngs}
        return model(*args, **kwargs)
