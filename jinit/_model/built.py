"""Reading a model that holds its parameters already, so that there is no init to watch.

NNX and Equinox trees contain their layers. Linen's variables are only arrays, but its
layers can be watched while the forward pass runs, much as they are during an init.
"""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jinit._frameworks.adapter import Forward, Rngs
from jinit._frameworks.record import LayerRecord
from jinit._frameworks.registry import forward_of, in_every_library, is_definition
from jinit._model.forward import (
    ForwardPass,
    ForwardTrace,
    forward_pass,
    trace_forward,
    with_computation,
)
from jinit._model.garbage import postponing_full_collections
from jinit._model.reading import parameter_shapes, read_module, read_params
from jinit._model.tracing import ObservedModel
from jinit._model.tree import Tree
from jinit._params.param import Param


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
        with in_every_library(lambda adapter: adapter.recording(record)):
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
