"""Further architectures on which `diagnose` was developed.

`python -m benchmarks.study.second_set [architecture ...]` labels them, as `cases` does.
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.study.architectures import Mlp, flat, head
from benchmarks.study.cases import cases_of, write_labels
from benchmarks.study.initializations import HE, equal, orthogonal, rank_one, scheme

LABELS = Path(__file__).with_name("second_set.json")


class Mixer(nn.Module):
    """Dense layers mix the rows and the channels in turn."""

    @nn.compact
    def __call__(self, x):
        def mlp(x, name):
            return nn.Dense(x.shape[-1], name=name)(nn.gelu(nn.Dense(24)(x)))

        x = nn.Dense(16)(x)
        for n in range(2):
            x += mlp(nn.LayerNorm()(x).swapaxes(1, 2), f"branch{n}a").swapaxes(1, 2)
            x += mlp(nn.LayerNorm()(x), f"branch{n}b")
        return head(flat(nn.LayerNorm()(x)))


class StackedGru(nn.Module):
    @nn.compact
    def __call__(self, x):
        for n in range(2):
            x = nn.RNN(nn.GRUCell(24, name=f"cell{n}"))(x)
        return head(x[:, -1])


class Concatenating(nn.Module):
    """Each layer sees the outputs of all before it, as in DenseNet."""

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16)(flat(x))
        for _ in range(8):
            x = jnp.concatenate([x, nn.elu(nn.Dense(12)(x))], -1)
        return head(x)


class Highway(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(32)(flat(x))
        for n in range(8):
            gate = nn.sigmoid(nn.Dense(32, name=f"gate{n}")(x) - 2)
            x = gate * nn.tanh(nn.Dense(32)(x)) + (1 - gate) * x
        return head(x)


class NormedMlp(nn.Module):
    """No skip connections."""

    @nn.compact
    def __call__(self, x):
        x = flat(x)
        for _ in range(10):
            x = nn.gelu(nn.LayerNorm()(nn.Dense(40)(x)))
        return head(x)


class ConvResNet(nn.Module):
    """Convolves along the rows."""

    @nn.compact
    def __call__(self, x):
        def layer(x, name=None):
            return nn.GroupNorm(4, name=name)(nn.Conv(16, (3,), use_bias=False)(x))

        x = nn.relu(layer(x))
        for n in range(3):
            x = nn.relu(x + layer(nn.relu(layer(x)), f"last_norm{n}"))
        return head(flat(x))


class CausalDecoder(nn.Module):
    """As Llama is built, with one head of hand-written attention."""

    @nn.compact
    def __call__(self, x):
        def dense(x, width, name):
            return nn.Dense(width, use_bias=False, name=name)(x)

        x = nn.Dense(16)(x) + nn.Embed(8, 16)(jnp.arange(8))
        for n in range(2):
            y = nn.RMSNorm()(x)
            q, k, v = (dense(y, 16, f"{name}{n}") for name in ("wq", "wk", "wv"))
            weights = jax.nn.softmax(q @ k.mT / 4, where=jnp.tri(8, dtype=bool))
            x += dense(weights @ v, 16, f"branch{n}a")
            y = nn.RMSNorm()(x)
            y = nn.silu(dense(y, 32, f"gate{n}")) * dense(y, 32, f"up{n}")
            x += dense(y, 16, f"branch{n}b")
        return head(nn.RMSNorm()(x)[:, -1])


class Bottlenecked(nn.Module):
    """Narrows and widens again, with leaky rectifiers."""

    @nn.compact
    def __call__(self, x):
        x = flat(x)
        for width in (48, 32, 24, 16, 12, 16, 24, 32, 48):
            x = nn.leaky_relu(nn.Dense(width)(x), 0.1)
        return head(x)


class LongRecurrent(nn.Module):
    """Reads the image a few pixels at a time, and then some blank steps."""

    cell: type
    pixels: int
    blanks: int = 0

    @nn.compact
    def __call__(self, x):
        x = x.reshape(len(x), -1, self.pixels)
        x = jnp.pad(x, ((0, 0), (0, self.blanks), (0, 0)))
        return head(nn.RNN(self.cell(24, name="cell"))(x)[:, -1])


class Ensemble(nn.Module):
    """Averages the logits of eight narrow networks."""

    @nn.compact
    def __call__(self, x):
        members = nn.vmap(
            Mlp,
            in_axes=None,
            axis_size=8,
            variable_axes={"params": 0},
            split_rngs={"params": True},
        )
        return members(2, nn.tanh, 6, name="members")(x).mean(0)


class NormedGlu(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(24)(flat(x))
        for n in range(3):
            y = nn.LayerNorm()(x)
            x += nn.Dense(24)(nn.sigmoid(nn.Dense(24, name=f"gate{n}")(y)) * y)
        return head(nn.LayerNorm()(x))


ARCHITECTURES = {
    "mixer": Mixer(),
    "stacked_gru": StackedGru(),
    "concatenating": Concatenating(),
    "highway": Highway(),
    "normed_mlp": NormedMlp(),
    "conv_resnet": ConvResNet(),
    "causal_decoder": CausalDecoder(),
    "bottlenecked": Bottlenecked(),
    "long_gru": LongRecurrent(nn.GRUCell, 4),
    "pixel_gru": LongRecurrent(nn.GRUCell, 1),
    "delayed_lstm": LongRecurrent(nn.LSTMCell, 4, blanks=8),
    "ensemble": Ensemble(),
    "normed_glu": NormedGlu(),
}

INITIALIZATIONS = {
    "mixer": {
        "lecun": scheme(),
        "zero_branches": scheme(times={"*branch*": 0}),
        "gain_0.1": scheme(0.1),
        "gain_20": scheme(20),
        "all_equal": scheme(1, equal),
        "bias_std_100": scheme(bias_std=100),
        "zero_scales": scheme(times={"*scale": 0}),
        "bias_std_3": scheme(bias_std=3),
        "bias_std_10": scheme(bias_std=10),
    },
    "stacked_gru": {
        "lecun": scheme(),
        "orthogonal": scheme(1, orthogonal),
        "gain_0.3": scheme(0.3),
        "gain_20": scheme(20),
        "zeros": scheme(0),
        "all_equal": scheme(1, equal),
        "bias_10": scheme(bias=10),
        "bias_std_2": scheme(bias_std=2),
        "bias_std_5": scheme(bias_std=5),
    },
    "concatenating": {
        "lecun": scheme(),
        "he": scheme(HE),
        "gain_0.05": scheme(0.05),
        "zero_head": scheme(times={"*head*": 0}),
        "gain_10": scheme(10),
        "zeros": scheme(0),
        "all_equal": scheme(1, equal),
    },
    "highway": {
        "lecun": scheme(),
        "orthogonal": scheme(1, orthogonal),
        "zero_gates": scheme(times={"*gate*": 0}),
        "gain_0.2": scheme(0.2),
        "gain_15": scheme(15),
        "bias_8": scheme(bias=8),
        "bias_std_3": scheme(bias_std=3),
        "bias_std_10": scheme(bias_std=10),
        "all_equal": scheme(1, equal),
    },
    "normed_mlp": {
        "lecun": scheme(),
        "gain_0.1": scheme(0.1),
        "orthogonal": scheme(HE, orthogonal),
        "scales_x0.01": scheme(bias_std=0.3, times={"*scale": 0.01}),
        "bias_std_0.5": scheme(bias_std=0.5),
        "bias_std_1": scheme(bias_std=1),
        "bias_std_2": scheme(bias_std=2),
        "bias_std_10": scheme(bias_std=10),
        "rank_one": scheme(1, rank_one),
        "head_x1000": scheme(times={"*head*": 1000}),
    },
    "conv_resnet": {
        "he": scheme(HE),
        "zero_last_norms": scheme(HE, times={"*last_norm*": 0}),
        "gain_0.1": scheme(0.1),
        "scales_x30": scheme(HE, times={"*scale": 30}),
        "zero_scales": scheme(HE, times={"*scale": 0}),
        "all_equal": scheme(1, equal),
        "bias_-5": scheme(HE, bias=-5),
        "bias_std_2": scheme(HE, bias_std=2),
        "bias_std_6": scheme(HE, bias_std=6),
    },
    "causal_decoder": {
        "lecun": scheme(),
        "gain_0.2": scheme(0.2),
        "zero_branches": scheme(times={"*branch*": 0}),
        "attention_x20": scheme(times={"*wq*": 20, "*wk*": 20}),
        "gain_8": scheme(8),
        "zeros": scheme(0),
        "head_x1000": scheme(times={"*head*": 1000}),
    },
    "bottlenecked": {
        "he": scheme(HE),
        "lecun": scheme(),
        "orthogonal": scheme(HE, orthogonal),
        "gain_0.3": scheme(0.3),
        "gain_5": scheme(5),
        "all_equal": scheme(1, equal),
        "gain_0.5_bias_std_2": scheme(0.5, bias_std=2),
    },
    "long_gru": {
        "lecun": scheme(),
        "gain_0.1": scheme(0.1),
        "update_bias_3": scheme(plus={"*/iz/bias": 3}),
        "update_bias_6": scheme(plus={"*/iz/bias": 6}),
        "update_bias_10": scheme(plus={"*/iz/bias": 10}),
        "update_bias_-3": scheme(plus={"*/iz/bias": -3}),
        "update_bias_-8_gain_0.3": scheme(0.3, plus={"*/iz/bias": -8}),
        "bias_std_3": scheme(bias_std=3),
        "bias_std_10": scheme(bias_std=10),
    },
    "pixel_gru": {
        "lecun": scheme(),
        "gain_0.1": scheme(0.1),
        "update_bias_2.5": scheme(plus={"*/iz/bias": 2.5}),
        "update_bias_-4": scheme(plus={"*/iz/bias": -4}),
    },
    "delayed_lstm": {
        "lecun": scheme(),
        "gain_0.3": scheme(0.3),
        "forget_bias_1": scheme(plus={"*/hf/bias": 1}),
        "forget_bias_5": scheme(plus={"*/hf/bias": 5}),
        "forget_bias_-3": scheme(plus={"*/hf/bias": -3}),
        "input_bias_-6": scheme(plus={"*/hf/bias": 2, "*/hi/bias": -6}),
        "bias_std_1": scheme(bias_std=1),
    },
    "ensemble": {
        "lecun": scheme(),
        "gain_0.3": scheme(0.3),
        "equal_members": scheme(equal_members=True),
        "all_equal": scheme(1, equal),
        "bias_std_5": scheme(bias_std=5),
    },
    "normed_glu": {
        "lecun": scheme(),
        "bias_std_1": scheme(bias_std=1),
        "bias_std_3": scheme(bias_std=3),
        "bias_std_6": scheme(bias_std=6),
        "bias_std_10": scheme(bias_std=10),
        "bias_std_30": scheme(bias_std=30),
        "gain_0.1_bias_std_1": scheme(0.1, bias_std=1),
        "shut_gates": scheme(plus={"*gate*bias": -10}),
        "gain_10": scheme(10),
    },
}


def cases(seed=0):
    return cases_of(ARCHITECTURES, INITIALIZATIONS, seed)


if __name__ == "__main__":
    write_labels(cases(), LABELS, sys.argv[1:])
