"""Recipes that read the computation, and their effects on a forward pass."""

import functools
import math
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from scipy import special, stats

import jinit
from jinit import recipes
from tests.graph import zoo
from tests.helpers import assert_drawn_from, assert_orthonormal, by_path, symmetric
from tests.recipes.models import HEADS, TOKENS, VOCABULARY, WIDTH, Language

ANY_MODEL = [
    recipes.gpt2(),
    recipes.llama(),
    recipes.vit(),
    recipes.t5(),
    recipes.fixup(),
    recipes.siren(),
    recipes.bert(),
    recipes.resnet(),
    recipes.torch_default(),
    recipes.keras_default(),
]


def planner(net, *inputs, **options):
    """`jinit.plan` for a model, which then takes only the rules."""
    layers = jinit.describe(net, *inputs, **options)
    shapes = {
        path: jax.ShapeDtypeStruct(p.shape, p.dtype) for path, p in layers.items()
    }
    return functools.partial(jinit.plan, shapes, layers=layers)


@functools.cache
def zoo_planner(name):
    net, inputs, _, _ = zoo.built(name)
    return planner(net, *inputs)


@functools.cache
def language_planner(net):
    return planner(net, TOKENS)


def stds(plan, *paths):
    return pytest.approx([part.std for path in paths for part in plan[path]])


def first_loss(net, variables):
    logits = jax.jit(nn.Module.apply, static_argnums=0)(net, variables, TOKENS)[:, :-1]
    return optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS[:, 1:]).mean()


@pytest.mark.parametrize("joins", ["in turn", "in parallel", "as one sum"])
@pytest.mark.parametrize("stack", ["looped", "scanned"])
def test_gpt2_and_llama_count_branches(joins, stack):
    plan = language_planner(Language(joins == "in turn", joins, stack))
    gpt2, llama = plan(recipes.gpt2()), plan(recipes.llama())
    blocks = ["blocks"] if stack == "scanned" else ["zebra", "mole", "ant"]
    for name in ("o", "down"):
        paths = [f"{block}/{name}/kernel" for block in blocks]
        assert stds(gpt2, *paths) == [0.02 / 6**0.5] * 3
        assert stds(llama, *paths) == [0.02 / n**0.5 for n in (2, 4, 6)]
    others = (f"{blocks[0]}/up/kernel", "embed/embedding", "head/kernel")
    assert {part.std for path in others for part in gpt2[path]} == {0.02}
    head = stats.truncnorm(-3, 3, 0, WIDTH**-0.5).std()
    assert stds(llama, *others[1:]) == [1, head]


class Numbered(nn.Module):
    """Linen calls these residual kernels Dense_1, 3, 5 and 7."""

    @nn.compact
    def __call__(self, x):
        for _ in range(4):
            hidden = nn.silu(nn.Dense(8)(x))
            x += nn.Dense(4)(hidden)
        return nn.Dense(3, name="head")(x)


def test_llama_takes_layer_numbers_from_the_computation_alone():
    plan = planner(Numbered(), np.ones((1, 4), "f4"))
    by_layer = [0.02 / n**0.5 for n in (2, 2, 4, 4)]
    read = plan(recipes.llama())
    named = plan(recipes.llama(residual="Dense_{1,3,5,7}/kernel"))
    assert stds(named, *(f"Dense_{n}/kernel" for n in (1, 3, 5, 7))) == by_layer
    for path in read:
        assert named[path][0].action == read[path][0].action

    inner = plan(recipes.llama(residual="Dense_*/kernel"))
    assert stds(inner, *(f"Dense_{n}/kernel" for n in (0, 2, 4, 6))) == by_layer
    with pytest.raises(ValueError, match=r"head/kernel.*in no residual branch"):
        plan(recipes.llama(residual="**"))


def gate_and_up(w, x, spelling):
    if spelling == "apart":
        return x @ w["a"], x @ w["b"]
    first, second = jnp.split(x @ w["ab"], 2, -1)
    return (first, second) if spelling == "gate first" else (second, first)


