"""`auto`: from the size that each part should have to a scheme, and a reason.

A *part* is a parameter, or one layer, gate or projection of a leaf that holds several.
A *size* is a root mean square, and a kernel's *gain* is its output's size over its
input's. A *run* is the index in the model's flow at which a kernel is applied.
"""

import math

import numpy as np

from jinit._core.scheme import Scheme
from jinit._params.context import CarryGate
from jinit._params.param import Param, spec_of
from jinit._rules.actions import Explained, PerParam, effective, keep
from jinit._rules.advice import NeedsComputation
from jinit._rules.selectors import where
from jinit._schemes.basic import constant, normal, ones, zeros
from jinit._schemes.combinators import blocks
from jinit._schemes.orthogonal import delta_orthogonal, orthogonal
from jinit.recipes._auto.kernels import halved, mirrored, zero_sum
from jinit.recipes._auto.parts import (
    KNOWN_KINDS,
    context,
    is_kernel,
    is_query_or_key,
    matrix_shape,
    output_factor,
)
from jinit.recipes._auto.sizes import ModelSizes
from jinit.recipes._auto.stacks import DEEP, VERY_DEEP, PlainStacks
from jinit.recipes._recipe import Pairs, recipe


def _stored(value: float, part: Param) -> float:
    """What to store for the model to see `value`, rounded to be the same anywhere."""
    multiplier = abs(context(part).multiplier)
    return float(f"{value / multiplier if multiplier > 0 else value:.6g}")


def _unknown(part: Param, sizes: ModelSizes, reason: str) -> Explained:
    """The start of a part whose size is unknown: the author's, or else a plain one."""
    if sizes.model.has_usable_value(part):
        return Explained(keep, f"{reason}: the author's")
    if part.role == "bias":
        return Explained(zeros, reason)
    if part.role == "scale":
        return Explained(ones, reason)
    if not part.fan_in:
        return Explained(keep, reason)
    return Explained(normal(_stored(part.fan_in**-0.5, part)), f"{reason}: gain 1")


def _keeps_positions(part: Param) -> bool:
    """Whether a convolution with only its centre tap would read all of its input."""
    taps = spec_of(part).weight.own_taps
    is_same_size = part.layer == "conv" and bool(taps) and None not in taps
    return is_same_size and not context(part).is_strided


def _orthogonal(part: Param, stacks: PlainStacks, gain: float) -> Scheme:
    """Orthogonal, with the same effect on the signal's size as N(gain / √fan in)."""
    run = stacks.typical_run(context(part).runs[0])
    mirrors_inputs = stacks.input_mode(run) == "mirrored"
    mirrors_outputs = stacks.mirrors_outputs(part)
    inputs = matrix_shape(part)[0]
    half = halved(spec_of(part).weight, mirrors_inputs, mirrors_outputs)
    *window, rows, columns = half.shape
    columns //= part.groups * len(stacks.output_sizes(part))
    if mirrors_inputs:  # an input without a partner is not read
        gain *= math.sqrt(inputs / (2 * rows))
    is_inner = stacks.lengths[run] >= VERY_DEEP and stacks.only_feeder(run)
    if is_inner and not part.head and _keeps_positions(part):
        scale = gain * math.sqrt(max(rows, columns) / inputs)
        scheme = delta_orthogonal(_stored(scale, part))
    else:
        longer_side = max(rows * math.prod(window), columns)
        scale = gain * math.sqrt(longer_side / (part.fan_in or 1))
        scheme = orthogonal(_stored(scale, part))
    if mirrors_inputs or mirrors_outputs:
        return mirrored(scheme, mirrors_inputs, mirrors_outputs)
    return scheme


def _kernel(part: Param, sizes: ModelSizes) -> Explained:
    """The start of a kernel whose input has a known size."""
    run, stacks = context(part).runs[0], sizes.stacks
    input_size = sizes.input_size(run)
    assert input_size is not None
    assert part.fan_in is not None
    if is_query_or_key(part):
        targets = [sizes.targets.of_query_or_key(part)]
    else:
        halves = range(len(stacks.output_sizes(part)))
        targets = [sizes.targets.of_kernel(part, half) for half in halves]
    reason = targets[0].reason
    if len(targets) > 1:
        reason = "halves of a nearly linear gated unit"
    # A vector has no output axis, and can't be orthogonal.
    is_deep = stacks.lengths[run] >= DEEP and bool(part.out_axis)
    schemes = []
    for size, _ in targets:
        if size is None:
            return _unknown(part, sizes, reason)
        gain = size / input_size / output_factor(part)
        if is_deep:
            schemes.append(_orthogonal(part, stacks, gain))
        else:
            schemes.append(normal(_stored(gain / math.sqrt(part.fan_in), part)))
    scheme = _side_by_side(schemes)
    if is_deep and len(schemes) == 1:
        reason += f"; {stacks.lengths[run]} deep"
    if stacks.input_mode(run) == "centred":
        return Explained(zero_sum(scheme), f"{reason}; cancels a mean")
    if stacks.input_mode(run) == "mirrored":
        reason += "; starts linear"
    return Explained(scheme, reason)


