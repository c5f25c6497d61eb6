"""A design, written in one spelling, as plain functions of a dict of arrays.

Here parameters go by labels, such as "block0.attention.query". The dict that jinit sees
has meaningless names, so that only the computation can tell what a leaf is.
"""

import functools
import hashlib
import math

import jax
import jax.numpy as jnp
import numpy as np

from tests.generated.designs import (
    BATCH,
    CLASSES,
    FEATURES,
    HEAD_WIDTH,
    HEADS,
    HIDDEN,
    LENGTH,
    VOCABULARY,
    WIDTH,
)
from tests.generated.spellings import SPELLINGS

SQUEEZED_WIDTH = 10


def meaningless_name(label):
    digest = hashlib.sha256(label.encode()).digest()
    return "".join("cdfjmnprstz"[byte % 11] for byte in digest[:8])


def under(prefix, by_label):
    """The entries whose label starts with `prefix`, labelled by the rest."""
    entries = {}
    for label, value in by_label.items():
        if label.startswith(prefix):
            entries[label.removeprefix(prefix)] = value
    return entries


def _dense_shapes(design, label, inputs, outputs):
    shapes = {label: (inputs, outputs)}
    if design.biases:
        shapes[f"{label}.bias"] = (outputs,)
    return shapes


def _norm_shapes(design, label):
    shapes = {f"{label}.scale": (WIDTH,)}
    if design.biases and design.norm == "layer":
        shapes[f"{label}.bias"] = (WIDTH,)
    return shapes


def _branch_shapes(design, branch):
    dense = functools.partial(_dense_shapes, design)
    shapes = {}
    if branch == "attention":
        for projection in ["query", "key", "value", "output"]:
            shapes |= dense(projection, WIDTH, WIDTH)
    else:
        up_width = 2 * HIDDEN if design.feed_forward == "fused" else HIDDEN
        shapes |= dense("up", WIDTH, up_width)
        shapes |= dense("down", HIDDEN, WIDTH)
        if design.feed_forward == "gated":
            shapes |= dense("gate", WIDTH, HIDDEN)
        if design.excitation:
            shapes |= dense("squeeze", WIDTH, SQUEEZED_WIDTH)
            shapes |= dense("excite", SQUEEZED_WIDTH, WIDTH)
    if design.join == "highway":
        shapes |= dense("highway", WIDTH, WIDTH)
    if design.norm_place is not None:
        shapes |= _norm_shapes(design, "norm")
    if design.norm_place == "around":
        shapes |= _norm_shapes(design, "last_norm")
    return shapes


def parameter_shapes(design):
    """Maps each parameter's label to its shape."""
    shapes = {}
    if design.tokens:
        shapes["table"] = (VOCABULARY, WIDTH)
    else:
        shapes |= _dense_shapes(design, "input", FEATURES, WIDTH)
    if design.positions == "learned":
        shapes["positions"] = (LENGTH, WIDTH)
    for branch in design.branches:
        for label, shape in _branch_shapes(design, branch).items():
            if design.weights == "stacked":
                shapes[f"stacked.{branch}.{label}"] = (design.depth, *shape)
            elif design.weights == "shared":
                shapes[f"shared.{branch}.{label}"] = shape
            else:
                for index in range(design.depth):
                    shapes[f"block{index}.{branch}.{label}"] = shape
    if design.final_norm:
        shapes |= _norm_shapes(design, "final_norm")
    if not design.tied:
        shapes |= _dense_shapes(design, "head", WIDTH, CLASSES)
    return shapes


def example_inputs(design):
    """Inputs of size 1. An example's tokens are alike, as an image's patches are.

    So a mean over them keeps most of their size, which is all that a start can assume
    without data.
    """
    rng = np.random.default_rng(0)
    if design.tokens:
        topics = rng.integers(VOCABULARY, size=(BATCH, 1))
        others = rng.integers(VOCABULARY, size=(BATCH, LENGTH))
        data = np.where(rng.random((BATCH, LENGTH)) < 0.7, topics, others)
    else:
        common = rng.normal(size=(BATCH, 1, FEATURES))
        noise = rng.normal(size=(BATCH, LENGTH, FEATURES))
        data = (common + noise) / math.sqrt(2)
    if design.mask != "padding":
        return (jnp.asarray(data),)
    lengths = rng.integers(3, LENGTH + 1, size=(BATCH, 1))
    return jnp.asarray(data), jnp.asarray(np.arange(LENGTH) < lengths)


