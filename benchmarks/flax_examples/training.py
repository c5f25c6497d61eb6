"""How a model is trained: the same batches and schedule for every start and rate."""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np
import optax

# The final loss is the mean over this share of the steps. Every batch is new, with new
# noise, and its loss is taken before the model learns from it.
FINAL_SHARE = 0.2


@dataclasses.dataclass(frozen=True)
class Experiment:
    """A model with its task.

    Attributes:
        init: Maps a key and jinit's rules to the parameters.
        loss: Maps the parameters and a batch's arrays to a number.
        draw_batch: Maps a NumPy generator to a tuple of arrays.
        steps: How many batches it trains on.
        rates: The peak learning rates to try.
        optimizer: Maps a schedule to an Optax optimizer.
    """

    init: Callable
    loss: Callable
    draw_batch: Callable
    steps: int = 200
    rates: tuple[float, ...] = (1e-3, 3e-3, 1e-2)
    optimizer: Callable = optax.adam


class Trainer:
    """Trains one experiment. The rate is an argument, so its step compiles once."""

    def __init__(self, experiment):
        self.experiment = experiment
        rng = np.random.default_rng(0)
        self.batches = [experiment.draw_batch(rng) for _ in range(experiment.steps)]
        schedule = optax.warmup_cosine_decay_schedule(
            0.0, 1.0, warmup_steps=experiment.steps // 10, decay_steps=experiment.steps
        )
        optimizer = experiment.optimizer(schedule)

        def step(params, state, rate, batch):
            loss, gradients = jax.value_and_grad(experiment.loss)(params, *batch)
            updates, state = optimizer.update(gradients, state, params)
            params = optax.apply_updates(params, optax.tree.scale(rate, updates))
            return params, state, loss

        self.step = jax.jit(step)
        self.init_optimizer = jax.jit(optimizer.init)

    def final_losses(self, rules):
        """The final loss at each rate, from the start that the rules give."""
        params = self.experiment.init(jax.random.key(0), rules)
        return {rate: self._final_loss(params, rate) for rate in self.experiment.rates}

    def _final_loss(self, params, rate):
        state = self.init_optimizer(params)
        losses = []
        for batch in self.batches:
            params, state, loss = self.step(params, state, rate, batch)
            losses.append(float(loss))
            if not math.isfinite(losses[-1]):
                return math.inf
        return float(np.mean(losses[-int(FINAL_SHARE * len(losses)) :]))
