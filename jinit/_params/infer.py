"""Guessing what parameters are from their names and shapes, where no layer is known.

Leaves that share a parent path are taken to be one module. It is tried as a norm, then
as a layer with a kernel, whose bias and neighbours tell a stack of matrices from a
convolution or from attention heads. A leaf that is left over is judged by its own name.
Where no reading is likeliest, the axes stay unknown. `alternatives` has the others.
"""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jinit._core.geometry import Geometry, Shape, without_axes
from jinit._params import aliases, stock
from jinit._params.paths import join, last_name, parent_of
from jinit._params.spec import Spec
from jinit._params.stock import Specs

# Hand-written models also use plurals and capitals.
_KERNELS = (*aliases.KERNEL, "weights", "W")
_BIASES = (*aliases.BIAS, "biases")
_LORA_FACTORS = ("lora_a", "lora_b")
_HAIKU_GRU_LEAVES = {"w_i", "w_h", "b"}
# The leaves that show a norm even if its module's name doesn't.
_ONLY_IN_NORMS = {*aliases.SCALE, *aliases.OFFSET} - {"weight"}

_EMBEDDING = re.compile(r"(?i:embed|(^|_)emb($|_|\d)|^w[tp]e$)|Emb")
_NORM = re.compile(r"norm|(^|_)[lbg]n($|_|\d)", re.IGNORECASE)
_CONV = re.compile(r"conv(?!e[rxcny])", re.IGNORECASE)  # not "convert" or "convex"
_TRANSPOSED = re.compile(r"transpose|deconv", re.IGNORECASE)
_ATTENTION = re.compile(r"att(ention|n)|mha", re.IGNORECASE)
_NORM_KINDS = {
    "batch": r"batch|(^|_)bn",
    "group": r"group|(^|_)gn",
    "instance": r"instance",
    "rms": r"rms",
    "layer": r"layer|(^|_)ln",
}
# The two layers of a cell that fuses its gates, and its kind by the number of gates.
_FUSED_CELLS = {
    ("dense_i", "dense_h"): {1: "rnn", 3: "gru", 4: "lstm"},
    ("i", "h"): {1: "rnn", 3: "gru", 4: "lstm"},
    ("ih", "hh"): {4: "conv_lstm"},
}


class CustomParam(NamedTuple):
    """What is known of a parameter that the user's own module holds."""

    class_name: str
    stack_axes: Shape = ()
    outputs_first: bool = False  # how its library stores a matrix


@dataclasses.dataclass
class _LeafGroup:
    """The leaves that share a parent path, and so are probably one module's."""

    name: str
    parent_name: str
    shapes: Mapping[str, Shape]  # by the name of a leaf
    siblings: Mapping[str, Mapping[str, Shape]]  # its parent's modules, itself included
    is_in_stack: bool  # whether a module around it is scanned

    def find(self, names: Collection[str]) -> str | None:
        """The first of `names` that is a leaf here."""
        return next((name for name in names if name in self.shapes), None)

    def kernel_of(self, sibling: str) -> Shape:
        """The shape of a sibling's kernel, or () if there is none."""
        shapes = self.siblings.get(sibling, {})
        return next((shapes[name] for name in _KERNELS if name in shapes), ())


def infer(
    shapes: Mapping[str, Shape],
    custom: Mapping[str, CustomParam],
    statistics: Collection[str],
) -> Specs:
    """A spec for every path in `shapes`, marked as inferred.

    Args:
        shapes: The parameters that no stock layer has explained.
        custom: Those among them that are known to be in the user's own modules.
        statistics: The paths of the model's running statistics.
    """
    modules: dict[str, dict[str, Shape]] = defaultdict(dict)
    children: dict[str, dict[str, dict[str, Shape]]] = defaultdict(dict)
    for path, shape in shapes.items():
        module_path, _, name = path.rpartition("/")
        parent_path, _, module_name = module_path.rpartition("/")
        modules[module_path][name] = shape
        children[parent_path][module_name] = modules[module_path]
    with_statistics = {parent_of(path) for path in statistics}

    stacks = _stacked_modules(shapes)

    inferred = {}
    for module_path, leaves in modules.items():
        parent_path, _, module_name = module_path.rpartition("/")
        parent_name = last_name(parent_path)
        siblings, is_in_stack = children[parent_path], module_path.startswith(stacks)
        module = _LeafGroup(module_name, parent_name, leaves, siblings, is_in_stack)
        paths = {name: join(module_path, name) for name in leaves}
        known = {name: custom[path] for name, path in paths.items() if path in custom}
        if known:
            specs = _custom_module(leaves, known)
        else:
            specs = _unknown_module(module, module_path in with_statistics)
        for name, path in paths.items():
            spec = specs.get(name) or _leaf_of_plain_tree(name, leaves)
            inferred[path] = dataclasses.replace(spec, inferred=True)
    return inferred


