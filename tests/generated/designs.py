"""What a generated model computes, apart from how it is written."""

import dataclasses
import math
import random

# No two sizes are equal, so that a wrong axis shows as a wrong fan.
BATCH = 6
LENGTH = 8
FEATURES = 20
WIDTH = 32
HIDDEN = 48
HEADS = 2
HEAD_WIDTH = WIDTH // HEADS
CLASSES = 12
VOCABULARY = 40

ACTIVATIONS = ["relu", "leaky_relu", "gelu", "silu", "elu", "tanh", "sigmoid"]

# The fixed factors on the stream and on the branch, in the joins that have such.
JOIN_FACTORS = {
    "sum": (1.0, 1.0),
    "small_branch": (1.0, 0.2),
    "scaled_sum": (math.sqrt(0.5), math.sqrt(0.5)),
    "interpolation": (0.9, 0.1),
}


@dataclasses.dataclass(frozen=True)
class Design:
    """An input layer, `depth` blocks, and a head. The defaults are the plainest model.

    Attributes:
        tokens: Whether the inputs are rows of a table, or else features.
        token_factor: A fixed factor on the table's rows.
        positions: None, "learned" or "fixed".
        depth: The number of blocks.
        weights: The blocks' weights are "separate", "stacked" or "shared".
        attention: Whether a block starts with an attention branch.
        mask: None, "causal", or "padding", which is one of the inputs.
        scaled_logits: Whether attention divides its logits by √(head width).
        normed_queries: Whether queries and keys go through an RMS norm.
        feed_forward: "plain", "gated" by a second kernel, or "fused" in one kernel.
        activation: One of `ACTIVATIONS`.
        excitation: Whether a squeeze-and-excitation gate follows the feed-forward.
        join: A key of `JOIN_FACTORS`, "highway" for a learned gate, or None for a
            plain stack.
        norm: "rms" or "layer".
        norm_place: "before" a branch, "around" it, "after" the join, or None.
        norm_offset: Whether norms multiply by `1 + scale`.
        biases: Whether kernels and layer norms have biases.
        final_norm: Whether a norm follows the last block.
        pooling: None, or how tokens become one: "mean", "sum", "max" or "first".
        tied: Whether the table is also the head.
        logit_divisor: What the head's output is divided by.
        ending: None, "softmax", "log_softmax" or "soft_cap".
    """

    tokens: bool = False
    token_factor: float = 1.0
    positions: str | None = None
    depth: int = 1
    weights: str = "separate"
    attention: bool = False
    mask: str | None = None
    scaled_logits: bool = True
    normed_queries: bool = False
    feed_forward: str = "plain"
    activation: str = "relu"
    excitation: bool = False
    join: str | None = "sum"
    norm: str = "rms"
    norm_place: str | None = None
    norm_offset: bool = False
    biases: bool = False
    final_norm: bool = False
    pooling: str | None = None
    tied: bool = False
    logit_divisor: float = 1.0
    ending: str | None = None

    @property
    def branches(self):
        """The names of a block's branches, in running order."""
        if self.attention:
            return ["attention", "feed_forward"]
        return ["feed_forward"]

    def __str__(self):
        """The fields that differ from the plainest model."""
        words = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value != field.default:
                words.append(f"{field.name}={value!r}")
        return f"Design({', '.join(words)})"


def draw_design(seed):
    rng = random.Random(f"design {seed}")
    fields = _draw_ends(rng) | _draw_norms(rng) | _draw_blocks(rng)
    if fields["join"] is None:
        # At this width, chance alone moves the size of a deeper or gated plain stack.
        fields.update(depth=min(fields["depth"], 3), feed_forward="plain")
    elif rng.random() < 0.5:
        fields.update(_draw_attention(rng))
    return Design(**fields)


def _draw_ends(rng):
    """The fields of the input layer and of the head."""
    fields = {
        "tokens": rng.random() < 0.5,
        "positions": rng.choice([None, None, "learned", "fixed"]),
        "final_norm": rng.random() < 0.4,
        "pooling": rng.choice([None, None, "mean", "mean", "sum", "max", "first"]),
        "logit_divisor": rng.choice([1.0, 1.0, 1.0, 6.0]),
        "ending": rng.choice([None, None, "softmax", "log_softmax", "soft_cap"]),
    }
    if fields["tokens"]:
        fields["token_factor"] = rng.choice([1.0, 1.0, 6.0])
        if rng.random() < 0.5:
            fields.update(tied=True, final_norm=True, pooling=None)
    return fields


def _draw_norms(rng):
    return {
        "norm": rng.choice(["rms", "layer"]),
        "norm_place": rng.choice(["before", "before", "around", "after", None, None]),
        "norm_offset": rng.random() < 0.25,
    }


def _draw_blocks(rng):
    weights = rng.choice(["separate", "stacked", "stacked", "shared"])
    depths = [1, 2, 3] if weights == "separate" else [2, 3, 5, 14]
    return {
        "weights": weights,
        "depth": rng.choice(depths),
        "feed_forward": rng.choice(["plain", "plain", "gated", "fused"]),
        "activation": rng.choice(["relu", *ACTIVATIONS]),
        "excitation": rng.random() < 0.12,
        "join": rng.choice(["sum", "sum", "sum", *JOIN_FACTORS, "highway", None]),
        "biases": rng.random() < 0.4,
    }


def _draw_attention(rng):
    return {
        "attention": True,
        "mask": rng.choice([None, "causal", "padding"]),
        "scaled_logits": rng.random() < 0.8,
        "normed_queries": rng.random() < 0.25,
    }
