"""What each of JAX's primitives computes, as one of a few kinds of operation.

Whatever reads a model sees only the `Operation`s of this table, so no other file needs
a primitive's name. A primitive that is not listed is of the kind "unknown".
"""

import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import scipy

Dims: TypeAlias = tuple[int, ...]
# For each dimension of an operand, the result's dimension that it becomes, if any.
Destinations: TypeAlias = tuple[int | None, ...]
OperationKind: TypeAlias = Literal[
    # Arrays that are not computed.
    "parameter", "statistic", "input", "constant", "random", "uniform",
    # Rearrangements of one array, and of several.
    "move", "slice", "reshape", "pick", "concat", "insert",
    # Entry by entry.
    "linear", "product", "select", "elementwise",
    # Over many entries.
    "dot", "conv", "sum", "max", "top",
    # The graph's builder replaces these with the kinds above.
    "call", "loop", "cond", "copy", "split", "stack", "tile", "scatter",
    "unknown",
]  # fmt: skip


class ConvWindow(NamedTuple):
    """How a convolution slides. The tuples have an entry for each spatial dimension."""

    groups: int
    strides: Dims
    padding: tuple[tuple[int, int], ...]
    dilation: Dims
    input_dilation: Dims
    data_dims: Dims
    kernel_dims: Dims


class Operation(NamedTuple):
    """What an equation computes. Each kind sets only the fields that it needs."""

    kind: OperationKind
    function: str = ""  # its key in FUNCTIONS, if it works entry by entry
    # For each operand. If there are none, every dimension stays where it is.
    destinations: tuple[Destinations, ...] = ()
    # For each operand, the dimensions that are summed over, reduced or indexed.
    consumed: tuple[Dims, ...] = ()
    # Those of a linear form, or a product's exponents. A minimum is a "max" with (-1,).
    coefficients: tuple[float, ...] = ()
    shift: float = 0.0  # what a linear form adds
    entries: float = 1.0  # how many a sum or a maximum takes; NaN if unknown
    axis: int | None = None  # of a concatenation, a stack, a split or a running sum
    sizes: Dims = ()  # of a split's pieces, a tile's repeats, a pick, a pooling window
    starts: Dims = ()  # of a slice; for a pick, the dimensions that its index sets
    strides: Dims = ()
    flipped: Dims = ()
    padding: tuple[tuple[int, int], ...] = ()
    window: ConvWindow | None = None
    exponent: float | None = None  # a last operand that the equation holds itself
    stops_gradient: bool = False
    is_scanned: bool = False  # a slice that a loop takes for one of its steps


class Loop(NamedTuple):
    """A loop's operands: those of its condition, constants, carries, scanned arrays."""

    body: Any
    constants: slice
    carries: slice
    length: int | None = None  # None: it runs while its condition holds
    is_reversed: bool = False
    condition: Any = None


def _in_scipy(name: str) -> Callable[..., Any]:
    """SciPy's special functions are slow to import, so this waits for the first use."""
    return lambda *operands: getattr(scipy.special, name)(*operands)


_SAME_IN_NUMPY = (
    "abs acos acosh asin asinh atan atan2 atanh cbrt ceil conj cos cosh exp exp2 expm1 "
    "floor log log1p log2 real round sign sin sinh sqrt square tan tanh"
)
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_IN_NUMPY.split()},
    "and": lambda left, right: np.int64(left) & np.int64(right),
    "clamp": lambda low, values, high: np.clip(values, low, high),
    "convert_element_type": np.trunc,  # only a cast from floats to integers computes
    "div": np.divide,
    "eq": np.equal,
    "erf": _in_scipy("erf"),
    "erf_inv": _in_scipy("erfinv"),
    "erfc": _in_scipy("erfc"),
    "ge": np.greater_equal,
    "gt": np.greater,
    "is_finite": np.isfinite,
    "le": np.less_equal,
    "lgamma": _in_scipy("gammaln"),
    "logistic": lambda values: (1 + np.tanh(values / 2)) / 2,
    "lt": np.less,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "not": np.logical_not,
    "one_minus_square": lambda values: 1 - np.square(values),
    "or": lambda left, right: np.int64(left) | np.int64(right),
    "pow": np.float_power,
    "rem": np.fmod,
    "rsqrt": lambda values: 1 / np.sqrt(values),
    "select_n": lambda which, *cases: np.choose(np.int64(which), cases, mode="clip"),
}
PERIODIC = frozenset({"sin", "cos"})
PRODUCT = Operation("product", "mul", coefficients=(1, 1))
SELECT = Operation("select", "select_n")
SQUARE = Operation("elementwise", "square")
EQUALITY = Operation("elementwise", "eq")
CONSTANT = Operation("constant")
RANDOM = Operation("random")
RESHAPE = Operation("reshape")
UNKNOWN = Operation("unknown")


