"""The standard layers, from which every adapter builds its specs.

There are three steps. First a `Geometry` says what a kernel's axes mean. Then a layer
becomes a dict from its leaves' names to their `Spec`s. Last, the `in_...` functions
adjust such a dict for a layer that is a part of an attention or of a recurrent cell.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from jinit._core.geometry import Geometry, Shape, other_axes
from jinit._params import aliases
from jinit._params.paths import parent_of
from jinit._params.spec import Cell, Spec

Specs: TypeAlias = dict[str, Spec]  # by the name of a leaf in its layer, or by its path
Sizes: TypeAlias = int | Sequence[int] | None  # one for all axes, or one for each
Padding: TypeAlias = str | int | Sequence[int | Sequence[int]]

LSTM_GATES = ("input", "forget", "cell", "output")
GRU_GATES = ("reset", "update", "new")
QUERY_KEY_VALUE = ("query", "key", "value")
ATTENTION_LAYERS = (*QUERY_KEY_VALUE, "out")

_LSTM_GATES_CELL_FIRST = ("input", "cell", "forget", "output")
_GATE_COUNTS = {"lstm": 4, "gru": 3, "rnn": 1}
_FLAX_GATE_LETTERS = {
    "lstm": dict(zip("ifgo", LSTM_GATES, strict=True)),
    "gru": dict(zip("rzn", GRU_GATES, strict=True)),
    "rnn": {"f": "forget", "n": "new"},
}


def by_class(table: Mapping[Any, str], module: object) -> str | None:
    """The table's entry for a module's class, or for the nearest of its bases."""
    return next((table[cls] for cls in type(module).__mro__ if cls in table), None)


def as_tuple(sizes: Sizes, rank: int = 1) -> Shape:
    """A layer's option with one entry for each axis. None counts as 1."""
    if isinstance(sizes, Iterable):
        return tuple(map(int, sizes))
    return (1 if sizes is None else int(sizes),) * rank


# What a kernel's axes mean.


def plain(shape: Shape) -> Geometry:
    """A leaf whose axes have no known meaning."""
    return Geometry(shape, in_tree=True)


def dense(shape: Shape, inputs: int = 1, batch: int = 0) -> Geometry:
    """A kernel (*batch, *inputs, *outputs), given how many axes the first two take."""
    return Geometry(
        shape,
        batch_axes=tuple(range(batch)),
        in_axes=tuple(range(batch, batch + inputs)),
        out_axes=tuple(range(batch + inputs, len(shape))),
        groups=1,
        in_tree=True,
    )


def outputs_first(shape: Shape, groups: int | None = 1) -> Geometry:
    """A kernel (outputs, inputs, *spatial), as in PyTorch and Equinox."""
    return Geometry(shape, in_axes=(1,), out_axes=(0,), groups=groups, in_tree=True)


def conv(shape: Shape, groups: int | None = 1) -> Geometry:
    """A kernel (*spatial, inputs, outputs), as in Flax and Haiku."""
    last = len(shape) - 1
    return Geometry(shape, (last - 1,), (last,), groups=groups, in_tree=True)


def by_name(path: str, shape: Shape) -> Geometry:
    """A kernel's axes by custom: only a `weight` has its outputs first."""
    return outputs_first(shape) if path.endswith("weight") else conv(shape)


def einsum(shape: Shape, equation: str) -> Geometry:
    """The kernel that is the second operand of an equation such as "bd,dhk->bhk"."""
    operands, result = equation.replace(" ", "").replace("...", ".").split("->")
    data_labels, labels = operands.split(",")
    # An ellipsis becomes one dot for each axis that it stands for.
    labels = labels.replace(".", "." * (len(shape) - len(labels) + 1))
    kept = [axis for axis, label in enumerate(labels) if label in result]
    return Geometry(
        shape,
        in_axes=other_axes(len(shape), kept),
        out_axes=tuple(axis for axis in kept if labels[axis] not in data_labels),
        batch_axes=tuple(axis for axis in kept if labels[axis] in data_labels),
        groups=1,
        in_tree=True,
    )


