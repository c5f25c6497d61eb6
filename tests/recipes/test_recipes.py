import re

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx
from scipy import stats

import jinit
from jinit import recipes
from tests.helpers import (
    TOKENS,
    NnxTransformer,
    Transformer,
    assert_drawn_from,
    assert_orthonormal,
    by_path,
    scanned,
    symmetric,
)

RESIDUAL = "**/{out,down}/kernel"
METHODS = [
    "xavier_uniform",
    "xavier_normal",
    "kaiming_uniform",
    "kaiming_normal",
    "normal",
    "chainer",
]
RECIPES = {
    "torch": recipes.torch_default(),
    "keras": recipes.keras_default(),
    "bert": recipes.bert(truncated=True),
    "gpt2": recipes.gpt2(3, residual=RESIDUAL),
    "llama": recipes.llama(residual=RESIDUAL, head="head/*"),
    "resnet": recipes.resnet(last_norm="**/norm2/*"),
    **{method: recipes.espnet(method, quirks=True) for method in METHODS},
}


@pytest.fixture(scope="module")
def forms(key):
    """One transformer's shapes, as Linen and NNX, looped and scanned, boxed and not."""
    found = []
    for scan in (False, True):
        net = Transformer(scan=scan)
        shapes, layers = (
            jax.eval_shape(net.init, key, TOKENS),
            jinit.describe(net, TOKENS),
        )
        boxed = jax.tree.map(lambda x: nn.Partitioned(x, (None,) * x.ndim), shapes)
        model = nnx.eval_shape(lambda scan=scan: NnxTransformer(key, scan=scan))
        found += [(shapes, layers), (boxed, layers), (shapes, None), (model, None)]
    return found


def actions(tree, layers, rules):
    """Each layer's action and std, under the path that it has in a loop."""
    found = {}
    for path, parts in jinit.plan(tree, rules, layers=layers).items():
        for part in parts:
            looped = path.replace("blocks_", "blocks/")
            if part.param.index is not None:
                looped = path.replace("blocks", f"blocks/{part.param.index}")
            found[looped] = (part.action, part.std)
    return found


@pytest.mark.parametrize("name", RECIPES)
def test_the_same_in_every_form(name, forms):
    expected = actions(*forms[0], RECIPES[name])
    for tree, layers in forms[1:]:
        if name == "llama" and layers is None:
            with pytest.raises(ValueError, match=r"layers' numbers.*Pass inputs"):
                actions(tree, layers, RECIPES[name])
            continue
        assert actions(tree, layers, RECIPES[name]) == expected
    assert all(rule.optional and rule.fallback for rule in RECIPES[name])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "bert",
            {
                "embed/embedding": stats.truncnorm(-2, 2, 0, 0.02),
                "head/kernel": stats.truncnorm(-2, 2, 0, 0.02),
            },
        ),
        (
            "gpt2",
            {
                "blocks/up/kernel": stats.norm(0, 0.02),
                "blocks/attn/out/kernel": stats.norm(0, 0.02 / 6**0.5),
            },
        ),
        (
            "llama",
            {
                "embed/embedding": stats.norm(),
                "head/kernel": stats.truncnorm(-3, 3, 0, 1 / 8),
                "blocks/up/kernel": stats.norm(0, 0.02),
            },
        ),
        (
            "keras",
            {
                "embed/embedding": symmetric(0.05),
                "blocks/attn/key/kernel": symmetric((6 / 128) ** 0.5),
            },
        ),
        (
            "torch",
            {
                "blocks/attn/key/kernel": symmetric((6 / 256) ** 0.5),
                "blocks/up/bias": symmetric(1 / 8),
            },
        ),
        (
            "xavier_uniform",
            {
                "embed/embedding": stats.norm(),
                "blocks/attn/key/kernel": symmetric((6 / 128) ** 0.5),
            },
        ),
        ("xavier_normal", {"blocks/up/kernel": stats.norm(0, (2 / 192) ** 0.5)}),
        ("kaiming_uniform", {"blocks/down/kernel": symmetric((6 / 128) ** 0.5)}),
        ("kaiming_normal", {"blocks/down/kernel": stats.norm(0, 1 / 8)}),
        (
            "normal",
            {"embed/embedding": stats.norm(), "head/kernel": stats.norm(0, 0.02)},
        ),
        (
            "chainer",
            {
                "head/kernel": stats.norm(0, 1 / 8),
                "blocks/norm1/scale": stats.norm(0, 1 / 8),
            },
        ),
    ],
)
def test_drawn_values(name, expected, forms, key):
    tree, layers = forms[4]
    wanted = [(~jinit.where(list(expected)), jinit.zeros), *RECIPES[name]]
    drawn = by_path(jinit.reinit(key, tree, wanted, layers=layers))
    for path, distribution in expected.items():
        assert_drawn_from(drawn[path], distribution)


