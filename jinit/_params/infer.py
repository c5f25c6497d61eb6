"""Reading parameters from their names and sibling shapes, where no layer is known."""

import dataclasses
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from jinit._core.geometry import Geometry, Shape, without_axes
from jinit._params import stock
from jinit._params.paths import join
from jinit._params.spec import Spec

_KERNELS = ("kernel", "w", "weight", "weights", "W")
_BIASES = ("bias", "b", "biases")
_SCALES = ("scale", "gamma", "weight")
_OFFSETS = ("bias", "offset", "beta")
_EMBEDDING = re.compile(r"(?i:embed|(^|_)emb($|_|\d)|^w[tp]e$)|Emb")
_NORM = re.compile(r"norm|(^|_)[lbg]n($|_|\d)", re.IGNORECASE)
_CONV = re.compile(r"conv(?!e[rxcny])", re.IGNORECASE)
_TRANSPOSED = re.compile(r"transpose|deconv", re.IGNORECASE)
_ATTENTION = re.compile(r"att(ention|n)|mha", re.IGNORECASE)
_NORM_KINDS = {
    "batch": r"batch|(^|_)bn",
    "group": r"group|(^|_)gn",
    "instance": r"instance",
    "rms": r"rms",
    "layer": r"layer|(^|_)ln",
}
# A cell's two layers, and its kind by the number of gates that each one holds.
_FUSED_CELLS = {
    ("dense_i", "dense_h"): {1: "rnn", 3: "gru", 4: "lstm"},
    ("i", "h"): {1: "rnn", 3: "gru", 4: "lstm"},
    ("ih", "hh"): {4: "conv_lstm"},
}


class CustomParam(NamedTuple):
    """What is known of a parameter that the user's own module holds."""

    class_name: str
    stack_axes: Shape = ()
    outputs_first: bool = False


@dataclasses.dataclass
class _Module:
    name: str
    parent_name: str
    shapes: Mapping[str, Shape]
    siblings: Mapping[str, Mapping[str, Shape]]
    has_statistics: bool

    def find(self, names: Collection[str]) -> str | None:
        return next((name for name in names if name in self.shapes), None)

    def sibling_kernel(self, sibling: str) -> Shape | None:
        shapes = self.siblings.get(sibling, {})
        return next((shapes[name] for name in _KERNELS if name in shapes), None)


def _norm_kind(name: str, has_statistics: bool, has_offset: bool) -> str:
    named = (kind for kind, word in _NORM_KINDS.items() if re.search(word, name, re.I))
    return "batch" if has_statistics else next(named, "layer" if has_offset else "rms")


def _norm(module: _Module) -> dict[str, Spec]:
    is_named = bool(_NORM.search(module.name))
    scale = module.find(_SCALES if is_named else _SCALES[:2])
    if module.find(set(_KERNELS) - {scale}) or not (is_named or scale):
        return {}
    if not is_named and not all(name in _SCALES + _OFFSETS for name in module.shapes):
        return {}
    kind = _norm_kind(module.name, module.has_statistics, bool(module.find(_OFFSETS)))
    specs = {}
    for name, role in ((scale, "scale"), (module.find(_OFFSETS), "bias")):
        if name is not None and (shape := module.shapes[name]):
            # Haiku pads a scale with axes of size 1, which are no stack.
            stack = (0,) if len(shape) > 1 and min(shape[0], shape[-1]) > 1 else ()
            weight = Geometry(
                without_axes(shape, stack), stack_axes=stack, in_tree=True
            )
            specs[name] = Spec("norm", role, weight, norm=kind)
    return specs


def _projection(module: _Module) -> str | None:
    name = module.name
    in_attention = bool(_ATTENTION.search(module.parent_name))
    if name in stock.PROJECTIONS[:3]:
        has_heads = len(module.sibling_kernel(name) or ()) > 2
        is_complete = all(each in module.siblings for each in stock.PROJECTIONS[:3])
        return name if is_complete or has_heads or in_attention else None
    if name in ("out", "linear") and "query" in module.siblings:
        return "out"
    return "out" if name == "out" and in_attention else None


