"""Starts for each network. A name says how it is drawn, not how it fares."""

import math
from fnmatch import fnmatch

import jax.numpy as jnp
import numpy as np
from scipy import stats

HE = 2**0.5


# Kernels: each maps unit noise of shape (fan in, fan out) to a matrix.


def normal(noise):
    return noise / len(noise) ** 0.5


def orthogonal(noise):
    left, _, right = np.linalg.svd(noise, full_matrices=False)
    return left @ right


def equal(noise):
    return np.ones_like(noise) / len(noise)


def positive(noise):
    return abs(noise) / abs(noise).sum(0)


def rank_one(noise):
    return np.outer(noise[:, 0], noise[-1]) / len(noise) ** 0.5


def identity(noise):
    rows, columns = noise.shape
    return np.eye(rows) if rows == columns else normal(noise)


def uniform_positive(noise):
    """As `np.random.rand` gives, whatever the fan in."""
    return stats.norm.cdf(noise)


def unscaled(noise):
    """As `np.random.randn` gives, whatever the fan in."""
    return noise


def sparse(noise):
    """Each unit reads only two inputs."""
    return np.sign(noise) * (abs(noise) >= np.sort(abs(noise), 0)[-2]) / 2**0.5


def scheme(
    gain=1.0,
    kernel=normal,
    bias=0.0,
    bias_std=0.0,
    times=None,
    plus=None,
    equal_members=False,
):
    """An initializer of one parameter, from its path and unit noise of its shape.

    Kernels are `gain * kernel(noise)`, biases N(bias, bias_std²), scales 1, and the
    rest N(0, 0.1²). `times` and `plus` map patterns of paths to further factors and
    terms. Below a module named "members", the first axis is an ensemble's.
    """

    def draw(path, noise):
        if "/members/" not in path:
            return draw_one(path, noise)
        if equal_members:
            noise = np.broadcast_to(noise[0], noise.shape)
        return jnp.stack([draw_one(path, member) for member in noise])

    def draw_one(path, noise):
        *_, layer, role = path.split("/")
        if role == "kernel":
            has_heads = layer in ("query", "key", "value")
            fan_in = len(noise) if has_heads else math.prod(noise.shape[:-1])
            value = gain * kernel(noise.reshape(fan_in, -1)).reshape(noise.shape)
        elif role == "bias":
            value = bias + bias_std * noise
        else:
            value = np.ones_like(noise) if role == "scale" else 0.1 * noise
        factors = [f for glob, f in (times or {}).items() if fnmatch(path, glob)]
        terms = [term for glob, term in (plus or {}).items() if fnmatch(path, glob)]
        return jnp.asarray(value * math.prod(factors) + sum(terms), np.float32)

    return draw


