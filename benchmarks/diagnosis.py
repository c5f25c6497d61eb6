"""One cold call in this fresh process: `python -m benchmarks.diagnosis gpt2 diagnose`.

The other method is `step`: the loss and its gradient, under `jit`.
"""

import json
import sys
import time

import flax.linen as nn
import jax
import numpy as np

import jinit
from benchmarks import cold
from benchmarks.measuring import measure


class ResidualMlp(nn.Module):
    """500 blocks in a Python loop, so that the time goes to tracing and compiling."""

    depth: int = 500

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(self.depth):
            hidden = nn.relu(nn.Dense(64)(nn.LayerNorm()(x)))
            x += nn.Dense(64)(hidden)
        return nn.Dense(10)(nn.LayerNorm()(x))


MODELS = {**cold.MODELS, "deep": (ResidualMlp(), np.zeros((1, 64), "f4"), ())}


def batch(name: str) -> np.ndarray:
    rng = np.random.default_rng(0)
    if name == "gpt2":
        return rng.integers(50257, size=(4, 64), dtype=np.int32)
    if name == "deep":
        return rng.standard_normal((32, 64), np.float32)
    return rng.standard_normal((4, 224, 224, 3), np.float32)


def main(name: str, method: str) -> None:
    jax.config.update("jax_enable_compilation_cache", False)
    model, example, rules = MODELS[name]
    key, x = jax.random.key(0), jax.device_put(batch(name))
    variables = jinit.init(key, model, example, rules=rules, progress=False)
    size = sum(
        leaf.nbytes for leaf in jax.tree.leaves(jax.block_until_ready(variables))
    )

    def loss(variables: dict[str, object], x: jax.Array) -> jax.Array:
        logits, _ = model.apply(variables, x, mutable="batch_stats")
        return -jax.nn.log_softmax(logits)[..., 0].mean()

    def diagnose() -> None:
        report = jinit.diagnose(model, variables, x)
        assert report.ok, report.verdict

    methods = {
        "diagnose": diagnose,
        "step": lambda: jax.jit(jax.value_and_grad(loss))(variables, x),
    }
    start = time.process_time()
    figures = measure(methods[method])
    figures |= {"cpu_seconds": time.process_time() - start, "bytes": size}
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
