"""The standard layers, from which every adapter builds its specs."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from jinit._core.geometry import Geometry, Shape
from jinit._params.padding import Sizes, per_axis
from jinit._params.spec import Cell, Spec

LSTM_GATES = ("input", "forget", "cell", "output")
LSTM_GATES_CELL_FIRST = ("input", "cell", "forget", "output")
GRU_GATES = ("reset", "update", "new")
PROJECTIONS = ("query", "key", "value", "out")
LORA_FACTORS = ("lora_a", "lora_b")

_GATE_LETTERS = {
    "lstm": dict(zip("ifgo", LSTM_GATES, strict=True)),
    "gru": dict(zip("rzn", GRU_GATES, strict=True)),
    "rnn": {"f": "forget", "n": "new"},
}


def _span(start: int, stop: int) -> Shape:
    return tuple(range(start, stop))


def as_tuple(sizes: Any) -> Shape:
    return tuple(map(int, sizes)) if isinstance(sizes, Sequence) else (int(sizes),)


def plain(shape: Shape) -> Geometry:
    return Geometry(shape, in_tree=True)


def dense(shape: Shape, inputs: int = 1, batch: int = 0) -> Geometry:
    """(*batch, *inputs, *outputs), given how many axes the first two take."""
    in_axes, out_axes = _span(batch, batch + inputs), _span(batch + inputs, len(shape))
    return Geometry(shape, in_axes, out_axes, _span(0, batch), 1, in_tree=True)


def outputs_first(shape: Shape, groups: int | None = 1) -> Geometry:
    """(outputs, inputs, *spatial)."""
    return Geometry(shape, (1,), (0,), (), groups, in_tree=True)


def conv(shape: Shape, groups: int | None = 1) -> Geometry:
    """(*spatial, inputs, outputs)."""
    rank = len(shape)
    return Geometry(shape, (rank - 2,), (rank - 1,), (), groups, in_tree=True)


def by_name(path: str, shape: Shape) -> Geometry:
    """A kernel's axes by custom: only a `weight` has its outputs first."""
    return outputs_first(shape) if path.endswith("weight") else conv(shape)


def transposed(
    kernel: Geometry, strides: Sizes, *, swapped: bool = False, flipped: bool = False
) -> Geometry:
    if swapped:
        kernel = dataclasses.replace(
            kernel, in_axes=kernel.out_axes, out_axes=kernel.in_axes
        )
    stride = math.prod(per_axis(strides, len(kernel.spatial_axes)))
    return dataclasses.replace(kernel, transposed_stride=stride, flipped=flipped)


def einsum(shape: Shape, equation: str) -> Geometry:
    operands, result = equation.replace(" ", "").replace("...", ".").split("->")
    inputs, labels = operands.split(",")
    labels = labels.replace(".", "." * (len(shape) - len(labels) + 1))
    kept = [axis for axis, label in enumerate(labels) if label in result]
    return Geometry(
        shape,
        in_axes=tuple(axis for axis in range(len(shape)) if axis not in kept),
        out_axes=tuple(axis for axis in kept if labels[axis] not in inputs),
        batch_axes=tuple(axis for axis in kept if labels[axis] in inputs),
        groups=1,
        in_tree=True,
    )


def weighted(
    layer: str,
    kernel: Geometry,
    bias: Shape | None,
    names: tuple[str, str] = ("kernel", "bias"),
) -> dict[str, Spec]:
    specs = {names[0]: Spec(layer, "kernel", kernel)}
    if bias is not None:
        specs[names[1]] = Spec(
            layer, "bias", Geometry(bias, kernel=kernel, in_tree=True)
        )
    return specs


def embedding(shape: Shape) -> Spec:
    # A lookup has no fans of its own. The width stands for both, as in Flax's default.
    fans = (shape[1], shape[1])
    table = dataclasses.replace(dense(shape), fixed_fans=fans, is_lookup=True)
    return Spec("embed", "embedding", table)


def lora(factor: Geometry) -> Spec:
    # No kernel: a pair starts as no change only while its author's zeros stay.
    return Spec("lora", "other", factor)


def norm(kind: str, shapes: Mapping[str, Shape]) -> dict[str, Spec]:
    roles = {"scale": "scale", "weight": "scale", "bias": "bias", "offset": "bias"}
    return {
        name: Spec("norm", roles[name], plain(shape), norm=kind)
        for name, shape in shapes.items()
        if name in roles
    }


def in_attention(
    specs: Mapping[str, Spec], projection: str, heads: int | None = None
) -> dict[str, Spec]:
    return {
        name: dataclasses.replace(
            spec, layer="attention", projection=projection, heads=heads
        )
        for name, spec in specs.items()
    }