def _stacked_modules(shapes: Mapping[str, Shape]) -> tuple[str, ...]:
    """The paths, each with its "/", of the modules that a stacked norm shows scanned.

    The norm's scale has a row for each layer, and all other leaves start with as many.
    """
    counts = {}
    for path, shape in shapes.items():
        norm, _, name = path.rpartition("/")
        holder, _, norm_name = norm.rpartition("/")
        is_scale = name in aliases.SCALE and _NORM.search(norm_name)
        if holder and is_scale and len(shape) == 2 and min(shape) > 1:
            counts[f"{holder}/"] = shape[:1]
    stacks = []
    for holder, count in counts.items():
        inside = [shape for path, shape in shapes.items() if path.startswith(holder)]
        if all(shape[:1] == count for shape in inside):
            stacks.append(holder)
    return tuple(stacks)


def bias_beside(name: str, shapes: Mapping[str, Shape]) -> Shape | None:
    """The shape of the bias of the kernel `name`, among the leaves of its module.

    That is `b1` for `w1`, or the only other leaf, as in a pair `(w, b)`.
    """
    names = [*_BIASES] if name in _KERNELS else []
    if name.lower().startswith("w"):
        names.append(f"b{name[1:]}")
    if shapes.keys() == {"0", "1"} and len(shapes["1"]) == 1:
        names.append("1")
    return next((shapes[bias] for bias in names if bias in shapes), None)


def _unknown_module(module: _LeafGroup, has_statistics: bool) -> Specs:
    """The specs of the leaves that make a module look like a stock layer."""
    shapes = module.shapes
    if shapes.keys() == _HAIKU_GRU_LEAVES and len(shapes["b"]) == 1:
        return stock.haiku_gru(shapes)
    if shapes.keys() == {"b"} and re.fullmatch(r"bias(_\d+)?", module.name):  # hk.Bias
        return {"b": Spec("other", "bias", stock.plain(shapes["b"]))}
    return _norm(module, has_statistics) or _linear(module)


# Norms.


def _norm(module: _LeafGroup, has_statistics: bool) -> Specs:
    """The scale and the offset of a module, if it looks like a norm."""
    scale, offset = module.find(aliases.SCALE), module.find(aliases.OFFSET)
    has_kernel = module.find(set(_KERNELS) - {scale}) is not None
    has_norm_leaves = scale is not None and module.shapes.keys() <= _ONLY_IN_NORMS
    if has_kernel or not (has_norm_leaves or _NORM.search(module.name)):
        return {}
    kind = _named_norm_kind(module.name) or ("layer" if offset else "rms")
    if has_statistics:
        kind = "batch"
    specs = {}
    for name, shape in module.shapes.items():
        if name in (scale, offset) and shape:
            # Haiku pads a scale with axes of size 1, which are no stack.
            is_stack = len(shape) > 1 and shape[0] > 1 and shape[-1] > 1
            specs[name] = _norm_leaf(kind, name, shape, (0,) if is_stack else ())
    return specs


def _named_norm_kind(name: str) -> str | None:
    """The kind of norm that the name of a module or a class tells of, if any."""
    for kind, pattern in _NORM_KINDS.items():
        if re.search(pattern, name, re.IGNORECASE):
            return kind
    return None


def _norm_leaf(kind: str, name: str, shape: Shape, stack_axes: Shape) -> Spec:
    """The spec of a norm's scale or offset, from its stored shape."""
    specs = stock.norm(kind, {name: without_axes(shape, stack_axes)})
    return specs[name].with_weight(stack_axes=stack_axes)


# Layers with a kernel.