def test_llama_scales_each_layer_of_a_stack(key):
    drawn = by_path(
        jinit.init(key, Transformer(scan=True), TOKENS, rules=RECIPES["llama"])
    )
    np.testing.assert_allclose(
        drawn["blocks/down/kernel"].std((1, 2)), 0.02 / np.sqrt([2, 4, 6]), rtol=0.03
    )
    assert (drawn["blocks/norm1/scale"] == 1).all()
    assert not drawn["blocks/attn/key/bias"].any()


def test_a_selector_given_to_a_recipe_must_match(forms):
    tree, layers = forms[0]
    for rules in (
        recipes.gpt2(3, residual="**/c_proj/kernel"),
        recipes.gpt2(3, residual="**/down/bias"),
        recipes.gpt2(3, residual=["**/out/kernel", "**/dwn/kernel"]),
        recipes.llama(residual=RESIDUAL, head="lm_head/*"),
        recipes.resnet(last_norm="**/bn3/*"),
        recipes.mup(tree, readout="logits/*"),
    ):
        with pytest.raises(ValueError, match=r"\w+= matches no parameter"):
            jinit.plan(tree, rules, layers=layers)
    plan = jinit.plan(tree, [*RECIPES["gpt2"], (RESIDUAL, "zeros")], layers=layers)
    assert plan["blocks_0/down/kernel"][0].action is jinit.zeros


class Conformer(nnx.Module):
    def __init__(self, key):
        rngs, seven = nnx.Rngs(key), {"scale_init": jinit.constant(7)}
        self.pos_bias_u = nnx.Param(jnp.zeros((8, 200)))
        self.alpha = nnx.Param(jnp.full(400, 7.0))
        self.conv = nnx.Conv(20, 40, (5,), rngs=rngs)
        self.bn, self.ln = (
            nnx.BatchNorm(4, **seven, rngs=rngs),
            nnx.LayerNorm(4, **seven, rngs=rngs),
        )
        self.gn = nnx.GroupNorm(4, 2, **seven, rngs=rngs)
        self.lstm = nnx.OptimizedLSTMCell(30, 8, bias_init=jinit.ones, rngs=rngs)
        self.gru, self.rnn = (
            nnx.GRUCell(3, 4, rngs=rngs),
            nnx.SimpleCell(3, 8, rngs=rngs),
        )


@pytest.mark.slow
def test_espnet_beyond_kernels(key):
    def draw(*args, **kwargs):
        return by_path(
            jinit.init(key, Conformer, rules=recipes.espnet(*args, **kwargs))
        )

    kaiming = draw("kaiming_uniform")
    assert_drawn_from(kaiming["pos_bias_u"], symmetric((6 / 200) ** 0.5))
    assert [
        kaiming[path][0] for path in ("alpha", "bn/scale", "ln/scale", "gn/scale")
    ] == [7, 7, 1, 1]
    assert not kaiming["lstm/dense_h/bias"].any()

    chainer = draw("chainer")
    assert_drawn_from(chainer["alpha"], stats.norm(0, 1 / 20))
    np.testing.assert_array_equal(
        chainer["lstm/dense_h/bias"], np.repeat([0, 1, 0, 0], 8)
    )
    assert (chainer["bn/scale"] == 1).all()
    assert not chainer["gru/dense_i/bias"].any()

    quirky = draw("chainer", quirks=True, forget_bias=2)
    np.testing.assert_array_equal(
        quirky["lstm/dense_h/bias"], np.repeat([0, 2, 0, 0], 8)
    )
    np.testing.assert_array_equal(
        quirky["gru/dense_i/bias"], np.repeat([0, 2, 0, 0], 3)
    )
    np.testing.assert_array_equal(
        quirky["rnn/dense_i/bias"], np.repeat([0, 2, 0, 0], 2)
    )
    with pytest.raises(ValueError, match=r"xavier_uniform.*chainer.*normal"):
        recipes.espnet("xavier")