INITIALIZATIONS = {
    "shallow_relu": {
        "he": scheme(HE),
        "gain_0.05": scheme(0.05),
        "zero_head": scheme(HE, times={"*head*": 0}),
        "gain_5": scheme(5),
        "zeros": scheme(0),
        "all_equal": scheme(1, equal),
        "bias_-6": scheme(HE, bias=-6),
    },
    "deep_relu": {
        "he": scheme(HE),
        "orthogonal": scheme(HE, orthogonal),
        "identity": scheme(1, identity),
        "gain_0.7": scheme(0.7),
        "gain_2.5": scheme(2.5),
        "positive": scheme(1, positive),
        "gain_0.8_bias_std_1": scheme(0.8, bias_std=1),
    },
    "deep_tanh": {
        "lecun": scheme(),
        "orthogonal": scheme(1.05, orthogonal),
        "gain_1.3_bias_std_0.2": scheme(1.3, bias_std=0.2),
        "gain_0.5": scheme(0.5),
        "gain_2.5": scheme(2.5),
        "gain_6": scheme(6),
        "bias_std_1.5": scheme(bias_std=1.5),
    },
    "sigmoid": {
        "gain_4": scheme(4),
        "orthogonal_4": scheme(4, orthogonal),
        "gain_10": scheme(10),
        "gain_0.5": scheme(0.5),
        "gain_100": scheme(100),
        "bias_8": scheme(4, bias=8),
    },
    "selu": {
        "lecun": scheme(),
        "gain_0.7": scheme(0.7),
        "he": scheme(HE),
        "gain_0.2": scheme(0.2),
        "gain_3": scheme(3),
        "rank_one": scheme(1, rank_one),
        "head_x1000": scheme(times={"*head*": 1000}),
    },
    "gated_mlp": {
        "lecun": scheme(),
        "orthogonal": scheme(1.2, orthogonal),
        "gain_0.6": scheme(0.6),
        "gain_0.1": scheme(0.1),
        "gain_4": scheme(4),
        "zero_gates": scheme(times={"*gate*": 0}),
        "bias_std_1": scheme(bias_std=1),
        "bias_std_2": scheme(bias_std=2),
        "bias_std_3": scheme(bias_std=3),
        "bias_std_5": scheme(bias_std=5),
    },
    "plain_cnn": {
        "he": scheme(HE),
        "lecun": scheme(),
        "orthogonal": scheme(HE, orthogonal),
        "gain_0.4": scheme(0.4),
        "gain_4": scheme(4),
        "all_equal": scheme(1, equal),
        "bias_-1": scheme(HE, bias=-1),
    },
    "batchnorm_cnn": {
        "he": scheme(HE),
        "gain_0.01": scheme(0.01),
        "kernels_x100": scheme(HE, times={"*Conv*": 100}),
        "zero_scales": scheme(HE, times={"*scale": 0}),
        "all_equal": scheme(1, equal),
        "bias_-4": scheme(HE, bias=-4),
        "bias_std_3": scheme(HE, bias_std=3),
    },
    "residual": {
        "zero_branches": scheme(times={"*branch*": 0}),
        "scaled_branches": scheme(times={"*branch*": 0.25}),
        "gain_0.1": scheme(0.1),
        "lecun": scheme(),
        "he": scheme(HE),
        "gain_2": scheme(2),
        "all_equal": scheme(0.3, equal),
    },
    "normed_residual": {
        "lecun": scheme(),
        "zero_branches": scheme(times={"*branch*": 0}),
        "gain_0.02": scheme(0.02),
        "gain_10": scheme(10, times={"*head*": 0.1}),
        "head_x1000": scheme(times={"*head*": 1000}),
        "bias_std_30": scheme(bias_std=30),
        "zero_scales": scheme(times={"*scale": 0}),
        "bias_std_2": scheme(bias_std=2),
        "bias_std_5": scheme(bias_std=5),
        "bias_std_10": scheme(bias_std=10),
    },
    "prenorm_transformer": {
        "lecun": scheme(),
        "gain_0.1": scheme(0.1),
        "zero_queries": scheme(times={"*query*": 0}),
        "attention_x30": scheme(times={"*query*": 30, "*key*": 30}),
        "gain_10": scheme(10),
        "head_x1000": scheme(times={"*head*": 1000}),
        "all_equal": scheme(1, equal),
        "bias_std_1": scheme(bias_std=1),
        "bias_std_3": scheme(bias_std=3),
    },
    "postnorm_transformer": {
        "lecun": scheme(),
        "gain_0.1": scheme(0.1),
        "orthogonal": scheme(1, orthogonal),
        "attention_x10": scheme(times={"*query*": 10, "*key*": 10}),
        "values_x30": scheme(times={"*value*": 30}),
        "gain_4": scheme(4),
        "bias_std_3": scheme(bias_std=3),
        "bias_std_0.5": scheme(bias_std=0.5),
    },
    "lstm": {
        "lecun": scheme(),
        "gain_0.1": scheme(0.1),
        "gain_3": scheme(3),
        "gain_30": scheme(30),
        "zeros": scheme(0),
        "bias_-5": scheme(bias=-5),
        "bias_std_3": scheme(bias_std=3),
        "bias_std_8": scheme(bias_std=8),
    },
    "rnn": {
        "lecun": scheme(),
        "identity": scheme(1, identity),
        "gain_0.1": scheme(0.1),
        "recurrent_x5": scheme(times={"*/h/*": 5}),
        "gain_20": scheme(20),
        "all_equal": scheme(1, equal),
        "bias_8": scheme(bias=8),
    },
}
