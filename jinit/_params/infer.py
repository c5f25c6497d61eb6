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


class Custom(NamedTuple):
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
    if name in stock.PROJECTIONS[:3]:
        rank = len(module.sibling_kernel(name) or ())
        complete = all(each in module.siblings for each in stock.PROJECTIONS[:3])
        return (
            name
            if complete or rank > 2 or _ATTENTION.search(module.parent_name)
            else None
        )
    if name in ("out", "linear") and "query" in module.siblings:
        return "out"
    return "out" if name == "out" and _ATTENTION.search(module.parent_name) else None


def _heads(
    module: _Module, kernel: Shape, bias: Shape | None
) -> tuple[int, int] | None:
    """For an attention kernel with a head axis: its counts of stack and input axes."""
    stack = len(kernel) - 3
    if stack < 0:
        return None
    query, out = module.sibling_kernel("query"), module.sibling_kernel("out")
    if query and out and query[-2:] != out[-3:-1]:
        return None
    is_out = _projection(module) == "out"
    if bias is None and not (query and out):
        # Nothing confirms heads, and a stack of bias-free matrices has the same rank.
        others = (
            module.sibling_kernel(n) or ()
            for n in module.siblings.keys() - {*stock.PROJECTIONS}
        )
        is_stacked_too = any(
            len(each) == len(kernel) and each[0] == kernel[0] for each in others
        )
        if is_stacked_too or kernel[-3 + 2 * is_out] < kernel[-2 - is_out]:
            return None
    if bias is not None and bias != (*kernel[:stack], *kernel[-1 if is_out else -2 :]):
        return None
    return stack, 1 + is_out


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
    if len(shape) == 2:
        is_torch = name == "weight" and bias == shape[:1] != shape[1:]
        return "dense", stock.outputs_first(shape) if is_torch else stock.dense(shape)
    if len(shape) < 2:
        return "other", stock.plain(shape)
    if bias is not None and 2 <= len(bias) < len(shape) and bias == shape[-len(bias) :]:
        return "dense", stock.dense(shape, len(shape) - len(bias))
    is_mirrored = name == "w" or bias == shape[-2:-1] != shape[-1:]
    swapped = is_mirrored and bool(_TRANSPOSED.search(module.name))
    matches = bias == shape[-2:-1] if swapped else bias == shape[-1:]
    if not matches and not _CONV.search(module.name):
        return "other", stock.plain(shape)
    is_torch = name == "weight" and not matches
    kernel = stock.outputs_first(shape, None) if is_torch else stock.conv(shape, None)
    if _TRANSPOSED.search(module.name):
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
    for inputs, hidden in (("dense_i", "dense_h"), ("i", "h"), ("ih", "hh")):
        if inputs in siblings and len(shape := module.sibling_kernel(hidden) or ()) > 1:
            kind = {1: "rnn", 3: "gru", 4: "lstm"}.get(shape[-1] / max(shape[-2], 1))  # type: ignore[call-overload]
            return kind if hidden != "hh" else "conv_lstm" if kind == "lstm" else None
    return None


def _linear(module: _Module) -> dict[str, Spec]:
    name, bias_name = module.find(_KERNELS), module.find(_BIASES)
    if name is None or len(module.shapes[name]) < 2:
        return {}
    kernel, bias = module.shapes[name], module.shapes.get(bias_name or "")
    projection = _projection(module)
    heads = _heads(module, kernel, bias) if projection else None
    stack = tuple(range(heads[0])) if heads else _bias_stack(kernel, bias)
    kernel, bias = without_axes(kernel, stack), bias and without_axes(bias, stack)
    if heads:
        layer, weight = "dense", stock.dense(kernel, heads[1])
    else:
        layer, weight = _kernel(module, name, kernel, bias)
    if (
        _EMBEDDING.search(module.name)
        and name == "weight"
        and bias is None
        and layer == "dense"
    ):
        return {name: stock.embedding(kernel)}
    specs = stock.weighted(layer, weight, bias, (name, bias_name or ""))
    if not weight.has_axes:
        return {name: specs[name]}
    if projection:
        specs = stock.in_attention(specs, projection)
    elif (
        module.name == "linear"
        and "lstm" in module.parent_name
        and kernel[-1] < 4 * kernel[0]
    ):
        specs = stock.fused_lstm(specs)
    else:
        specs = stock.in_flax_parent(specs, _flax_cell(module), module.name)
    if not stack:
        return specs
    return {each: spec.with_weight(stack_axes=stack) for each, spec in specs.items()}


def _lone(name: str, shape: Shape, custom: Custom | None) -> Spec:
    """A parameter that no sibling explains."""
    stack = custom.stack_axes if custom else ()
    is_table = name in ("embedding", "embeddings")
    if is_table and not custom:
        stack = tuple(range(len(shape) - 2)) if shape[:1] != (1,) else ()
    shape = without_axes(shape, stack)
    if len(shape) != 2:
        is_bias = name in _BIASES or (len(shape) == 1 and name.endswith("bias"))
        role = "bias" if is_bias else "kernel" if name == "kernel" else "other"
        spec = Spec("other", role, stock.plain(shape))
    elif _EMBEDDING.search(name):
        spec = stock.embedding(shape)
    else:
        flip = custom is not None and custom.outputs_first
        matrix = stock.outputs_first(shape) if flip else stock.dense(shape)
        is_kernel = name in _KERNELS or (custom is None and "bias" not in name)
        spec = (
            Spec("dense", "kernel", matrix)
            if is_kernel
            else Spec("other", "other", matrix)
        )
    return spec.with_weight(stack_axes=stack) if stack else spec


def _custom(
    shapes: Mapping[str, Shape], custom: Mapping[str, Custom]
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
    custom: Mapping[str, Custom],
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
            else:
                specs = _norm(module) or _linear(module)
            for name, shape in own.items():
                spec = specs.get(name) or _lone(name, shape, None)
                found[join(owner, name)] = dataclasses.replace(spec, inferred=True)
    return found
