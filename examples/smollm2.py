"""SmolLM2, a small Llama, as one scanned stack in Flax Linen answers a question.

The reference has 30 numbered layers in bfloat16. The model stacks them, in float32.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import jinit

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY, WIDTH, HIDDEN, DEPTH = 49152, 576, 1536, 30
HEADS, SHARED_HEADS, HEAD_SIZE = 9, 3, 64


def rotated(x):
    """Rotary positions, for x of shape (batch, length, heads, head size)."""
    frequencies = 1e5 ** -np.linspace(0, 1, HEAD_SIZE // 2, endpoint=False)
    angles = np.arange(x.shape[1])[:, None, None] * frequencies
    cos, sin = np.float32(np.cos(angles)), np.float32(np.sin(angles))
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], axis=-1)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        def dense(name, features, axis=-1):
            return nn.DenseGeneral(features, axis, use_bias=False, name=name)

        y = nn.RMSNorm(1e-5, name="attention_norm")(x)
        query = rotated(dense("query", (HEADS, HEAD_SIZE))(y))
        key = rotated(dense("key", (SHARED_HEADS, HEAD_SIZE))(y))
        value = dense("value", (SHARED_HEADS, HEAD_SIZE))(y)
        mixed = jax.nn.dot_product_attention(query, key, value, is_causal=True)
        x += dense("out", WIDTH, axis=(-2, -1))(mixed)

        y = nn.RMSNorm(1e-5, name="mlp_norm")(x)
        y = nn.silu(dense("gate_proj", HIDDEN)(y)) * dense("up_proj", HIDDEN)(y)
        return x + dense("down_proj", WIDTH)(y), None


class SmolLM2(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        """The logits for a batch of sequences."""
        embed = nn.Embed(VOCABULARY, WIDTH, name="embed_tokens")
        stack = nn.scan(
            Block,
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=DEPTH,
        )
        x, _ = stack(name="layers")(embed(tokens), None)
        return embed.attend(nn.RMSNorm(1e-5, name="norm")(x))


def port() -> jinit.Port:
    reference = transformers.AutoModelForCausalLM.from_pretrained(REPOSITORY)
    tokens = np.array([tokenizer().encode("Any sentence will do as the example.").ids])
    return jinit.port(jax.random.key(0), SmolLM2(), tokens, reference=reference)


def load() -> tuple[SmolLM2, dict]:
    """The module and its variables."""
    return SmolLM2(), port().tree


def tokenizer() -> Tokenizer:
    return Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))


def main():
    ported = port()
    print("Without PyTorch, jinit.checkpoint loads the same with", ported.options)

    net, variables, words = SmolLM2(), ported.tree, tokenizer()
    question = "What is the largest planet?"
    chat = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    prompt = words.encode(chat).ids
    # At a fixed length, one compiled program serves every step.
    tokens, run = np.array(prompt + [0] * 12), jax.jit(net.apply)
    for position in range(len(prompt), len(tokens)):
        tokens[position] = run(variables, tokens[None])[0, position - 1].argmax()
    print(question, words.decode(tokens[len(prompt) :].tolist()), sep="\n")


if __name__ == "__main__":
    main()
