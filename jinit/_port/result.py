"""`Port`: what `port` returns."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jinit._core.geometry import Shape
from jinit._display.table import Table, Tabular
from jinit._model.tree import Tree
from jinit._port.formula import TensorFormula
from jinit._port.options import PortOptions
from jinit._random.precision import working_dtype

_CONVERSIONS = {"transpose": "transposed", "concat": "joined", "sum": "summed"}


class StateDictArray(np.ndarray[Any, Any]):
    """A NumPy array that PyTorch's functions take, as `load_state_dict` needs."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        import torch

        def as_tensor(value: Any) -> Any:
            if isinstance(value, cls):
                return torch.from_numpy(np.asarray(value))
            return value

        args, kwargs = jax.tree.map(as_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


class PairedWeight(NamedTuple):
    """A weight of the JAX model, and where its values have come from."""

    name: str
    formula: TensorFormula
    difference: float  # between the two models, at the next layer's input


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Port(Tabular):
    """A checked port. It prints as a table, with a row for each layer.

    Attributes:
        tree: What `init` returns, with the reference's weights.
        error: The largest difference between the outputs, over the largest output.
        options: Keywords for `checkpoint` that load the same without PyTorch. They
            print as code.
    """

    tree: Any
    error: float
    options: PortOptions
    _weights: Sequence[PairedWeight]
    _formulas: Mapping[
        str, TensorFormula
    ]  # by the paths of the leaves that the model reads
    _first_names: Mapping[str, str]  # of each name's tensor, which may be tied
    _folded: Mapping[str, Sequence[str]]  # each weight norm's direction and magnitude
    _unported: Mapping[str, Any]  # the reference's entries that our leaves don't fill
    _extra_state: Mapping[str, Any]  # the state dict's entries that are no tensors

    def state_dict(self, tree: Any) -> dict[str, Any]:
        """The way back: a tree's weights under PyTorch's names and in its layouts.

        Args:
            tree: One like `port.tree`, such as after training. It must hold the batch
                statistics too.

        Returns:
            NumPy arrays, which `load_state_dict` takes as they are. What our model has
            no leaf for keeps the reference's value.
        """
        leaves = {path: leaf for leaf in Tree(tree).leaves for path in leaf.paths}
        tensors: dict[str, Any] = {}
        for path, formula in self._formulas.items():
            if path not in leaves or leaves[path].shape != formula.shape:
                raise ValueError(
                    f"The tree has no {path!r} of shape {formula.shape}. Pass one like "
                    "port.tree, with its statistics."
                )
            values = np.asarray(leaves[path].value)
            values = values.astype(working_dtype(values.dtype), copy=False)
            for name, part in formula.invert(values):
                tensors[name] = _merged(tensors.get(name), part, name, path)
        for name in tensors.keys() & self._folded.keys():
            direction, magnitude = self._folded[name]
            tensors[direction] = np.ma.filled(tensors[name], self._unported.get(name))
            tensors[magnitude] = _norm(
                tensors[direction], self._unported[magnitude].shape
            )

        state = dict(self._extra_state)
        for name, first_name in self._first_names.items():
            stored: Any = self._unported.get(first_name)
            if first_name in tensors:
                stored = np.ma.filled(tensors[first_name], stored)
            state[name] = np.array(stored, order="C").view(StateDictArray)
        return state

    def _table(self) -> Table:
        """A row for the weights that share a module on both sides."""
        layers: dict[tuple[str, ...], list[PairedWeight]] = defaultdict(list)
        for weight in self._weights:
            leaf, bracket, place = weight.name.partition("[")
            ours = (leaf.rpartition("/")[0] or leaf) + bracket + place
            names = weight.formula.tensor_names
            modules = [name.rpartition(".")[0] or name for name in names]
            layers[ours, ", ".join(dict.fromkeys(modules))].append(weight)
        rows = []
        for (ours, theirs), weights in layers.items():
            conversion = ", ".join(dict.fromkeys(_conversions(weights)))
            difference = max(weight.difference for weight in weights)
            rows.append((ours, theirs, conversion, f"{difference:.0e}"))
        note = f"{len(rows):,} layers. The outputs differ by {self.error:.1e}."
        headers = ("ours", "theirs", "conversion", "difference")
        return Table(headers, ["difference"], rows, [note])


def _merged(known: Any, part: Any, name: str, path: str) -> Any:
    """The tensor `name` from two parts of it, each masked where it says nothing.

    It raises if the `part` from the leaf at `path` contradicts what is `known`.
    """
    if known is None:
        return part
    is_new = ~np.ma.getmaskarray(part)
    in_both = is_new & ~np.ma.getmaskarray(known)
    values = np.ma.getdata(part)
    if not np.array_equal(np.ma.getdata(known)[in_both], values[in_both], True):
        raise ValueError(
            f"{path!r} and another leaf now differ, but the reference has only "
            f"{name!r} for both. Tie them in the JAX model, or untie them in PyTorch."
        )
    return np.ma.where(is_new, values, known)


def _norm(kernel: np.ndarray, shape: Shape) -> np.ndarray:
    """The kernel's norm over the axes on which `shape` has size 1, or over all."""
    sizes = shape or (1,) * kernel.ndim
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    return np.reshape(np.sqrt(np.square(kernel).sum(axes)), shape)


def _conversions(weights: Sequence[PairedWeight]) -> Iterator[str]:
    """In words, what the weights' formulas do beyond reshaping."""
    for weight in weights:
        for node in weight.formula.walk():
            if node.is_slice:
                whole = node.operands[0].shape[node.axis]
                yield f"{node.argument[0]}:{node.argument[-1] + 1} of {whole}"
            elif node.kind == "take":
                yield "flipped" if node.is_flip else "reordered"
            elif node.kind == "shift":
                yield f"{node.argument:+g}"
            elif node.kind in _CONVERSIONS:
                yield _CONVERSIONS[node.kind]
