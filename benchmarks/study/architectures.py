"""The networks of the study. Each maps a batch of 8 by 8 images to 10 logits."""

from collections.abc import Callable

import flax.linen as nn


def flat(x):
    return x.reshape(len(x), -1)


def head(features):
    return nn.Dense(10, name="head")(features)


class Mlp(nn.Module):
    depth: int
    activation: Callable
    width: int = 64

    @nn.compact
    def __call__(self, x):
        x = flat(x)
        for _ in range(self.depth):
            x = self.activation(nn.Dense(self.width)(x))
        return head(x)


class GatedMlp(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = flat(x)
        for n in range(2):
            x = nn.silu(nn.Dense(48, name=f"gate{n}")(x)) * nn.Dense(48)(x)
        return head(x)


class Cnn(nn.Module):
    depth: int
    has_norm: bool = False

    @nn.compact
    def __call__(self, x):
        x = x[..., None]
        for n in range(self.depth):
            x = nn.Conv(12, (3, 3), strides=1 if n else 2)(x)
            x = nn.relu(nn.BatchNorm(False)(x) if self.has_norm else x)
        return head(flat(x))


class ResidualMlp(nn.Module):
    depth: int
    has_norm: bool = False

    @nn.compact
    def __call__(self, x):
        def norm(x):
            return nn.LayerNorm()(x) if self.has_norm else x

        x = nn.Dense(32)(flat(x))
        for n in range(self.depth):
            x += nn.Dense(32, name=f"branch{n}")(nn.relu(nn.Dense(32)(norm(x))))
        return head(norm(x))


class Transformer(nn.Module):
    """Each row of the image is a token."""

    depth: int
    is_prenorm: bool

    @nn.compact
    def __call__(self, x):
        def add(x, branch):
            if self.is_prenorm:
                return x + branch(nn.LayerNorm()(x))
            return nn.LayerNorm()(x + branch(x))

        def mlp(x):
            hidden = nn.gelu(nn.Dense(32)(x))
            return nn.Dense(16)(hidden)

        x = nn.Dense(16)(x) + self.param("position", nn.initializers.zeros, (8, 16))
        for _ in range(self.depth):
            x = add(add(x, nn.MultiHeadAttention(2)), mlp)
        return head((nn.LayerNorm()(x) if self.is_prenorm else x).mean(1))


class Recurrent(nn.Module):
    """Reads the image row by row."""

    cell: type

    @nn.compact
    def __call__(self, x):
        return head(nn.RNN(self.cell(32, name="cell"))(x)[:, -1])


ARCHITECTURES = {
    "shallow_relu": Mlp(2, nn.relu),
    "deep_relu": Mlp(16, nn.relu),
    "deep_tanh": Mlp(24, nn.tanh, 48),
    "sigmoid": Mlp(5, nn.sigmoid),
    "selu": Mlp(12, nn.selu, 48),
    "gated_mlp": GatedMlp(),
    "plain_cnn": Cnn(8),
    "batchnorm_cnn": Cnn(5, has_norm=True),
    "residual": ResidualMlp(16),
    "normed_residual": ResidualMlp(8, has_norm=True),
    "prenorm_transformer": Transformer(2, is_prenorm=True),
    "postnorm_transformer": Transformer(4, is_prenorm=False),
    "lstm": Recurrent(nn.LSTMCell),
    "rnn": Recurrent(nn.SimpleCell),
}
