"""A start for any model, chosen layer by layer from its computation."""

import math
from typing import NamedTuple

import numpy as np

from jinit._core.scheme import Scheme
from jinit._display.warnings import warn
from jinit._params.context import Carry
from jinit._params.param import Param, spec_of
from jinit._rules.actions import Explained, PerParam, effective, keep
from jinit._rules.for_recipes import NeedsComputation
from jinit._rules.selectors import where
from jinit._schemes.arranged import flax_shape
from jinit._schemes.basic import constant, normal, ones, zeros
from jinit._schemes.combinators import blocks
from jinit._schemes.orthogonal import delta_orthogonal, orthogonal
from jinit.recipes._auto_doubts import checked_survey, is_unread
from jinit.recipes._auto_gains import size_after
from jinit.recipes._auto_kernels import halved, mirrored, zero_sum
from jinit.recipes._auto_survey import (
    DEEP,
    HEAD_SIZE,
    VERY_DEEP,
    Survey,
    is_stacked,
    logit_slope,
    site,
    tied_std,
)
from jinit.recipes._recipe import Pairs, recipe

_ATTENTION_SIZE = 0.5  # the std of the first attention logits


class _Size(NamedTuple):
    """The std that a layer's output should have, and why."""

    std: float
    reason: str


def _stored(value: float, part: Param) -> float:
    """What to store for the model to see `value`, rounded to be the same anywhere."""
    return float(f"{value / (abs(site(part).multiplier) or 1):.6g}")


def _input_size(part: Param, model: Survey) -> float:
    before = model.before(part)
    # What the model does to its data, such as x / 255, is meant to bring it to size 1.
    if before is None or set(site(part).sources) == {"input"}:
        return 1.0
    size = size_after(before, model.source_sizes(part), model.reading(part))
    if 0 < size < math.inf:
        return size
    warn(
        f"recipes.auto() takes the input of {part.path!r} to have size 1, since the "
        "function before it has no finite, nonzero size on normal values."
    )
    return 1.0


def _branch_size(part: Param, model: Survey) -> _Size:
    count = model.branches
    if model.is_guarded(part):
        return _Size(model.stream_size / math.sqrt(count), f"1/√{count} branches")
    return _Size(model.stream_size / count, f"1/{count} branches, no norm")


def _output_size(part: Param, model: Survey, piece: int) -> _Size:
    own = site(part)
    if part.head:
        return _Size(HEAD_SIZE / logit_slope(part), "small first output")
    if part.residual and not model.ends_in_norm(part):
        return _branch_size(part, model)
    if own.head_size and part.projection in ("query", "key"):
        # What multiplies the logits after the layer's own factor. A kernel that holds
        # queries and keys knows only the product of theirs.
        factor = own.logit_factor / abs(own.output_factor) or 1
        if part.projection == "query":
            size = _ATTENTION_SIZE / (factor * math.sqrt(own.head_size))
            return _Size(size, f"logits at std {_ATTENTION_SIZE}")
        return _Size(1 / factor if own.projection else 1, "keeps the size")
    size = model.output_sizes(part)[piece]
    if model.feeds_gated_unit(part):
        return _Size(size, f"std {size:.2g}, for a nearly linear gated unit")
    return _Size(size, "keeps the size" if size == 1 else f"critical at std {size:.2g}")


def _keeps_positions(part: Param) -> bool:
    """Whether a convolution with only its centre tap would read all of its input."""
    taps = spec_of(part).weight.own_taps
    is_same_size = part.layer == "conv" and bool(taps) and None not in taps
    return is_same_size and not site(part).is_strided


def _orthogonal(part: Param, model: Survey, gain: float) -> Scheme:
    """Orthogonal, with the same effect on the signal's size as N(gain / √fan in)."""
    assert part.fan_in is not None
    sides = model.reading(part) == "mirrored", model.mirrors_outputs(part)
    weight = spec_of(part).weight
    *window, rows, columns = halved(weight, *sides).shape
    columns //= part.groups * len(model.output_sizes(part))
    if sides[0]:  # an input without a partner is not read
        gain *= math.sqrt(flax_shape(weight)[-2] / (2 * rows))
    is_inner = model.stack_length(part) >= VERY_DEEP and model.feeder(part)
    if is_inner and not part.head and _keeps_positions(part):
        fan_in = flax_shape(weight)[-2]
        scale = gain * math.sqrt(max(rows, columns) / fan_in)
        scheme = delta_orthogonal(_stored(scale, part))
    else:
        scale = gain * math.sqrt(max(rows * math.prod(window), columns) / part.fan_in)
        scheme = orthogonal(_stored(scale, part))
    return mirrored(scheme, *sides) if any(sides) else scheme


def _piece(part: Param, model: Survey, piece: int) -> tuple[Scheme, str]:
    """The start of a kernel, or of one of its halves."""
    assert part.fan_in is not None
    size, reason = _output_size(part, model, piece)
    gain = size / _input_size(part, model) / abs(site(part).output_factor)
    length = model.stack_length(part)
    if length >= DEEP and spec_of(part).weight.out_axes:  # a vector is no matrix
        scheme, reason = _orthogonal(part, model, gain), f"{reason}; {length} deep"
    else:
        scheme = normal(_stored(gain / math.sqrt(part.fan_in), part))
    return scheme, reason


