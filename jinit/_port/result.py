"""`Port`: what `port` returns."""

import dataclasses
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jinit._display.table import Table, Tabular
from jinit._model.tree import Tree
from jinit._port.formula import Formula
from jinit._port.options import PortOptions
from jinit._port.weight_norms import NormedKernel
from jinit._random.precision import kind_of


class StateArray(np.ndarray[Any, Any]):
    """A NumPy array that PyTorch's functions take, as `load_state_dict` needs."""

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        import torch

        def as_tensor(value: Any) -> Any:
            return (
                torch.from_numpy(np.asarray(value)) if isinstance(value, cls) else value
            )

        args, kwargs = jax.tree.map(as_tensor, (args, kwargs or {}))
        return func(*args, **kwargs)


class PairedWeight(NamedTuple):
    name: str
    formula: Formula
    difference: float  # at the first stop behind it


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
    _formulas: Mapping[str, Formula]  # by the paths of the leaves that the model reads
    _first_names: Mapping[str, str]
    _folded: Mapping[str, NormedKernel]
    _unported: Mapping[str, Any]  # the reference's entries that our leaves don't fill
    _extra_state: Mapping[str, Any]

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
            if kind_of(values.dtype) == "f" and values.dtype.itemsize < 4:
                values = values.astype(np.float32)
            for name, part in formula.invert(values):
                tensors[name] = _merged(tensors.get(name), part, name, path)
        for name in tensors.keys() & self._folded.keys():
            kernel = np.ma.filled(tensors[name], self._unported.get(name))
            old_magnitude = self._unported[self._folded[name].magnitude]
            tensors |= self._folded[name].unfolded(kernel, old_magnitude)

        state = dict(self._extra_state)
        for name, first_name in self._first_names.items():
            stored: Any = self._unported.get(first_name)
            if first_name in tensors:
                stored = np.ma.filled(tensors[first_name], stored)
            state[name] = np.array(stored, order="C").view(StateArray)
        return state

    def _table(self) -> Table:
        layers: dict[tuple[str, ...], list[PairedWeight]] = defaultdict(list)
        for weight in self._weights:
            leaf, bracket, place = weight.name.partition("[")
            ours = (leaf.rpartition("/")[0] or leaf) + bracket + place
            names = weight.formula.tensor_names
            modules = [name.rpartition(".")[0] or name for name in names]
            layers[ours, ", ".join(dict.fromkeys(modules))].append(weight)
        rows = []
        for (ours, theirs), weights in layers.items():
            words = [
                word for weight in weights for word in _conversions(weight.formula)
            ]
            difference = max(weight.difference for weight in weights)
            conversion = ", ".join(dict.fromkeys(words))
            rows.append((ours, theirs, conversion, f"{difference:.0e}"))
        note = f"{len(rows):,} layers. The outputs differ by {self.error:.1e}."
        headers = ("ours", "theirs", "conversion", "difference")
        return Table(headers, ["difference"], rows, [note])


def _merged(known: Any, part: Any, name: str, path: str) -> Any:
    """One tensor from two parts of it, each masked where it says nothing."""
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


def _conversions(formula: Formula) -> list[str]:
    """In words, what a formula does beyond reshaping."""
    words = []
    for node in formula.walk():
        if node.kind == "take":
            whole = node.operands[0].shape[node.axis]
            if node.is_slice:
                words.append(f"{node.argument[0]}:{node.argument[-1] + 1} of {whole}")
            else:
                words.append(
                    "flipped"
                    if node.text.endswith(f"flip({node.axis})")
                    else "reordered"
                )
        elif node.kind == "shift":
            words.append(f"{node.argument:+g}")
        elif node.kind in ("transpose", "concat", "sum"):
            words.append(
                {"transpose": "transposed", "concat": "joined", "sum": "summed"}[
                    node.kind
                ]
            )
    return words
