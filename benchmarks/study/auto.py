"""Trains `recipes.auto()` beside Flax's default, and prints a Markdown table.

`python -m benchmarks.study.auto [architecture ...]`
"""

import sys
from collections.abc import Callable

import flax.linen as nn
import jax

import jinit
from benchmarks.study.architectures import (
    ARCHITECTURES,
    Cnn,
    Mlp,
    ResidualMlp,
    flat,
    head,
)
from benchmarks.study.protocol import batch, outcome

RECTIFIERS = ("relu", "gelu", "silu", "elu", "leaky_relu")


class OddMlp(nn.Module):
    """`unit` makes an activation, which takes `fused` times the units that it gives."""

    depth: int
    unit: Callable
    fused: int = 1
    is_shared: bool = False

    @nn.compact
    def __call__(self, x):
        x, shared = nn.Dense(32)(flat(x)), nn.Dense(32 * self.fused)
        for _ in range(self.depth):
            layer = shared if self.is_shared else nn.Dense(32 * self.fused)
            x = self.unit()(layer(x))
        return head(x)


def swiglu(x):
    return nn.silu(x[..., :32]) * x[..., 32:]


DEEP = {
    **{f"{name}_30": Mlp(30, getattr(nn, name)) for name in RECTIFIERS[:2]},
    **{f"{name}_50": Mlp(50, getattr(nn, name)) for name in RECTIFIERS},
    "tanh_60": Mlp(60, nn.tanh, 48),
    "sigmoid_6": Mlp(6, nn.sigmoid),
    "sigmoid_20": Mlp(20, nn.sigmoid),
    "residual_64": ResidualMlp(64),
    "cnn_30": Cnn(30),
    "cnn_50": Cnn(50),
    "prelu_30": OddMlp(30, nn.PReLU),
    "swiglu_6": OddMlp(6, lambda: swiglu, 2),
    "swiglu_20": OddMlp(20, lambda: swiglu, 2),
    "glu_24": OddMlp(24, lambda: nn.glu, 2),
    "shared_relu_20": OddMlp(20, lambda: nn.relu, is_shared=True),
}


def main(only):
    networks = ARCHITECTURES | DEEP
    if unknown := [name for name in only if name not in networks]:
        sys.exit(f"There is no {unknown[0]!r}. Choose from: {', '.join(networks)}.")
    key, x = jax.random.key(0), batch()[0]
    print("| Network | Flax's default | `auto()` |\n|---|---|---|")
    for name in only or networks:
        net = networks[name]
        default, auto = (
            outcome(net, jinit.init(key, net, x, rules=rules))["accuracy"]
            for rules in ([], jinit.recipes.auto())
        )
        print(f"| `{name}` | {default:.2f} | {auto:.2f} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