@pytest.mark.slow
def test_keras_cells_and_resnet_convolutions(key):
    unplaced = ("pos_bias_u", jinit.keep)
    rules = [unplaced, *recipes.keras_default()]
    keras = by_path(jinit.init(key, Conformer, rules=rules))
    assert_drawn_from(keras["lstm/dense_i/kernel"], symmetric((6 / (30 + 32)) ** 0.5))
    assert_orthonormal(2 * keras["lstm/dense_h/kernel"].reshape(8, 4, 8).swapaxes(0, 1))
    np.testing.assert_array_equal(
        keras["lstm/dense_h/bias"], np.repeat([0, 1, 0, 0], 8)
    )
    rules = [unplaced, *recipes.resnet(last_norm="bn/*")]
    resnet = by_path(jinit.init(key, Conformer, rules=rules))
    assert_drawn_from(resnet["conv/kernel"], stats.norm(0, 0.1))
    assert [resnet[path][0] for path in ("alpha", "bn/scale", "ln/scale")] == [7, 0, 1]
    assert re.search(
        r"alpha .*\(no rule\)", str(jinit.plan(nnx.eval_shape(Conformer, key), rules))
    )


@pytest.mark.parametrize(
    "cell", [nn.LSTMCell(4), nn.OptimizedLSTMCell(4), nn.ConvLSTMCell(4, (3,))]
)
def test_forget_bias_is_what_the_cell_really_keeps(cell, key):
    inputs = ((jnp.ones((1, 2, 4)), jnp.zeros((1, 2, 4))), jnp.zeros((1, 2, 3)))
    (c, _), _ = cell.apply(
        jinit.init(key, cell, *inputs, rules=recipes.forget_bias(2.5)), *inputs
    )
    np.testing.assert_allclose(c, jax.nn.sigmoid(2.5), rtol=1e-6)


