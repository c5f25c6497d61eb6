"""What else a parameter could be, where only names and shapes have told what it is.

`infer` gives the likeliest reading. A leaf that looks like a plain dense layer's or
convolution's has no other. The rest get each reading that would fit as well, so that a
plan can refuse a rule whose values depend on the choice.
"""

import dataclasses
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jinit._core.geometry import Geometry, Shape
from jinit._params import stock
from jinit._params.infer import bias_beside
from jinit._params.param import Param, spec_of
from jinit._params.paths import last_name, parent_of
from jinit._params.spec import Spec

_HAIKU_PATH = re.compile(r"(^|/)(linear(_\d+)?/w|conv\d_d(_\d+)?/w|embeddings|offset)$")
# Flax puts "Scan" or "Vmap" before the name of a class that it stacks. And "layers"
# that are not numbered are usually scanned.
_STACK_NAME = re.compile(r"(?i:scan|vmap|layer_stack)|\b(layers|blocks)/[^\d/][^/]*$")
_DEPTHWISE_NAME = re.compile(r"depth|dw", re.IGNORECASE)
_AUTOMATIC_CONV_NAME = re.compile(r"(^|/)(Conv(Transpose)?_\d+|conv\d_d(_\d+)?)$")
_FIRST_CONV_PATH = re.compile(r"Conv_0|conv_?[01]|([^/]+/)?conv\d_d")
_COLOURS = 3


class Alternative(NamedTuple):
    """Another reading of a leaf, and the words that say what it would be."""

    spec: Spec
    description: str
    moves_axes: bool = False


def _window(kernel: Param) -> Shape:
    """The sizes of a convolution's window. Empty for a dense layer."""
    weight = spec_of(kernel).weight
    return tuple(weight.shape[axis] for axis in weight.spatial_axes)


def _channels(kernel: Param) -> tuple[int, int]:
    """How many inputs and outputs a kernel stores."""
    weight = spec_of(kernel).weight
    return weight.size_of(weight.in_axes), weight.size_of(weight.out_axes)


def _as_stack(spec: Spec, layer: Geometry) -> Spec:
    """`spec` as a stack, along its leading axes, of weights like `layer`."""
    stack_axes = tuple(range(len(spec.weight.shape) - len(layer.shape)))
    weight = dataclasses.replace(layer, stack_axes=stack_axes)
    return dataclasses.replace(spec, weight=weight)


