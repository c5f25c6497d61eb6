"""Names find their places: in loops and stacks, in pieces, and under ties."""

import equinox as eqx
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn
from flax import nnx

import jinit
from tests.checkpoints.helpers import KEY, dense, rules_for, saved, tensors
from tests.helpers import Tied

X = tensors({"x": (1, 3)}, 1)["x"]


def blocks(count, name="h"):
    shapes = {"weight": (3, 3), "bias": (3,)}
    return tensors(
        {f"{name}.{n}.fc.{leaf}": s for n in range(count) for leaf, s in shapes.items()}
    )


def through(values, count):
    x = X
    for n in range(count):
        x = np.tanh(x @ values[f"h.{n}.fc.weight"].T + values[f"h.{n}.fc.bias"])
    return x


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return jnp.tanh(nn.Dense(3, name="fc")(x)), None


class Scanned(nn.Module):
    axis: int = 0
    depth: int = 3

    @nn.compact
    def __call__(self, x):
        options = {"split_rngs": {"params": True}, "length": self.depth}
        stack = nn.scan(Block, variable_axes={"params": self.axis}, **options)
        return stack(name="blocks")(x, None)[0]


@pytest.mark.parametrize("spelling", ["blocks/{}", "blocks_{}", "blocks{}"])
def test_a_number_after_a_name(spelling):
    values = blocks(12)
    model = {f"{spelling.format(n)}/fc": dense(3, 3) for n in range(12)}
    loaded = jinit.reinit(KEY, model, rules_for(values, rename={"h": "blocks"}))
    for n in (1, 10):
        kernel = loaded[f"{spelling.format(n)}/fc"]["kernel"]
        np.testing.assert_array_equal(kernel, values[f"h.{n}.fc.weight"].T)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_linen_scan_on_any_axis(axis, tmp_path):
    values, net = blocks(3), Scanned(axis)
    rules = rules_for(saved(tmp_path, values), rename={"h": "blocks"})
    variables = jinit.init(KEY, net, X, rules=rules)
    np.testing.assert_allclose(net.apply(variables, X), through(values, 3), atol=1e-6)
    # A source that is stacked already has its layers where ours are.
    again = jinit.init(KEY, net, X, rules=rules_for(variables["params"], "flax"))
    assert jax.tree.all(jax.tree.map(np.array_equal, again, variables))


def test_stacks_of_nnx_equinox_and_plain_arrays():
    values, keys = blocks(3), jax.random.split(KEY, 3)
    weights = np.stack([values[f"h.{n}.fc.weight"] for n in range(3)])
    rules = rules_for(values, rename={"fc": ""})
    in_nnx = nnx.vmap(lambda key: nnx.Linear(3, 3, rngs=nnx.Rngs(key)))
    loaded = jinit.init(KEY, lambda _: {"h": in_nnx(keys)}, rules=rules)
    np.testing.assert_array_equal(loaded["h"].kernel[...], weights.swapaxes(1, 2))
    in_equinox = eqx.filter_vmap(lambda key: eqx.nn.Linear(3, 3, key=key))
    loaded = jinit.init(KEY, lambda _: {"h": in_equinox(keys)}, rules=rules)
    np.testing.assert_array_equal(loaded["h"].weight, weights)
    rules = rules_for(values, ignore="**.bias")
    loaded = jinit.reinit(KEY, {"h/fc/kernel": np.zeros((3, 3, 3), "f4")}, rules)
    np.testing.assert_array_equal(loaded["h/fc/kernel"], weights.swapaxes(1, 2))


@pytest.mark.parametrize("is_stacked", [False, True])
def test_haikus_loops_and_stacks(is_stacked):
    class HaikuBlock(hk.Module):
        def __call__(self, x):
            return jnp.tanh(hk.Linear(3, name="fc")(x))

    class Net(hk.Module):
        def __call__(self, x):
            if is_stacked:
                return hk.layer_stack(3, name="h")(lambda x: HaikuBlock("h")(x))(x)
            for _ in range(3):
                x = HaikuBlock("h")(x)
            return x

    values, net = blocks(3), hk.transform(lambda x: Net()(x))
    rules = rules_for(values, rename={"h": "h/h"} if is_stacked else None)
    params = jinit.init(KEY, net.init, X, rules=rules)
    np.testing.assert_allclose(
        net.apply(params, None, X), through(values, 3), atol=1e-6
    )


