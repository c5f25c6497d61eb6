"""One decoder in PyTorch and in plain JAX, each in any of several spellings."""

import dataclasses
import random

import jax
import jax.numpy as jnp
import numpy as np

from tests.port.helpers import torch

VOCABULARY, WIDTH, HEADS, HIDDEN, LENGTH = 20, 16, 2, 24, 6
HEAD_SIZE = WIDTH // HEADS


@dataclasses.dataclass(frozen=True)
class Spelling:
    """What differs between two decoders that compute the same."""

    qkv: str = "separate"  # or fused in "blocks", or by "heads"
    qkv_order: str = "qkv"
    mlp_order: tuple = ("gate", "up")
    fuses_mlp: bool = False
    rotary: str = "halves"  # or "neighbours"
    offset: float = 0.0  # norms multiply by offset + scale
    seed: int = 0  # for the names, and the order of definition

    @classmethod
    def random(cls, seed):
        rng = random.Random(seed)
        return cls(
            rng.choice(["separate", "blocks", "heads"]),
            "".join(rng.sample("qkv", 3)),
            tuple(rng.sample(["gate", "up"], 2)),
            rng.choice([False, True]),
            rng.choice(["halves", "neighbours"]),
            rng.choice([0.0, 1.0]),
            seed,
        )

    def layers(self):
        """A block's layers in their order of definition: role, name, and sizes."""
        sizes = {"norm1": (WIDTH,), "norm2": (WIDTH,), "q_norm": (HEAD_SIZE,)}
        sizes |= {"k_norm": (HEAD_SIZE,), "out": (WIDTH, WIDTH)}
        sizes["down"] = (HIDDEN, WIDTH)
        if self.qkv == "separate":
            sizes |= dict.fromkeys("qkv", (WIDTH, WIDTH))
        else:
            sizes["qkv"] = (WIDTH, 3 * WIDTH)
        if self.fuses_mlp:
            sizes["mlp"] = (WIDTH, 2 * HIDDEN)
        else:
            sizes |= dict.fromkeys(["gate", "up"], (WIDTH, HIDDEN))
        roles, names = list(sizes), list(sizes)
        if self.seed:
            rng = random.Random(self.seed)
            rng.shuffle(roles)
            rng.shuffle(names)
        else:
            names = roles
        return [
            (role, name, sizes[role]) for role, name in zip(roles, names, strict=True)
        ]


