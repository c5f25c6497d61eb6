"""Recording the reference's forward pass as a graph.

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

from jinit._port import formula
from jinit._port.formula import Formula
from jinit._port.graph import (
    ENTRYWISE,
    Contraction,
    Convolution,
    GraphArray,
    GraphStep,
    StepKind,
)
from jinit._port.recording import Recording, attention_summary, sample_of
from jinit._port.torch_layers import (
    CELLS,
    CONVOLUTIONS,
    TRANSPOSED,
    WRITTEN_OUT,
    CellForm,
)
from jinit._port.weight_norms import NormedKernel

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
    values: np.ndarray = tensor.resolve_conj().numpy()
    return values


class Recorder(TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, it adds each call on tensors to its `graph`."""

    def __init__(
        self,
        weights: Mapping[str, Any],
        folded: Mapping[str, NormedKernel],
        inputs: Any,
        cell_form: CellForm,
    ) -> None:
        super().__init__()
        self.graph, self.cell_form = Recording(), cell_form
        self._arrays: Any = WeakIdKeyDictionary()
        self._weights = weights
        self._merged: dict[str, Any] = {}
        self._folded_names = {
            id(weights[folded[name].direction]): name for name in folded
        }
        for name, weight in weights.items():
            self._add_weight(name, weight, formula.tensor(name, tuple(weight.shape)))
        for _, tensor in tensors_in(inputs):
            self._arrays[tensor] = GraphArray(tuple(tensor.shape), is_data=True)

    def _add_weight(self, name: str, tensor: Any, source: Formula) -> None:
        self._arrays[tensor] = GraphArray(source.shape)
        self.graph.add_weight(name, self._arrays[tensor], source)

    def merged(self, combine: Callable[..., Formula], *weights: Any) -> Any:
        source = combine(*(self._arrays[tensor].weight.formula for tensor in weights))
        if source.text not in self._merged:
            names = source.tensor_names
            stored = {name: as_numpy(self._weights[name]) for name in names}
            self._merged[source.text] = torch.tensor(source.evaluate(stored))
            self._add_weight(" and ".join(names), self._merged[source.text], source)
        return self._merged[source.text]

    def finish(self, output: Any) -> Recording:
        for name, tensor in tensors_in(output):
            array = self.graph.outputs[name] = self._array_of(tensor)
            self.graph.values[array] = as_numpy(tensor)
        self.graph.link_readers()
        self.graph.mark_upstream()
        return self.graph

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = NotImplemented
        with self:
            if func is functional.multi_head_attention_forward:
                result = redispatch_function(func, types, args, kwargs)
            elif func in WRITTEN_OUT:
                result = WRITTEN_OUT[func](*args, **kwargs)
            elif func in CELLS:
                self.graph.has_cells = True
                result = CELLS[func](self, *args, **kwargs)
        if func.__name__ == "_weight_norm" and id(args[0]) in self._folded_names:
            name = self._folded_names[id(args[0])]
            if name not in self._merged:
                kernel = self._merged[name] = func(*args, **kwargs)
                self._add_weight(
                    name, kernel, formula.tensor(name, tuple(kernel.shape))
                )
            return self._merged[name]
        if result is NotImplemented:
            result = func(*args, **kwargs)
            self._record(func, args, kwargs, result)
        return result

    def _array_of(self, operand: Any) -> GraphArray:
        """The array that a tensor is now. Anything unknown is a constant."""
        if not isinstance(operand, torch.Tensor):
            return GraphArray((), scalar=float(operand))
        if operand in self._arrays:
            array: GraphArray = self._arrays[operand]
            return array
        array = GraphArray(tuple(operand.shape))
        if array.size == 1 and operand.is_floating_point():
            array.scalar = operand.item()
        return array

    def _record(self, func: Any, args: Any, kwargs: Any, result: Any) -> None:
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
        if step.contraction is not None:
            self._describe_contraction(step, operands, func in TRANSPOSED)
        elif name == "view_as_complex":
            self._add_pairs(step.inputs[0])
        else:
            self._describe(step, func, args, kwargs, shapes)

        arrays = self.graph.add_step(step, shapes)
        for tensor, array in zip(results, arrays, strict=True):
            self._arrays[tensor] = array
            if array.is_data and tensor.is_floating_point():
                self.graph.samples[array] = sample_of(as_numpy(tensor))
        if name == "softmax":
            self.graph.attention[arrays[0]] = attention_summary(as_numpy(result))

    def _describe(
        self, step: GraphStep, func: Any, args: Any, kwargs: Any, shapes: Sequence[Any]
    ) -> None:
        """Fills in the kind of a step that is no contraction."""
        if step.name in ("view_as", "reshape_as", "expand_as"):
            func = getattr(torch.Tensor, step.name.removesuffix("_as"))
            args, step.inputs = (args[0], shapes[0]), step.inputs[:1]
            step.name = func.__name__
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
            step.inputs += map(self._array_of, numbers)
        elif len(step.inputs) == 1 and shapes == [step.inputs[0].shape]:
            step.kind = "function"

    def _describe_contraction(
        self, step: GraphStep, operands: Sequence[Any], is_transposed: bool
    ) -> None:
        step.kind = "contract"
        # Operands that are both data, as in attention, are no layer's input.
        if all(array.is_data for array in step.inputs):
            return
        for side, array in enumerate(step.inputs):
            other = step.inputs[1 - side]
            is_other_stored = _has_source(other) and not other.is_data
            if is_other_stored and array not in self.graph.values:
                self.graph.values[array] = as_numpy(operands[side]).copy()
        if is_transposed:
            assert step.contraction is not None
            assert step.contraction.convolution is not None
            groups = step.contraction.convolution.groups
            step.inputs[1] = self._add_direct_kernel(step.inputs[1], groups)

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