def transposed(
    kernel: Geometry, strides: Sizes, *, swapped: bool = False, flipped: bool = False
) -> Geometry:
    """`kernel` as that of a transposed convolution.

    It is `swapped` if its inputs and outputs change places, and `flipped` if the layer
    mirrors its window.
    """
    if swapped:
        kernel = dataclasses.replace(
            kernel, in_axes=kernel.out_axes, out_axes=kernel.in_axes
        )
    stride = math.prod(as_tuple(strides, len(kernel.spatial_axes)))
    return dataclasses.replace(kernel, transposed_stride=stride, flipped=flipped)


def with_padding(
    kernel: Geometry, padding: Padding, dilation: Sizes = 1, *, crops: bool = False
) -> Geometry:
    """Notes which tap of a convolution reads the input at the output's own position.

    `identity` puts its ones there. With `crops`, the padding is that of the convolution
    which a transposed one undoes, so it crops the output.
    """
    window = kernel.window or [kernel.shape[axis] for axis in kernel.spatial_axes]
    paddings: Any = padding
    if isinstance(padding, str) or not isinstance(padding, Iterable):
        paddings = [padding] * len(window)
    steps = as_tuple(dilation, len(window))
    taps: list[float | None] = []
    for size, step, axis_padding in zip(window, steps, paddings, strict=False):
        reach = (size - 1) * step
        before = _padding_before(axis_padding, reach)
        if before is None:
            taps.append(None)
        elif crops == kernel.flipped:  # Each of the two mirrors the window.
            taps.append(before / step)
        else:
            taps.append((reach - before) / step)
    return dataclasses.replace(kernel, own_taps=tuple(taps))