def in_cell(
    specs: Mapping[str, Spec],
    layer: str,
    gates: tuple[str, ...],
    *,
    recurrent: bool = False,
    biases: int = 1,
    forget_offset: float = 0.0,
) -> dict[str, Spec]:
    """A linear layer's specs, as those of a cell's `gates`."""

    def placed(spec: Spec) -> Spec:
        kernel = spec.weight.kernel or spec.weight
        axis = (kernel.out_axes or (0,))[0]
        hidden = kernel.shape[axis] // max(len(gates), 1)
        spec = spec.with_kernel(fused_gates={"lstm": 4, "gru": 3}.get(layer, 1))
        if spec.weight.kernel is not None:
            spec = spec.with_weight(kernel=spec.weight.kernel.resized(axis, hidden))
        role = "recurrent_kernel" if recurrent and spec.role == "kernel" else spec.role
        cell = Cell(hidden, biases, forget_offset)
        return dataclasses.replace(spec, layer=layer, role=role, gates=gates, cell=cell)

    return {name: placed(spec) for name, spec in specs.items()}


def fused_lstm(specs: Mapping[str, Spec]) -> dict[str, Spec]:
    """Haiku's LSTM: one matrix for inputs and state, in the gate order i, g, f, o."""
    placed = in_cell(specs, "lstm", LSTM_GATES_CELL_FIRST, forget_offset=1)
    for name, spec in placed.items():
        assert spec.cell is not None
        hidden = spec.cell.hidden
        if spec.weight.kernel is None:
            rows = (
                ("kernel", spec.weight.shape[0] - hidden),
                ("recurrent_kernel", hidden),
            )
            cell = dataclasses.replace(spec.cell, stacks_inputs=True)
            placed[name] = dataclasses.replace(spec, rows=rows, cell=cell)
        else:
            placed[name] = spec.with_weight(
                kernel=spec.weight.kernel.resized(0, hidden)
            )
    return placed


def split_gru(shapes: Mapping[str, Shape]) -> dict[str, Spec]:
    """Haiku's GRU: `w_i`, `w_h` and `b`, in the gate order z, r, n."""
    gates = ("update", "reset", "new")
    inputs = weighted("gru", dense(shapes["w_i"]), shapes["b"], ("w_i", "b"))
    hidden = weighted("gru", dense(shapes["w_h"]), None, ("w_h", ""))
    specs = in_cell(inputs, "gru", gates) | in_cell(
        hidden, "gru", gates, recurrent=True
    )
    cell = Cell(shapes["w_h"][-1] // len(gates), resets_first=True)
    return {name: dataclasses.replace(spec, cell=cell) for name, spec in specs.items()}


def in_flax_parent(
    specs: dict[str, Spec], parent: str | None, name: str
) -> dict[str, Spec]:
    """The specs of the child `name` of one of Flax's attention layers or cells."""
    if parent == "attention":
        return in_attention(specs, name) if name in PROJECTIONS else specs
    if parent == "conv_lstm" and name in ("ih", "hh"):
        gates, recurrent = LSTM_GATES_CELL_FIRST, name == "hh"
        return in_cell(
            specs, "lstm", gates, recurrent=recurrent, biases=2, forget_offset=1
        )
    if parent is None or parent not in _GATE_LETTERS:
        return specs
    letters = _GATE_LETTERS[parent]
    name = name.removeprefix("dense_").rstrip("_")
    if name in ("i", "h"):
        fused = () if parent == "rnn" else tuple(letters.values())
        return in_cell(specs, parent, fused, recurrent=name == "h")
    if name[:1] in ("i", "h") and name[1:] in letters:
        return in_cell(specs, parent, (letters[name[1:]],), recurrent=name[0] == "h")
    return specs


def mark_fused_projections(specs: dict[str, Spec]) -> None:
    """Notes where PyTorch would hold q, k and v as one matrix: at equal widths."""
    groups: dict[str, list[str]] = defaultdict(list)
    for path, spec in specs.items():
        if spec.projection in PROJECTIONS[:3] and spec.role == "kernel":
            groups["/".join(path.split("/")[:-2])].append(path)
    for paths in groups.values():
        if len(paths) == 3 and len({specs[path].weight.fans for path in paths}) == 1:
            for path in paths:
                specs[path] = specs[path].with_weight(fused_projections=3)


def lookup(table: Mapping[Any, str], module: object) -> str | None:
    """The entry for a module's class. A subclass counts as its known base."""
    return next((table[cls] for cls in type(module).__mro__ if cls in table), None)
