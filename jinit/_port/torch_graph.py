"""Recording the PyTorch model's forward pass as a graph.

A `TorchFunctionMode` sees every function that is called on tensors. Forward hooks would
miss bare parameters, and what happens inside `MultiheadAttention`.
"""

import functools
import string
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils.weak import WeakIdKeyDictionary

from jinit._core.geometry import Shape
from jinit._jax.primitives import UNKNOWN, ConvWindow, Operation
from jinit._port import formula
from jinit._port.formula import TensorFormula
from jinit._port.graph import ENTRYWISE, GraphArray, GraphStep, StepKind
from jinit._port.recording import Recording, attention_summary, sample_of
from jinit._port.torch_layers import CELLS, CONVOLUTIONS, TRANSPOSED, WRITTEN_OUT

_MOVES = (
    "T mT t transpose permute swapaxes swapdims movedim moveaxis view reshape flatten "
    "unflatten squeeze unsqueeze expand broadcast_to repeat repeat_interleave tile "
    "flip roll getitem narrow select chunk split split_with_sizes tensor_split unbind"
)
# Their result has the first input's values, or none of its values.
_COPIES = "contiguous clone detach data to float double type type_as dropout".split()
_FRESH = ("new_", "zeros_like", "ones_like", "full_like", "empty_like")
_KINDS: dict[str, StepKind] = {
    **dict.fromkeys(_MOVES.split(), "move"),
    **dict.fromkeys(["cat", "concat", "concatenate", "stack"], "join"),
    **dict.fromkeys(["add", "radd", "iadd"], "add"),
    **dict.fromkeys(["sub", "rsub", "isub", "neg"], "subtract"),
    **dict.fromkeys(["mul", "rmul", "imul"], "multiply"),
    **dict.fromkeys(["div", "truediv", "itruediv", "true_divide"], "divide"),
}


