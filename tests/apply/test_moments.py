"""`plan.reset`."""

import functools
from typing import Any, NamedTuple

import chex
import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx, serialization
from flax.training.train_state import TrainState
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jinit
from tests.helpers import Tied

# "b1" and "mu" are also names in Optax's states.
PARAMS = {
    "b1": np.ones((), "f4"),
    "kernel": np.ones((3, 4), "f4"),
    "mu": {"kernel": np.ones((3, 4), "f4")},
}
RULES = {"b1": "zeros", "mu/kernel": "zeros"}
CHOSEN = {"b1": True, "kernel": False, "mu": {"kernel": True}}


def filled(tree):
    return jax.tree.map(lambda x: np.ones(x.shape, x.dtype), tree)


def used(optimizer, params):
    return filled(jax.eval_shape(optimizer.init, params))


def is_zero(tree):
    return jax.tree.map(lambda x: np.asarray(x) == 0, tree)


def zeroed(state):
    leaves = jax.tree.leaves_with_path(state)
    paths = (path for path, value in leaves if not np.asarray(value).all())
    return [jax.tree_util.keystr(each, simple=True, separator="/") for each in paths]


def assert_zero_where_changed(key, plan, params, wrap=lambda tree: tree):
    """The rules draw zeros, so the moments must come out as the parameters do."""
    state = used(optax.adam(0.1), params)
    expected = wrap(plan.apply(key, filled(params)))
    for reset in (plan.reset, jax.jit(plan.reset)):
        (adam, _) = reset(state)
        chex.assert_trees_all_equal(adam.mu, expected)
        assert adam.count == 1
    assert any(0 < np.asarray(leaf).mean() < 1 for leaf in jax.tree.leaves(expected))


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [
        (optax.sgd(0.1), 0),
        (optax.chain(optax.clip(1), optax.adamw(0.1), optax.ema(0.9)), 2),
        (optax.masked(optax.adam(0.1), CHOSEN), 1),
        (
            optax.multi_transform(
                {"mu": optax.adam(0.1), "kernel": optax.sgd(0.1, 0.9)},
                {"b1": "mu", "kernel": "kernel", "mu": "mu"},
            ),
            1,
        ),
        (optax.MultiSteps(optax.apply_if_finite(optax.adam(0.1), 2), 2), 2),
        (optax.inject_hyperparams(optax.adam)(optax.constant_schedule(0.1)), 1),
        (optax.novograd(0.1), 1),
        (optax.contrib.scale_by_muon(), 1),
        (optax.rmsprop(0.1, momentum=0.9), 2),
    ],
)
def test_what_starts_at_zero_is_zeroed_and_nothing_else(optimizer, copies):
    state, plan = used(optimizer, PARAMS), jinit.plan(PARAMS, RULES)
    new = plan.reset(state)
    assert jax.tree.structure(new) == jax.tree.structure(state)
    assert not zeroed(state)
    paths = zeroed(new)
    assert len(paths) == 2 * copies
    assert [each.removesuffix("b1") for each in paths[::2]] == [
        each.removesuffix("mu/kernel") for each in paths[1::2]
    ]


def test_hyperparameters_are_no_parameters():
    params = {"b1": np.ones((), "f4"), "b2": np.ones(2, "f4")}
    state = used(optax.inject_hyperparams(optax.adam)(0.1), params)
    new = jinit.plan(params, {"*": "zeros"}).reset(state)
    assert new.hyperparams == state.hyperparams


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        boxed = nn.with_partitioning(nn.initializers.ones, (None, None))
        return nn.BatchNorm(False)(nn.Dense(4, kernel_init=boxed)(x)), None


