"""Filling our recurrent cells from PyTorch's.

A cell of PyTorch has four tensors: `weight_ih` and `bias_ih` for the input, `weight_hh`
and `bias_hh` for the state. Each holds all the gates, one below the other. Our cells
may keep their gates apart or in another order, and may have one bias for a gate.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jinit._checkpoints.converting import MisfitError, converted
from jinit._checkpoints.lazy import Computed, Lazy, checked, joined
from jinit._params.spec import Spec
from jinit._params.stock import GRU_GATES, LSTM_GATES
from jinit._random.precision import working_dtype

_GATE_ORDERS = {"lstm": LSTM_GATES, "gru": GRU_GATES}


@dataclasses.dataclass(frozen=True)
class CellLeaf:
    """One leaf of a cell of ours."""

    spec: Spec
    is_recurrent: bool  # for a bias: whether it is added to the state's product
    biased_gates: Sequence[str]  # once for each bias of the cell that a gate has

    @property
    def tensors(self) -> tuple[str, ...]:
        """The names of the tensors in PyTorch's cell that the leaf is made of."""
        if self.spec.role == "bias":
            return ("bias_ih", "bias_hh")
        if self.spec.rows:
            return ("weight_ih", "weight_hh")
        return ("weight_hh",) if self.is_recurrent else ("weight_ih",)

    def values(self, tensors: Sequence[Lazy]) -> Lazy:
        """The leaf's values, from the tensors that `self.tensors` names."""
        spec, gates = self.spec, self.spec.gates or [""]
        assert spec.cell is not None
        if spec.cell.resets_first:
            raise MisfitError(
                "this GRU resets its state before the matrix, and PyTorch's after it, "
                "so no weights make the two agree. Write the cell as PyTorch does"
            )
        if len({(tensor.ndim, tensor.shape[:1]) for tensor in tensors}) > 1:
            raise MisfitError
        if spec.role == "bias":
            blocks = [self._bias(gate, *tensors) for gate in gates]
        elif tensors[0].ndim < 2:
            raise MisfitError
        else:
            blocks = [self._rows_of(gate, joined(tensors, 1)) for gate in gates]
        return converted(joined(blocks, 0), spec, "torch")

    def _rows_of(self, gate: str, tensor: Lazy) -> Lazy:
        """One gate's rows of a tensor that holds all gates."""
        order = _GATE_ORDERS.get(self.spec.layer, ("",))
        if gate not in order or not tensor.ndim or tensor.shape[0] % len(order):
            raise MisfitError
        size, number = tensor.shape[0] // len(order), order.index(gate)
        return tensor.cut(0, number * size, (number + 1) * size)

    def _bias(self, gate: str, *biases: Lazy) -> Lazy:
        """Our bias for one gate: its share of the sum of PyTorch's two."""
        of_input, of_state = (self._rows_of(gate, bias) for bias in biases)
        count = self.biased_gates.count(gate)
        # In a GRU's n gate the two don't add up: the reset gate multiplies one.
        if gate == "new" and count > 1:
            return of_state if self.is_recurrent else of_input
        if gate == "new":
            complaint = (
                "PyTorch's GRU has a second bias in its n gate, inside the reset, and "
                "this one is not zero. Our cell has no place for it: use one that "
                "has, as Linen's and Equinox's GRUCell do."
            )
            return checked(
                of_input, [of_state], lambda _, bias: not bias.any(), complaint
            )
        assert self.spec.cell is not None
        offset = self.spec.cell.forget_offset if gate == "forget" else 0
        dtype = working_dtype(of_input.dtype)

        def share(first: Any, second: Any) -> Any:
            return (first.astype(dtype) + second.astype(dtype) - offset) / count

        return Computed(of_input.shape, dtype, (of_input, of_state), share, True)
