"""After `plan.reset`, each optimizer of Optax steps like a new one, or is refused."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jinit

# They have a step size, a warm-up, a model of the loss or a subspace for all entries.
REFUSED = {
    "dadapt_adamw",
    "dog",
    "dowg",
    "galore",
    "lbfgs",
    "mechanize",
    "momo",
    "momo_adam",
    "prodigy",
    "radam",
}
QUICK = {"adam", "adabelief", "rprop", "acprop", "dog"}
WITH_ARGUMENTS = {
    "adafactor": lambda: optax.adafactor(1e-3, min_dim_size_to_factor=2),
    "cocob": optax.contrib.cocob,
    "dpsgd": lambda: optax.contrib.dpsgd(1e-3, 1.0, 0.1, 0, momentum=0.9),
    "galore": lambda: optax.contrib.galore(1e-3, rank=2),
    "mechanize": lambda: optax.contrib.mechanize(optax.adam(1.0)),
    "noisy_sgd": lambda: optax.noisy_sgd(1e-3, 1e-6, key=0),
    "polyak_sgd": lambda: optax.polyak_sgd(1e-3),
    "sam": lambda: optax.contrib.sam(optax.adam(1e-3), optax.sgd(1e-3)),
    "schedule_free": lambda: optax.contrib.schedule_free(optax.rmsprop(1e-3), 1e-3),
    "sgd": lambda: optax.sgd(1e-3, momentum=0.9),
}
SHAPE = (4, 8)
CHANGED = np.arange(8) < 4


def optimizers():
    """The makers of all optimizers: the functions that take a learning rate."""
    makers = dict(WITH_ARGUMENTS)
    for module in (optax, optax.contrib):
        for name, function in inspect.getmembers(module, inspect.isfunction):
            has_rate = "learning_rate" in inspect.signature(function).parameters
            is_deprecated = name.startswith("_") or name == "optimistic_adam"
            if has_rate and not is_deprecated and not name.startswith("scale_by"):
                makers.setdefault(name, lambda make=function: make(learning_rate=1e-3))
    return makers


def trainer(name, tx):
    """Runs `tx` on a loss whose gradient has a fixed part, and `noise` in each step."""
    tx = optax.with_extra_args_support(tx)

    @jax.jit
    def train(params, state, steps, noise):
        def step(number, carry):
            params, state = carry
            slope = 0.1 * (1 + noise * jnp.sin(2.4 * number**2 + np.arange(32)))

            def loss(params):
                values = params["kernel"].ravel()
                return 100 + slope @ values + 0.005 * values @ values

            value, grads = jax.value_and_grad(loss)(params)
            if name == "dpsgd":  # It takes a gradient for each example.
                grads = {"kernel": grads["kernel"][None]}
            extras = {"sophia": {"obj_fn": loss}, "polyak_sgd": {"value": value}}
            updates, state = tx.update(grads, state, params, **extras.get(name, {}))
            return optax.apply_updates(params, updates), state

        return jax.lax.fori_loop(0, steps, step, (params, state))

    return train


@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in sorted(optimizers())
    ],
)
def test_the_next_steps_are_those_of_a_new_optimizer(key, name):
    tx, first = optimizers()[name](), {"kernel": jnp.asarray(np.ones(SHAPE, "f4"))}
    plan = jinit.plan(first, {"kernel": jinit.masked(jinit.ones, CHANGED)})
    if name in REFUSED:
        state = jax.eval_shape(tx.init, first)
        with pytest.raises(ValueError, match=r"(?i)start a new state"):
            plan.reset(TrainState(0, None, first, tx, state), state)
        return

    train, init = trainer(name, tx), jax.jit(tx.init)
    for noise in (0.0, 3.0):
        params, state = train(first, init(first), 1000, noise)
        params = plan.apply(key, params)
        fresh = init(params)
        distances = []
        for start in (plan.reset(state, fresh), fresh):
            moved, _ = train(params, start, 20, noise)
            distances.append(
                np.linalg.norm(np.asarray(moved["kernel"])[:, CHANGED] - 1)
            )
        assert 0.1 < distances[0] / distances[1] < 2, noise


@pytest.mark.parametrize(
    "wrap",
    [
        lambda make: make(1e-3),
        lambda make: optax.chain(optax.clip(1.0), make(1e-3)),
        lambda make: optax.MultiSteps(make(1e-3), 2),
        lambda make: optax.chain(optax.MultiSteps(make(1e-3), 2)),
        lambda make: optax.inject_hyperparams(make)(1e-3),
        lambda make: optax.partition({"all": make(1e-3)}, {"kernel": "all"}),
    ],
)
def test_a_train_state_tells_radam_from_adam(wrap):
    params = {"kernel": np.ones(SHAPE, "f4")}
    plan = jinit.plan(params, {"kernel": jinit.zeros})

    def state_of(tx):
        return TrainState(0, None, params, tx, jax.eval_shape(tx.init, params))

    assert isinstance(plan.reset(state_of(wrap(optax.adam))), TrainState)
    with pytest.raises(ValueError, match="RAdam"):
        plan.reset(state_of(wrap(optax.radam)))
