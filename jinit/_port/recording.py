"""What one run of the PyTorch reference leaves behind. Nothing here needs PyTorch."""

from collections.abc import Mapping
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from jinit._port.graph import ForwardGraph, GraphArray

# How a recurrent cell is written out: with the sum of its two biases, with both as they
# are stored, or with their sum and one kernel for the input and the state.
CellForm: TypeAlias = Literal["summed", "separate", "joined"]

_SAMPLE_SIZE = 512


def sample_of(values: np.ndarray) -> np.ndarray:
    """Some entries, from the same places in all arrays of one shape."""
    stride = values.size // _SAMPLE_SIZE | 1  # odd, so as not to hit one feature only
    return np.array(values.flat[::stride])


class AttentionSummary(NamedTuple):
    masked_share: float  # of the attention weights, those that are zero
    spread: float  # the mean standard deviation of one query's logits


def attention_summary(values: np.ndarray) -> AttentionSummary | None:
    """What a softmax's output says of its mask and scale. None for other arrays."""
    if values.ndim < 2 or not values.size or values.min() < 0:
        return None
    rows = np.nan_to_num(values).reshape(-1, values.shape[-1])
    if not np.allclose(np.median(rows.sum(1)), 1, atol=1e-2):
        return None
    logits = np.ma.log(rows[:: len(rows) // _SAMPLE_SIZE | 1])
    return AttentionSummary(np.mean(rows == 0).item(), float(logits.std(1).mean()))


class Assumptions(NamedTuple):
    """What one search takes for granted about how the two models correspond."""

    cell_form: CellForm
    in_order: bool  # both return the outputs of a tuple in the same order
    forced_outputs: Mapping[str, str] = {}  # the reference's output for some of ours


class Recording(ForwardGraph):
    """The reference's graph, with the values that pairing and error messages need."""

    def __init__(self, assumptions: Assumptions) -> None:
        super().__init__()
        self.assumptions = assumptions
        self.values: dict[GraphArray, np.ndarray] = {}  # layers' inputs, and outputs
        self.samples: dict[GraphArray, np.ndarray] = {}  # of all computed data
        self.attention: dict[GraphArray, AttentionSummary | None] = {}  # of softmaxes
        self.has_cells = False

    def add_output(self, name: str, array: GraphArray, values: np.ndarray) -> None:
        self.outputs[name] = array
        self.values[array] = values

    def twins_of(self, name: str) -> list[str]:
        """The outputs of this one's size that come from other weights of like sizes."""

        def sizes(output: GraphArray) -> tuple[int, list[int]]:
            weights = self.weights_in(output.upstream)
            return output.size, sorted(weight.array.size for weight in weights)

        output = self.outputs[name]
        return [
            other_name
            for other_name, other in self.outputs.items()
            if other.upstream != output.upstream and sizes(other) == sizes(output)
        ]
