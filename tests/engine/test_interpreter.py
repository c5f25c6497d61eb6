import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jinit
from jinit._engine import compiler
from tests.engine.helpers import under_jit
from tests.helpers import assert_same_tree

X = np.ones((4, 6), "f4")


@pytest.mark.slow
def test_scans_that_carry_keys_and_values(key):
    def init(key):
        def layer(carry, scale):
            key, total = carry
            key, own = jax.random.split(key)
            drawn = scale * jax.random.normal(own, (3,))
            return (key, total + drawn), (drawn, total)

        start = (key, jnp.zeros(3))
        return [
            jax.lax.scan(layer, start, jnp.arange(4.0), reverse=reverse)
            for reverse in (False, True)
        ]

    assert_same_tree(jinit.init(key, init), under_jit(init)(key))


def test_a_replaced_draw_and_the_forward_pass_never_run(key):
    ran = []

    def noted(name, x):
        return jax.pure_callback(lambda x: ran.append(name) or x, jax.typeof(x), x)

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            for name in ("replaced", "own"):
                x = x * self.param(
                    name,
                    lambda key, name=name: noted(name, jax.random.normal(key, (6,))),
                )
            return noted("forward", x)

    jax.block_until_ready(jinit.init(key, Net(), X, rules={"replaced": "ones"}))
    assert ran == ["own"]


def test_the_ends_of_the_inverse_error_function_in_a_large_leaf(key):
    def init(key):
        x = jnp.round(jax.random.uniform(key, (512, 512), minval=-1.2, maxval=1.2), 1)
        return 2 * jax.lax.erf_inv(x)

    ours = jinit.init(key, init)
    assert np.isinf(ours).any()
    assert np.isnan(ours).any()
    np.testing.assert_allclose(ours, jax.jit(init)(key), rtol=1e-6)


@pytest.mark.parametrize("where", ["on a mesh", "in two places", "in a scan"])
def test_leaves_from_one_large_draw_agree_to_the_last_bit(where, key):
    def pair(key):
        drawn = jax.random.normal(key, (512, 512))
        return [drawn, drawn.T]

    def scanned(key):
        return jax.lax.map(pair, jax.random.split(key, 2))

    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "a"), jax.P("a"))
    init, shardings = {
        "on a mesh": (pair, rows),
        "in two places": (pair, [rows, None]),
        "in a scan": (scanned, None),
    }[where]
    encoder, decoder = map(np.asarray, jinit.init(key, init, shardings=shardings))
    np.testing.assert_array_equal(encoder.mT, decoder)


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_a_scan_derives_each_key_from_its_own(impl):
    def derived(key):
        keys = [jax.random.split(key), jax.random.fold_in(key, 3)]
        return [jax.random.key_data(each) for each in keys]

    def init(key):
        return jax.lax.map(derived, jax.random.split(key, 3))

    key = jax.random.key(1, impl=impl)
    assert_same_tree(jinit.init(key, init), under_jit(init)(key))


def test_leaves_that_the_init_sends_to_host_memory_stay_there(key):
    def init(key):
        drawn = jax.random.normal(key, (4, 4))
        offloaded = jax.device_put([2 * drawn, jnp.ones(3)], jax.memory.Space.Host)
        return [drawn, *offloaded]

    ours, theirs = jinit.init(key, init), under_jit(init)(key)
    kinds = [each.sharding.memory_kind for each in ours]
    assert kinds == ["device", "pinned_host", "pinned_host"]
    assert_same_tree(ours, theirs)


@pytest.mark.parametrize("is_while", [False, True])
def test_a_loop_works_on_one_element_of_a_large_fill(is_while, key, monkeypatch):
    def init(key):
        fill = jnp.full((512, 512), 0.5)

        def step(carry):
            return carry[0] + 1, carry[1] + jnp.sin(fill + carry[0])

        start = (0, jax.random.uniform(key, fill.shape))
        if is_while:
            return jax.lax.while_loop(lambda carry: carry[0] < 3, step, start)[1]
        return jax.lax.fori_loop(0, 3, lambda _, carry: step(carry), start)[1]

    programs, compile_ = [], compiler._compile
    monkeypatch.setattr(
        compiler, "_compile", lambda *x: programs.append(compile_(*x)) or programs[-1]
    )
    with jax.default_device(jax.devices("cpu")[0]):
        ours = jinit.init(key, init)
    np.testing.assert_allclose(ours, jax.jit(init)(key), rtol=2e-6)
    text = "\n".join(each.as_text() for each in programs)
    assert re.findall(r"f32\[([\d,]*)\]\S* sine\(", text) == [""]
