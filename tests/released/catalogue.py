"""The calls whose results are pinned, and the models that they are made on."""

import re

import jax
import numpy as np
from flax import linen as nn
from flax import nnx

import jinit
from jinit import compat, recipes

MATRIX, KERNEL = (8, 12), (4, 4, 6, 12)
PRESETS = {
    "burn.constant(0.5)": MATRIX,
    "burn.ones()": MATRIX,
    "burn.zeros()": MATRIX,
    "burn.uniform(-0.5, 1.0)": MATRIX,
    "burn.normal(0.5, 2.0)": MATRIX,
    "burn.kaiming_uniform(1.5)": KERNEL,
    "burn.kaiming_normal(1.5, True)": KERNEL,
    "burn.xavier_uniform(1.5)": KERNEL,
    "burn.xavier_normal(1.5)": KERNEL,
    "mnn.constant(0.5)": MATRIX,
    "mnn.uniform(-0.5, 1.0)": MATRIX,
    "mnn.gauss(0.5, 2.0, sparse=5)": MATRIX,
    "mnn.xavier('average')": KERNEL,
    "mnn.msra('fan_out')": KERNEL,
    "mnn.bilinear()": KERNEL,
    "mnn.positive_unitball()": KERNEL,
    "paddle.constant(0.5)": MATRIX,
    "paddle.uniform()": MATRIX,
    "paddle.normal(0.5, 2.0)": MATRIX,
    "paddle.xavier(False)": KERNEL,
    "singa.constant(0.5)": MATRIX,
    "singa.uniform()": MATRIX,
    "singa.gaussian(0.5, 2.0)": MATRIX,
    "singa.xavier()": MATRIX,
    "singa.msra()": MATRIX,
    "torch.constant(0.5)": MATRIX,
    "torch.ones()": MATRIX,
    "torch.zeros()": MATRIX,
    "torch.uniform(-0.5, 1.0)": MATRIX,
    "torch.normal(0.5, 2.0)": MATRIX,
    "torch.trunc_normal(0.5, 2.0)": MATRIX,
    "torch.eye()": MATRIX,
    "torch.dirac(2)": KERNEL,
    "torch.xavier_uniform(1.5)": KERNEL,
    "torch.xavier_normal(1.5)": KERNEL,
    "torch.kaiming_uniform(0.2)": KERNEL,
    "torch.kaiming_normal(mode='fan_out')": KERNEL,
    "torch.orthogonal(1.5)": KERNEL,
    "torch.sparse(0.3, 1.0)": MATRIX,
}
RECIPES = [
    "torch_default()",
    "keras_default()",
    "forget_bias(2.0)",
    "espnet('xavier_uniform')",
    "espnet('kaiming_normal', forget_bias=2)",
    "espnet('normal')",
    "espnet('chainer', quirks=True)",
    "bert(truncated=True)",
    "gpt2(2, residual='blocks/{attn/out,down}/kernel')",
    "resnet(last_norm='bn/*')",
    "mup(NARROW, readout='head/kernel', check_readout=False)",
]
# These are pinned on `Agent`, whose computation they read.
COMPUTED_RECIPES = [
    "gpt2()",
    "llama()",
    "llama(residual='{attn/out,down}/kernel', head='{policy,value}/*')",
    "ppo()",
    "vit()",
    "t5()",
    "fixup()",
    "siren()",
]
PATCHES = np.ones((1, 3, 4), "f4")
OTHER_INITIALIZERS = [
    "keep",
    "blend(he_normal(), 0.5, 0.1)",
    "scaled(jax.nn.initializers.ones, 2.0)",
    "constant(np.arange(12.0), dtype='bfloat16')",
    "for_haiku(he_normal())",
]


class Block(nnx.Module):
    def __init__(self, key, width):
        rngs = nnx.Rngs(key)
        self.norm = nnx.LayerNorm(width, rngs=rngs)
        self.attn = nnx.MultiHeadAttention(2, width, rngs=rngs)
        self.down = nnx.Linear(2 * width, width, rngs=rngs)


class EveryLayer(nnx.Module):
    def __init__(self, key, width=8):
        rngs = nnx.Rngs(key)
        self.embed = nnx.Embed(10, width, rngs=rngs)
        self.conv = nnx.Conv(width, 2 * width, (3,), feature_group_count=2, rngs=rngs)
        self.up = nnx.ConvTranspose(width, 6, (4,), strides=2, rngs=rngs)
        self.bn = nnx.BatchNorm(width, rngs=rngs)
        self.lstm = nnx.OptimizedLSTMCell(width, width, rngs=rngs)
        self.gru = nnx.GRUCell(6, width, rngs=rngs)
        self.blocks = nnx.vmap(lambda key: Block(key, width))(jax.random.split(key, 2))
        self.head = nnx.Linear(width, 5, rngs=rngs)


class Agent(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8)(x) + self.param("places", nn.initializers.ones, (1, 3, 8))
        x += nn.MultiHeadAttention(2, name="attn")(nn.LayerNorm()(x))
        x += nn.Dense(8, name="down")(nn.gelu(nn.Dense(16, name="up")(x)))
        return nn.Dense(5, name="policy")(x), nn.Dense(1, name="value")(x)


def build(source):
    names = {**globals(), **vars(jinit), **vars(compat), "re": re}
    if source in RECIPES + COMPUTED_RECIPES:
        names |= vars(recipes)
    if "NARROW" in source:
        names["NARROW"] = nnx.eval_shape(lambda: EveryLayer(jax.random.key(0), 4))
    return eval(source, names)