def compute(operation: Operation, operands: Sequence[Any]) -> Any:
    """An operation's result in NumPy, if the entries it pools or moves are equal."""
    if operation.function:
        return np.asarray(FUNCTIONS[operation.function](*operands), float)
    if operation.kind == "linear":
        total = operation.shift
        for coefficient, operand in zip(operation.coefficients, operands, strict=True):
            total = total + coefficient * operand
        return total
    if operation.kind == "sum":
        return operation.entries * operands[0]
    if operation.kind == "dot":
        return operation.entries * operands[0] * operands[1]
    return operands[0]


def without_dims(rank: int, dropped: Sequence[int]) -> Destinations:
    """Where the dimensions go when some of them are dropped."""
    kept = [dim for dim in range(rank) if dim not in dropped]
    return _destinations(rank, kept, range(len(kept)))


def _destinations(rank: int, dims: Sequence[int], targets: Any) -> Destinations:
    """Sends each of `dims` to its target, and drops the other dimensions."""
    target_of = dict(zip(dims, targets, strict=True))
    return tuple(target_of.get(dim) for dim in range(rank))


def _shape(equation: Any, operand: int = 0) -> Dims:
    return tuple(equation.invars[operand].aval.shape)


def _cast(equation: Any) -> Operation:
    """A cast computes only if it rounds floats, or tests whether they are 0."""
    was_whole = equation.invars[0].aval.dtype.kind in "biu"
    new_kind = equation.outvars[0].aval.dtype.kind
    if new_kind == "b":
        return Operation("elementwise", "ne", exponent=0.0)
    if new_kind in "iu" and not was_whole:
        return Operation("elementwise", "convert_element_type")
    if new_kind not in "iu" and was_whole:
        return Operation("move")
    return Operation("copy")


def _moved(destinations: Any) -> Operation:
    return Operation("move", destinations=(tuple(destinations),))


def _reshape(equation: Any) -> Operation:
    """A reshape has destinations if it transposes first, as for a conv under vmap."""
    order = equation.params["dimensions"]
    if not order:
        return RESHAPE
    return Operation("reshape", destinations=(tuple(np.argsort(order).tolist()),))


def _slice(equation: Any) -> Operation:
    starts = tuple(map(int, equation.params["start_indices"]))
    return Operation("slice", starts=starts, strides=equation.params["strides"] or ())


def _pad(equation: Any) -> Operation:
    config = equation.params["padding_config"]
    return Operation("concat", padding=tuple((low, high) for low, high, _ in config))


def _split(equation: Any) -> Operation:
    sizes = tuple(map(int, equation.params.get("sizes", ())))
    return Operation("split", axis=equation.params["axis"], sizes=sizes)


def _dynamic_slice(equation: Any) -> Operation:
    sizes = tuple(equation.params["slice_sizes"])
    return Operation("pick", sizes=sizes, starts=tuple(range(len(sizes))))


def _gather(equation: Any) -> Operation:
    numbers = equation.params["dimension_numbers"]
    sizes = tuple(equation.params["slice_sizes"])
    shape = _shape(equation)
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = [dim for dim in range(len(shape)) if dim not in dropped]
    starts = tuple(numbers.start_index_map)
    indexed = tuple(dim for dim in starts if sizes[dim] < shape[dim] or shape[dim] == 1)
    destinations = (_destinations(len(shape), kept, numbers.offset_dims),)
    return Operation("pick", "", destinations, (indexed,), sizes=sizes, starts=starts)


def _scatter_add(equation: Any) -> Operation:
    """A scatter, whose `entries` says how many updates land on an entry on average."""
    numbers = equation.params["dimension_numbers"]
    target, updates = _shape(equation), _shape(equation, 2)
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    kept = [dim for dim in range(len(target)) if dim not in dropped]
    destinations = _destinations(len(updates), numbers.update_window_dims, kept)
    count = math.prod(updates) / max(math.prod(target), 1)
    return Operation("scatter", destinations=(destinations,), entries=count)


def _reduction(equation: Any, kind: OperationKind = "sum") -> Operation:
    shape = _shape(equation)
    # Under vmap a named axis has become a number. Any other has one member here.
    axes = equation.params["axes"]
    dims = tuple(int(dim) for dim in axes if isinstance(dim, int | np.integer))
    count = math.prod(shape[dim] for dim in dims)
    destinations = without_dims(len(shape), dims)
    return Operation(kind, "", (destinations,), (dims,), entries=count)