def test_experts_and_fused_projections_come_from_numbered_tensors():
    def forward(params, x):
        gate, up = jnp.einsum("d,gfd->gf", x, params["gating"])
        return jnp.einsum(
            "ef,efd->ed", jnp.stack([nn.silu(gate) * up] * 2), params["experts"]
        )

    names = ("gate_proj", "up_proj", "experts.0.w2", "experts.1.w2")
    values = tensors({f"{name}.weight": (3, 3) for name in names})
    rename = {"gate_proj": "gating/0", "up_proj": "gating/1", "w2": ""}
    model = dict.fromkeys(("gating", "experts"), np.zeros((2, 3, 3), "f4"))
    layers = jinit.describe(model, X[0], forward=forward)
    loaded = jinit.reinit(KEY, model, rules_for(values, rename=rename), layers=layers)
    gate, up, *experts = values.values()
    hidden = nn.silu(gate @ X[0]) * (up @ X[0])
    np.testing.assert_allclose(
        forward(loaded, X[0]), np.stack(experts) @ hidden, atol=1e-6
    )


def test_renames_go_left_to_right_by_whole_segments_and_the_longest_first():
    values = tensors(dict.fromkeys(("m.a.b.bias", "m.a.ab.bias", "m.b.a.bias"), (1,)))
    rename = {"m": "", "a": "b", "b": "a", "a.b": "x/y"}
    paths = ("x/y/bias", "b/ab/bias", "a/b/bias")
    plan = jinit.plan(
        dict.fromkeys(paths, np.zeros(1, "f4")), rules_for(values, rename=rename)
    )
    assert [plan[path][0].source for path in paths] == [(name,) for name in values]


def test_names_that_differ_only_in_spelling_stay_apart():
    values = tensors({"fc1.bias": (1,), "fc_1.bias": (1,)})
    model = {name: {"bias": np.zeros(1, "f4")} for name in ("fc_1", "fc1")}
    loaded = jinit.reinit(KEY, model, rules_for(values))
    assert all(loaded[name]["bias"] == values[f"{name}.bias"] for name in model)
    with pytest.raises(ValueError, match="no source:\n  - fc_1/bias"):
        jinit.plan(model, rules_for(values, ignore="fc_1.*"))


@pytest.mark.parametrize("layout", ["torch", "flax"])
def test_a_fused_tensor_is_split_by_its_targets_sizes(layout):
    weight, bias = tensors({"weight": (8, 3), "bias": (8,)}).values()
    values = {"qkv.weight": weight if layout == "torch" else weight.T, "qkv.bias": bias}
    model = {"q": dense(3, 4), "k": dense(3, 2), "v": dense(3, 2)}
    loaded = jinit.reinit(
        KEY, model, rules_for(values, layout, rename={"qkv": tuple("qkv")})
    )
    outputs = [X @ loaded[name]["kernel"] + loaded[name]["bias"] for name in "qkv"]
    np.testing.assert_allclose(np.hstack(outputs), X @ weight.T + bias, atol=1e-6)
    del model["v"]
    with pytest.raises(ValueError, match=r"Nothing uses these tensors:\n  - qkv\."):
        jinit.plan(model, rules_for(values, layout, rename={"qkv": tuple("qkv")}))


def test_a_layout_for_each_glob():
    values = tensors({"a.weight": (3, 3), "b.weight": (3, 3)})
    model = {name: {"kernel": np.zeros((3, 3), "f4")} for name in "ab"}
    loaded = jinit.reinit(KEY, model, rules_for(values, {"a.*": "flax", "**": "torch"}))
    np.testing.assert_array_equal(loaded["a"]["kernel"], values["a.weight"])
    np.testing.assert_array_equal(loaded["b"]["kernel"], values["b.weight"].T)
    with pytest.raises(ValueError, match=r"b\.weight: no glob of layout="):
        jinit.plan(model, rules_for(values, {"a.*": "flax"}))


