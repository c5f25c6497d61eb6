"""How every network of the study is trained and scored.

The protocol is the same for every case. The data are scikit-learn's 1,797 digits, less
the mean image and scaled to unit variance. A network takes 300 steps of SGD with
momentum 0.9 on the cross-entropy of batches of 64, once at each of the learning rates
0.1, 0.01 and 0.001, with no warmup or clipping. Its score is the best of the three
final accuracies on the training set. It "trains" at 0.85 or more, "fails" at 0.5 or
less, and is "unclear", and not scored, in between. BatchNorm always uses the statistics
of the batch.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.datasets import load_digits

STEPS, BATCH, MOMENTUM, RATES = 300, 64, 0.9, (0.1, 0.01, 0.001)
TRAINS, FAILS = 0.85, 0.5


@functools.cache
def digits():
    data = load_digits()
    x = data.images - data.images.mean(0)
    order = np.random.default_rng(0).permutation(len(x))
    return (x / x.std())[order].astype(np.float32), data.target[order].astype(np.int32)


def batch():
    """The one batch, of shape (64, 8, 8), from which to predict, and its classes."""
    x, y = digits()
    return x[:BATCH], y[:BATCH]


def loss(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()


def forward(net, variables, x):
    return net.apply(variables, x, mutable="batch_stats")[0]


@functools.cache
def trainer(net):
    """Returns a function from variables and a learning rate to the final accuracy."""
    x, y = map(jnp.asarray, digits())
    batches = np.random.default_rng(1).integers(len(x), size=(STEPS, BATCH))

    @jax.jit
    def run(variables, rate):
        optimizer = optax.sgd(rate, MOMENTUM)

        def logits(params, x):
            return forward(net, {**variables, "params": params}, x)

        def step(carry, rows):
            params, state = carry
            grads = jax.grad(lambda p: loss(logits(p, x[rows]), y[rows]))(params)
            updates, state = optimizer.update(grads, state)
            return (optax.apply_updates(params, updates), state), None

        params = variables["params"]
        (params, _), _ = jax.lax.scan(step, (params, optimizer.init(params)), batches)
        return (logits(params, x).argmax(-1) == y).mean()

    return run


def outcome(net, variables):
    """The best accuracy, its label, and the accuracy at each learning rate."""
    by_rate = [round(float(trainer(net)(variables, rate)), 3) for rate in RATES]
    best = max(by_rate)
    label = "trains" if best >= TRAINS else "fails" if best <= FAILS else "unclear"
    return {"accuracy": best, "label": label, "by_rate": by_rate}