def tensors_in(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """The tensors in nested tuples, lists and dicts, each with its path."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_in(item, f"{name}/{key}")
    elif isinstance(value, tuple | list):
        keys = getattr(value, "_fields", range(len(value)))
        for key, item in zip(keys, value, strict=True):
            yield from tensors_in(item, f"{name}/{key}")


def as_numpy(tensor: Any) -> np.ndarray:
    """A view where NumPy has the dtype, and else a copy in float32."""
    tensor = tensor.detach().cpu()
    if tensor.is_floating_point() and tensor.dtype.itemsize < 4:
        tensor = tensor.float()
    return np.asarray(tensor.resolve_conj().numpy())


class Recorder(TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, it adds each call on tensors to a graph.

    Args:
        graph: An empty recording, to be filled.
        weights: The module's tensors, by name.
        values: The same in NumPy, and the plain kernels that weight norms make.
        folded: For each such kernel, the names of its direction and its magnitude.
        inputs: The module's arguments.
    """

    def __init__(
        self,
        graph: Recording,
        weights: Mapping[str, Any],
        values: Mapping[str, np.ndarray],
        folded: Mapping[str, Sequence[str]],
        inputs: Any,
    ) -> None:
        super().__init__()
        self.graph, self._values = graph, values
        self._arrays: Any = WeakIdKeyDictionary()  # what each tensor is in the graph
        self._derived: dict[str, Any] = {}  # by the texts of their formulas
        self._folded_names = {
            id(weights[direction]): name for name, (direction, _) in folded.items()
        }
        for name, weight in weights.items():
            self._arrays[weight] = GraphArray(tuple(weight.shape))
            graph.add_weight(name, self._arrays[weight])
        for _, tensor in tensors_in(inputs):
            self._arrays[tensor] = GraphArray(tuple(tensor.shape), is_data=True)

    def merged(self, combine: Callable[..., TensorFormula], *weights: Any) -> Any:
        """A new weight, whose formula is `combine` of these weights' formulas."""
        formulas = [self._arrays[tensor].weight.formula for tensor in weights]
        return self._derived_weight(combine(*formulas))

    def _derived_weight(self, source: TensorFormula) -> Any:
        """The tensor that a formula gives. It counts as a weight of its own."""
        if source.text not in self._derived:
            tensor = torch.tensor(source.evaluate(self._values))
            self._derived[source.text] = tensor
            self._arrays[tensor] = GraphArray(source.shape)
            name = " and ".join(source.tensor_names)
            self.graph.add_weight(name, self._arrays[tensor], source)
        return self._derived[source.text]

    def finish(self, output: Any) -> Recording:
        """Adds what the module has returned, and completes the graph."""
        for name, tensor in tensors_in(output):
            self.graph.add_output(name, self._array_of(tensor), as_numpy(tensor))
        self.graph.link_readers()
        self.graph.mark_upstream()
        return self.graph

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Runs a call and records it. A fused function is run as its plain steps."""
        kwargs = kwargs or {}
        if func.__name__ == "_weight_norm" and id(args[0]) in self._folded_names:
            name = self._folded_names[id(args[0])]
            return self._derived_weight(formula.tensor(name, tuple(args[0].shape)))
        result = NotImplemented
        with self:  # PyTorch leaves the mode while it calls this method.
            if func is functional.multi_head_attention_forward:
                result = redispatch_function(func, types, args, kwargs)
            elif func in WRITTEN_OUT:
                result = WRITTEN_OUT[func](*args, **kwargs)
            elif func in CELLS:
                self.graph.has_cells = True
                result = CELLS[func](self, *args, **kwargs)
        if result is NotImplemented:
            result = func(*args, **kwargs)
            self._record(func, args, kwargs, result)
        return result

    def _array_of(self, tensor: Any) -> GraphArray:
        """What a tensor is in the graph now. An unknown one is a constant."""
        array: GraphArray | None = self._arrays.get(tensor)
        if array is None:
            array = GraphArray(tuple(tensor.shape))
            if array.size == 1 and tensor.is_floating_point():
                array.scalar = tensor.item()
        return array

    def _record(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Adds the step for a call, unless it only copies or makes a constant."""
        name = func.__name__
        if name == "__get__":  # a property, such as T
            name = func.__self__.__name__
        name = name.strip("_")
        if name == "setitem":
            result = args[0]
        operands = [tensor for _, tensor in tensors_in((args, kwargs))]
        results = [tensor for _, tensor in tensors_in(result)]
        is_constant = not any(tensor in self._arrays for tensor in operands)
        if is_constant or not results or name.startswith(_FRESH):
            return
        if name in _COPIES:
            if operands[0] in self._arrays:
                self._arrays[result] = self._arrays[operands[0]]
            return

        step = GraphStep("other", name, list(map(self._array_of, operands)))
        shapes = [tuple(tensor.shape) for tensor in results]
        step.contraction = _contraction_of(func, name, args, kwargs)
        if step.contraction is not UNKNOWN:
            step.kind = "contract"
            self._keep_layer_input(step, operands)
            window = step.contraction.window
            if window is not None and func in TRANSPOSED:
                step.inputs[1] = self._add_direct_kernel(step.inputs[1], window.groups)
        elif name == "view_as_complex":
            self._add_pairs(step.inputs[0])
        else:
            _describe(step, func, args, kwargs, shapes)

        arrays = self.graph.add_step(step, shapes)
        for tensor, array in zip(results, arrays, strict=True):
            self._arrays[tensor] = array
            if array.is_data and tensor.is_floating_point():
                self.graph.samples[array] = sample_of(as_numpy(tensor))
        if name == "softmax":
            self.graph.attention[arrays[0]] = attention_summary(as_numpy(result))

    def _keep_layer_input(self, step: GraphStep, operands: Sequence[Any]) -> None:
        """Keeps the values of a contraction's operand, if the other may be a kernel."""
        for side, array in enumerate(step.inputs):
            other = step.inputs[1 - side]
            is_constant = other.step is None and other.weight is None
            if not (is_constant or other.is_data or array in self.graph.values):
                self.graph.values[array] = as_numpy(operands[side]).copy()

    def _add_direct_kernel(self, kernel: GraphArray, groups: int) -> GraphArray:
        """The kernel of the plain convolution that a transposed one amounts to."""
        inputs, outputs, *window = kernel.shape
        shape = (groups * outputs, inputs // groups, *window)

        def run(operands: Sequence[Any]) -> list[Any]:
            grouped = operands[0].reshape(groups, -1, outputs, *window)
            direct = grouped.swapaxes(1, 2).reshape(shape)
            return [np.flip(direct, tuple(range(2, len(shape))))]

        return self.graph.add_step(GraphStep("move", "flip", [kernel], run), [shape])[0]

    def _add_pairs(self, pairs: GraphArray) -> None:
        """Notes that a complex view parts neighbours into real and imaginary."""
        step = GraphStep("move", "unbind", [pairs])
        step.run = lambda operands: [operands[0][..., 0], operands[0][..., 1]]
        self.graph.add_step(step, [pairs.shape[:-1]] * 2)


def _describe(
    step: GraphStep, func: Any, args: Any, kwargs: Any, shapes: Sequence[Shape]
) -> None:
    """Sets the kind of a step that is no contraction. Moves and joins get a `run`."""
    if step.name in ("view_as", "reshape_as", "expand_as"):
        step.name = step.name.removesuffix("_as")
        func = getattr(torch.Tensor, step.name)
        args, step.inputs = (args[0], shapes[0]), step.inputs[:1]
    step.kind = _KINDS.get(step.name, "other")
    if step.kind == "move":
        is_lookup = any(index.is_data for index in step.inputs[1:])
        if is_lookup or not args or isinstance(args[-1], torch.dtype):
            step.kind = "other"
        else:
            step.inputs = step.inputs[:1]
            step.run = functools.partial(_move, func, args[1:], kwargs)
    elif step.kind == "join":
        axis = args[1] if args[1:] else kwargs.get("dim", kwargs.get("axis", 0))
        join: Any = np.stack if step.name == "stack" else np.concatenate
        step.run = lambda operands: [join(operands, axis)]
    elif step.kind in ENTRYWISE:
        numbers = [arg for arg in args if isinstance(arg, int | float)]
        step.inputs += [GraphArray((), scalar=float(number)) for number in numbers]
    elif len(step.inputs) == 1 and shapes == [step.inputs[0].shape]:
        step.kind = "function"


def _move(func: Any, args: Any, kwargs: Any, operands: Sequence[Any]) -> list[Any]:
    """Repeats one of PyTorch's rearrangements on a NumPy array."""
    labels = torch.from_numpy(np.require(operands[0], requirements=["C", "W"]))
    return [tensor.numpy() for _, tensor in tensors_in(func(labels, *args, **kwargs))]


def _contraction_of(func: Any, name: str, args: Any, kwargs: Any) -> Operation:
    """A matrix product or a convolution as JAX would have it, or else `UNKNOWN`."""
    if func in CONVOLUTIONS and len(args) >= 2:
        return _convolution(_window(*args, **kwargs))
    if func in TRANSPOSED and len(args) >= 2:
        return _convolution(_transposed_window(*args, **kwargs))
    if name in ("matmul", "mm", "bmm", "mv") and len(args) == 2:
        rows = "i" if args[0].ndim > 1 else ""
        columns = "j" if args[1].ndim > 1 else ""
        return _einsum(f"...{rows}k,...k{columns}->...{rows}{columns}", *args)
    if name == "einsum" and isinstance(args[0], str) and "->" in args[0]:
        operands = [tensor for _, tensor in tensors_in(args)]
        if len(operands) == 2:
            return _einsum(args[0], *operands)
    return UNKNOWN


def _einsum(equation: str, left: Any, right: Any) -> Operation:
    """Which axes of two operands an equation sums over, and where the others go."""
    inputs, result = equation.replace(" ", "").split("->")
    # Digits stand for the axes under "...", counted from the right.
    subscripts, longest = [], ""
    for letters, operand in zip(inputs.split(","), (left, right), strict=True):
        hidden = string.digits[: operand.ndim - len(letters.replace("...", ""))][::-1]
        subscripts.append(letters.replace("...", hidden))
        longest = max(longest, hidden, key=len)
    result = result.replace("...", longest)
    shared = set(subscripts[0]) & set(subscripts[1]) - set(result)
    summed_letters = [letter for letter in subscripts[0] if letter in shared]
    axis_of = {letter: axis for axis, letter in enumerate(result)}
    summed, destinations = [], []
    for letters in subscripts:
        summed.append(tuple(map(letters.index, summed_letters)))
        destinations.append(tuple(map(axis_of.get, letters)))
    return Operation("dot", destinations=tuple(destinations), consumed=tuple(summed))


def _convolution(window: ConvWindow) -> Operation:
    """The convolution of an image with its channels first, by a kernel of PyTorch's."""
    channels = window.data_dims[0] - 1
    of_image = (*range(channels), None, *window.data_dims)
    of_kernel = (channels, None, *[None] * len(window.kernel_dims))
    return Operation(
        "conv", "", (of_image, of_kernel), ((channels,), (1,)), window=window
    )


def _window(
    image: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> ConvWindow:
    """How the kernel slides, from the arguments of `torch.conv2d` and its kin."""
    stride, dilation, sizes = np.broadcast_arrays(stride, dilation, weight.shape[2:])
    overhang = (sizes - 1) * dilation
    if padding == "same":
        low, high = overhang // 2, overhang - overhang // 2
    else:
        low = high = np.broadcast_to(0 if padding == "valid" else padding, sizes.shape)
    return ConvWindow(
        groups=groups,
        strides=tuple(stride),
        padding=tuple(zip(low, high, strict=True)),
        dilation=tuple(dilation),
        input_dilation=(1,) * len(sizes),
        data_dims=tuple(range(image.ndim - len(sizes), image.ndim)),
        kernel_dims=tuple(range(2, weight.ndim)),
    )


def _transposed_window(
    image: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> ConvWindow:
    """A transposed convolution is a plain one, with zeros between the pixels."""
    window = _window(image, weight, bias, stride, 0, dilation, groups)
    low = (np.array(weight.shape[2:]) - 1) * dilation - padding
    return window._replace(
        strides=window.input_dilation,
        input_dilation=window.strides,
        padding=tuple(zip(low, low + output_padding, strict=True)),
    )