@pytest.mark.parametrize("spelling", ["apart", "gate first", "gate last"])
@pytest.mark.parametrize("activation", [jax.nn.silu, jax.nn.gelu, jax.nn.relu])
def test_llama_scales_the_ungated_half_of_a_gated_unit(spelling, activation):
    def forward(w, x):
        def block(x, w):
            gate, up = gate_and_up(w, x, spelling)
            return x + (up * activation(gate)) @ w["down"], None

        return jax.lax.scan(block, x, w)[0]

    shapes = {"a": (4, 8), "b": (4, 8)} if spelling == "apart" else {"ab": (4, 16)}
    w = {name: np.ones((3, *shape), "f4") for name, shape in shapes.items()}
    w["down"] = np.ones((3, 8, 4), "f4")
    plan = planner(w, np.ones((1, 4), "f4"), forward=forward)
    gates, ups = [0.02] * 3, [0.02 / n**0.5 for n in (2, 2, 4)]
    expected = {
        "apart": [*gates, *ups],
        "gate first": list(np.ravel([gates, ups], "F")),
        "gate last": list(np.ravel([ups, gates], "F")),
    }
    for rules in (recipes.llama(), recipes.llama(residual="down")):
        assert stds(plan(rules), *shapes) == expected[spelling]
        assert stds(plan(rules), "down") == ups


def test_llama_takes_the_depth_that_a_user_gives():
    tree = {"down": np.zeros((8, 4), "f4")}
    layers = {"down": jinit.describe(tree)["down"].replace(role="kernel", depth=3)}
    plan = jinit.plan(tree, recipes.llama(residual="down"), layers=layers)
    assert stds(plan, "down") == [0.01]


def test_frameworks_count_fused_projections_as_one_matrix():
    plan = language_planner(Language(is_fused=True))
    glorot = (2 / (WIDTH + 3 * WIDTH)) ** 0.5
    for rules in (recipes.keras_default(), recipes.espnet("xavier_normal")):
        assert stds(plan(rules), "ant/qkv/kernel") == [glorot] * 3


def test_a_shared_block_counts_each_time_that_it_runs():
    plan = planner(Language(stack="shared"), TOKENS)(recipes.gpt2())
    assert stds(plan, "blocks/down/kernel") == [0.02 / 6**0.5]


def test_a_shared_block_counts_each_step_of_a_scan():
    def forward(w, x):
        def step(x, _):
            return x + jax.nn.gelu(x @ w["up"]) @ w["down"], None

        return jax.lax.scan(step, x, length=25)[0]

    w = {"up": np.ones((4, 8), "f4"), "down": np.ones((8, 4), "f4")}
    plan = planner(w, np.ones((1, 4), "f4"), forward=forward)(recipes.gpt2())
    assert stds(plan, "down") == [0.02 / 5]


def test_any_argument_may_be_given():
    plan = language_planner(Language(is_fused=True))
    paths = ("ant/o/kernel", "ant/down/kernel")
    assert stds(plan(recipes.gpt2(8)), *paths) == [0.005, 0.005]
    by_hand = recipes.gpt2(residual="**/down/*", stddev=0.1)
    assert stds(plan(by_hand), *paths) == [0.1, 0.1 / 6**0.5]
    by_hand = recipes.llama(residual="**/down/*")
    assert stds(plan(by_hand), *paths) == [0.02, 0.02 / 6**0.5]
    assert stds(plan(recipes.llama(head=None)), "head/kernel") == [0.02]
    chosen = plan(recipes.llama(head="ant/up/*"))
    assert chosen["ant/up/kernel"][0].std > 0.1 > chosen["head/kernel"][0].std


@pytest.mark.slow
def test_a_tied_model_starts_near_the_uniform_loss(key):
    net, uniform = Language(stack="scanned", is_tied=True), math.log(VOCABULARY)
    gpt2, llama, headless = (
        first_loss(net, jinit.init(key, net, TOKENS, rules=rules))
        for rules in (recipes.gpt2(), recipes.llama(), recipes.llama(head=None))
    )
    assert gpt2 == pytest.approx(uniform, rel=0.02)
    # The head's rule gives logits of std 1, and to the input token at most √width. At
    # N(1) that one would be the width itself.
    most = math.log(VOCABULARY * math.exp(0.5) + math.exp(WIDTH**0.5))
    assert uniform < llama == headless < most


