import contextlib
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jinit
from tests.helpers import Mlp, assert_same_tree, scanned

X = np.ones((4, 6), "f4")


@pytest.mark.slow
def test_jax_settings_are_honoured(key):
    for setting in (jax.threefry_partitionable(False), jax.enable_x64(True)):
        with setting:
            net = nn.Dense(3, param_dtype=jnp.result_type(float))
            assert_same_tree(jinit.init(key, net, X), net.init(key, X))
    with jax.default_device(device := jax.devices("cpu")[2]):
        assert {
            each
            for leaf in jax.tree.leaves(jinit.init(key, Mlp(), X))
            for each in leaf.devices()
        } == {device}


def test_a_leaf_that_spans_many_chunks(key):
    net, x = nn.Dense(2003), np.ones((1, 1201), "f4")
    assert_same_tree(jinit.init(key, net, x), jax.jit(net.init)(key, x))


def test_large_chunks_keep_every_bit(key):
    bits = jax.jit(lambda key: jax.random.bits(key, (601, 503)) >> 2)
    floats = jinit.init(key, lambda key: bits(key).view("f4"))
    np.testing.assert_array_equal(np.asarray(floats).view("u4"), bits(key))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(6)(x), None


@contextlib.contextmanager
def flag_on():
    """Unlike the context, the flag also holds in worker threads."""
    jax.config.update("jax_disable_jit", True)
    try:
        yield
    finally:
        jax.config.update("jax_disable_jit", False)


@pytest.mark.slow
@pytest.mark.parametrize(("disabled", "width"), [(jax.disable_jit, 11), (flag_on, 13)])
def test_the_same_values_without_jit(disabled, width, key):
    net = nn.Sequential([nn.Dense(width), nn.Dense(width)])
    rules = {
        "layers_0/kernel": jinit.orthogonal(),
        "layers_1/kernel": jinit.blend(jinit.he_normal(), 0.5, 1),
        "**/bias": jinit.uniform(),
    }
    mesh = jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2])
    sharding = jax.NamedSharding(mesh, jax.P("a"), memory_kind="pinned_host")

    def everything():
        own = jinit.init(key, net, X)
        drawn = jinit.truncated_normal(1.0)(key, (4, width), out_sharding=sharding)
        assert drawn.sharding == sharding
        return [
            own,
            jinit.init(key, net, X, rules=rules),
            jinit.reinit(key, own, rules),
            jinit.plan(own, rules).apply(key, own),
            jinit.init(key, scanned(Block, 2)(), X),
            np.asarray(drawn),
        ]

    with disabled():
        without = everything()
    chex.assert_trees_all_close(without, everything(), rtol=0, atol=1e-6)


AFTER_THE_MAIN_THREAD = """
import threading, jax, numpy, jinit

def init(key):
    return [jax.random.uniform(key, (3,)), jax.numpy.eye(3)]

def train():
    threading.main_thread().join()
    ours = jinit.init(key, init)
    print(all(map(numpy.array_equal, ours, theirs)))

key = jax.random.key(0)
theirs = init(key)
threading.Thread(target=train).start()
"""


@pytest.mark.slow
def test_a_thread_that_outlives_the_main_one_can_initialize():
    command = [sys.executable, "-c", AFTER_THE_MAIN_THREAD]
    assert subprocess.check_output(command, text=True) == "True\n"