def _side_by_side(schemes: list[Scheme]) -> Scheme:
    """One scheme, or several that each fill an equal share of the outputs."""
    return blocks(schemes) if len(schemes) > 1 else schemes[0]


def _recurrent(part: Param) -> Explained:
    """A cell's recurrent kernel: orthogonal, and gate by gate if it holds several."""
    rows, columns = matrix_shape(part)
    gain = 1 / output_factor(part)
    if columns > rows and columns % rows == 0 and len(part.out_axis or ()) == 1:
        gates = [orthogonal(_stored(gain, part))] * (columns // rows)
        return Explained(blocks(gates), "keeps the state")
    scale = gain * math.sqrt(max(columns / (part.fan_in or 1), 1))
    return Explained(orthogonal(_stored(scale, part)), "keeps the state")


def _carry_bias(part: Param, carry: CarryGate, logit: float) -> Explained:
    """A bias that gives this logit to the gate that keeps a state, and else is 0."""
    stored = _stored(carry.sign * logit - carry.shift, part)
    values = np.zeros(part.shape)
    values.squeeze()[np.ix_(*carry.entries)] = stored
    scheme = constant(stored if np.all(values == stored) else values)
    return Explained(scheme, f"an effective {logit:.2g}: remembers")


def _bias(part: Param, sizes: ModelSizes) -> Explained:
    """Zero, but for a bias that makes a gate remember or opens it."""
    carry = context(part).carry
    if part.gate == "forget":
        return Explained(effective(part, 1.0), "an effective 1: remembers")
    if carry and not spec_of(part).cell:
        return _carry_bias(part, carry, sizes.model.carry_logit(carry.is_in_cell))
    opened = [is_open for _, is_open in sizes.stacks.gated_halves(part)]
    if any(opened):
        halves = [effective(part, float(is_open)) for is_open in opened]
        return Explained(_side_by_side(halves), "opens the gate")
    return Explained(zeros, "")


def _is_unplaced(part: Param) -> bool:
    """Whether it is a matrix that neither the computation nor its name explains."""
    return part.guessed and part.role == "other" and len(part.shape) >= 2


def _choose(part: Param, sizes: ModelSizes) -> Explained:
    """The start of any one part, and the reason for it."""
    reason = sizes.model.reason_to_keep(part)
    if reason is not None:
        return Explained(keep, reason)
    if _is_unplaced(part):
        return Explained(keep, "use unknown")
    if part.role == "bias":
        return _bias(part, sizes)
    layer = context(part)
    if part.head:
        # A table and a head may be one leaf, under either's path.
        part = sizes.targets.tied_tables.get(layer.runs, part)
    if is_kernel(part):
        reason = sizes.why_unknown(part)
        if reason is not None:
            return _unknown(part, sizes, reason)
        if layer.runs[0] in sizes.stacks.kernels:
            return _kernel(part, sizes)
        return _recurrent(part)
    if not layer.reads and part.guessed:
        return _unknown(part, sizes, "place unknown")
    if part.role == "embedding":
        size, reason = sizes.targets.of_embedding(part)
    else:
        size, reason = sizes.targets.of_scale(part)
    if size is None:
        return _unknown(part, sizes, reason)
    if part.role == "embedding":
        return Explained(normal(_stored(size, part)), reason)
    scheme = effective(part, _stored(size, part)) if part.residual else ones
    return Explained(scheme, reason)


@recipe()
def auto() -> Pairs:
    """A start for any model, chosen for each layer from the model's computation.

    Kernels keep the size of the signal and of its gradient. Residual branches, the
    head and attention logits start small, and deep plain stacks orthogonal. What the
    model's author has set on purpose stays, and so does a layer whose input has an
    unknown size. The plan says why. The model's inputs should have a size near 1.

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
    chosen = (KNOWN_KINDS | _is_unplaced) & ~where(layer="lora")
    action = PerParam(_choose, "chosen from the computation", survey=ModelSizes)
    return [(NeedsComputation(chosen, "what each layer does"), action)]
