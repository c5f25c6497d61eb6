"""Architectures and starts that played no part in the making of `diagnose`.

`python -m benchmarks.study.held_out [architecture ...]` labels them, as `cases` does.
"""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.study.architectures import flat, head
from benchmarks.study.cases import cases_of, write_labels
from benchmarks.study.initializations import (
    HE,
    equal,
    orthogonal,
    rank_one,
    scheme,
    sparse,
    uniform_positive,
    unscaled,
)

LABELS = Path(__file__).with_name("held_out.json")


class UNet(nn.Module):
    """Halves the rows twice and doubles them again, with skips across."""

    @nn.compact
    def __call__(self, x):
        skips = []
        for _ in range(2):
            x = nn.relu(nn.Conv(12, (3,))(x))
            skips.append(x)
            x = x.reshape(len(x), -1, 2, 12).max(2)
        for skip in reversed(skips):
            x = jnp.concatenate([x.repeat(2, 1), skip], -1)
            x = nn.relu(nn.Conv(12, (3,))(x))
        return head(flat(x))


class GraphNet(nn.Module):
    """The rows are the nodes of a ring, which pass messages to their neighbours."""

    @nn.compact
    def __call__(self, x):
        neighbours = (np.roll(np.eye(8), 1, 0) + np.roll(np.eye(8), -1, 0)) / 2
        x = nn.Dense(16)(x)
        for n in range(3):
            messages = neighbours @ nn.Dense(16, name=f"message{n}")(x)
            update = nn.Dense(16)(jnp.concatenate([x, messages], -1))
            x = nn.RMSNorm()(jnp.where(update > 0, update, 0))
        return head(flat(x))


class Expert(nn.Module):
    @nn.compact
    def __call__(self, x):
        hidden = nn.gelu(nn.Dense(12)(x))
        return nn.Dense(x.shape[-1])(hidden)


class MixtureOfExperts(nn.Module):
    @nn.compact
    def __call__(self, x):
        experts = nn.vmap(
            Expert,
            in_axes=None,
            axis_size=4,
            variable_axes={"params": 0},
            split_rngs={"params": True},
        )
        x = nn.LayerNorm()(nn.Dense(24)(flat(x)))
        shares = nn.softmax(nn.Dense(4, name="router")(x))
        x = jnp.einsum("be,ebd->bd", shares, experts(name="members")(x))
        return head(nn.LayerNorm()(x))


class GatedScan(nn.Module):
    """Two linear recurrences with gates from the input, as in the minimal GRU."""

    @nn.compact
    def __call__(self, x):
        def step(state, inputs):
            gate, candidate = inputs
            state = (1 - gate) * state + gate * candidate
            return state, state

        x = x.swapaxes(0, 1)
        for n in range(2):
            gates = nn.sigmoid(nn.Dense(32, name=f"gate{n}")(x))
            candidates = nn.Dense(32)(x)
            x = nn.gelu(jax.lax.scan(step, 0 * gates[0], (gates, candidates))[1])
        return head(x[-1])


class SpatialGating(nn.Module):
    """As gMLP is built: half of the channels, mixed over the rows, gate the rest."""

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16)(x)
        for n in range(2):
            values, gates = jnp.split(nn.gelu(nn.Dense(24)(nn.LayerNorm()(x))), 2, -1)
            gates = nn.Dense(8, name=f"gate{n}")(nn.LayerNorm()(gates).mT).mT
            x += nn.Dense(16, name=f"branch{n}")(values * (1 + gates))
        return head(flat(nn.LayerNorm()(x)))


class Perceiver(nn.Module):
    """Four learned latents attend to the rows, twice."""

    @nn.compact
    def __call__(self, x):
        position = self.param("position", nn.initializers.zeros, (8, 16))
        rows = nn.LayerNorm()(nn.Dense(16)(x) + 10 * position)
        latents = self.param("latents", nn.initializers.zeros, (4, 16))
        latents = jnp.broadcast_to(10 * latents, (len(x), 4, 16))
        for _ in range(2):
            latents += nn.MultiHeadAttention(1)(nn.LayerNorm()(latents), rows)
        return head(flat(nn.LayerNorm()(latents)))


