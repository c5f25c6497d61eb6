"""One load of GPT-2 in this fresh process: `python -m benchmarks.loading looped DIR`.

`write` makes the file first. It has the names, shapes and layout of GPT-2's own, less
its masks, and random values, so that nothing is downloaded.
"""

import json
import pathlib
import sys

import flax.linen as nn
import jax
import numpy as np
import safetensors.numpy

import jinit
from benchmarks.measuring import measure
from benchmarks.models import Gpt2, Gpt2Block

RENAME = {
    "attn.c_attn": ("attn/query", "attn/key", "attn/value"),
    "attn.c_proj": "attn/out",
    "mlp.c_fc": "up",
    "mlp.c_proj": "down",
    "ln_1": "LayerNorm_0",
    "ln_2": "LayerNorm_1",
    "ln_f": "LayerNorm_0",
}


class Step(Gpt2Block):
    def __call__(self, x: jax.Array, mask: jax.Array) -> tuple[jax.Array, None]:
        return super().__call__(x, mask), None


class ScannedGpt2(nn.Module):
    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed = nn.Embed(50257, 768, name="wte")
        x = embed(tokens) + nn.Embed(1024, 768, name="wpe")(np.arange(tokens.shape[1]))
        stack = nn.scan(
            Step,
            {"params": 0},
            split_rngs={"params": True},
            in_axes=nn.broadcast,
            length=12,
        )
        x, _ = stack(name="h")(x, nn.make_causal_mask(tokens))
        return embed.attend(nn.LayerNorm()(x))


def write(file: pathlib.Path) -> None:
    block = {"ln_1": (768,), "attn.c_attn": (768, 2304), "attn.c_proj": (768, 768)}
    block |= {"ln_2": (768,), "mlp.c_fc": (768, 3072), "mlp.c_proj": (3072, 768)}
    layers = {"ln_f": (768,)}
    for depth in range(12):
        layers |= {f"h.{depth}.{name}": shape for name, shape in block.items()}
    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    for name, shape in layers.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    rng = np.random.default_rng(0)
    tensors = {name: rng.random(shape, np.float32) for name, shape in shapes.items()}
    safetensors.numpy.save_file(tensors, file)


def main(method: str, folder: str) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    file = pathlib.Path(folder) / "model.safetensors"
    key, x = jax.block_until_ready((jax.random.key(0), np.zeros((1, 16), "i4")))

    def load(model: nn.Module) -> object:
        source = jinit.checkpoint(file, layout="flax", rename=RENAME)
        rules = {"**": jinit.copy_from(source)}
        return jinit.init(key, model, x, rules=rules, progress=False)

    methods = {
        "write": lambda: write(file),
        "read": lambda: jax.device_put(safetensors.numpy.load_file(file)),
        "trace": lambda: jax.eval_shape(Gpt2().init, key, x),
        "looped": lambda: load(Gpt2()),
        "scanned": lambda: load(ScannedGpt2()),
    }
    figures = measure(methods[method])
    print(json.dumps(figures | {"memory": figures["memory"] / file.stat().st_size}))


if __name__ == "__main__":
    main(*sys.argv[1:])