def _pooling(equation: Any, kind: OperationKind = "sum") -> Operation:
    window = tuple(equation.params["window_dimensions"])
    return Operation(kind, entries=math.prod(window), sizes=window)


def _dot(equation: Any, numbers: Any = None, groups: Dims = ()) -> Operation:
    """A dot, or a product if it sums over nothing.

    `groups` are dimensions of the right operand that hold one matrix for each group.
    """
    summed, batch = numbers or equation.params["dimension_numbers"]
    destinations = []
    next_dim = len(batch[0])
    for side, dropped in enumerate([summed[0], (*summed[1], *groups)]):
        rank = len(_shape(equation, side))
        free = [dim for dim in range(rank) if dim not in (*dropped, *batch[side])]
        targets = [*range(len(batch[side])), *range(next_dim, next_dim + len(free))]
        destinations.append(_destinations(rank, [*batch[side], *free], targets))
        next_dim += len(free)
    if not summed[0]:
        if destinations == [tuple(range(next_dim))] * 2:
            return PRODUCT
        return PRODUCT._replace(destinations=tuple(destinations))
    count = math.prod(_shape(equation)[dim] for dim in summed[0])
    consumed = (tuple(summed[0]), tuple(summed[1]))
    return Operation("dot", "", tuple(destinations), consumed, entries=count)


def _ragged_dot(equation: Any) -> Operation:
    numbers = equation.params["ragged_dot_dimension_numbers"]
    groups = tuple(numbers.rhs_group_dimensions)
    return _dot(equation, numbers.dot_dimension_numbers, groups)


def _conv(equation: Any) -> Operation:
    params = equation.params
    data, kernel, result = params["dimension_numbers"]
    window = ConvWindow(
        params["feature_group_count"],
        params["window_strides"],
        params["padding"],
        params["rhs_dilation"],
        params["lhs_dilation"],
        data[2:],
        kernel[2:],
    )
    of_data = _destinations(len(data), data, result)
    of_kernel = _destinations(len(kernel), kernel[:1], result[1:2])
    consumed = (data[1:2], kernel[1:2])
    return Operation("conv", "", (of_data, of_kernel), consumed, window=window)


def _call(equation: Any) -> Operation:
    if equation.params.get("name") == "_resize":
        # An interpolation keeps what its axes mean, as a slice of them does.
        return Operation("slice", starts=(0,) * len(_shape(equation)), entries=math.nan)
    return Operation("call")


_COPIES = (
    "copy device_put name optimization_barrier reduce_precision reshard "
    "sharding_constraint"
)
_CUSTOM_CALLS = {"custom_jvp_call", "custom_vjp_call"}
# These do nothing but call another jaxpr.
CALLS = {"jit", "closed_call", "eval_jaxpr", "remat2", *_CUSTOM_CALLS}
TABLE: dict[str, Operation | Callable[[Any], Operation]] = {
    **{name: Operation("elementwise", name) for name in FUNCTIONS},
    **dict.fromkeys(_COPIES.split(), Operation("copy")),
    **dict.fromkeys(CALLS, _call),
    "scan": Operation("loop"),
    "while": Operation("loop"),
    "cond": Operation("cond"),
    "iota": lambda eq: Operation("constant", axis=eq.params["dimension"]),
    "random_bits": RANDOM,
    "bitcast_convert_type": Operation("uniform"),  # of random bits: floats in [1, 2)
    "convert_element_type": _cast,
    "stop_gradient": Operation("move", stops_gradient=True),
    "broadcast_in_dim": lambda eq: _moved(eq.params["broadcast_dimensions"]),
    "transpose": lambda eq: _moved(np.argsort(eq.params["permutation"]).tolist()),
    "squeeze": lambda eq: _moved(
        without_dims(len(_shape(eq)), eq.params["dimensions"])
    ),
    "rev": lambda eq: Operation("move", flipped=tuple(eq.params["dimensions"])),
    "tile": lambda eq: Operation("tile", sizes=tuple(eq.params["reps"])),
    "reshape": _reshape,
    "slice": _slice,
    "split": _split,
    "unstack": _split,
    "dynamic_slice": _dynamic_slice,
    "gather": _gather,
    "concatenate": lambda eq: Operation("concat", axis=eq.params["dimension"]),
    "stack": lambda eq: Operation("stack", axis=eq.params["axis"]),
    "pad": _pad,
    "dynamic_update_slice": Operation("insert"),
    "scatter": Operation("insert"),
    "add": Operation("linear", coefficients=(1, 1)),
    "add_any": Operation("linear", coefficients=(1, 1)),
    "sub": Operation("linear", coefficients=(1, -1)),
    "neg": Operation("linear", coefficients=(-1,)),
    "scatter-add": _scatter_add,
    "scatter-sub": lambda eq: _scatter_add(eq)._replace(coefficients=(1, -1)),
    "mul": PRODUCT,
    "div": Operation("product", "div", coefficients=(1, -1)),
    "integer_pow": lambda eq: Operation("elementwise", "pow", exponent=eq.params["y"]),
    "select_n": SELECT,
    "dot_general": _dot,
    "ragged_dot_general": _ragged_dot,
    "conv_general_dilated": _conv,
    "reduce_sum": _reduction,
    "psum": _reduction,
    "reduce_window_sum": _pooling,
    "cumsum": lambda eq: Operation("sum", entries=math.nan, axis=eq.params["axis"]),
    "reduce_max": lambda eq: _reduction(eq, "max"),
    "reduce_window_max": lambda eq: _pooling(eq, "max"),
    "reduce_min": lambda eq: _reduction(eq, "max")._replace(coefficients=(-1,)),
    "reduce_window_min": lambda eq: _pooling(eq, "max")._replace(coefficients=(-1,)),
    "top_k": Operation("top"),
}


