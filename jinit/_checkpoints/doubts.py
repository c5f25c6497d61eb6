"""Tensors that fit their leaf, though the usual conversion may well be wrong."""

from collections.abc import Iterable, Mapping

from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.converting import is_matrix, layer_of
from jinit._checkpoints.names import glob_of, run_of
from jinit._checkpoints.targets import LEAF_NAMES
from jinit._params.param import Param, spec_of


def needs_computation(source: object, layers: Iterable[Param]) -> bool:
    """Whether stock layers may flatten an image, or hold packed attention otherwise."""
    if not isinstance(source, Checkpoint):
        return False
    is_packed = any(name.endswith("in_proj_weight") for name in source.tensors)
    return is_packed or {"conv", "dense"} <= {each.layer for each in layers}


def _flattened_channels(leaf: Param) -> int:
    contexts = spec_of(leaf).contexts
    return contexts[0].flattened_channels if contexts else 0


def _is_bare_square(source: Checkpoint, name: str) -> bool:
    """No layer says how an nn.Parameter lies, and `x @ w` is as common as `x @ w.T`."""
    last, shape = run_of(name)[-1], source.tensors[name].shape
    is_layers = last in LEAF_NAMES or last == "w" or "weight" in last
    is_square = len(shape) > 1 and shape[-1] == shape[-2] > 1
    return is_square and not is_layers and not source.has_own_layout(name)


def doubts(source: Checkpoint, filled: Iterable[tuple[Param, str]]) -> str | None:
    """`filled` has each leaf with the name of each of its tensors."""
    squares: dict[str, str] = {}
    images: dict[str, int] = {}
    for leaf, name in filled:
        spec = layer_of(leaf)
        is_dense = is_matrix(spec) and not spec.weight.spatial_axes
        is_converted = source.is_converted(name)
        if not is_dense or is_converted or source.layout_of(name) != "torch":
            continue
        if channels := _flattened_channels(leaf):
            images[name] = channels
        elif _is_bare_square(source, name):
            squares[glob_of(name)] = "flax"
    lines = [_about_image(name, channels) for name, channels in images.items()]
    lines += [_about_squares(squares, source.layouts)] if squares else []
    return "\n".join(lines) or None


def _about_image(name: str, channels: int) -> str:
    function = f"lambda w: w.reshape(len(w), {channels}, -1).swapaxes(1, 2)"
    return (
        f"{name} reads an image that your model flattens with its channels last, and "
        "PyTorch flattens them first. Unless the source's model moved them, which "
        "`lambda w: w` says, pass\n"
        f"convert={{{name!r}: {function}.reshape(w.shape)}}"
    )


def _about_squares(squares: dict[str, str], layouts: Mapping[str, str]) -> str:
    return (
        f"{', '.join(squares)}: square, and no layer's `weight`, so nothing confirms "
        "that it is (outputs, inputs). Say how it lies. For PyTorch's `x @ w.T`, write "
        f"'torch' here, and for `x @ w`, pass\nlayout={ {**squares, **layouts}!r}"
    )