def _has_heads(
    module: _Module, kernel: Shape, bias: Shape | None, is_out: bool
) -> bool:
    """Whether a projection's last three axes are its width, heads and head size."""
    if len(kernel) < 3:
        return False
    stack, own = kernel[:-3], kernel[-3:]
    query, out = module.sibling_kernel("query"), module.sibling_kernel("out")
    if query and out and query[-2:] != out[-3:-1]:
        return False
    if bias is not None:
        outputs = own[-1:] if is_out else own[-2:]
        return bias == (*stack, *outputs)
    if query and out:
        return True
    # Nothing confirms heads, and a stack of bias-free matrices has the same rank.
    for name in module.siblings.keys() - {*stock.PROJECTIONS}:
        other = module.sibling_kernel(name) or ()
        if len(other) == len(kernel) and other[0] == kernel[0]:
            return False
    width, heads = (own[2], own[0]) if is_out else (own[0], own[1])
    return width >= heads


def _bias_stack(kernel: Shape, bias: Shape | None) -> Shape:
    """The axes that kernel and bias share besides the outputs."""
    if bias is None or not 2 <= len(bias) < len(kernel):
        return ()
    if bias == (*kernel[: len(bias) - 1], kernel[-1]):
        return tuple(range(len(bias) - 1))
    is_second = bias == (kernel[-1], kernel[1]) and bias != kernel[-2:]
    return (1,) if is_second else ()


def _kernel(
    module: _Module, name: str, shape: Shape, bias: Shape | None
) -> tuple[str, Geometry]:
    """The layer kind and axes of one layer's kernel."""
    if len(shape) < 2:
        return "other", stock.plain(shape)
    if len(shape) == 2:
        fits_rows_only = bias == shape[:1] and bias != shape[1:]
        if name == "weight" and fits_rows_only:
            return "dense", stock.outputs_first(shape)
        return "dense", stock.dense(shape)
    if bias is not None and 2 <= len(bias) < len(shape) and bias == shape[-len(bias) :]:
        return "dense", stock.dense(shape, inputs=len(shape) - len(bias))

    is_transposed = bool(_TRANSPOSED.search(module.name))
    fits_last, fits_second_last = bias == shape[-1:], bias == shape[-2:-1]
    # Haiku, and Flax with `transpose_kernel`, store the outputs before the inputs.
    swapped = is_transposed and (name == "w" or (fits_second_last and not fits_last))
    bias_fits = fits_second_last if swapped else fits_last
    if not bias_fits and not _CONV.search(module.name):
        return "other", stock.plain(shape)
    is_torch = name == "weight" and not bias_fits
    kernel = stock.outputs_first(shape, None) if is_torch else stock.conv(shape, None)
    if is_transposed:
        return "conv_transpose", stock.transposed(kernel, 1, swapped=swapped)
    return "conv", kernel


def _flax_cell(module: _Module) -> str | None:
    siblings = module.siblings.keys()
    if siblings >= {"ii", "hi", "hf", "hg", "ho"}:
        return "lstm"
    if siblings >= {"ir", "iz", "hr", "hz"}:
        return "gru"
    if siblings == {"if", "hf", "in", "hn"}:
        return "rnn"
    for (inputs, hidden), cells in _FUSED_CELLS.items():
        shape = module.sibling_kernel(hidden) or ()
        if inputs in siblings and len(shape) > 1:
            gates, rest = divmod(shape[-1], max(shape[-2], 1))
            return None if rest else cells.get(gates)
    return None


def _linear(module: _Module) -> dict[str, Spec]:
    name, bias_name = module.find(_KERNELS), module.find(_BIASES)
    if name is None or len(module.shapes[name]) < 2:
        return {}
    kernel, bias = module.shapes[name], module.shapes.get(bias_name or "")
    projection = _projection(module)
    is_out = projection == "out"
    has_heads = projection is not None and _has_heads(module, kernel, bias, is_out)
    stack = tuple(range(len(kernel) - 3)) if has_heads else _bias_stack(kernel, bias)
    kernel, bias = without_axes(kernel, stack), bias and without_axes(bias, stack)
    if has_heads:
        layer, weight = "dense", stock.dense(kernel, inputs=2 if is_out else 1)
    else:
        layer, weight = _kernel(module, name, kernel, bias)
    is_bare_matrix = name == "weight" and bias is None and layer == "dense"
    if is_bare_matrix and _EMBEDDING.search(module.name):
        return {name: stock.embedding(kernel)}
    specs = stock.weighted(layer, weight, bias, (name, bias_name or ""))
    if not weight.has_axes:
        return {name: specs[name]}
    in_lstm = module.name == "linear" and "lstm" in module.parent_name
    if projection:
        specs = stock.in_attention(specs, projection)
    elif in_lstm and kernel[-1] < 4 * kernel[0]:
        specs = stock.fused_lstm(specs)
    else:
        specs = stock.in_flax_parent(specs, _flax_cell(module), module.name)
    return {each: spec.with_weight(stack_axes=stack) for each, spec in specs.items()}