@pytest.mark.parametrize("axis", [0, 1])
def test_one_layer_of_a_boxed_stack(key, axis):
    net = nn.scan(
        Step,
        variable_axes={"params": axis, "batch_stats": axis},
        split_rngs={"params": True},
        length=4,
        metadata_params={nn.PARTITION_NAME: None},
    )()
    x = jnp.ones((2, 4))
    variables = filled(jax.eval_shape(net.init, key, x, None))
    rules, layers = [(lambda p: p.index == 2, "zeros")], jinit.describe(net, x, None)
    params = variables["params"]
    plan = jinit.plan(params, rules, layers=layers)
    assert_zero_where_changed(key, plan, params)
    # A plan for all the variables fits a state of the params alone, and the reverse.
    whole, state = (
        jinit.plan(variables, rules, layers=layers),
        used(optax.adam(1), params),
    )
    chex.assert_trees_all_equal(whole.reset(state), plan.reset(state))
    wrapped = plan.reset(used(optax.adam(1), {"params": params}))
    chex.assert_trees_all_equal(wrapped[0].mu["params"], plan.reset(state)[0].mu)


def test_one_gate_in_equinox(key):
    model = [eqx.nn.LSTMCell(3, 2, key=key), jax.nn.relu, eqx.nn.Dropout()]
    plan = jinit.plan(model, [(jinit.where(gate="forget"), "zeros")])
    state = plan.reset(used(optax.adam(0.1), eqx.filter(model, eqx.is_array)))
    cell = state[0].mu[0]
    assert cell.bias.tolist() == [1, 1, 0, 0, 1, 1, 1, 1]
    assert (cell.weight_hh == cell.bias[:, None]).all()


def test_the_recurrent_rows_of_one_gate_in_haiku(key):
    def forward(x):
        cell = hk.LSTM(2)
        return hk.BatchNorm(True, True, 0.9)(cell(x, cell.initial_state(1))[0], True)

    net, x = hk.transform_with_state(forward), jnp.ones((1, 3))
    params, state = filled(jax.eval_shape(net.init, key, x))
    rules = [(jinit.where(role="recurrent_kernel", gate="cell"), "zeros")]
    layers = jinit.describe(net, x)
    plan = jinit.plan(params, rules, layers=layers)
    assert_zero_where_changed(key, plan, params)
    both, moments = (
        jinit.plan((params, state), rules, layers=layers),
        used(optax.adam(1), params),
    )
    chex.assert_trees_all_equal(both.reset(moments), plan.reset(moments))


@pytest.mark.parametrize(
    "action",
    [
        jinit.with_rows(jinit.keep, {1: jinit.zeros, -1: jinit.zeros}),
        jinit.with_rows(jinit.blocks([jinit.zeros, jinit.keep]), {0: jinit.keep}),
    ],
)
def test_rows_and_blocks_that_are_kept(key, action):
    assert_zero_where_changed(key, jinit.plan(PARAMS, {"kernel": action}), PARAMS)


@pytest.mark.parametrize("is_by_head", [False, True])
@pytest.mark.parametrize("is_stock", [False, True])
def test_one_projection_of_a_fused_kernel(key, is_stock, is_by_head):
    class Attention(nn.Module):
        @nn.compact
        def __call__(self, x):
            if is_stock:
                fused = nn.Dense(12, use_bias=False, name="qkv")(x)
            else:
                fused = x @ self.param("qkv", nn.initializers.ones, (4, 12))
            shape = (2, 3, 2) if is_by_head else (3, 2, 2)
            axis = -2 if is_by_head else -3
            q, k, v = jnp.unstack(fused.reshape(1, 5, *shape), axis=axis)
            return nn.dot_product_attention(q, k, v)

    x = jnp.ones((1, 5, 4))
    params = filled(jax.eval_shape(Attention().init, key, x))
    layers = jinit.describe(Attention(), x)
    keys = jinit.where(projection="key")
    for rule in [
        (keys, "zeros"),
        (keys, jinit.blocks([jinit.zeros, jinit.keep])),
        ("**", jinit.blocks([jinit.zeros, jinit.keep, jinit.zeros])),
    ]:
        assert_zero_where_changed(
            key, jinit.plan(params, [rule], layers=layers), params
        )


def test_an_nnx_optimizer_with_a_tie(key):
    model = jinit.init(key, Tied)
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    gradients = filled(nnx.state(model, nnx.Param))
    update = nnx.jit(nnx.Optimizer.update)
    update(optimizer, model, gradients)
    plan = jinit.plan(model, {"head/kernel": "normal"})
    new = plan.reset(optimizer)
    assert not zeroed(optimizer)
    expected = ["opt_state/0/mu/embed/embedding/value"]
    assert zeroed(new) == zeroed(plan.reset(nnx.state(optimizer))) == expected
    update(new, model, gradients)
    assert (new.step[...], optimizer.step[...]) == (2, 1)