def block(xp, spelling, x, linear, scale, mistake=None):
    """The block's computation, with `xp` as `torch` or `jax.numpy`."""
    softmax = torch.softmax if xp is torch else jax.nn.softmax
    erf = torch.erf if xp is torch else jax.lax.erf

    def norm(role, values, epsilon=1e-5):
        size = xp.sqrt((values * values).mean(-1)[..., None] + epsilon)
        weight = scale(role)
        return values / size * (spelling.offset + weight if spelling.offset else weight)

    def rotated(values):
        angles = np.arange(LENGTH)[:, None, None] * 0.3 ** np.arange(HEAD_SIZE // 2)
        cos, sin = (xp.asarray(np.float32(wave(angles))) for wave in (np.cos, np.sin))
        if spelling.rotary == "halves":
            a, b = values[..., : HEAD_SIZE // 2], values[..., HEAD_SIZE // 2 :]
            return xp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)
        a, b = values[..., ::2], values[..., 1::2]
        return xp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(
            values.shape
        )

    y = norm("norm1", x, 1e-2 if mistake == "epsilon" else 1e-5)
    batch = x.shape[:2]
    if spelling.qkv == "separate":
        parts = [linear(role, y) for role in spelling.qkv_order]
    elif spelling.qkv == "blocks":
        fused = linear("qkv", y).reshape(*batch, 3, WIDTH)
        parts = [fused[:, :, number] for number in range(3)]
    else:
        fused = linear("qkv", y).reshape(*batch, HEADS, 3, HEAD_SIZE)
        parts = [fused[:, :, :, number] for number in range(3)]
    by_role = dict(zip(spelling.qkv_order, parts, strict=True))
    q, k, v = (by_role[role].reshape(*batch, HEADS, HEAD_SIZE) for role in "qkv")
    q, k = rotated(norm("q_norm", q)), rotated(norm("k_norm", k))
    logits = xp.einsum("bqhd,bkhd->bhqk", q, k)
    if mistake != "scale":
        logits = logits / HEAD_SIZE**0.5
    if mistake != "mask":
        logits = xp.where(xp.asarray(np.tri(LENGTH, dtype=bool)), logits, -1e30)
    mixed = xp.einsum("bhqk,bkhd->bqhd", softmax(logits, -1), v)
    x = x + linear("out", mixed.reshape(x.shape))

    y = norm("norm2", x)
    if spelling.fuses_mlp:
        fused = linear("mlp", y)
        parts = [fused[..., :HIDDEN], fused[..., HIDDEN:]]
    else:
        parts = [linear(role, y) for role in spelling.mlp_order]
    by_role = dict(zip(spelling.mlp_order, parts, strict=True))
    gate = by_role["gate"]
    if mistake == "gelu":
        gate = jax.nn.gelu(gate, approximate=True)
    elif mistake == "activation":
        gate = jax.nn.silu(gate)
    else:
        gate = gate * (1 + erf(gate / 2**0.5)) / 2
    branch = linear("down", gate * by_role["up"])
    return x + (0.5 * branch if mistake == "factor" else branch)


class TorchBlock(torch.nn.Module):
    def __init__(self, spelling):
        super().__init__()
        self.spelling, self.names = spelling, {}
        for role, name, sizes in spelling.layers():
            self.names[role] = name
            if len(sizes) == 2:
                self.add_module(name, torch.nn.Linear(*sizes))
            else:
                start = torch.full(sizes, 1 - spelling.offset)
                self.register_parameter(name, torch.nn.Parameter(start))

    def forward(self, x):
        def layer(role):
            return getattr(self, self.names[role])

        return block(torch, self.spelling, x, lambda role, y: layer(role)(y), layer)


class TorchDecoder(torch.nn.Module):
    def __init__(self, spelling=Spelling(), depth=2):
        super().__init__()
        torch.manual_seed(spelling.seed)
        self.table = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.h = torch.nn.Sequential(*(TorchBlock(spelling) for _ in range(depth)))
        self.head = torch.nn.Linear(WIDTH, VOCABULARY, bias=False)
        self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.h(self.table(tokens)))


@dataclasses.dataclass
class PlainDecoder:
    """Plain functions, with the blocks in a list or in one scanned stack."""

    spelling: Spelling = Spelling()
    depth: int = 2
    is_scanned: bool = False
    mistake: str | None = None
    mistake_depth: int | None = None

    def init(self, key):
        def make_block(stack=()):
            params = {}
            for _, name, sizes in self.spelling.layers():
                params[name] = {"w": jnp.zeros((*stack, *sizes))}
                if len(sizes) == 2:
                    params[name]["b"] = jnp.zeros((*stack, sizes[1]))
            return params

        if self.is_scanned:
            blocks = make_block((self.depth,))
        else:
            blocks = [make_block() for _ in range(self.depth)]
        return {"embed": jnp.zeros((VOCABULARY, WIDTH)), "blocks": blocks}

    def apply(self, params, tokens):
        names = {role: name for role, name, _ in self.spelling.layers()}

        def step(x, layers, mistake=None):
            def linear(role, y):
                return y @ layers[names[role]]["w"] + layers[names[role]]["b"]

            def scale(role):
                return layers[names[role]]["w"]

            return block(jnp, self.spelling, x, linear, scale, mistake), None

        x = jnp.asarray(params["embed"])[tokens]
        if self.is_scanned:
            x, _ = jax.lax.scan(step, x, params["blocks"])
        else:
            for depth, layers in enumerate(params["blocks"]):
                x, _ = step(
                    x, layers, self.mistake if depth == self.mistake_depth else None
                )
        return x @ params["embed"].T