class Gated(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(4, name="gate")(nn.Dense(4, name="value")(x)), None

    def init_rules(self):
        return {"gate/bias": jinit.constant(-2.0), "value/bias": jinit.constant(1.0)}


class Outer(nn.Module):
    def setup(self):
        self.one, self.two, self.stack = Gated(), Gated(), scanned(Gated, 3)()

    def __call__(self, x):
        return self.stack(self.two(self.one(x)[0])[0])

    def init_rules(self):
        return [("**/bias", jinit.constant(9.0))]


class NnxGated(nnx.Module):
    init_rules = Gated.init_rules.__wrapped__

    def __init__(self, key):
        self.gate, self.value = (nnx.Linear(4, 4, rngs=nnx.Rngs(key)) for _ in range(2))


def nnx_outer(key):
    return nnx.Dict(
        one=NnxGated(key),
        two=NnxGated(key),
        stack=nnx.vmap(NnxGated)(jax.random.split(key, 3)),
    )


@pytest.mark.parametrize(
    "model", [(Outer(), np.ones((1, 4), "f4")), (nnx_outer,)], ids=["linen", "nnx"]
)
def test_a_modules_own_rules_come_between_the_users_and_the_recipes(model, key):
    rules = [*recipes.bert(), ("two/gate/bias", jinit.constant(5.0))]
    fresh = jinit.init(key, *model)
    tree = jinit.reinit(key, fresh, rules, layers=jinit.describe(*model))
    biases = {
        path: set(values.ravel())
        for path, values in by_path(tree).items()
        if "gate/bias" in path
    }
    assert biases == {
        "one/gate/bias": {-2},
        "two/gate/bias": {5},
        "stack/gate/bias": {-2},
    }
    assert (by_path(fresh)["stack/value/bias"] == 1).all()


def test_a_modules_mistyped_rule_names_the_module(key):
    class Typo(NnxGated):
        def init_rules(self):
            return {"gait/bias": "ones"}

    with pytest.raises(
        ValueError, match=r"Typo.init_rules\(\) at 'a'.*nearest paths are 'gate/bias'"
    ):
        jinit.plan({"a": nnx.eval_shape(Typo, key)}, [])


def test_a_selector_that_another_recipe_shadows_is_an_error(forms):
    tree, layers = forms[0]
    with pytest.raises(ValueError, match="shadowed by"):
        jinit.plan(tree, [*RECIPES["torch"], *RECIPES["resnet"]], layers=layers)
    assert (
        jinit.plan(tree, [*RECIPES["resnet"], *RECIPES["torch"]], layers=layers)[
            "blocks_0/norm2/scale"
        ][0].action
        is jinit.zeros
    )


def test_espnet_knows_a_raw_table_and_a_bias_as_espnet_does(key):
    class Raw(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(200, 64, rngs=nnx.Rngs(0))
            self.pos_embedding = nnx.Param(jnp.ones((200, 64)))
            self.pos_bias, self.bias_k = (nnx.Param(jnp.ones(8)) for _ in range(2))

    model = jinit.init(key, lambda key: Raw())
    for tree in (model, nnx.to_pure_dict(nnx.state(model))):
        drawn = by_path(jinit.reinit(key, tree, recipes.espnet("xavier_normal")))
        assert_drawn_from(drawn["embed/embedding"], stats.norm())
        assert_drawn_from(drawn["pos_embedding"], stats.norm(0, (2 / 264) ** 0.5))
        assert (drawn["pos_bias"] == 1).all()
        assert not drawn["bias_k"].any()


@pytest.mark.parametrize("multiplier", [1, 4])
def test_keras_counts_a_depthwise_kernel_as_it_stores_it(multiplier, key):
    def conv():
        features = (64, 64 * multiplier)
        return nnx.Conv(*features, (3, 3), feature_group_count=64, rngs=nnx.Rngs(0))

    drawn = by_path(jinit.reinit(key, nnx.eval_shape(conv), recipes.keras_default()))
    glorot = jax.jit(jax.nn.initializers.glorot_uniform(), static_argnums=1)
    stored = np.asarray(glorot(key, (3, 3, 64, multiplier)))
    assert abs(drawn["kernel"]).max() == pytest.approx(abs(stored).max(), rel=0.01)


@pytest.mark.parametrize("name", ["torch", "keras", "bert", *METHODS])
def test_no_recipe_redraws_a_lora_factor(name, key):
    layer = nnx.eval_shape(lambda: nnx.LoRALinear(8, 8, lora_rank=2, rngs=nnx.Rngs(0)))
    for tree in (layer, nnx.state(layer), nnx.to_pure_dict(nnx.state(layer))):
        plan = jinit.plan(tree, RECIPES[name])
        changed = {path for path in plan if plan[path][0].changes}
        assert changed == {"kernel", "bias"}


@pytest.mark.parametrize(
    ("rules", "slope"), [(recipes.torch_default(), 0.25), (recipes.keras_default(), 0)]
)
def test_a_prelu_gets_its_frameworks_slope(rules, slope, key):
    x = -np.ones((1, 3), "f4")
    in_linen = nn.Sequential([nn.Dense(3), nn.PReLU(), nn.Dense(2)])
    variables = jinit.init(key, in_linen, x, rules=rules)
    assert variables["params"]["layers_1"]["negative_slope"] == slope
    for layer in (nnx.PReLU(), eqx.nn.PReLU(jnp.full(3, 0.5))):
        np.testing.assert_array_equal(jinit.reinit(key, layer, rules)(x), slope * x)


@pytest.mark.parametrize("layers", [1, 12, 12.0, np.int32(24)])
def test_bert_refuses_a_number_of_layers(layers):
    with pytest.raises(ValueError, match=r"no number of layers: write bert\(\)"):
        recipes.bert(layers)