@pytest.mark.parametrize(
    "rules",
    [
        recipes.gpt2(),
        recipes.gpt2(2),
        recipes.gpt2(residual="kernel"),
        recipes.llama(head=None),
        recipes.llama(residual="kernel"),
        recipes.llama(residual="kernel", head=None),
        recipes.ppo(),
        recipes.ppo(value="kernel"),
        recipes.vit(),
        recipes.t5(),
        recipes.fixup(),
        recipes.siren(),
    ],
)
def test_without_a_computation_the_error_says_to_pass_inputs(rules, key):
    with pytest.raises(ValueError, match="Pass inputs="):
        jinit.init(key, lambda key: nnx.Linear(2, 2, rngs=nnx.Rngs(key)), rules=rules)


@pytest.mark.parametrize(
    "library", [zoo.in_list, zoo.in_nnx, zoo.in_equinox, zoo.in_haiku]
)
def test_every_library_gets_the_same_start(library):
    net, inputs, options, truths = zoo.built("gemma", library)
    plan = planner(net, *inputs, **options)(recipes.llama())
    found = {
        truths[path.rpartition("/")[2]][0]: [part.std for part in parts]
        for path, parts in plan.items()
    }
    linen = zoo_planner("gemma")(recipes.llama())
    assert found == {
        path: [part.std for part in parts] for path, parts in linen.items()
    }


@pytest.mark.parametrize("name", ["gemma", "experts", "vit", "mamba", "unet"])
def test_every_recipe_draws_all_but_the_authors_own(name):
    truths = zoo.truths(*zoo.MODELS[name])
    own = {path for path, (_, truth) in truths.items() if truth["role"] == "other"}
    for rules in ANY_MODEL:
        plan = zoo_planner(name)(rules)
        kept = {path for path in plan if not any(part.changes for part in plan[path])}
        if rules == recipes.resnet():
            assert kept >= own
        elif rules == recipes.siren():
            assert kept == own | {
                p for p in plan if truths[p][1]["role"] == "embedding"
            }
        else:
            assert kept == own


def test_every_recipe_gives_an_offset_norm_a_gain_of_one(key):
    def forward(w, x):
        y = zoo.rms(x) * (1 + w["gain"])
        return x + jnp.tanh(y @ w["up"]) @ w["down"], y

    w = {"gain": jnp.ones(4000), "up": jnp.ones((4000, 1)), "down": jnp.ones((1, 4000))}
    x = jnp.ones((1, 4000))
    layers = jinit.describe(w, x, forward=forward)

    def gains(rules):
        rules = [("{up,down}", jinit.keep), *rules]
        return forward(jinit.reinit(key, w, rules, layers=layers), x)[1]

    for rules in (*ANY_MODEL, recipes.espnet("chainer"), recipes.ppo(value="up")):
        np.testing.assert_allclose(gains(rules), 1, rtol=1e-5)
    assert_drawn_from(
        gains(recipes.espnet("chainer", quirks=True)), stats.norm(0, 4000**-0.5)
    )


def test_resnet_zeroes_the_effective_scale_that_ends_a_branch():
    plan = zoo_planner("gemma")(recipes.resnet(last_norm=jinit.where(residual=True)))
    assert plan["post0"][0].action == jinit.constant(-1.0)
    assert plan["pre0"][0].action == jinit.constant(0.0)


def test_frameworks_count_hand_written_weights():
    gemma, experts, vit = map(zoo_planner, ("gemma", "experts", "vit"))
    linear = symmetric(zoo.D**-0.5).std()
    assert stds(gemma(recipes.torch_default()), "q0", "kv0") == [linear] * 3
    assert stds(vit(recipes.torch_default()), "out_b") == [linear]
    glorot = (2 / (zoo.D + zoo.F)) ** 0.5
    assert stds(experts(recipes.keras_default()), "up", "down", "up2") == [glorot] * 3
    # PyTorch takes the last axis of (1, 5, D) for a window.
    raw = (2 / (5 * zoo.D + zoo.D)) ** 0.5
    assert stds(vit(recipes.espnet("xavier_normal")), "positions") == [raw]


