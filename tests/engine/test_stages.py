"""Shared work is done once, and what repeats is compiled once."""

import gc

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jinit
from benchmarks.llama_on_paper import compile_only
from benchmarks.odd_inits import odd_init
from tests.engine.helpers import under_jit
from tests.helpers import assert_same_tree, compilations


class Counted:
    """Stands for costly work, and counts how often it runs."""

    def __init__(self):
        self.calls = 0

    def _run(self, x):
        self.calls += 1
        return x

    def __call__(self, x):
        return jax.pure_callback(self._run, jax.typeof(x), x)


def one_device():
    return jax.sharding.make_single_device_sharding(jax.devices("cpu")[1])


@pytest.mark.parametrize("shardings", [None, one_device()], ids=["default", "other"])
@pytest.mark.parametrize("count", [2, 16], ids=["one program", "stages"])
def test_leaves_that_share_costly_work_do_it_once(count, shardings, key):
    work = Counted()

    def init(key):
        whole = 2 * work(jax.random.normal(key, (2 * count, 4)))
        return [whole[start : start + 2] for start in range(0, 2 * count, 2)]

    ours = jax.block_until_ready(jinit.init(key, init, shardings=shardings))
    assert work.calls == 1
    assert_same_tree(ours, init(key))
    assert shardings is None or {each.sharding for each in ours} == {shardings}


@pytest.mark.slow
def test_on_a_mesh_they_are_one_program(key):
    mesh = jax.make_mesh((2,), ("a",), devices=jax.devices("cpu")[:2])
    sharding = jax.NamedSharding(mesh, jax.P("a"))

    def init(key):
        whole = jax.nn.initializers.orthogonal()(key, (16, 16))
        return [whole[start : start + 2] for start in range(0, 16, 2)]

    assert compile_only(init, shardings=sharding)["programs"] == 1
    for shardings in (sharding, [sharding, one_device(), None, sharding] * 2):
        ours = jinit.init(key, init, shardings=shardings)
        np.testing.assert_allclose(jax.device_get(ours), init(key), atol=1e-6)
        assert ours[3].sharding == sharding


def test_a_loop_runs_once_for_all_its_results_and_leaves_the_rest_outside(key):
    before, inside = Counted(), Counted()

    def init(key):
        matrix = before(jax.random.normal(key, (3, 3)))

        def step(carry, _):
            value = inside(carry[0] @ matrix)
            return (value, carry[1] + value), value.sum()

        return lax.scan(step, (jnp.eye(3), jnp.zeros((3, 3))), length=5)

    ours = jax.block_until_ready(jinit.init(key, init))
    assert (before.calls, inside.calls) == (1, 5)
    assert_same_tree(ours, under_jit(init)(key))


def test_a_loop_needs_the_memory_of_one_step():
    def init(key):
        start = jax.random.normal(key, (1024, 1024))
        return lax.fori_loop(0, 500, lambda n, x: jnp.sin(x) + n, start)

    assert compile_only(init)["peak"] <= 4 * 4 * 2**20


def test_a_chain_of_stages_holds_only_what_is_still_needed(key):
    held = []

    def note(x):
        held.append(sum(each.shape == (7, 13) for each in jax.live_arrays()))
        return x

    def init(key):
        value = jnp.zeros((7, 13))
        for each in jax.random.split(key, 20):
            drawn = jax.random.uniform(each, (7, 13))
            value = jax.pure_callback(note, jax.typeof(value), drawn + value)
        return value

    gc.collect()
    jax.block_until_ready(jinit.init(key, init))
    assert len(held) == 20
    assert max(held) <= 6


@pytest.mark.parametrize("name", ["python_loop", "every_step_kept", "shared_scale"])
def test_more_steps_compile_nothing_more(name, key):
    jinit.init(key, odd_init(0, 8, 10, [name]))
    with compilations() as compiled:
        jinit.init(key, odd_init(0, 8, 20, [name]))
    assert not compiled


def test_one_program_draws_from_every_computed_key(key):
    with compilations() as compiled:
        jinit.init(key, odd_init(0, 8, 30, ["shuffled_keys"]))
    assert len(compiled) < 12


def test_haikus_statistics_which_need_the_forward_pass(key):
    def network(depth):
        def forward(x):
            for _ in range(depth):
                x = hk.BatchNorm(True, True, 0.9)(hk.Linear(6)(x), is_training=True)
            return x

        return hk.transform_with_state(forward).init

    x = np.random.default_rng(0).normal(size=(8, 6)).astype("f4")
    ours, theirs = jinit.init(key, network(3), x), under_jit(network(3))(key, x)
    for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
        np.testing.assert_allclose(a, b, atol=1e-5)
    with compilations() as compiled:
        jinit.init(key, network(9), x)
    assert not compiled


@pytest.mark.parametrize("count", [2, 16], ids=["one program", "stages"])
def test_each_leaf_has_a_buffer_of_its_own(count, key):
    leaves = jinit.init(key, lambda key: [jax.random.uniform(key, (4,))] * count)
    assert len({each.unsafe_buffer_pointer() for each in leaves}) == len(leaves)


def test_a_shared_draw_is_the_models_own_under_a_rule_for_one_of_its_leaves(key):
    def init(key):
        kernel = jax.random.normal(key, (4, 4))
        return {"kernel": kernel, "norms": jnp.linalg.norm(kernel, axis=0)}

    ours = jinit.init(key, init, rules={"kernel": "zeros"})
    assert_same_tree(ours, init(key) | {"kernel": jnp.zeros((4, 4))})


@pytest.mark.slow
@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_stages_hand_on_any_kind_of_array(impl):
    def init(key):
        keys = jax.random.split(key, 4)[jnp.argsort(jax.random.uniform(key, (4,)))]
        drawn = jax.random.normal(keys[1], (4, 4), jnp.complex64)
        signs, half = jnp.sort(drawn.real) > 0, drawn.imag.astype(jnp.bfloat16)
        counts = [signs.sum(), signs[:0].sum(0), signs[1:3], jnp.where(signs, 1.0, 2.0)]
        return [keys[2:], keys[:2], drawn[0], half.max(), half[1], *counts]

    key = jax.random.key(0, impl=impl)
    assert_same_tree(jinit.init(key, init), under_jit(init)(key))


def test_a_forward_pass_through_one_scan_into_the_next_is_still_dropped(key):
    def init(key, x):
        def layer(x, key):
            kernel = jax.random.normal(key, (3, 3))
            return x @ kernel, kernel

        x, first = lax.scan(layer, x, jax.random.split(key, 2))
        return first, lax.scan(layer, x, jax.random.split(key, 3))[1]

    ours = jinit.init(key, init, jax.ShapeDtypeStruct((3,), "f4"))
    assert_same_tree(ours, under_jit(init)(key, jnp.ones(3)))
