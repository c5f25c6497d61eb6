"""`auto` needs a computation, so it is pinned on a model that runs."""

import base64
import json
import pathlib
import pickle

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


@pytest.mark.parametrize("is_loaded", [False, True])
def test_values(is_loaded):
    pinned = json.loads(PINNED.read_text())
    loaded = pickle.loads(base64.b64decode(pinned["pickle"]))
    rules = loaded if is_loaded else jinit.recipes.auto()
    assert values(rules) == pytest.approx(pinned["values"], abs=2e-5)
