import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.helpers import Tied, assert_same_tree, by_path

TOKENS = np.arange(20).reshape(10, 2) % 10


class Encoder(nn.Module):
    vocabulary: int

    @nn.compact
    def __call__(self, tokens, train=False):
        x = nn.Dense(8)(nn.Embed(self.vocabulary, 8, name="embed")(tokens).mean(1))
        return nn.BatchNorm(not train, momentum=0.5, name="bn")(x)


class Classifier(nn.Module):
    vocabulary: int
    classes: int

    @nn.compact
    def __call__(self, tokens, train=False):
        return nn.Dense(self.classes, name="head")(
            Encoder(self.vocabulary, name="encoder")(tokens, train)
        )


def through_orbax(tree, folder):
    with ocp.PyTreeCheckpointer() as checkpointer:
        checkpointer.save(folder / "checkpoint", tree)
        arrays = jax.tree.map(
            lambda _: ocp.RestoreArgs(restore_type=np.ndarray),
            checkpointer.metadata(folder / "checkpoint").item_metadata.tree,
        )
        return checkpointer.restore(folder / "checkpoint", restore_args=arrays)


@pytest.fixture(scope="module")
def checkpoint(key, tmp_path_factory):
    net = Classifier(10, 2)

    @jax.jit
    def step(variables):
        def loss_of(params):
            logits, state = net.apply(
                {**variables, "params": params}, TOKENS, True, mutable="batch_stats"
            )
            return optax.softmax_cross_entropy_with_integer_labels(
                logits, (TOKENS[:, 0] > 4) * 1
            ).mean(), state

        (loss, state), gradients = jax.value_and_grad(loss_of, has_aux=True)(
            variables["params"]
        )
        return {
            "params": jax.tree.map(
                lambda p, g: p - 0.5 * g, variables["params"], gradients
            ),
            **state,
        }, loss

    variables = jinit.init(key, net, TOKENS)
    for _ in range(30):
        variables, loss = step(variables)
    assert loss < 0.1
    return through_orbax(variables, tmp_path_factory.mktemp("trained"))


def test_keep_an_encoder_grow_its_embedding_and_draw_a_head(checkpoint):
    rules = [
        ("encoder/**", jinit.copy_from(checkpoint, grow=jinit.normal(3.0))),
        ("head/*", jinit.he_normal()),
    ]
    tuned = jinit.init(jax.random.key(1), Classifier(60, 5), TOKENS, rules=rules)
    old, new = (
        {name: each[name]["encoder"] for name in each} for each in (checkpoint, tuned)
    )
    np.testing.assert_allclose(
        Encoder(60).apply(new, TOKENS),
        Encoder(10).apply(jax.device_put(old), TOKENS),
        atol=1e-6,
    )
    assert abs(new["batch_stats"]["bn"]["var"] - 1).max() > 0.1
    assert np.std(new["params"]["embed"]["embedding"][10:]) == pytest.approx(
        3, rel=0.15
    )
    assert tuned["params"]["head"]["kernel"].shape == (8, 5)


def test_at_and_other_dtypes(checkpoint, key):
    encoder = {name: checkpoint[name]["encoder"] for name in checkpoint}
    target = jax.tree.map(
        lambda x: x.astype("bfloat16"), jinit.init(key, Classifier(10, 3), TOKENS)
    )
    result = jinit.reinit(
        key, target, {"encoder/**": jinit.copy_from(encoder, at="encoder")}
    )
    expected = jax.tree.map(lambda x: jnp.asarray(x, "bfloat16"), encoder)
    chex.assert_trees_all_equal(
        {name: result[name]["encoder"] for name in result}, expected, strict=True
    )


def test_statistics_follow_only_their_own_layer(checkpoint, key):
    target = jinit.init(key, Classifier(10, 2), TOKENS)
    result = jinit.reinit(
        key, target, {"**/bn/*": "keep", "**": jinit.copy_from(checkpoint)}
    )
    chex.assert_trees_all_equal(result["batch_stats"], target["batch_stats"])
    with pytest.raises(ValueError, match=r"(?s)bn/mean.*lacks statistics"):
        jinit.reinit(key, target, {"**": jinit.copy_from(checkpoint["params"])})
    copy = jinit.copy_from(checkpoint["params"], ignore="**/{mean,var}")
    result = jinit.reinit(key, target, {"**": copy})
    chex.assert_trees_all_equal(result["batch_stats"], target["batch_stats"])


def test_an_nnx_checkpoint_with_a_tie(key, tmp_path):
    source = Tied(jax.random.key(5))
    source.bn(jnp.arange(32.0).reshape(2, 16))
    restored = through_orbax(nnx.state(source, nnx.Not(nnx.RngState)), tmp_path)
    result = jinit.reinit(key, Tied(key), {"{head,bn}/*": jinit.copy_from(restored)})
    chex.assert_trees_all_equal(by_path(result), by_path(source))
    np.testing.assert_array_equal(result.bn.mean[...], source.bn.mean[...])
    assert result.head.kernel is result.embed.embedding