def test_at_and_a_modules_own_rule():
    values = tensors({"fc.weight": (3, 3), "fc.bias": (3,)})
    source = jinit.checkpoint(values, layout="torch")

    class Encoder(nnx.Module):
        def __init__(self):
            self.fc = nnx.Linear(3, 3, rngs=nnx.Rngs(0))

        def init_rules(self):
            return {"**": jinit.copy_from(source)}

    def model(key):
        return {"a": Encoder(), "b": {"fc": dense(3, 3)}}

    loaded = jinit.init(KEY, model, rules={"b/**": jinit.copy_from(source, at="b")})
    for kernel in (loaded["a"].fc.kernel[...], loaded["b"]["fc"]["kernel"]):
        np.testing.assert_array_equal(kernel, values["fc.weight"].T)


def test_a_tie_takes_either_name_and_refuses_two_values():
    table, other = tensors({"a": (16, 16), "b": (16, 16)}).values()

    def load(values):
        copy = jinit.copy_from(jinit.checkpoint(values, layout="torch"))
        return jinit.reinit(KEY, Tied(KEY), {"embed/*": copy}).head.kernel[...]

    for names in (["embed"], ["head"], ["embed", "head"], ["embed", "lm_head"]):
        np.testing.assert_array_equal(
            load({f"{n}.weight": table.copy() for n in names}), table
        )
    with pytest.raises(ValueError, match="tied here, but"):
        load({"embed.weight": table, "head.weight": other})
    with pytest.raises(ValueError, match=r"Nothing uses lm_head\.weight.*no copy"):
        load({"embed.weight": table, "lm_head.weight": other})


def test_a_head_of_its_own_from_a_file_with_a_tie():
    values = tensors({"wte.weight": (5, 3)})
    model = {
        "wte": {"embedding": np.zeros((5, 3), "f4")},
        "head": {"kernel": np.zeros((3, 5), "f4")},
    }
    with pytest.raises(ValueError, match="rename it to a tuple"):
        jinit.plan(model, rules_for(values, "flax"))
    loaded = jinit.reinit(
        KEY, model, rules_for(values, "flax", rename={"wte": ("wte", "head")})
    )
    np.testing.assert_array_equal(loaded["wte"]["embedding"], values["wte.weight"])
    np.testing.assert_array_equal(loaded["head"]["kernel"], values["wte.weight"].T)


@pytest.mark.slow
def test_other_rules_share_a_stack_with_a_copy():
    values = blocks(2)
    (copy,) = rules_for(values, rename={"h": "blocks"}).values()
    last = (lambda part: part.index == 2, jinit.normal(1.0))
    alone = jinit.init(KEY, Scanned(), X, rules=[last])["params"]["blocks"]["fc"]
    for action, factor in ((copy, 1), (jinit.scaled(copy, 2.0), 2)):
        variables = jinit.init(KEY, Scanned(), X, rules=[last, ("**", action)])
        kernel = variables["params"]["blocks"]["fc"]["kernel"]
        np.testing.assert_array_equal(kernel[1], factor * values["h.1.fc.weight"].T)
        np.testing.assert_allclose(kernel[2], alone["kernel"][2], atol=1e-6)
    with pytest.raises(
        ValueError, match="blocks/fc/bias in layers 2, kernel in layers 2"
    ):
        jinit.init(KEY, Scanned(), X, rules={"**": copy})


def test_under_jit():
    values = tensors({"weight": (3, 3), "bias": (3,)})
    rules = rules_for(values, convert={"bias": jnp.negative})
    loaded = jax.jit(lambda model: jinit.reinit(KEY, model, rules))(dense(3, 3))
    np.testing.assert_array_equal(loaded["kernel"], values["weight"].T)
    np.testing.assert_array_equal(loaded["bias"], -values["bias"])


def test_the_plan_shows_each_source():
    shapes = jax.eval_shape(Scanned().init, KEY, X)
    plan = jinit.plan(shapes, rules_for(blocks(3), rename={"h": "blocks"}))
    assert plan["blocks/fc/kernel"][1].source == ("h.1.fc.weight",)
    header, _, bias, kernel = str(plan).splitlines()[:4]
    assert [line.split()[-1] for line in (header, bias, kernel)] == [
        "source",
        "h.{0..2}.fc.bias",
        "h.{0..2}.fc.weight",
    ]