def _linear(module: _LeafGroup) -> Specs:
    """The kernel and the bias of a module, if it has a kernel of two or more axes."""
    kernel_name, bias_name = module.find(_KERNELS), module.find(_BIASES) or ""
    if kernel_name is None or len(module.shapes[kernel_name]) < 2:
        return {}
    kernel, bias = module.shapes[kernel_name], module.shapes.get(bias_name)
    projection = _attention_projection(module)
    has_heads = projection is not None and _has_heads(module, kernel, bias, projection)
    stack_axes = tuple(range(len(kernel) - 3)) if has_heads else _stack_of(kernel, bias)
    if module.is_in_stack and len(kernel) == 3 and bias is None:
        has_heads, stack_axes = False, (0,)

    # From here on, the shapes are those of one layer of the stack.
    kernel = without_axes(kernel, stack_axes)
    if bias is not None:
        bias = without_axes(bias, stack_axes)
    if has_heads:
        layer, weight = "dense", stock.dense(kernel, 2 if projection == "out" else 1)
    else:
        layer, weight = _kernel_axes(module.name, kernel_name, kernel, bias)
    if layer == "other":
        return {kernel_name: Spec(layer, "kernel", weight)}
    is_bare_matrix = kernel_name == "weight" and bias is None and layer == "dense"
    if is_bare_matrix and _EMBEDDING.search(module.name):
        return {kernel_name: stock.embedding(kernel)}

    specs = stock.weighted(layer, weight, bias, (kernel_name, bias_name))
    is_in_lstm = module.name == "linear" and "lstm" in module.parent_name
    if projection:
        specs = stock.in_attention(specs, projection)
    elif is_in_lstm and kernel[-1] < 4 * kernel[0]:
        specs = stock.in_haiku_lstm(specs)
    else:
        specs = stock.in_flax_parent(specs, _flax_cell_kind(module), module.name)
    return {
        name: spec.with_weight(stack_axes=stack_axes) for name, spec in specs.items()
    }


def _attention_projection(module: _LeafGroup) -> str | None:
    """Which of an attention's four layers this module is, if any."""
    name = module.name
    is_in_attention = _ATTENTION.search(module.parent_name)
    if name in stock.QUERY_KEY_VALUE:
        has_all_three = module.siblings.keys() >= set(stock.QUERY_KEY_VALUE)
        if is_in_attention or has_all_three or len(module.kernel_of(name)) > 2:
            return name
    is_beside_query = name in ("out", "linear") and "query" in module.siblings
    if is_beside_query or (name == "out" and is_in_attention):
        return "out"
    return None


def _has_heads(
    module: _LeafGroup, kernel: Shape, bias: Shape | None, projection: str
) -> bool:
    """Whether a projection's kernel has an axis for heads, and is no stack of matrices.

    Its last axes are then (width, heads, head size), or (heads, head size, width) in
    the output projection.
    """
    if len(kernel) < 3:
        return False
    query, out = module.kernel_of("query"), module.kernel_of("out")
    if query and out and query[-2:] != out[-3:-1]:
        return False
    if projection == "out":
        width, heads, outputs = kernel[-1], kernel[-3], kernel[-1:]
    else:
        width, heads, outputs = kernel[-3], kernel[-2], kernel[-2:]
    if bias is not None:
        return bias == (*kernel[:-3], *outputs)
    if query and out:
        return True
    # Nothing confirms heads. If another layer has the same first axis, that is a stack.
    for sibling in module.siblings.keys() - set(stock.ATTENTION_LAYERS):
        other = module.kernel_of(sibling)
        if len(other) == len(kernel) and other[0] == kernel[0]:
            return False
    return width >= heads


def _stack_of(kernel: Shape, bias: Shape | None) -> Shape:
    """A kernel's stack axes: those that its bias has too, besides the outputs."""
    if bias is None or not 2 <= len(bias) < len(kernel):
        return ()
    if bias == (*kernel[: len(bias) - 1], kernel[-1]):
        return tuple(range(len(bias) - 1))
    is_on_second_axis = bias == (kernel[-1], kernel[1]) and bias != kernel[-2:]
    return (1,) if is_on_second_axis else ()


def _kernel_axes(
    module_name: str, name: str, shape: Shape, bias: Shape | None
) -> tuple[str, Geometry]:
    """The kind of a layer and its kernel's axes. The kind is "other" if unclear."""
    if len(shape) < 2:
        return "other", stock.plain(shape)
    fits_last, fits_second_last = bias == shape[-1:], bias == shape[-2:-1]
    if len(shape) == 2:
        if fits_second_last and not fits_last:
            return "dense", stock.outputs_first(shape)
        return "dense", stock.dense(shape)
    if bias is not None and 2 <= len(bias) < len(shape) and bias == shape[-len(bias) :]:
        return "dense", stock.dense(shape, inputs=len(shape) - len(bias))

    is_transposed = bool(_TRANSPOSED.search(module_name))
    # Haiku, and Flax with `transpose_kernel`, store the outputs before the inputs.
    swapped = is_transposed and (name == "w" or (fits_second_last and not fits_last))
    bias_fits = fits_second_last if swapped else fits_last
    has_usual_window = name != "weight" and bias is None and _has_usual_window(shape)
    if not (bias_fits or has_usual_window or _CONV.search(module_name)):
        return "other", stock.plain(shape)
    # PyTorch's layout is also that of `lax.conv`.
    is_torch = not bias_fits and (name == "weight" or bias == shape[:1])
    kernel = stock.outputs_first(shape, None) if is_torch else stock.conv(shape, None)
    if is_transposed:
        return "conv_transpose", stock.transposed(kernel, 1, swapped=swapped)
    return "conv", kernel