class KernelAlternatives:
    """The other readings of a tree's kernels. Their neighbours rule out many."""

    def __init__(self, leaves: Mapping[str, Param]) -> None:
        self._shapes: dict[str, dict[str, Shape]] = defaultdict(dict)  # by module
        self._beside: dict[str, list[Param]] = defaultdict(list)  # by module's parent
        for path, leaf in leaves.items():
            self._shapes[parent_of(path)][last_name(path)] = leaf.shape
            self._beside[parent_of(parent_of(path))].append(leaf)
        self._is_haiku = any(map(_HAIKU_PATH.search, leaves))

        self._widths = set()  # the numbers of outputs that some layer has
        self._convolutions_by_inputs: dict[int, list[Param]] = defaultdict(list)
        # By a leaf's name: the input axes of those matrices whose bias shows them.
        self._proven_inputs: dict[str, set[Shape | None]] = defaultdict(set)
        for path, leaf in leaves.items():
            weight = spec_of(leaf).weight
            if weight.has_axes:
                self._widths.add(weight.size_of(weight.out_axes))
            if weight.has_axes and weight.spatial_axes:
                self._convolutions_by_inputs[_channels(leaf)[0]].append(leaf)
            if len(set(weight.shape)) == 2 and self._bias_fits_outputs(leaf):
                self._proven_inputs[last_name(path)].add(weight.in_axes)

    def of(self, leaf: Param) -> Iterator[Alternative]:
        """The other readings of a leaf whose own was inferred."""
        spec = spec_of(leaf)
        shape = spec.weight.shape
        if spec.cell or spec.layer in ("attention", "lora", "embed", "norm"):
            return
        if spec.layer in ("conv", "conv_transpose") and spec.role == "kernel":
            yield from self._of_convolution(leaf)
        elif len(shape) == 2 and spec.weight.has_axes and not self._has_sides(leaf):
            inputs, outputs = spec.weight.in_axes, spec.weight.out_axes
            transposed = spec.with_weight(in_axes=outputs, out_axes=inputs)
            yield Alternative(transposed, "used transposed", moves_axes=True)
        elif not spec.weight.has_axes and self._has_leading_axes(leaf):
            matrices = _as_stack(spec, stock.dense(shape[-2:]))
            yield Alternative(matrices, "a stack of matrices", moves_axes=True)

    def _has_leading_axes(self, leaf: Param) -> bool:
        """Whether it could hold several matrices, and is not yet read as a stack."""
        return math.prod(leaf.shape[:-2]) > 1 and not leaf.stack_axis

    def _bias(self, leaf: Param) -> Shape | None:
        """The shape of the bias that is stored beside a kernel, if there is one."""
        return bias_beside(last_name(leaf.path), self._shapes[parent_of(leaf.path)])

    def _bias_fits_outputs(self, leaf: Param) -> bool:
        """Whether it is a matrix with a bias as long as its supposed outputs."""
        bias = self._bias(leaf)
        if bias is None or len(spec_of(leaf).weight.shape) != 2 or not leaf.out_axis:
            return False
        return leaf.shape[leaf.out_axis[0]] in bias

    def _has_sides(self, matrix: Param) -> bool:
        """Whether a library's custom or a bias shows which side the inputs are on."""
        name = last_name(matrix.path)
        if name == "kernel" or (name == "w" and self._is_haiku):
            return True
        is_like_others = self._proven_inputs[name] == {spec_of(matrix).weight.in_axes}
        return is_like_others or self._bias_fits_outputs(matrix)

    def _of_convolution(self, leaf: Param) -> Iterator[Alternative]:
        """The other readings of a leaf that was read as a convolution's kernel."""
        spec = spec_of(leaf)
        shape = spec.weight.shape
        if spec.layer == "conv_transpose":
            strided = spec.with_weight(transposed_stride=math.prod(_window(leaf)))
            yield Alternative(strided, "a transposed convolution with strides")
        groups = self._possible_groups(leaf)
        if groups > 1:
            grouped = spec.with_weight(groups=groups)
            yield Alternative(grouped, f"a convolution with {groups} groups")
        if self._may_be_stack(leaf):
            is_flax_layout = spec.weight.in_axes != (1,)
            layout = stock.conv if is_flax_layout else stock.outputs_first
            stack = _as_stack(spec, layout(shape[1:]))
            yield Alternative(stack, "a stack of convolutions", moves_axes=True)
        if self._may_have_window_last(leaf):
            as_in_lax = dataclasses.replace(spec, weight=stock.outputs_first(shape))
            description = "stored as (outputs, inputs, *window)"
            yield Alternative(as_in_lax, description, moves_axes=True)
        if len(shape) == 3 and "conv" not in parent_of(leaf.path).lower():
            dense = dataclasses.replace(spec, layer="dense")
            dense = dense.with_weight(in_axes=(0, 1))
            yield Alternative(dense, "a dense layer on two axes", moves_axes=True)

    def _may_have_window_last(self, leaf: Param) -> bool:
        """Whether its channels look more like a window than its window does."""
        inputs, outputs = _channels(leaf)
        if len(leaf.shape) != 4 or leaf.stack_axis or self._bias(leaf) is not None:
            return False
        return inputs == outputs and outputs in (1, 3, 5, 7) and max(_window(leaf)) > 7

    def _neighbours(self, leaf: Param) -> list[Param]:
        """The leaves of the other modules that have the same parent as its module."""
        module = parent_of(leaf.path)
        beside = self._beside[parent_of(module)]
        return [other for other in beside if parent_of(other.path) != module]

    def _possible_groups(self, leaf: Param) -> int:
        """The groups that a convolution may have. 1 if it looks like a plain one."""
        inputs, outputs = _channels(leaf)
        if not inputs or outputs % inputs or inputs == _COLOURS:
            return 1
        if inputs == 1:
            return 1 if self._reads_grey_image(leaf) else outputs
        if inputs in self._widths or math.prod(_window(leaf)) == 1:
            return 1
        # No layer has so few outputs. It reads either the data, or groups of a layer
        # that is as wide as itself: a pointwise one as in ResNeXt, or any if the data
        # go elsewhere.
        for other in self._neighbours(leaf):
            if other.role == "kernel" and _channels(other)[1] == outputs:
                is_pointwise = set(_window(other)) == {1}
                if is_pointwise or self._convolutions_by_inputs[_COLOURS]:
                    return outputs // inputs
        return 1

    def _reads_grey_image(self, leaf: Param) -> bool:
        """Whether a kernel with one input starts a model, and so is not depthwise.

        It must feed a plain convolution, where a depthwise one feeds a pointwise one.
        """
        module, by_inputs = parent_of(leaf.path), self._convolutions_by_inputs
        if _DEPTHWISE_NAME.search(module):
            return False
        is_only_start = len(by_inputs[1]) == 1 and not by_inputs[_COLOURS]
        if not is_only_start and not _FIRST_CONV_PATH.fullmatch(module):
            return False
        followers = by_inputs[_channels(leaf)[1]]
        return any(math.prod(_window(kernel)) > 1 for kernel in followers)

    def _may_be_stack(self, leaf: Param) -> bool:
        """Whether the first axis of a convolution's window could count layers."""
        window, module = _window(leaf), parent_of(leaf.path)
        # A bias would be stacked too, so it has settled this already.
        if len(window) < 2 or window[0] == 1 or self._bias(leaf) is not None:
            return False
        norms = [other for other in self._neighbours(leaf) if other.layer == "norm"]
        if _STACK_NAME.search(module) or any(norm.stack_axis for norm in norms):
            return True
        is_square = len(window) == 2 and window[0] == window[1]
        is_beside_plain_norm = bool(norms and _AUTOMATIC_CONV_NAME.search(module))
        return not (is_square or is_beside_plain_norm)
