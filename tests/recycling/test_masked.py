import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jinit
from tests.helpers import by_path

COLUMNS = np.array([True, False, True])
TREE = {"kernel": jnp.full((2, 3), 7.0)}


@pytest.mark.parametrize(
    "action",
    [
        jinit.he_normal(),
        "ones",
        jax.nn.initializers.normal(),
        jinit.blend(jinit.ones, 0.5, 0.5),
        jinit.per_param(lambda part: jinit.constant(part.fan_in)),
        jinit.copy_from({"kernel": np.arange(6.0).reshape(2, 3)}),
    ],
)
def test_the_chosen_entries_get_what_the_action_gives(key, action):
    whole = jinit.reinit(key, TREE, {"kernel": action})["kernel"]
    new = jinit.reinit(key, TREE, {"kernel": jinit.masked(action, COLUMNS)})["kernel"]
    np.testing.assert_allclose(new, np.where(COLUMNS, whole, 7), rtol=1e-6)


@pytest.mark.parametrize("shape", [(2, 3, 8), (2, 1, 1), (8,), (3, 1)])
def test_a_traced_mask_covers_a_whole_stack_of_fused_gates(key, shape):
    keys = jax.random.split(key, 2)
    cells = nnx.vmap(lambda key: nnx.OptimizedLSTMCell(3, 2, rngs=nnx.Rngs(key)))(keys)
    path, old = "dense_i/kernel", np.asarray(cells.dense_i.kernel[...])
    mask = np.arange(np.prod(shape)).reshape(shape) % 3 == 1

    def redrawn(mask):
        rules = {path: jinit.masked(jinit.ones, mask)}
        return jinit.reinit(key, cells, rules).dense_i.kernel[...]

    assert len(jinit.plan(cells, {path: jinit.ones})[path]) == 8
    np.testing.assert_array_equal(jax.jit(redrawn)(mask), np.where(mask, 1, old))
    np.testing.assert_array_equal(redrawn(mask), np.where(mask, 1, old))


def test_each_seed_has_its_own_mask_under_vmap(key):
    def zeroed(mask):
        return jinit.reinit(key, TREE, {"kernel": jinit.masked("zeros", mask)})

    masks = np.stack([COLUMNS, ~COLUMNS])
    new = jax.vmap(zeroed)(masks)["kernel"]
    np.testing.assert_array_equal(new[:, 0], np.where(masks, 0, 7))


def test_a_mask_that_chooses_nothing_changes_no_leaf():
    plan = jinit.plan(TREE, {"kernel": jinit.masked(jinit.ones, [False] * 3)})
    assert plan.mask == {"kernel": False}


def test_it_is_saved_and_pickled(tmp_path):
    action = jinit.masked(jinit.normal(), COLUMNS)
    rules = [jinit.Rule("kernel", action)]
    jinit.save_rules(rules, tmp_path / "rules.yaml")
    assert jinit.load_rules(tmp_path / "rules.yaml") == rules
    assert pickle.loads(pickle.dumps(action)) == action


def test_a_mask_of_another_shape_or_type_is_refused():
    with pytest.raises(ValueError, match=r"(?s)'kernel'.*\(2,\).*mask\[:, None\]"):
        jinit.plan(TREE, {"kernel": jinit.masked(jinit.ones, [False, False])})
    with pytest.raises(TypeError, match="booleans"):
        jinit.masked(jinit.ones, [0, 2])


@pytest.mark.parametrize(
    ("index", "layers"),
    [(0, [0]), (-1, [2]), ([0, -1], [0, 2]), (range(-2, 0), [1, 2])],
)
def test_index_counts_from_both_ends_of_a_stack(key, index, layers):
    keys = jax.random.split(key, 3)
    stack = nnx.vmap(lambda key: nnx.Linear(2, 2, rngs=nnx.Rngs(key)))(keys)
    new = jinit.reinit(key, stack, [(jinit.where(index=index), jinit.ones)])
    assert np.flatnonzero(by_path(new)["bias"][:, 0]).tolist() == layers


def test_index_is_checked_and_read_from_a_file(tmp_path):
    file = tmp_path / "rules.yaml"
    rules = [jinit.Rule(jinit.where(index=[0, -1]), jinit.zeros)]
    jinit.save_rules(rules, file)
    assert jinit.load_rules(file) == rules
    with pytest.raises(ValueError, match="places in a stack"):
        jinit.where(index="last")
    with pytest.raises(ValueError, match="matches no parameter"):
        jinit.plan(TREE, rules)