def _has_source(array: GraphArray) -> bool:
    return array.step is not None or array.weight is not None


def _move(func: Any, args: Any, kwargs: Any, operands: Sequence[Any]) -> list[Any]:
    labels = torch.from_numpy(np.require(operands[0], requirements=["C", "W"]))
    return [tensor.numpy() for _, tensor in tensors_in(func(labels, *args, **kwargs))]


def _contraction_of(func: Any, name: str, args: Any, kwargs: Any) -> Contraction | None:
    if func in CONVOLUTIONS and len(args) >= 2:
        return _convolution(*args, **kwargs)
    if func in TRANSPOSED and len(args) >= 2:
        return _transposed_convolution(*args, **kwargs)
    if name in ("matmul", "mm", "bmm", "mv") and len(args) == 2:
        return _einsum(_matmul_equation(*args), *args)
    if name == "einsum" and isinstance(args[0], str) and "->" in args[0]:
        operands = [tensor for _, tensor in tensors_in(args)]
        if len(operands) == 2:
            return _einsum(args[0], *operands)
    return None


def _matmul_equation(left: Any, right: Any) -> str:
    rows = "i" if left.ndim > 1 else ""
    columns = "j" if right.ndim > 1 else ""
    return f"...{rows}k,...k{columns}->...{rows}{columns}"


def _einsum(equation: str, left: Any, right: Any) -> Contraction:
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
    return Contraction(tuple(summed), tuple(destinations))


def _convolution(
    image: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    is_transposed: bool = False,
) -> Contraction:
    window = np.array(weight.shape[2:])
    stride, dilation, _ = np.broadcast_arrays(stride, dilation, window)
    overhang = (window - 1) * dilation
    if padding == "same":
        low, high = overhang // 2, overhang - overhang // 2
    else:
        low = high = np.broadcast_to(0 if padding == "valid" else padding, window.shape)
    channels = image.ndim - len(window) - 1
    convolution = Convolution(
        tuple(range(channels + 1, image.ndim)),
        tuple(range(2, weight.ndim)),
        tuple(stride.tolist()),
        tuple(zip(low.tolist(), high.tolist(), strict=True)),
        tuple(dilation.tolist()),
        groups,
        is_transposed,
    )
    of_image = tuple(None if axis == channels else axis for axis in range(image.ndim))
    of_kernel = (channels, *[None] * (weight.ndim - 1))
    return Contraction(((channels,), (1,)), (of_image, of_kernel), convolution)


def _transposed_convolution(
    image: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Contraction:
    """As the plain convolution of the image with zeros between its pixels."""
    spreads = bool(np.max(stride) > 1)
    direct = _convolution(image, weight, None, 1, 0, dilation, groups, spreads)
    assert direct.convolution is not None
    low = (np.array(weight.shape[2:]) - 1) * dilation - padding
    pads = tuple(zip(low.tolist(), (low + output_padding).tolist(), strict=True))
    return direct._replace(convolution=direct.convolution._replace(padding=pads))