def _kernel(part: Param, model: Survey) -> Explained:
    if not part.fan_in:
        return Explained(keep, "no known inputs")
    count = len(model.output_sizes(part))
    schemes, reasons = zip(*(_piece(part, model, n) for n in range(count)), strict=True)
    scheme = schemes[0] if count == 1 else blocks(schemes)
    reason = reasons[0] if count == 1 else "halves of a nearly linear gated unit"
    if is_unread(part):
        reason += "; input unread"
    if model.reading(part) == "mirrored":
        return Explained(scheme, f"{reason}; starts linear")
    if model.reading(part) == "centred":
        return Explained(zero_sum(scheme), f"{reason}; cancels a mean")
    return Explained(scheme, reason if site(part).before else "not seen to run")


def _recurrent(part: Param) -> Explained:
    weight = spec_of(part).weight
    rows, columns = flax_shape(weight)[-2:]
    gain = 1 / abs(site(part).output_factor)
    if columns > rows and columns % rows == 0 and len(weight.out_axes or ()) == 1:
        gates = [orthogonal(_stored(gain, part))] * (columns // rows)
        return Explained(blocks(gates), "keeps the state")
    scale = gain * math.sqrt(max(columns / (part.fan_in or 1), 1))
    return Explained(orthogonal(_stored(scale, part)), "keeps the state")


def _embedding(part: Param, model: Survey) -> Explained:
    if part.layer == "token":
        std = model.embedding_size / 2
        return Explained(normal(_stored(std, part)), "half the signal's size")
    if not model.has_kernels:
        std = (part.fan_out or 1) ** -0.5 / abs(site(part).output_factor)
        return Explained(normal(_stored(std, part)), "no kernel: small first output")
    std = model.embedding_size / abs(site(part).output_factor)
    return Explained(normal(_stored(std, part)), "the signal's size")


def _scale(part: Param, model: Survey) -> Explained:
    if not part.residual:
        return Explained(ones, "")
    size, reason = _branch_size(part, model)
    return Explained(effective(part, _stored(size, part)), reason)


def _carrying(part: Param, carry: Carry, model: Survey) -> Explained:
    """1 in a cell. Each of a highway's n layers replaces about 1/n of the signal."""
    logit = 1.0 if carry.is_in_cell else max(math.log(model.highways), 1.0)
    values = np.zeros(part.shape)
    stored = _stored(carry.sign * logit - carry.shift, part)
    values.squeeze()[np.ix_(*carry.entries)] = stored
    scheme = constant(stored if np.all(values == stored) else values)
    return Explained(scheme, f"an effective {logit:.2g}: remembers")


def _bias(part: Param, model: Survey) -> Explained:
    if part.gate == "forget":
        return Explained(effective(part, 1.0), "an effective 1: remembers")
    if (carry := site(part).carry) and not spec_of(part).cell:
        return _carrying(part, carry, model)
    if any(gates := model.open_gates(part)):
        halves = [effective(part, float(is_open)) for is_open in gates]
        return Explained(blocks(halves) if gates[1:] else halves[0], "opens the gate")
    return Explained(zeros, "")


def _choose(part: Param, model: Survey) -> Explained:
    if part.role != "bias" and (table := model.tied_table(part)):
        std = _stored(tied_std(table), part)
        return Explained(normal(std), "tied: small first output")
    if is_stacked(part):
        return _kernel(part, model)
    if part.role == "recurrent_kernel":
        return _recurrent(part)
    if part.role == "embedding":
        return _embedding(part, model)
    if part.role == "scale" and part.layer == "norm":
        return _scale(part, model)
    return _bias(part, model)


@recipe()
def auto() -> Pairs:
    """A start for any model, chosen for each layer from the model's computation.

    Kernels keep the size of the signal and of its gradient. Residual branches, the
    head and attention logits start small, and deep plain stacks orthogonal. The plan
    says why it chose what it did. The model's inputs should have a size near 1.

    Returns:
        The rules.

    Examples:
        >>> net = nn.Sequential([nn.Dense(8), nn.relu, nn.Dense(2)])
        >>> x = jnp.ones((1, 4))
        >>> variables = jinit.init(key, net, x, rules=jinit.recipes.auto())
        >>> layers = jinit.describe(net, x)
        >>> plan = jinit.plan(variables, jinit.recipes.auto(), layers=layers)
        >>> [plan[f"layers_{n}/kernel"][0].reason for n in (0, 2)]
        ['keeps the size', 'small first output']
    """
    known = where(role=("kernel", "recurrent_kernel", "embedding", "bias"))
    chosen = (known | where(role="scale", layer="norm")) & ~where(layer="lora")
    action = PerParam(_choose, "chosen from the computation", survey=checked_survey)
    return [(NeedsComputation(chosen, "what each layer does"), action)]
