"""`describe`: what each parameter of a model is.

A model that has yet to be built is observed while its init is traced. One that holds
its parameters has no init to watch. NNX and Equinox trees contain their layers. Linen's
variables are only arrays, but its layers can be watched while the forward pass runs.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jinit._frameworks.adapter import Forward, Rngs
from jinit._frameworks.record import LayerRecord
from jinit._frameworks.registry import forward_of, is_definition, recording
from jinit._frameworks.walk import is_array
from jinit._model.calling import ModelCall
from jinit._model.forward import (
    ForwardPass,
    ForwardTrace,
    forward_pass,
    trace_forward,
    with_computation,
)
from jinit._model.reading import parameter_shapes, read_module, read_params
from jinit._model.tracing import (
    ObservedModel,
    is_built,
    postponing_full_collections,
    trace_or_run,
    with_starts,
)
from jinit._model.tree import Tree
from jinit._params.param import Param
from jinit._random.keys import looks_like_key


def observe(
    model: object,
    args: tuple[Any, ...],
    model_kwargs: Mapping[str, Any] | None,
    rngs: Rngs | None,
) -> ObservedModel:
    """A model's tree, and what its layers' classes and names say of it."""
    if is_built(model):
        tree = Tree(model)
        return ObservedModel(tree, read_params(tree))
    key = jax.random.key(0) if rngs is None else rngs
    if isinstance(key, Mapping) and "params" not in key:
        key = {"params": jax.random.key(0), **key}
    return trace_or_run(ModelCall(model, key, args, model_kwargs))


def describe(
    model: object,
    /,
    *args: Any,
    inputs: Sequence[Any] | None = None,
    forward: Callable[..., Any] | None = None,
    model_kwargs: Mapping[str, Any] | None = None,
    rngs: Rngs | None = None,
) -> dict[str, Param]:
    """Maps each parameter's path to its `Param`: layer, role, axes and fans.

    With inputs, the forward pass is traced too. It tells what hand-made parameters
    are, whatever their names, and where each layer sits in the model.

    Args:
        model: A Linen module, a transformed Haiku function or any function of a key,
            which is traced once with nothing allocated; one that can't be traced is
            run, and the logger "jinit" says so. Or a model or tree that holds its
            parameters already.
        *args: The model's inputs. `jax.ShapeDtypeStruct`s will do.
        inputs: For a constructor, whose own arguments `args` are, a tuple of inputs
            for the model that it builds.
        forward: `forward(tree, *inputs)`, for a model that is not simply called:
            Haiku's `apply`, a plain function, a method, a model under `vmap`.
        model_kwargs: Keyword arguments for the model.
        rngs: A key or a dict of keys, if the model needs particular ones.

    Returns:
        A dict from paths such as "attn/query/kernel" to `Param`s, which `reinit` and
        `plan` take as `layers=`.

    Examples:
        >>> layers = jinit.describe(nn.Conv(8, (3, 3)), jnp.ones((1, 5, 5, 4)))
        >>> layers["bias"].layer, layers["bias"].fan_in, layers["bias"].fan_out
        ('conv', 36, 72)
        >>> arrays, x = [jnp.zeros((8, 4))], jnp.ones((1, 4))
        >>> jinit.describe(arrays, x, forward=lambda p, x: x @ p[0].T)["0"].fan_in
        4
    """
    if is_array(model):
        given = "a key" if looks_like_key(model) else "an array"
        raise TypeError(f"The first argument is {given}. Write describe(model, x).")
    if is_built(model):
        if inputs is None and args:
            inputs = args
        return read_built(model, Tree(model), inputs, forward, model_kwargs, rngs)
    model_forward = forward_pass(
        model, args, model_kwargs, inputs=inputs, forward=forward, rngs=rngs
    )
    with postponing_full_collections():
        observed = observe(model, args, model_kwargs, rngs)
        observed.tree.check_paths()
        return with_starts(observed, with_computation(observed, model_forward))


@postponing_full_collections()
def read_built(
    model: Any,
    tree: Tree,
    inputs: Sequence[Any] | None,
    forward: Forward | None,
    model_kwargs: Mapping[str, Any] | None = None,
    rngs: Rngs | None = None,
) -> dict[str, Param]:
    """A `Param` for each path of `tree`, which is `model` flattened."""
    is_called = inputs is not None or bool(model_kwargs)
    if forward is None and is_called and not callable(model):
        forward = getattr(model, "apply_fn", None)  # that of a `TrainState`
        if forward is None:
            raise TypeError(
                f"A {type(model).__name__} can't be called, so its inputs need a "
                "function too: forward=net.apply, or forward=lambda tree, *inputs: ...."
            )
    model_forward = forward_pass(
        model,
        (),
        model_kwargs,
        inputs=inputs,
        forward=_on_any_tree(forward, rngs),
        rngs=rngs,
        is_built=True,
    )
    record, trace = None, None
    if model_forward is not None and not tree.modules:
        record, trace = _watch_layers(tree, model_forward)
    observed = ObservedModel(tree, read_params(tree, record=record))
    return with_computation(observed, model_forward, trace)


def _on_any_tree(forward: Any, rngs: Rngs | None) -> Any:
    """`forward`. If it is a Linen module's `apply`, one that also takes bare params."""
    function, keywords = forward, {}
    if isinstance(forward, functools.partial) and not forward.args:
        function, keywords = forward.func, forward.keywords
    is_apply = getattr(function, "__name__", None) == "apply"
    module = getattr(function, "__self__", None) if is_apply else function
    apply = forward_of(module, rngs) if is_definition(module) else None
    return forward if apply is None else functools.partial(apply, **keywords)


def _watch_layers(tree: Tree, forward: ForwardPass) -> tuple[LayerRecord, ForwardTrace]:
    """Traces the forward pass, and records the layers that use each parameter."""
    record, shapes = LayerRecord(read_module, is_applying=True), parameter_shapes(tree)

    def watched(model: Any, /, *inputs: Any, **kwargs: Any) -> Any:
        """Runs the forward pass while every library's adapter records its layers."""
        with recording(record):
            output = forward(model, inputs, kwargs)
        # `forward` may give a module only a part of the tree, with other paths.
        record.follow((leaf.path, leaf.value) for leaf in Tree(model).parameters)
        return output

    trace = trace_forward(tree, dataclasses.replace(forward, function=watched))
    # Where shapes don't show which axis stacks the layers, the computation will.
    for path, shape in shapes.items():
        if len(record.possible_stacks(path, shape)) > 1:
            del record.seen[path]
    return record, trace