def _has_usual_window(shape: Shape) -> bool:
    """Whether a kernel's first axes are a small odd square, or an image's patch."""
    if len(shape) != 4 or shape[0] != shape[1]:
        return False
    return shape[0] in (1, 3, 5, 7) or shape[2] in (1, 3)


def _flax_cell_kind(module: _LeafGroup) -> str | None:
    """The kind of Flax cell that this module and its siblings make up, if any."""
    siblings = module.siblings.keys()
    if siblings >= {"ii", "hi", "hf", "hg", "ho"}:
        return "lstm"
    if siblings >= {"ir", "iz", "hr", "hz"}:
        return "gru"
    if siblings == {"if", "hf", "in", "hn"}:
        return "rnn"
    for (input_layer, state_layer), kinds in _FUSED_CELLS.items():
        shape = module.kernel_of(state_layer)
        if input_layer in siblings and len(shape) > 1:
            gate_count, remainder = divmod(shape[-1], max(shape[-2], 1))
            return None if remainder else kinds.get(gate_count)
    return None


# The user's own modules, and leaves that nothing else explains.


def _custom_module(
    shapes: Mapping[str, Shape], custom: Mapping[str, CustomParam]
) -> Specs:
    """The leaves of the user's own module, where only the plainest cases count."""
    specs = {name: _lone_leaf(name, shapes[name], custom[name]) for name in custom}
    class_name = next(iter(custom.values())).class_name
    kernel = next((specs[name].weight for name in _KERNELS if name in specs), None)
    for name, spec in specs.items():
        if "norm" in class_name.lower() and name in aliases.SCALE + aliases.OFFSET:
            kind = _named_norm_kind(class_name) or "layer"
            specs[name] = _norm_leaf(kind, name, shapes[name], spec.weight.stack_axes)
        elif name in _BIASES and kernel is not None and kernel.has_axes:
            spec = spec.with_weight(kernel=kernel)
            specs[name] = dataclasses.replace(spec, layer="dense")
    return specs


def _leaf_of_plain_tree(name: str, shapes: Mapping[str, Shape]) -> Spec:
    """A parameter by its name and shape. A bias may show a matrix's outputs."""
    shape = shapes[name]
    spec = _lone_leaf(name, shape, None)
    is_oblong = spec.layer == "dense" and len(set(shape)) == 2
    if is_oblong and bias_beside(name, shapes) == shape[:1]:
        return dataclasses.replace(spec, weight=stock.outputs_first(shape))
    return spec


def _lone_leaf(name: str, shape: Shape, custom: CustomParam | None) -> Spec:
    """A parameter by its own name and stored shape alone."""
    is_table = name in ("embedding", "embeddings") and shape[:1] != (1,)
    stack_axes: Shape = ()
    if custom is not None:
        stack_axes = custom.stack_axes
    elif is_table or name in _LORA_FACTORS:  # These are matrices, so more axes stack.
        stack_axes = tuple(range(len(shape) - 2))
    spec = _unstacked_leaf(name, without_axes(shape, stack_axes), custom)
    return spec.with_weight(stack_axes=stack_axes)


def _unstacked_leaf(name: str, shape: Shape, custom: CustomParam | None) -> Spec:
    """A parameter by its name and its shape in one layer."""
    if len(shape) != 2:
        if name in _BIASES or (len(shape) == 1 and name.endswith("bias")):
            return Spec("other", "bias", stock.plain(shape))
        role = "kernel" if name == "kernel" else "other"
        return Spec("other", role, stock.plain(shape))
    if _EMBEDDING.search(name):
        return stock.embedding(shape)
    matrix = stock.dense(shape)
    if custom is not None and custom.outputs_first:
        matrix = stock.outputs_first(shape)
    if name in _LORA_FACTORS:
        return stock.lora(matrix)
    # In a plain tree a matrix is likely a kernel. In a module it may be anything.
    if name in _KERNELS or (custom is None and "bias" not in name):
        return Spec("dense", "kernel", matrix)
    return Spec("other", "other", matrix)