class Siren(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = flat(x)
        for _ in range(6):
            x = jnp.sin(nn.Dense(48)(x))
        return head(x)


class Euler(nn.Module):
    """Takes ten steps along one learned field, as a neural ODE does."""

    @nn.compact
    def __call__(self, x):
        up, down = nn.Dense(32), nn.Dense(24, name="branch")
        x = nn.Dense(24, name="stem")(flat(x))
        for _ in range(10):
            x += 0.3 * down(nn.softplus(up(x)))
        return head(x)


ARCHITECTURES = {
    "unet": UNet(),
    "graph_net": GraphNet(),
    "mixture_of_experts": MixtureOfExperts(),
    "gated_scan": GatedScan(),
    "spatial_gating": SpatialGating(),
    "perceiver": Perceiver(),
    "siren": Siren(),
    "euler": Euler(),
}

INITIALIZATIONS = {
    "unet": {
        "he": scheme(HE),
        "sparse": scheme(1, sparse),
        "gain_0.3": scheme(0.3),
        "gain_0.01": scheme(0.01),
        "unscaled": scheme(1, unscaled),
        "uniform_positive": scheme(1, uniform_positive),
        "bias_-3": scheme(HE, bias=-3),
        "bias_std_1": scheme(HE, bias_std=1),
    },
    "graph_net": {
        "he": scheme(HE),
        "zero_messages": scheme(HE, times={"*message*": 0}),
        "gain_0.05": scheme(0.05),
        "unscaled": scheme(1, unscaled),
        "bias_std_20": scheme(HE, bias_std=20),
        "bias_-8": scheme(HE, bias=-8),
        "rank_one": scheme(1, rank_one),
        "uniform_positive": scheme(1, uniform_positive),
    },
    "mixture_of_experts": {
        "lecun": scheme(),
        "equal_experts": scheme(equal_members=True),
        "zero_router": scheme(times={"*router*": 0}),
        "router_x100": scheme(times={"*router*": 100}),
        "bias_std_0.5": scheme(bias_std=0.5),
        "bias_std_15": scheme(bias_std=15),
        "all_equal": scheme(1, equal),
        "zeros": scheme(0),
    },
    "gated_scan": {
        "lecun": scheme(),
        "orthogonal": scheme(HE, orthogonal),
        "gate_bias_-2": scheme(plus={"*gate*bias": -2}),
        "gate_bias_-9": scheme(plus={"*gate*bias": -9}),
        "gate_bias_9": scheme(plus={"*gate*bias": 9}),
        "gain_0.3": scheme(0.3),
        "gain_30": scheme(30),
        "bias_-6": scheme(bias=-6),
    },
    "spatial_gating": {
        "lecun": scheme(),
        "zero_gates": scheme(times={"*gate*": 0}),
        "gain_0.05": scheme(0.05),
        "sparse": scheme(1, sparse),
        "bias_std_0.5": scheme(bias_std=0.5),
        "bias_std_20": scheme(bias_std=20),
        "all_equal": scheme(1, equal),
        "scales_x300": scheme(times={"*scale": 300}),
    },
    "perceiver": {
        "lecun": scheme(),
        "gain_0.3": scheme(0.3),
        "zero_outputs": scheme(times={"*/out/*": 0}),
        "latents_x1000": scheme(times={"*latents": 1000}),
        "position_x300": scheme(times={"*position": 300}),
        "attention_x30": scheme(times={"*query*": 30, "*key*": 30}),
        "bias_std_10": scheme(bias_std=10),
        "zeros": scheme(0),
    },
    "siren": {
        "lecun": scheme(),
        "he": scheme(HE),
        "orthogonal": scheme(1, orthogonal),
        "bias_std_3": scheme(bias_std=3),
        "gain_0.05": scheme(0.05),
        "gain_4": scheme(4),
        "unscaled": scheme(1, unscaled),
        "all_equal": scheme(1, equal),
    },
    "euler": {
        "lecun": scheme(),
        "zero_branch": scheme(times={"*branch*": 0}),
        "gain_0.2": scheme(0.2),
        "sparse": scheme(0.7, sparse),
        "gain_4": scheme(4),
        "uniform_positive": scheme(1, uniform_positive),
        "bias_std_1": scheme(bias_std=1),
        "all_equal": scheme(1, equal),
    },
}


def cases(seed=0):
    return cases_of(ARCHITECTURES, INITIALIZATIONS, seed)


if __name__ == "__main__":
    write_labels(cases(), LABELS, sys.argv[1:])