# The engine replays primitives and doesn't read them, so it sorts them by what it may
# rearrange. It handles these one by one. Each member equals its name in lower case.
Prim = enum.StrEnum(
    "Prim",
    "ADD BROADCAST_IN_DIM CONCATENATE CONVERT_ELEMENT_TYPE ERF_INV RANDOM_BITS "
    "RANDOM_FOLD_IN RANDOM_SPLIT RANDOM_UNWRAP RANDOM_WRAP RESHAPE SCAN SELECT_N "
    "SHARD_MAP SLICE SQUEEZE TRANSPOSE UNSTACK WHILE",
)
ELEMENTWISE = frozenset(
    "abs add and bitcast_convert_type ceil clamp complex convert_element_type cos div "
    "eq erf erf_inv exp expm1 floor ge gt integer_pow is_finite le log log1p logistic "
    "lt max min mul ne neg nextafter not or pow reduce_precision rem round rsqrt "
    "select_n shift_left shift_right_arithmetic shift_right_logical sign sin sqrt "
    "square sub tan tanh xor".split()
)
# With the elementwise ones, these need only a few input elements for each output.
LOCAL = ELEMENTWISE | set(
    "broadcast_in_dim concatenate iota reshape slice squeeze stack transpose unstack "
    "random_unwrap random_wrap".split()
)
# With one array and scalars for operands, these only shift, scale or clip the array.
SCALING = {"add", "clamp", "div", "max", "min", "mul", "neg", "sub"}
TRANSCENDENTAL = set("cos exp expm1 log log1p logistic pow sin tan tanh".split())
# These are slow unless the compiler knows their second operand.
NEEDS_CONSTANT = {"pow", "rem", "shift_left", "shift_right_logical"}
# These give their operand a sharding.
RESHARDING = {"reshard", "sharding_constraint"}
# These change no value.
IDENTITIES = RESHARDING | {"copy", "device_put", "name", "stop_gradient"}
# The names of the primitives that make or use keys begin so.
RANDOM_PREFIX = "random_"


def operation_of(equation: Any) -> Operation:
    """What an equation of a jaxpr computes."""
    entry = TABLE.get(equation.primitive.name, UNKNOWN)
    if isinstance(entry, Operation):
        return entry
    return entry(equation)


def _scan_counts(params: dict[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many carries."""
    if "num_consts" in params:
        return params["num_consts"], params["num_carry"]
    # Newer versions of JAX keep the operands in three groups.
    constants, carries, _ = params["ft_in"].unpack()
    return len(constants), len(carries)


def loop_of(equation: Any) -> Loop:
    """The parts of an equation whose kind is "loop"."""
    params = equation.params
    if equation.primitive.name == "scan":
        first, count = _scan_counts(params)
        operands = slice(first), slice(first, first + count)
        return Loop(params["jaxpr"], *operands, params["length"], params["reverse"])
    first = params["cond_nconsts"] + params["body_nconsts"]
    operands = slice(params["cond_nconsts"], first), slice(first, len(equation.invars))
    return Loop(params["body_jaxpr"], *operands, condition=params["cond_jaxpr"])


def has_custom_derivative(equation: Any) -> bool:
    """Whether an equation is a call with a derivative of its author's."""
    return equation.primitive.name in _CUSTOM_CALLS


def is_sampler(equation: Any) -> bool:
    """Whether an equation calls one of the samplers that initializers mostly use."""
    return equation.params.get("name") in ("_normal", "_uniform", "_truncated_normal")