def _padding_before(padding: str | int | Sequence[int], reach: int) -> int | None:
    """The padding before an axis. None unless both sides add up to `reach`."""
    if isinstance(padding, str):
        centred = dict.fromkeys(("SAME", "CIRCULAR", "REFLECT"), reach // 2)
        named = {**centred, "SAME_LOWER": reach - reach // 2, "CAUSAL": reach}
        return named.get(padding.upper())
    before, after = as_tuple(padding, 2)
    return before if before + after == reach else None


# The specs of one layer.


def weighted(
    layer: str,
    kernel: Geometry,
    bias: Shape | None,
    names: tuple[str, str] = ("kernel", "bias"),
) -> Specs:
    """A layer with a kernel and perhaps a bias, which are stored under `names`."""
    kernel_name, bias_name = names
    specs = {kernel_name: Spec(layer, "kernel", kernel)}
    if bias is not None:
        weight = Geometry(bias, kernel=kernel, in_tree=True)
        specs[bias_name] = Spec(layer, "bias", weight)
    return specs


def embedding(shape: Shape) -> Spec:
    """A table (entries, width). The width is both of its fans, as in Flax's default."""
    width = shape[1]
    table = dataclasses.replace(dense(shape), fixed_fans=(width, width), is_lookup=True)
    return Spec("embed", "embedding", table)


def lora(factor: Geometry) -> Spec:
    """A LoRA factor. It is no kernel, so that rules for kernels keep its zeros."""
    return Spec("lora", "other", factor)


def norm(kind: str, shapes: Mapping[str, Shape]) -> Specs:
    """The scale and the offset among a norm's leaves."""
    specs = {}
    for name, shape in shapes.items():
        if name in aliases.SCALE + aliases.OFFSET:
            role = "scale" if name in aliases.SCALE else "bias"
            specs[name] = Spec("norm", role, plain(shape), norm=kind)
    return specs


# Layers inside an attention or a cell.


def in_attention(specs: Specs, projection: str, heads: int | None = None) -> Specs:
    """A linear layer's specs, as those of one of `ATTENTION_LAYERS`."""
    return _replace_all(specs, layer="attention", projection=projection, heads=heads)


def in_cell(
    specs: Specs,
    layer: str,
    gates: tuple[str, ...],
    *,
    recurrent: bool = False,
    biases: int = 1,
    forget_offset: float = 0.0,
) -> Specs:
    """A linear layer's specs, as those of a cell's `gates`, which share its outputs.

    The layer is `recurrent` if it reads the cell's state. `Cell` explains the rest.
    """
    cell_specs = {}
    for name, spec in specs.items():
        spec = spec.with_kernel(fused_gates=_GATE_COUNTS[layer], is_in_cell=True)
        kernel = spec.weight.kernel or spec.weight
        out_axis = (kernel.out_axes or (0,))[0]
        hidden = kernel.shape[out_axis] // max(len(gates), 1)
        if spec.role == "bias":
            # Its fans are those of one gate's kernel.
            spec = spec.with_weight(kernel=kernel.resized(out_axis, hidden))
        elif recurrent:
            spec = dataclasses.replace(spec, role="recurrent_kernel")
        cell = Cell(hidden, biases, forget_offset)
        cell_specs[name] = dataclasses.replace(
            spec, layer=layer, gates=gates, cell=cell
        )
    return cell_specs


def in_conv_lstm(specs: Specs, *, recurrent: bool) -> Specs:
    """One of the two convolutions of a ConvLSTM, which Flax and Haiku build alike."""
    gates = _LSTM_GATES_CELL_FIRST
    return in_cell(specs, "lstm", gates, recurrent=recurrent, biases=2, forget_offset=1)


def in_haiku_lstm(specs: Specs) -> Specs:
    """The one layer of Haiku's LSTM, with rows for the input and then for the state."""
    specs = in_cell(specs, "lstm", _LSTM_GATES_CELL_FIRST, forget_offset=1)
    for name, spec in specs.items():
        assert spec.cell is not None
        hidden = spec.cell.hidden
        if spec.weight.kernel is not None:
            specs[name] = spec.with_weight(kernel=spec.weight.kernel.resized(0, hidden))
        else:
            inputs = spec.weight.shape[0] - hidden
            rows = (("kernel", inputs), ("recurrent_kernel", hidden))
            specs[name] = dataclasses.replace(spec, rows=rows)
    return specs


def haiku_gru(shapes: Mapping[str, Shape]) -> Specs:
    """Haiku's GRU, which holds `w_i`, `w_h` and `b` itself."""
    gates = ("update", "reset", "new")
    of_input = weighted("gru", dense(shapes["w_i"]), shapes["b"], ("w_i", "b"))
    of_state = {"w_h": Spec("gru", "recurrent_kernel", dense(shapes["w_h"]))}
    specs = in_cell(of_input | of_state, "gru", gates)
    hidden = shapes["w_h"][-1] // len(gates)
    return _replace_all(specs, cell=Cell(hidden, resets_first=True))


def in_flax_parent(specs: Specs, parent: str | None, name: str) -> Specs:
    """A layer's specs, as the child `name` of one of Flax's attentions or cells.

    `parent` is "attention", "conv_lstm", "lstm", "gru", "rnn", or None for any other.
    """
    if parent == "attention" and name in ATTENTION_LAYERS:
        return in_attention(specs, name)
    if parent == "conv_lstm" and name in ("ih", "hh"):
        return in_conv_lstm(specs, recurrent=name == "hh")
    if parent is None or parent not in _FLAX_GATE_LETTERS:
        return specs
    # The first letter is "i" if the layer reads the input, and "h" for the state. The
    # second is its gate, and without a second it holds all gates.
    letters = name.removeprefix("dense_").rstrip("_")
    source, gate_letter = letters[:1], letters[1:]
    gates_by_letter = _FLAX_GATE_LETTERS[parent]
    if source not in ("i", "h") or gate_letter not in ("", *gates_by_letter):
        return specs
    gates = () if parent == "rnn" else tuple(gates_by_letter.values())
    if gate_letter:
        gates = (gates_by_letter[gate_letter],)
    return in_cell(specs, parent, gates, recurrent=source == "h")


def mark_fused_projections(specs: Specs) -> None:
    """Marks each query, key and value that PyTorch would hold as one matrix.

    It does so where the three have equal fans. `specs` are a whole model's, by path.
    """
    paths_by_attention = defaultdict(list)
    for path, spec in specs.items():
        if spec.projection in QUERY_KEY_VALUE and spec.role == "kernel":
            paths_by_attention[parent_of(parent_of(path))].append(path)
    for paths in paths_by_attention.values():
        if len(paths) == 3 and len({specs[path].weight.fans for path in paths}) == 1:
            for path in paths:
                specs[path] = specs[path].with_weight(fused_projections=3)


def _replace_all(specs: Specs, **changes: Any) -> Specs:
    """The specs, with these fields changed in each."""
    return {name: dataclasses.replace(spec, **changes) for name, spec in specs.items()}
