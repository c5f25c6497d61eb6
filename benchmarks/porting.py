"""One port of GPT-2 in this fresh process: `python -m benchmarks.porting 12`.

The number is the depth. The reference has GPT-2's layers and random weights, so nothing
is downloaded. It exists before the measurement starts, and the port includes the check.
"""

import json
import sys

import flax.linen as nn
import jax
import numpy as np
import torch
from torch.nn import functional

import jinit
from benchmarks.measuring import measure

VOCABULARY, POSITIONS, WIDTH, HEADS = 50257, 1024, 768, 12


class TorchBlock(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.ln_1, self.ln_2 = torch.nn.LayerNorm(WIDTH), torch.nn.LayerNorm(WIDTH)
        self.c_attn = torch.nn.Linear(WIDTH, 3 * WIDTH)
        self.c_proj = torch.nn.Linear(WIDTH, WIDTH)
        self.mlp = torch.nn.Sequential(
            torch.nn.Linear(WIDTH, 4 * WIDTH),
            torch.nn.GELU("tanh"),
            torch.nn.Linear(4 * WIDTH, WIDTH),
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        fused = self.c_attn(self.ln_1(x)).unflatten(-1, (3, HEADS, -1))
        q, k, v = fused.permute(2, 0, 3, 1, 4)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.c_proj(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.ln_2(x))


class TorchGpt2(torch.nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.wte = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.wpe = torch.nn.Embedding(POSITIONS, WIDTH)
        self.h = torch.nn.Sequential(*(TorchBlock() for _ in range(depth)))
        self.ln_f = torch.nn.LayerNorm(WIDTH)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x = self.wte(tokens) + self.wpe(torch.arange(tokens.shape[1]))
        return functional.linear(self.ln_f(self.h(x)), self.wte.weight)


class Gpt2(nn.Module):
    depth: int

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        embed, mask = nn.Embed(VOCABULARY, WIDTH), nn.make_causal_mask(tokens)
        x = embed(tokens) + nn.Embed(POSITIONS, WIDTH)(np.arange(tokens.shape[1]))
        for _ in range(self.depth):
            x += nn.MultiHeadDotProductAttention(HEADS)(
                nn.LayerNorm(1e-5)(x), mask=mask
            )
            hidden = nn.gelu(nn.Dense(4 * WIDTH)(nn.LayerNorm(1e-5)(x)))
            x += nn.Dense(WIDTH)(hidden)
        return embed.attend(nn.LayerNorm(1e-5)(x))


def main(depth: int) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    torch.manual_seed(0)
    reference, key = TorchGpt2(depth), jax.block_until_ready(jax.random.key(0))
    tokens = np.random.default_rng(0).integers(0, VOCABULARY, (1, 16))
    figures = measure(
        lambda: jinit.port(key, Gpt2(depth), tokens, reference=reference).tree
    )
    print(json.dumps(figures))


if __name__ == "__main__":
    main(int(sys.argv[1]))
