"""GPT-2 in Equinox's stock layers, from PyTorch's weights, continues a sentence."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jinit

REPOSITORY = "openai-community/gpt2"
VOCABULARY, POSITIONS, WIDTH, HEADS, DEPTH = 50257, 1024, 768, 12, 12


class Block(eqx.Module):
    attention_norm: eqx.nn.LayerNorm
    attention: eqx.nn.MultiheadAttention
    mlp_norm: eqx.nn.LayerNorm
    up: eqx.nn.Linear
    down: eqx.nn.Linear

    def __init__(self, key):
        keys = jax.random.split(key, 3)
        biases = {f"use_{n}_bias": True for n in ("query", "key", "value", "output")}
        self.attention_norm = eqx.nn.LayerNorm(WIDTH)
        self.attention = eqx.nn.MultiheadAttention(HEADS, WIDTH, **biases, key=keys[0])
        self.mlp_norm = eqx.nn.LayerNorm(WIDTH)
        self.up = eqx.nn.Linear(WIDTH, 4 * WIDTH, key=keys[1])
        self.down = eqx.nn.Linear(4 * WIDTH, WIDTH, key=keys[2])

    def __call__(self, x):
        y = jax.vmap(self.attention_norm)(x)
        x += self.attention(y, y, y, mask=jnp.tri(len(x), dtype=bool))
        y = jax.vmap(self.up)(jax.vmap(self.mlp_norm)(x))
        return x + jax.vmap(self.down)(jax.nn.gelu(y))


class Gpt2(eqx.Module):
    tokens: eqx.nn.Embedding
    positions: eqx.nn.Embedding
    blocks: list[Block]
    final_norm: eqx.nn.LayerNorm

    def __init__(self, key, vocabulary=VOCABULARY):
        first, second, *rest = jax.random.split(key, 2 + DEPTH)
        self.tokens = eqx.nn.Embedding(vocabulary, WIDTH, key=first)
        self.positions = eqx.nn.Embedding(POSITIONS, WIDTH, key=second)
        self.blocks = list(map(Block, rest))
        self.final_norm = eqx.nn.LayerNorm(WIDTH)

    def __call__(self, tokens):
        """The logits for one sequence of tokens."""
        x = jax.vmap(self.tokens)(tokens) + self.positions.weight[: len(tokens)]
        for block in self.blocks:
            x = block(x)
        return jax.vmap(self.final_norm)(x) @ self.tokens.weight.T


def port() -> jinit.Port:
    reference = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY)
    tokens = np.array(tokenizer().encode("Any sentence will do as the example.").ids)
    return jinit.port(
        jax.random.key(0),
        Gpt2,
        inputs=(tokens,),
        reference=reference,
        reference_inputs=(tokens[None],),  # Unlike ours, it takes a batch.
    )


def load() -> Gpt2:
    return port().tree


def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


def main():
    ported = port()
    print(ported)

    model, words = ported.tree, tokenizer()
    prompt = words.encode(
        "The capital of France is Paris, and the capital of Italy"
    ).ids
    # At a fixed length, one compiled program serves every step.
    tokens, run = np.array(prompt + [0] * 8), eqx.filter_jit(Gpt2.__call__)
    for position in range(len(prompt), len(tokens)):
        tokens[position] = run(model, tokens)[position - 1].argmax()
    print(words.decode(tokens.tolist()))


if __name__ == "__main__":
    main()
