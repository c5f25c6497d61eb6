"""Tensors of PyTorch that fit their leaf in several ways, with nothing to say which.

A square matrix, for one, has the right shape whether or not it is transposed. Each
check here raises a `MisfitError` that names what to pass. In all of them, `name` is the
tensor's name, and `ours` describes the layer that it would fill.
"""

import re
from collections.abc import Collection

from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.converting import (
    ASK_COMPUTATION,
    MisfitError,
    has_heads,
    holds_qkv,
    is_matrix,
    is_square,
    is_transposed,
)
from jinit._checkpoints.names import TensorPiece, leaf_name
from jinit._params.param import Param, spec_of
from jinit._params.spec import Spec
from jinit._params.stock import QUERY_KEY_VALUE

# The names under which PyTorch's own layers keep a kernel.
_LAYER_WEIGHT = re.compile(r"kernel|(\w+_proj_)?weight(_v|_orig|_[ih]h\w*)?")
_NAMED_CONV = re.compile(r"(.*conv[^/]*/)?[^/]*", re.IGNORECASE)
_MAY_UPSAMPLE = re.compile(r"(?<![a-z])(up|dec|gen)|transpos|conv_?t", re.IGNORECASE)
_NAMED_TRANSPOSED = re.compile(r"conv_?trans|deconv", re.IGNORECASE)
_NAMED_FUSED = re.compile(r"qkv|query_key|in_proj")


def _check_square_matrix(
    source: Checkpoint, name: str, leaf: Param, ours: Spec
) -> None:
    """Raises unless it is known whether a square matrix must be transposed."""
    is_settled = source.has_own_layout(name)
    is_unknown = ours.role == "other" and not is_matrix(ours)
    # Only the `weight` of a layer is known to be (outputs, inputs).
    if not _LAYER_WEIGHT.fullmatch(leaf_name(name)):
        if not is_settled and (is_matrix(ours) or (is_unknown and ours.inferred)):
            raise MisfitError(
                "it is square and no layer's `weight`, so PyTorch may use it either "
                "way. Give it a glob of its own in layout=: 'torch' for x @ w.T, or "
                "'flax' for x @ w"
            )
        return
    # A `weight` of ours that belongs to no known layer may lie either way too.
    is_bare = is_matrix(ours) and ours.inferred and leaf_name(leaf.path) == "weight"
    if is_unknown or (is_bare and not is_settled):
        raise MisfitError(
            "it is square, and jinit can't tell whether to transpose it. "
            f"{ASK_COMPUTATION}, or give it the layout 'flax' to copy it as it is"
        )


def _check_kind_of_convolution(name: str, leaf: Param, ours: Spec) -> None:
    """Raises if a convolution may be transposed, which a square shape can't show."""
    is_plain = _NAMED_CONV.fullmatch(leaf.path) and not _MAY_UPSAMPLE.search(leaf.path)
    if ours.inferred and not is_plain:
        raise MisfitError(
            f"it may be a transposed convolution, or a plain one. {ASK_COMPUTATION}"
        )
    # At stride 1, not even the computation of a hand-written one shows what it is.
    is_named_so = _NAMED_TRANSPOSED.search(f"{name} {leaf.path}")
    if is_named_so and not is_transposed(ours.weight):
        raise MisfitError(
            "its name suggests a transposed convolution, and ours is a plain one. Give "
            "it a function in convert= that returns it as (outputs, inputs, *window)"
        )


def _check_order_of_qkv(name: str, ours: Spec) -> None:
    """Raises unless a fused tensor's name suggests our order of q, k and v."""
    assert ours.fused
    # GPT-NeoX, BLOOM and Falcon store q, k and v head by head, and all under this name.
    is_alike = (ours.fused.repeats > 1) == ("query_key_value" in name)
    if ours.fused.labels != QUERY_KEY_VALUE or not is_alike:
        raise MisfitError(
            "nothing says that it holds q, k and v in your order. If they follow one "
            "another there, rename it to your layer's parts, as in ('qkv/0', 'qkv/1', "
            "'qkv/2'). Else give it a function in convert= that returns your order"
        )


def is_packed(source: Checkpoint, piece: TensorPiece) -> bool:
    """Whether a piece is all of nn.MultiheadAttention's q, k and v, in that order."""
    return (
        leaf_name(piece.name) in ("in_proj_weight", "in_proj_bias")
        and len(piece.paths) == 1
        and source.layout_of(piece.name) == "torch"
        and not source.has_own_converter(piece.name)
    )


def check_is_unambiguous(
    source: Checkpoint, name: str, leaf: Param, ours: Spec
) -> None:
    """Raises unless the usual conversion is sure to be right for this layer."""
    if not source.is_from_pytorch or source.has_own_converter(name):
        return
    if holds_qkv(ours) and ours.share is None:
        _check_order_of_qkv(name, ours)
    if source.layout_of(name) != "torch" or not is_square(ours):
        return
    if is_matrix(ours) and ours.weight.spatial_axes:
        _check_kind_of_convolution(name, leaf, ours)
    else:
        _check_square_matrix(source, name, leaf, ours)


def needs_computation(source: Checkpoint, leaves: Collection[Param]) -> bool:
    """Whether only the forward pass can tell how to copy into these stock layers."""
    kernels = [leaf for leaf in leaves if leaf.role == "kernel"]
    kernel_names = {leaf_name(leaf.path) for leaf in kernels}
    if source.is_tree and kernel_names <= set(map(leaf_name, source.tensors)):
        return False  # it is of our own library
    windows = {bool(spec_of(leaf).weight.spatial_axes) for leaf in kernels}
    if len(windows) > 1:  # a dense layer may read a flattened image
        return True
    for leaf in kernels:
        weight = spec_of(leaf).weight
        inputs = weight.size_of(weight.in_axes)
        is_tripled = weight.size_of(weight.out_axes) == 3 * inputs
        may_attend = has_heads(weight) or is_tripled or _NAMED_FUSED.search(leaf.path)
        if may_attend and not leaf.stock_block:
            return True
    return False
