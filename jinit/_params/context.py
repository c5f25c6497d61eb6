"""Where a layer sits in its model, as the computation shows.

A context also holds the model's *flow*: a short list of the places where a signal gets
a new size, such as kernels, norms and joins, with a formula for all that lies between.
It is plain data, so a recipe can follow sizes through a model without its graph.

A signal's *size* is the root mean square of its entries. A *join* is the sum in which
a residual branch is added to the *stream*, the signal that runs past the branches.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple, TypeAlias

from jinit._jax.primitives import Operation, compute
from jinit._params.wiring import Wiring

FlowKind: TypeAlias = Literal[
    "input",  # or anything that is made of inputs alone
    "constant",  # or noise
    "parameter",  # a bias, a scale, the rows of a table: any but a kernel
    "kernel",
    "norm",
    "centring",  # its input less the mean
    "join",  # its inputs are the whole sum, and the stream alone
    "scores",  # its inputs are queries and keys
    "attention",  # its input is the values
    "units",  # some of a layer's units, which are independent of the others
    "states",  # of a cell over a sequence. Its input is the last that was read
    "concat",
    "max",
    "copy",  # a result that is used more than once
    "unknown",
]


class Formula(NamedTuple):
    """A function of arrays, entry by entry.

    Each step is an operation and the places of its operands: first come the arguments,
    and then the steps' results.
    """

    steps: tuple[tuple[Operation, tuple[int, ...]], ...]

    def __call__(self, *arguments: Any) -> Any:
        """Runs the steps in order, and returns the last one's result."""
        values = list(arguments)
        for operation, places in self.steps:
            values.append(compute(operation, [values[place] for place in places]))
        return values[-1]


class FlowInput(NamedTuple):
    """A formula, and the places in the flow that give its arguments."""

    formula: Formula
    sources: tuple[int, ...]


class FlowNode(NamedTuple):
    """A place where a signal gets a new size.

    Attributes:
        kind: What happens there.
        inputs: What it takes.
        number: A norm's size, the factor on a join's stream, how many entries a kernel
            or a maximum takes, the size of scores for inputs of size 1, or which half
            of a layer's units it is.
        values: The quantiles of a constant or of a parameter's own value, if known. For
            a concatenation, the sizes of its pieces.
        repeats: How many steps of a long loop it stands for.
    """

    kind: FlowKind
    inputs: tuple[FlowInput, ...] = ()
    number: float = 1.0
    values: tuple[float, ...] = ()
    repeats: float = 1

    @property
    def sources(self) -> list[int]:
        """The places in the flow that any of its inputs takes."""
        return list(itertools.chain(*(part.sources for part in self.inputs)))


class OwnValue(NamedTuple):
    """The value that the model itself gives a leaf."""

    # "fixed" comes from no key. "absent" is a leaf of which only the shape is given.
    origin: Literal["drawn", "fixed", "absent"]
    quantiles: tuple[float, ...] = ()  # one if all entries are equal; none if unknown


class FlatImage(NamedTuple):
    """An image whose channels and pixels lie along one axis."""

    channels: int
    pixels: int
    channels_first: bool | None  # else last. None if no library's custom tells


class CarryGate(NamedTuple):
    """The entries of a bias whose sigmoid keeps a state, or a layer's input."""

    entries: tuple[tuple[int, ...], ...]  # along each axis that is longer than 1
    sign: int  # -1 if a lower bias keeps more
    shift: float  # what the model adds to them
    is_in_cell: bool


def _not_compared(default: Any) -> Any:
    """A dataclass field that `==`, `hash` and `repr` leave out."""
    return dataclasses.field(default=default, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class LayerContext:
    """What the computation says of one layer's parameter. A bias has its layer's."""

    projection: str | None = None  # its job in a block, such as "query" or "up"
    residual: bool = False  # it ends a branch that is added to the stream
    depth: int | None = None  # the number of its branch, from 0 in running order
    head: bool = False  # its layer gives the model's output

    order: int = _not_compared(0)  # grows in running order
    # Its layer's number in running order, from 0 and also from -1 at the end.
    numbers: frozenset[int] = _not_compared(frozenset())
    level: int = 0  # the most kernels on a way from the input, this one included
    turns: int = 1  # how many times the layer runs, one after the other
    head_size: int | None = None  # for queries and keys
    is_strided: bool = False
    # The units of an up projection that pass a nonlinearity, each as (axis, index).
    activated: frozenset[tuple[int, int]] = _not_compared(frozenset())
    # The leaf's axes that run along a flattened image, each with that image.
    flat_images: tuple[tuple[int, FlatImage], ...] = ()
    grid: tuple[int, ...] = ()  # of a position table: the image that it is added to
    carry: CarryGate | None = None
    sets_frequencies: bool = False  # it takes the model's inputs to a sine or a cosine
    is_in_logits: bool = False  # it is added to an attention's logits

    # The fixed number that the model multiplies the weight by. NaN if an array or a
    # function of parameters does.
    multiplier: float = 1.0
    output_factor: float = 1.0  # the one on its layer's output, as √D on an embedding
    activation: str = "linear"  # the kind of curve that its output then goes through
    slope: float = 1.0  # of that curve, at 0
    head_factor: float = 1.0  # all fixed numbers on a head's input, weight and output

    own_value: OwnValue = _not_compared(OwnValue("absent"))  # noqa: RUF009
    flow: tuple[FlowNode, ...] = _not_compared(())  # the whole model's
    # The wiring of the whole model's hidden layers, by their kernels' paths.
    hidden_layers: Mapping[str, Wiring] | None = _not_compared(None)
    # Places in the flow: each run of the layer's kernel, each use of this parameter if
    # it is no kernel, and each join that takes the layer's output.
    runs: tuple[int, ...] = _not_compared(())
    reads: tuple[int, ...] = _not_compared(())
    joins: tuple[int, ...] = _not_compared(())