def test_a_train_state_keeps_its_weights_and_their_average():
    class State(TrainState):
        average: Any

    state = State.create(
        apply_fn=None, params=PARAMS, tx=optax.trace(1), average=PARAMS
    )
    state = state.replace(step=1, opt_state=filled(state.opt_state))
    expected = ["opt_state/trace/b1", "opt_state/trace/mu/kernel"]
    for tree in (state, PARAMS):
        plan = jinit.plan(tree, RULES)
        assert zeroed(plan.reset(state)) == expected
        assert zeroed(plan.reset(serialization.to_state_dict(state))) == expected
    assert zeroed(plan.reset({"params": PARAMS, "sgd": state.opt_state})) == [
        each.replace("opt_state", "sgd") for each in expected
    ]
    with pytest.raises(ValueError, match=r"0/b1.*leave it out"):
        plan.reset((PARAMS, state.opt_state))


def test_hand_written_states():
    class Velocity(NamedTuple):
        velocity: Any

    params = [np.ones(2, "f4"), np.ones(3, "f4")]
    plan, adam = jinit.plan(params, {"0": "zeros"}), used(optax.scale_by_adam(), params)
    assert zeroed(plan.reset({"params": params, "m": params, "v": params})) == ["m/0"]
    chained = plan.reset((Velocity(params), adam))
    assert zeroed(chained) == ["0/velocity/0", "1/mu/0"]


def state_after_one_step(optimizer, params, gradients):
    return optimizer.update(gradients, optimizer.init(params), params)[1]


@pytest.mark.parametrize("shape", [(6, 8), (8, 6), (8, 8)])
def test_factored_moments_restart_where_all_that_they_stand_for_changes(shape):
    params = {"kernel": np.ones(shape, "f4")}
    half = jinit.plan(params, {"kernel": jinit.blocks([jinit.zeros, jinit.keep])})
    # A gradient that spares the changed columns shows which numbers are theirs alone.
    spared = half.apply(jax.random.key(0), params)
    for optimizer in (
        optax.scale_by_factored_rms(min_dim_size_to_factor=2, epsilon=0),
        optax.scale_by_sm3(b1=0),
    ):
        step = jax.jit(functools.partial(state_after_one_step, optimizer, params))
        untouched = is_zero(step(spared))
        state = jax.tree.map(counting, step(params))
        changed = jax.tree.map(np.not_equal, half.reset(state), state)
        for is_changed, expected in zip(
            *map(jax.tree.leaves, (changed, untouched)), strict=True
        ):
            if expected.size > 1:
                np.testing.assert_array_equal(is_changed, expected)