def _lone_layer(name: str, shape: Shape, custom: CustomParam | None) -> Spec:
    if len(shape) != 2:
        if name in _BIASES or (len(shape) == 1 and name.endswith("bias")):
            return Spec("other", "bias", stock.plain(shape))
        return Spec("other", name if name == "kernel" else "other", stock.plain(shape))
    if _EMBEDDING.search(name):
        return stock.embedding(shape)
    flip = custom is not None and custom.outputs_first
    matrix = stock.outputs_first(shape) if flip else stock.dense(shape)
    if name in stock.LORA_FACTORS:
        return stock.lora(matrix)
    if name in _KERNELS or (custom is None and "bias" not in name):
        return Spec("dense", "kernel", matrix)
    return Spec("other", "other", matrix)


def _lone(name: str, shape: Shape, custom: CustomParam | None) -> Spec:
    """A parameter that no sibling explains."""
    stack = custom.stack_axes if custom else ()
    is_table = name in ("embedding", "embeddings") and shape[:1] != (1,)
    if not custom and (is_table or name in stock.LORA_FACTORS):
        stack = tuple(range(len(shape) - 2))
    spec = _lone_layer(name, without_axes(shape, stack), custom)
    return spec.with_weight(stack_axes=stack)


def _custom(
    shapes: Mapping[str, Shape], custom: Mapping[str, CustomParam]
) -> dict[str, Spec]:
    """Names alone say little in the user's own module, so only plain cases count."""
    layer = {
        name: without_axes(shapes[name], each.stack_axes)
        for name, each in custom.items()
    }
    class_name = next(iter(custom.values())).class_name
    specs = {name: _lone(name, shapes[name], each) for name, each in custom.items()}
    kernel = next((specs[name].weight for name in _KERNELS if name in specs), None)
    for name, spec in specs.items():
        if "norm" in class_name.lower() and name in _SCALES + _OFFSETS:
            weight = dataclasses.replace(
                stock.plain(layer[name]), stack_axes=spec.weight.stack_axes
            )
            role = "scale" if name in _SCALES else "bias"
            specs[name] = Spec(
                "norm", role, weight, norm=_norm_kind(class_name, False, True)
            )
        elif name in _BIASES and kernel is not None and kernel.has_axes:
            specs[name] = dataclasses.replace(
                spec.with_weight(kernel=kernel), layer="dense"
            )
    return specs


def infer(
    shapes: Mapping[str, Shape],
    custom: Mapping[str, CustomParam],
    statistics: Collection[str],
) -> dict[str, Spec]:
    """A spec for every path, marked as inferred."""
    families: dict[str, dict[str, dict[str, Shape]]] = defaultdict(
        lambda: defaultdict(dict)
    )
    for path, shape in shapes.items():
        owner, _, name = path.rpartition("/")
        parent, _, owner_name = owner.rpartition("/")
        families[parent][owner_name][name] = shape
    with_statistics = {path.rpartition("/")[0] for path in statistics}
    found = {}
    for parent, siblings in families.items():
        for owner_name, own in siblings.items():
            owner = join(parent, owner_name)
            known = {n: custom[join(owner, n)] for n in own if join(owner, n) in custom}
            parent_name = parent.rpartition("/")[2]
            module = _Module(
                owner_name, parent_name, own, siblings, owner in with_statistics
            )
            if known:
                specs = _custom(own, known)
            elif own.keys() == {"w_i", "w_h", "b"} and len(own["b"]) == 1:
                specs = stock.split_gru(own)
            elif own.keys() == {"b"} and re.fullmatch(r"bias(_\d+)?", owner_name):
                specs = {"b": Spec("other", "bias", stock.plain(own["b"]))}
            else:
                specs = _norm(module) or _linear(module)
            for name, shape in own.items():
                spec = specs.get(name) or _lone(name, shape, None)
                found[join(owner, name)] = dataclasses.replace(spec, inferred=True)
    return found