def _sinusoids():
    angles = np.arange(LENGTH)[:, None] * np.geomspace(1, 1e-3, WIDTH // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], 1).astype(np.float32)


class Network:
    """`init` and `forward` of a design.

    `spelling` maps operations to names in `SPELLINGS`. Those that it leaves out have
    their usual spelling. After a run or a trace, `respelled` holds the entries that
    made a difference.
    """

    def __init__(self, design, spelling=None):
        self.design = design
        self.spelling = spelling or {}
        self.respelled = {}
        self.shapes = parameter_shapes(design)
        self.labels = {meaningless_name(label): label for label in self.shapes}

    def spell(self, operation):
        """The function for an operation, in this network's spelling."""
        usual = next(iter(SPELLINGS[operation]))
        name = self.spelling.get(operation, usual)
        if name != usual:
            self.respelled[operation] = name
        return SPELLINGS[operation][name]

    def init(self, key):
        """An ordinary start: fan-in scaling, biases at 0, and norms that scale by 1."""
        params = {}
        for number, (name, label) in enumerate(self.labels.items()):
            shape = self.shapes[label]
            if label.endswith(".bias"):
                params[name] = jnp.zeros(shape)
            elif label.endswith(".scale"):
                params[name] = jnp.full(shape, 0.0 if self.design.norm_offset else 1.0)
            else:
                fan_in = WIDTH if label in ("table", "positions") else shape[-2]
                noise = jax.random.normal(jax.random.fold_in(key, number), shape)
                params[name] = noise / math.sqrt(fan_in)
        return params

    def forward(self, params, *inputs):
        return self.signals(params, *inputs)["output"]

    def signals(self, params, data, is_present=None):
        """The stream at its start and at its end, the logits, and the output."""
        design = self.design
        weights = {self.labels[name]: array for name, array in params.items()}
        start = self._embed(weights, data)
        end = self._blocks(weights, start, self._allowed_keys(is_present))
        logits = self._head(weights, end)
        output = logits
        if design.ending is not None:
            output = self.spell(design.ending)(logits)
        return {"start": start, "end": end, "logits": logits, "output": output}

    def _allowed_keys(self, is_present):
        """Which keys each query may attend to, or None for all."""
        shape = (BATCH, 1, LENGTH, LENGTH)
        if self.design.mask == "causal":
            return jnp.broadcast_to(jnp.tri(LENGTH, dtype=bool), shape)
        if self.design.mask == "padding":
            return jnp.broadcast_to(is_present[:, None, None], shape)
        return None

    def _dense(self, weights, label, h):
        h = self.spell("product")(h, weights[label])
        if self.design.biases:
            h = h + weights[f"{label}.bias"]
        return h

    def _norm(self, weights, label, h):
        h = self.spell(self.design.norm)(h)
        if self.design.norm_offset:
            h = self.spell("offset_scale")(h, weights[f"{label}.scale"])
        else:
            h = h * weights[f"{label}.scale"]
        if f"{label}.bias" in weights:
            h = h + weights[f"{label}.bias"]
        return h

    def _embed(self, weights, data):
        design = self.design
        if design.tokens:
            h = self.spell("lookup")(weights["table"], data)
        else:
            h = self._dense(weights, "input", data)
        if design.token_factor != 1:
            h = h * design.token_factor
        if design.positions == "learned":
            h = h + weights["positions"]
        if design.positions == "fixed":
            h = h + _sinusoids()
        return h

    def _blocks(self, weights, h, allowed):
        design = self.design

        def block(h, block_weights):
            block_weights = block_weights | under("shared.", weights)
            for branch in design.branches:
                h = self._sublayer(
                    under(f"{branch}.", block_weights), branch, h, allowed
                )
            return h

        if design.weights != "separate":
            return self.spell("loop")(
                block, h, under("stacked.", weights), design.depth
            )
        for index in range(design.depth):
            h = block(h, under(f"block{index}.", weights))
        return h

    def _sublayer(self, weights, branch, h, allowed):
        """One branch with its norms, joined to the stream `h`."""
        design = self.design
        branch_input = h
        if design.norm_place in ("before", "around"):
            branch_input = self._norm(weights, "norm", h)
        if branch == "attention":
            y = self._attention(weights, branch_input, allowed)
        else:
            y = self._feed_forward(weights, branch_input)
        if design.norm_place == "around":
            y = self._norm(weights, "last_norm", y)

        if design.join is None:
            h = y
        elif design.join == "highway":
            gate = self.spell("sigmoid")(self._dense(weights, "highway", branch_input))
            h = self.spell("highway")(h, y, gate)
        else:
            h = self.spell(design.join)(h, y)
        if design.norm_place == "after":
            h = self._norm(weights, "norm", h)
        return h

    def _attention(self, weights, h, allowed):
        by_head = (BATCH, LENGTH, HEADS, HEAD_WIDTH)
        query = self._dense(weights, "query", h).reshape(by_head)
        key = self._dense(weights, "key", h).reshape(by_head)
        value = self._dense(weights, "value", h).reshape(by_head)
        if self.design.normed_queries:
            query = self.spell("rms")(query)
            key = self.spell("rms")(key)
        scale = HEAD_WIDTH**-0.5 if self.design.scaled_logits else 1.0
        mixed = self.spell("attention")(self.spell, query, key, value, allowed, scale)
        return self._dense(weights, "output", mixed.reshape(h.shape))

    def _feed_forward(self, weights, h):
        design = self.design
        activation = self.spell(design.activation)
        hidden = self._dense(weights, "up", h)
        if design.feed_forward == "gated":
            gate = self._dense(weights, "gate", h)
            hidden = self.spell("gating")(activation(gate), hidden)
        elif design.feed_forward == "fused":
            gate, value = self.spell("halves")(hidden)
            hidden = self.spell("gating")(activation(gate), value)
        else:
            hidden = activation(hidden)
        y = self._dense(weights, "down", hidden)
        if design.excitation:
            y = y * self._excitation(weights, y)[:, None]
        return y

    def _excitation(self, weights, y):
        """A gate for each feature, from its mean over the tokens."""
        summary = self.spell("mean_pooling")(y)
        squeezed = self.spell("relu")(self._dense(weights, "squeeze", summary))
        return self.spell("sigmoid")(self._dense(weights, "excite", squeezed))

    def _head(self, weights, h):
        design = self.design
        if design.final_norm:
            h = self._norm(weights, "final_norm", h)
        if design.pooling is not None:
            h = self.spell(f"{design.pooling}_pooling")(h)
        if design.tied:
            logits = self.spell("tied_head")(h, weights["table"])
        else:
            logits = self._dense(weights, "head", h)
        if design.logit_divisor != 1:
            logits = self.spell("divide")(logits, design.logit_divisor)
        return logits