@pytest.mark.slow
def test_vit(key):
    plan = zoo_planner("vit")(recipes.vit())
    assert stds(plan, "cls", "head", "head_b", "out_b", "patches_b") == [0] * 5
    assert stds(plan, "positions", "fc1_b", "fc2_b") == [0.02, 1e-6, 1e-6]
    assert stds(plan, "patches", "qkv") == [48**-0.5] + [zoo.D**-0.5] * 3

    net = Language(is_fused=True, stack="scanned")
    variables = jinit.init(key, net, TOKENS, rules=recipes.vit())
    drawn = by_path(variables)
    assert_drawn_from(drawn["blocks/qkv/kernel"], symmetric((3 / WIDTH) ** 0.5))
    assert_drawn_from(drawn["blocks/up/kernel"], symmetric((6 / (WIDTH + 96)) ** 0.5))
    assert first_loss(net, variables) == pytest.approx(math.log(VOCABULARY))


def test_t5_gives_unscaled_logits_a_std_of_one(key):
    net = Language(is_fused=True, stack="scanned")
    drawn = by_path(jinit.init(key, net, TOKENS, rules=recipes.t5()))
    x = np.random.default_rng(0).normal(size=(100, WIDTH))
    q, k, _ = np.split(
        (x @ drawn["blocks/qkv/kernel"][1]).reshape(100, 3 * HEADS, -1), 3, 1
    )
    assert np.einsum("thd,shd->hts", q, k).std() == pytest.approx(1, rel=0.1)
    assert_drawn_from(drawn["embed/embedding"], stats.norm())
    assert_drawn_from(drawn["blocks/down/kernel"], stats.norm(0, 96**-0.5))


@pytest.mark.parametrize(
    ("factors", "std"),
    [
        ({"before_head": WIDTH**-0.5}, 1),
        ({"after_head": WIDTH**-0.5}, 1),
        ({}, WIDTH**-0.5),
    ],
)
def test_t5_has_a_unit_embedding_only_where_a_tied_head_is_scaled(factors, std):
    net = Language(stack="scanned", is_tied=True, **factors)
    assert stds(planner(net, TOKENS)(recipes.t5()), "embed/embedding") == [std]


