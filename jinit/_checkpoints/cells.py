"""PyTorch's recurrent cells: gates in its order, and two biases for each."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jinit._checkpoints.converting import MisfitError, converted
from jinit._checkpoints.lazy import Computed, Lazy, checked, joined
from jinit._params.spec import Spec
from jinit._params.stock import GRU_GATES, LSTM_GATES
from jinit._random.precision import working_dtype

_ORDERS = {"lstm": LSTM_GATES, "gru": GRU_GATES}


@dataclasses.dataclass(frozen=True)
class CellLeaf:
    """One leaf of a cell of ours."""

    spec: Spec
    is_recurrent: bool  # for a bias: whether it is added to the state's product
    biased_gates: Sequence[str]  # once for each bias of the cell that a gate has

    @property
    def tensors(self) -> tuple[str, ...]:
        if self.spec.role == "bias":
            return ("bias_ih", "bias_hh")
        if self.spec.rows:
            return ("weight_ih", "weight_hh")
        return ("weight_hh",) if self.is_recurrent else ("weight_ih",)

    def values(self, tensors: Mapping[str, Lazy]) -> Lazy:
        spec, given = self.spec, [tensors[name] for name in self.tensors]
        assert spec.cell is not None
        if spec.cell.resets_first:
            raise MisfitError(
                "this GRU resets its state before the matrix, and PyTorch's after it, "
                "so no weights make the two agree. Write the cell as PyTorch does"
            )
        if len({(each.ndim, each.shape[:1]) for each in given}) > 1:
            raise MisfitError
        if spec.role == "bias":
            gates = [self._bias(gate, *given) for gate in spec.gates or [""]]
        elif given[0].ndim < 2:
            raise MisfitError
        else:
            gates = [self._gate(gate, joined(given, 1)) for gate in spec.gates or [""]]
        return converted(joined(gates, 0), spec, "torch")

    def _gate(self, gate: str, tensor: Lazy) -> Lazy:
        order = _ORDERS.get(self.spec.layer, ("",))
        if gate not in order or not tensor.ndim or tensor.shape[0] % len(order):
            raise MisfitError
        size, number = tensor.shape[0] // len(order), order.index(gate)
        return tensor.cut(0, number * size, (number + 1) * size)

    def _bias(self, gate: str, *biases: Lazy) -> Lazy:
        inputs, hidden = (self._gate(gate, each) for each in biases)
        count = self.biased_gates.count(gate)
        if gate == "new" and count > 1:
            return hidden if self.is_recurrent else inputs
        if gate == "new":
            complaint = (
                "PyTorch's GRU has a second bias in its n gate, inside the reset, and "
                "this one is not zero. Our cell has no place for it: use one that "
                "has, as Linen's and Equinox's GRUCell do."
            )
            return checked(inputs, hidden, lambda _, each: not np.any(each), complaint)
        assert self.spec.cell is not None
        offset = self.spec.cell.forget_offset if gate == "forget" else 0
        dtype = working_dtype(inputs.dtype)

        def share(first: Any, second: Any) -> Any:
            return (first.astype(dtype) + second.astype(dtype) - offset) / count

        return Computed(inputs.shape, dtype, (inputs, hidden), share, True)
