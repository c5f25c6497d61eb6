"""Where a model's parts are in its flow, and which values its author set on purpose.

A *part* is a parameter, or one layer, gate or projection of a leaf that holds several.
The *flow* is the computation as a list of nodes, such as kernels, norms and residual
joins. A *place* is an index into that list, and a *run* is a place at which a kernel is
applied. A kernel that several layers share has several runs.
"""

import math

from jinit._core.geometry import Shape
from jinit._params.context import LayerContext
from jinit._params.param import Param, context_of, spec_of
from jinit._rules.selectors import where
from jinit._schemes.arranged import flax_shape
from jinit.recipes._recipe import NORM_SCALES

KNOWN_KINDS = (
    where(role=("kernel", "recurrent_kernel", "embedding", "bias")) | NORM_SCALES
)
_MOST = 0.6  # of the kernels. Fixup starts half of them at zero, on purpose


def context(part: Param) -> LayerContext:
    """What the computation says of a part. It is blank if none was read."""
    return context_of(part) or LayerContext()


def is_kernel(part: Param) -> bool:
    return part.role in ("kernel", "recurrent_kernel")


def is_query_or_key(part: Param) -> bool:
    return part.projection in ("query", "key")


def output_factor(part: Param) -> float:
    """The fixed number that the model multiplies a layer's output by, without sign."""
    return abs(context(part).output_factor)


def matrix_shape(part: Param) -> Shape:
    """A kernel's inputs and outputs, without its window."""
    return flax_shape(spec_of(part).weight)[-2:]


class ModelParts:
    """The parts that `auto` has a start for, and their places in the flow.

    Attributes:
        parts: All of them.
        flow: The model's flow.
        kernel_at: The kernel or tied table at each run.
        key_at: The key projection at each run that has one.
        parameter_at: The bias, scale or table at each place that reads one.
        last_kernel_at: The kernel that ends the branch of each join.
    """

    def __init__(self, all_parts: list[Param]) -> None:
        parts = [part for part in all_parts if KNOWN_KINDS(part)]
        self.parts = [part for part in parts if part.layer != "lora"]
        flows = [context(part).flow for part in all_parts]
        self.flow = max(flows, key=len, default=())
        self.kernel_at: dict[int, Param] = {}
        self.key_at: dict[int, Param] = {}
        self.parameter_at: dict[int, Param] = {}
        self.last_kernel_at: dict[int, Param] = {}
        # Queries and keys go first, so that a fused kernel's values replace them.
        for part in sorted(self.parts, key=is_query_or_key, reverse=True):
            if not self.is_in_flow(part):
                continue
            layer = context(part)
            self.parameter_at |= dict.fromkeys(layer.reads, part)
            if is_kernel(part) or part.role == "embedding":
                self.kernel_at |= dict.fromkeys(layer.runs, part)
                self.last_kernel_at |= dict.fromkeys(layer.joins, part)
            if is_kernel(part) and part.projection == "key":
                self.key_at |= dict.fromkeys(layer.runs, part)

        carries = [context(part).carry for part in self.with_role("bias")]
        self._highway_count = sum(not carry.is_in_cell for carry in carries if carry)

        # An init whose kernels are mostly constant is a placeholder, and says nothing.
        kernels = [context(part).own_value for part in self.parts if is_kernel(part)]
        tables = [context(part).own_value for part in self.with_role("embedding")]
        weights = kernels or tables
        constant_count = sum(len(value.quantiles) == 1 for value in weights)
        self._is_placeholder = constant_count > _MOST * len(weights)
        # In a model that draws with NumPy, no value depends on a key.
        keyless_count = sum(value.origin == "fixed" for value in kernels)
        self._uses_keys = keyless_count <= _MOST * len(kernels)

    def with_role(self, role: str) -> list[Param]:
        return [part for part in self.parts if part.role == role]

    def is_in_flow(self, part: Param) -> bool:
        """False for a corrected part that comes from another reading of the model."""
        return len(context(part).flow) == len(self.flow)

    def has_usable_value(self, part: Param) -> bool:
        """Whether training could start from the value that the model gives a part."""
        value = context(part).own_value
        is_constant = len(value.quantiles) == 1
        if is_constant and is_kernel(part):
            return self.reason_to_keep(part) is not None
        return value.origin != "absent" and not (is_constant and self._is_placeholder)

    def reason_to_keep(self, part: Param) -> str | None:
        """Why the author seems to have chosen a part's value on purpose, or None."""
        value = context(part).own_value
        if value.origin == "drawn" and context(part).sets_frequencies:
            return "the author's frequencies"
        if value.origin != "fixed":
            return None
        if len(value.quantiles) != 1:
            return "the author's values, from no key" if self._uses_keys else None
        number = value.quantiles[0]
        if is_kernel(part):
            is_chosen = number == 0
        elif part.role == "scale":
            is_chosen = number + part.offset != 1
        else:
            is_chosen = number != 0 or part.role == "embedding"
        if is_chosen and not self._is_placeholder:
            return f"the author's {number:.3g}"
        return None

    def is_kept(self, place: int) -> bool:
        """Whether `auto` leaves the values at this place as the model gives them."""
        part = self.parameter_at.get(place)
        return part is None or self.reason_to_keep(part) is not None

    def number_at(self, place: int) -> float | None:
        """The one number that will fill a parameter or a constant, such as a slope.

        None if its entries differ, or if its value depends on a signal's size.
        """
        node = self.flow[place]
        if node.kind not in ("parameter", "constant"):
            return None
        if self.is_kept(place):
            return node.values[0] if len(node.values) == 1 else None
        part = self.parameter_at[place]
        carry = context(part).carry
        if part.role == "bias" and carry and not carry.is_in_cell:
            return carry.sign * self.carry_logit(carry.is_in_cell) - carry.shift
        if part.role == "scale" and not part.residual:
            return 1.0 - part.offset
        return 0.0 if part.role == "bias" else None

    def carry_logit(self, is_in_cell: bool) -> float:
        """The first logit of a gate that keeps a cell's state, or a layer's input.

        Each of a highway's n layers is to replace about 1/n of the signal.
        """
        return 1.0 if is_in_cell else max(math.log(self._highway_count), 1.0)
