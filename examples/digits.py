"""`auto()` trains a 30-layer ReLU network on which Flax's default stalls."""

import sys

import flax.linen as nn
import jax
import numpy as np
import optax
from rich.console import Console
from rich.progress import track
from sklearn.datasets import load_digits

import jinit

STEPS, BATCH, WINDOW = 500, 64, 50


class DeepNet(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for index in range(30):
            x = nn.relu(nn.Dense(128, name=f"layer_{index}")(x))
        return nn.Dense(10, name="head")(x)


net = DeepNet()
optimizer = optax.sgd(0.002, momentum=0.9)


@jax.jit
def step(
    variables: optax.Params, state: optax.OptState, x: jax.Array, y: jax.Array
) -> tuple[optax.Params, optax.OptState, jax.Array]:
    def loss_of(variables: optax.Params) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(
            net.apply(variables, x), y
        ).mean()

    loss, gradients = jax.value_and_grad(loss_of)(variables)
    updates, state = optimizer.update(gradients, state)
    return optax.apply_updates(variables, updates), state, loss


def train(
    name: str, variables: optax.Params, x: np.ndarray, y: np.ndarray
) -> np.ndarray:
    """The mean loss of each WINDOW steps. Every run sees the same batches."""
    batches = np.random.default_rng(0).integers(len(x), size=(STEPS, BATCH))
    state, losses = optimizer.init(variables), []
    for batch in track(batches, description=f"Training from {name}"):
        variables, state, loss = step(variables, state, x[batch], y[batch])
        losses.append(float(loss))
    return np.reshape(losses, (-1, WINDOW)).mean(axis=1)


def main() -> None:
    images, labels = load_digits(return_X_y=True)
    images = ((images - images.mean()) / images.std()).astype(np.float32)
    key, console = jax.random.key(0), Console()
    rules = jinit.recipes.auto()
    starts = {
        "Flax's default": jinit.init(key, net, images[:1]),
        "auto()": jinit.init(key, net, images[:1], rules=rules),
    }
    console.rule("What auto() chose")
    layers = jinit.describe(net, images[:1])
    print(jinit.plan(starts["auto()"], rules, layers=layers), end="\n\n")
    losses = [train(name, start, images, labels) for name, start in starts.items()]

    console.rule(f"Mean loss of each {WINDOW} steps")
    print(f"{'step':>6}{'default':>10}{'auto()':>10}")
    for number, (default, auto) in enumerate(zip(*losses, strict=True), 1):
        print(f"{number * WINDOW:6}{default:10.3f}{auto:10.3f}")
    chance = np.log(10)
    if not (auto < 0.1 * chance and default > 0.9 * chance):
        sys.exit(f"Unexpected: auto() ended at {auto:.3f}, Flax at {default:.3f}.")
    print(
        f"\nauto() trains, to {auto:.3f}. "
        f"Flax's default stalls at {default:.3f}, where guessing gives {chance:.3f}."
    )


if __name__ == "__main__":
    main()