def test_t5_knows_a_table_of_relative_positions():
    class Relative(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            x, places = nn.Embed(10, 16, name="words")(tokens), jnp.arange(9)
            bias = nn.Embed(9, 2, name="places")(abs(places - places[:, None])).T
            attend = functools.partial(nn.dot_product_attention, bias=bias)
            return x + nn.MultiHeadAttention(2, attention_fn=attend, name="attn")(x)

    plan = planner(Relative(), TOKENS)(recipes.t5())
    paths = ("words/embedding", "places/embedding", "attn/query/kernel")
    assert stds(plan, *paths) == [1, 1 / 4, (16 * 8) ** -0.5]


class ActorCritic(nn.Module):
    widths: tuple[int, ...] = (6, 1)

    @nn.compact
    def __call__(self, x):
        x = nn.tanh(nn.Dense(16, name="trunk")(x))
        x = nn.RNN(nn.GRUCell(16, name="cell"))(x)
        return [
            nn.Dense(n, name=name)(x)
            for name, n in zip("abc", self.widths, strict=False)
        ]


@pytest.mark.slow
def test_ppo(key):
    net, x = ActorCritic(), jax.random.normal(key, (2, 3, 16))
    variables = jinit.init(key, net, x, rules=recipes.ppo())
    drawn = by_path(variables)
    for path, scale in {
        "trunk": 2**0.5,
        "cell/hr": 1,
        "cell/in": 1,
        "a": 0.01,
        "b": 1,
    }.items():
        assert_orthonormal(drawn[f"{path}/kernel"] / scale)
    policy = special.softmax(jax.jit(net.apply)(variables, x)[0], -1)
    np.testing.assert_allclose(policy, 1 / 6, rtol=0.03)


@pytest.mark.parametrize("widths", [(1, 1), (4, 4), (4,), (4, 4, 1)])
def test_ppo_asks_where_the_widths_do_not_tell(widths):
    plan = planner(ActorCritic(widths), jnp.ones((2, 3, 16)))
    with pytest.raises(ValueError, match=r"(?s)policy= or value=.*a/kernel"):
        plan(recipes.ppo())
    for rules, scales in (
        (recipes.ppo(value="a/*"), [1, 0.01, 0.01]),
        (recipes.ppo(policy="a/*"), [0.01, 1, 1]),
    ):
        found = [
            plan(rules)[f"{name}/kernel"][0].action for name in "abc"[: len(widths)]
        ]
        assert found == [jinit.orthogonal(scale) for scale in scales[: len(widths)]]


@pytest.mark.parametrize(("kernels", "power"), [(2, -1 / 2), (3, -1 / 4)])
def test_fixup(kernels, power, key):
    class Deep(nn.Module):
        @nn.compact
        def __call__(self, x):
            x = stem = nn.Conv(16, (3,), name="stem")(x)
            for n in range(5):
                y = x
                for m in range(kernels):
                    y = nn.Conv(16, (3,), name=f"conv{n}{m}")(nn.relu(y))
                x += y
            self.sow("intermediates", "change", x - stem)
            return nn.Dense(3, name="head")(x.mean(1))

    x = jax.random.normal(key, (2, 4, 16))
    variables = {"params": jinit.init(key, Deep(), x, rules=recipes.fixup())["params"]}
    apply = functools.partial(Deep().apply, mutable="intermediates")
    logits, seen = jax.jit(apply)(variables, x)
    assert not logits.any()
    assert not seen["intermediates"]["change"][0].any()
    drawn, he = by_path(variables), (2 / 48) ** 0.5
    inner = [drawn[f"conv{n}{m}/kernel"] for n in range(5) for m in range(kernels - 1)]
    assert_drawn_from(np.array(inner), stats.norm(0, he * 5**power))
    assert_drawn_from(drawn["stem/kernel"], stats.norm(0, he))


def test_siren_keeps_each_sines_argument_standard_normal(key):
    def forward(w, x):
        for name in "dcb":
            argument = 20 * (x @ w[name] + w[f"{name}0"])
            x = jnp.sin(argument)
        return x @ w["a"], argument - 20 * w["b0"]

    shapes = {"d": (2, 256), "c": (256, 256), "b": (256, 256), "a": (256, 1)}
    shapes |= {f"{name}0": (256,) for name in "dcb"}
    w = {name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in shapes.items()}
    x = jax.random.uniform(key, (64, 2), minval=-1)
    layers = jinit.describe(w, x, forward=lambda w, x: forward(w, x)[0])
    w = jinit.reinit(key, w, recipes.siren(20), layers=layers)
    assert float(forward(w, x)[1].std()) == pytest.approx(1, rel=0.1)
    assert_drawn_from(w["d"], symmetric(1 / 2))
    assert_drawn_from(w["c"], symmetric((6 / 256) ** 0.5 / 20))
    assert_drawn_from(w["c0"], symmetric(1 / 16))
    with pytest.raises(ValueError, match="omega"):
        recipes.siren(0)


@pytest.mark.parametrize("suffix", ["yaml", "json"])
def test_rule_files_and_pickles(suffix, tmp_path):
    for rules in (
        *ANY_MODEL,
        recipes.gpt2(3),
        recipes.gpt2(residual=jinit.where(projection="down"), stddev=0.01),
        recipes.llama(head=None),
        recipes.llama(head="head/*"),
        recipes.ppo(),
        recipes.ppo(value="critic/**"),
        recipes.siren(12.5),
    ):
        for each in (rules, pickle.loads(pickle.dumps(rules))):
            jinit.save_rules(each, tmp_path / f"rules.{suffix}")
            assert jinit.load_rules(tmp_path / f"rules.{suffix}") == rules
