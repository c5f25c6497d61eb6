"""Trains `recipes.auto()` beside Flax's default, and prints a Markdown table.

`python -m benchmarks.study.auto [architecture ...]`
"""

import sys

import flax.linen as nn
import jax

import jinit
from benchmarks.study.architectures import ARCHITECTURES, Cnn, Mlp, ResidualMlp
from benchmarks.study.protocol import batch, outcome

RECTIFIERS = ("relu", "gelu", "silu", "elu", "leaky_relu")
DEEP = {
    **{f"{name}_30": Mlp(30, getattr(nn, name)) for name in RECTIFIERS[:2]},
    **{f"{name}_50": Mlp(50, getattr(nn, name)) for name in RECTIFIERS},
    "tanh_60": Mlp(60, nn.tanh, 48),
    "sigmoid_6": Mlp(6, nn.sigmoid),
    "sigmoid_20": Mlp(20, nn.sigmoid),
    "residual_64": ResidualMlp(64),
    "cnn_30": Cnn(30),
    "cnn_50": Cnn(50),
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
