"""`auto` needs a computation, so it is pinned on a model that runs."""

import json
import pathlib

import jax
import numpy as np
import pytest
from flax import linen as nn

import jinit
from tests.helpers import by_path
from tests.released.test_golden import summary

PINNED = pathlib.Path(__file__).with_name("auto.json")


class EveryChoice(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        table = nn.Embed(12, 8)
        x = table(tokens) * 8**0.5 + self.param("places", nn.initializers.ones, (3, 8))
        x += nn.MultiHeadAttention(2)(nn.LayerNorm()(x))
        x += nn.Dense(8)(nn.silu(nn.Dense(8)(x)) * nn.Dense(8)(x))
        x += nn.LayerNorm()(nn.Dense(8)(x))
        y = nn.RNN(nn.LSTMCell(8))(x)
        for activation in [nn.relu, nn.gelu, nn.tanh, nn.sigmoid] * 2:
            y = activation(nn.Conv(8, (3,))(y))
        return table.attend(x), nn.Dense(2)(y)


def values(rules):
    tokens = np.zeros((1, 3), np.int32)
    drawn = by_path(jinit.init(jax.random.key(7), EveryChoice(), tokens, rules=rules))
    return {path: summary(array)[-1] for path, array in drawn.items()}


def test_values():
    pinned = json.loads(PINNED.read_text())["values"]
    assert values(jinit.recipes.auto()) == pytest.approx(pinned, abs=2e-5)