def counting(array):
    """Entries that all differ from zero, and from their mean."""
    return (
        (2.0 ** np.arange(array.size) % 1009).reshape(array.shape).astype(array.dtype)
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("action", ["zeros", jinit.with_rows("keep", {0: "zeros"})])
def test_shardings_and_dtypes_stay(kind, action):
    sharding = NamedSharding(
        jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu")[:4]),
        P(None, "x"),
    )
    params = {"w": jax.device_put(jnp.ones((2, 4), jnp.bfloat16), sharding)}
    plan = jinit.plan(params, {"w": action})
    for reset in (plan.reset, jax.jit(plan.reset)):
        new = reset(optax.TraceState(params)).trace["w"]
        assert new.sharding.is_equivalent_to(sharding, 2)
        assert new.dtype == jnp.bfloat16
        assert not np.asarray(new)[0].any()


def test_a_state_in_host_memory_stays_there():
    mesh = jax.make_mesh((1,), ("x",), (AxisType.Auto,))
    sharding = NamedSharding(mesh, P(), memory_kind="pinned_host")
    state = optax.TraceState(jax.device_put(PARAMS, sharding))
    new = jinit.plan(PARAMS, RULES).reset(state).trace["mu"]["kernel"]
    assert new.sharding == sharding
    assert not np.asarray(new).any()


def test_weights_in_a_state_become_the_new_ones(key):
    tx = optax.contrib.schedule_free_adamw(0.1)
    plan = jinit.plan(PARAMS, {"kernel": jinit.constant(3.0)})
    state = plan.apply(key, TrainState(0, None, PARAMS, tx, used(tx, PARAMS)))
    with pytest.raises(ValueError, match=r"z/kernel.*fresh=tx.init"):
        plan.reset(state.opt_state)
    for new in (
        plan.reset(state).opt_state,
        plan.reset(state.opt_state, tx.init(state.params)),
    ):
        chex.assert_trees_all_equal(new.z, state.params)


def test_an_nnx_optimizer_starts_its_own_fresh_state():
    model = nnx.Linear(2, 2, kernel_init=jinit.ones, rngs=nnx.Rngs(0))
    optimizer = filled(nnx.Optimizer(model, optax.adagrad(0.1, 0.25), wrt=nnx.Param))
    sums = jinit.plan(model, {"bias": "zeros"}).reset(optimizer).opt_state[0][0]
    assert (sums["bias"][0], sums["kernel"][0, 0]) == (0.25, 1)


def test_what_fits_no_parameter_is_refused():
    plan = jinit.plan(PARAMS, RULES)
    with pytest.raises(ValueError, match="flattened"):
        plan.reset(used(optax.flatten(optax.adam(0.1)), PARAMS))
    with pytest.raises(ValueError, match="Plan on the whole tree"):
        plan.reset(used(optax.adam(0.1), {"encoder": PARAMS, "decoder": PARAMS}))
    other = {**PARAMS, "mu": {"kernel": np.ones((3, 5), "f4")}}
    with pytest.raises(ValueError, match="trace/mu/kernel"):
        plan.reset(used(optax.trace(1), other))
    with pytest.raises(ValueError, match=r"plan.apply"):
        plan.reset(used(optax.ema(0.9), PARAMS))


def test_the_model_is_refused(key):
    for model in (PARAMS, {"params": PARAMS}, nnx.eval_shape(Tied, key)):
        plan = jinit.plan(model, {"**/kernel": "zeros"})
        with pytest.raises(ValueError, match="This is the model"):
            plan.reset(model)
        with pytest.raises(ValueError, match="leave it out"):
            plan.reset({"average": model})


def test_several_train_states():
    state = TrainState(1, None, PARAMS, optax.trace(1), used(optax.trace(1), PARAMS))
    states = {"actor": state, "critic": state}
    plan = jinit.plan(states, {"critic/kernel": "zeros"})
    assert zeroed(plan.reset(states)) == ["critic/opt_state/trace/kernel"]
    assert zeroed(plan.reset(dict.fromkeys(states, state.opt_state))) == [
        "critic/trace/kernel"
    ]
    with pytest.raises(ValueError, match="both fit"):
        jinit.plan(state, RULES).reset(states)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit])
@pytest.mark.parametrize(
    "action",
    [
        lambda shrink: jinit.blend(jinit.normal(), shrink, 1 - shrink),
        lambda shrink: jinit.blend(jinit.zeros, shrink, 1.0),
        lambda shrink: jinit.masked(jinit.zeros, shrink < 1),
    ],
)
def test_only_the_units_that_change(action, transform):
    def reset(state, shrink):
        return jinit.plan(PARAMS, {"kernel": action(shrink)}).reset(state)

    shrink = np.array([1, 0.5, 1, 0], "f4")
    new = transform(reset)(used(optax.trace(1), PARAMS), shrink)
    np.testing.assert_array_equal(new.trace["kernel"], [[1, 0, 1, 0]] * 3)


def test_the_same_key_refreshes_an_average_of_the_weights(key):
    plan = jinit.plan(PARAMS, {"kernel": jinit.with_rows("keep", {0: "normal"})})
    average = jax.tree.map(lambda x: 2 * x, PARAMS)
    new, average = plan.apply(key, PARAMS), plan.apply(key, average)
    assert (average["kernel"][0] == new["kernel"][0]).all()
    assert (average["kernel"][1:] == 2).all()
