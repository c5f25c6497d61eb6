"""Further architectures, on which no threshold of `diagnose` was chosen.

`python -m benchmarks.study.held_out [architecture ...]` trains them.
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.study.architectures import flat, head
from benchmarks.study.cases import cases_of, write_labels
from benchmarks.study.initializations import HE, equal, orthogonal, rank_one, scheme

LABELS = Path(__file__).with_name("held_out.json")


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


ARCHITECTURES = {
    "mixer": Mixer(),
    "stacked_gru": StackedGru(),
    "concatenating": Concatenating(),
    "highway": Highway(),
    "normed_mlp": NormedMlp(),
    "conv_resnet": ConvResNet(),
    "causal_decoder": CausalDecoder(),
    "bottlenecked": Bottlenecked(),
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
    },
    "stacked_gru": {
        "lecun": scheme(),
        "orthogonal": scheme(1, orthogonal),
        "gain_0.3": scheme(0.3),
        "gain_20": scheme(20),
        "zeros": scheme(0),
        "all_equal": scheme(1, equal),
        "bias_10": scheme(bias=10),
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
        "all_equal": scheme(1, equal),
    },
    "normed_mlp": {
        "lecun": scheme(),
        "gain_0.1": scheme(0.1),
        "orthogonal": scheme(HE, orthogonal),
        "scales_x0.01": scheme(bias_std=0.3, times={"*scale": 0.01}),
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
}


def cases(seed=0):
    return cases_of(ARCHITECTURES, INITIALIZATIONS, seed)


if __name__ == "__main__":
    write_labels(cases(), LABELS, sys.argv[1:])