def test_growing_a_stack_and_each_gate(key):
    def cells(layers, hidden):
        keys = jax.random.split(key, layers)
        return jinit.init(
            key,
            lambda _: nnx.vmap(lambda k: nnx.GRUCell(3, hidden, rngs=nnx.Rngs(k)))(
                keys
            ),
        )

    small = cells(2, 2)
    grown = jinit.reinit(
        key, cells(3, 4), {"dense_i/kernel": jinit.copy_from(small, grow="zeros")}
    )
    expected = np.zeros((3, 3, 3, 4))
    expected[:2, :, :, :2] = small.dense_i.kernel[...].reshape(2, 3, 3, 2)
    np.testing.assert_array_equal(grown.dense_i.kernel[...], expected.reshape(3, 3, 12))


def test_part_of_a_stack_with_its_statistics(key):
    def norms(value):
        stack = nnx.vmap(lambda _: nnx.BatchNorm(2, rngs=nnx.Rngs(0)))(jnp.arange(3))
        return jax.tree.map(lambda x: jnp.full_like(x, value), stack)

    result = jinit.reinit(
        key, norms(0), [(lambda part: part.index == 1, jinit.copy_from(norms(5)))]
    )
    for variable in (result.scale, result.mean):
        np.testing.assert_array_equal(variable[...], [[0, 0], [5, 5], [0, 0]])


def test_donating_the_copy_leaves_the_source_whole(key):
    source = {"w": jnp.arange(4.0)}
    jinit.reinit(key, {"w": jnp.zeros(4)}, {"w": jinit.copy_from(source)})["w"].delete()
    assert source["w"].sum() == 6


def test_statistics_of_a_norm_without_parameters(key):
    class Encoder(nnx.Module):
        def __init__(self):
            self.bn = nnx.BatchNorm(
                2, use_scale=False, use_bias=False, rngs=nnx.Rngs(0)
            )
            self.w = nnx.Param(jnp.ones(2))

        def init_rules(self):
            source = {f"batch_stats/bn/{n}": np.full(2, 7.0) for n in ("mean", "var")}
            return {"bn/*": jinit.copy_from(source)}

    assert (
        jinit.reinit(key, {"encoder": Encoder()}, [])["encoder"].bn.mean[...] == 7
    ).all()


def test_a_copy_that_would_lose_something_is_an_error(key):
    untied = {"embed/embedding": np.ones((16, 16)), "head/kernel": np.zeros((16, 16))}
    with pytest.raises(ValueError, match="tied here, but different"):
        jinit.plan(Tied(key), {"embed/*": jinit.copy_from(untied)})
    with pytest.raises(ValueError, match="range of float16"):
        jinit.plan(
            {"w": np.ones(1, "f2")}, {"w": jinit.copy_from({"w": np.array([1e6])})}
        )


def test_blending_with_a_copy_averages_two_models(key):
    net, x = nn.Sequential([nn.Dense(3), nn.BatchNorm(False)]), np.ones((2, 4), "f4")
    ours = jax.tree.map(lambda x: x + 1, net.init(key, x))
    theirs = jax.tree.map(lambda x: 5 * x + 2, net.init(jax.random.key(1), x))
    soup = jinit.reinit(
        key, ours, {"**": jinit.blend(jinit.copy_from(theirs), 0.5, 0.5)}
    )
    assert_same_tree(soup, jax.tree.map(lambda a, b: (a + b) / 2, ours, theirs))


def test_any_action_works_inside_a_combinator(key):
    ours, source = {"w": np.ones((3, 2), "f4")}, {"w": np.full((3, 2), 4, "f4")}
    copy, by_rows = jinit.copy_from(source), lambda p: jinit.constant(p.shape[0])
    for action, column in [
        (jinit.scaled(copy, 0.5), [2, 2, 2]),
        (jinit.with_rows(copy, {0: jinit.zeros, 1: jinit.keep}), [0, 1, 4]),
        (jinit.blend(jinit.per_param(by_rows), 1, 2), [7, 7, 7]),
    ]:
        assert jinit.reinit(key, ours, {"w": action})["w"][:, 0].tolist() == column
    with pytest.raises(ValueError, match="whole part, not one block"):
        jinit.plan(ours, {"w": jinit.blocks([copy, jinit.zeros])})
    with pytest.raises(ValueError, match="no source:\n  - w"):
        jinit.plan(ours, {"w": jinit.scaled(jinit.copy_from({"v": ours["w"]}), 2)})
    with pytest.raises(TypeError, match="only as the action of a rule"):
        jinit.scaled(copy, 2)(key, (3, 2))
