import functools
import itertools
import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen as nn
from flax import nnx, traverse_util

import jinit
from jinit import recipes
from tests.graph import zoo
from tests.helpers import TOKENS, Mlp, NnxTransformer, Transformer, by_path


@functools.cache
def describe_transformer(depth, width, scan):
    return jinit.describe(Transformer(depth, width, scan), TOKENS)


@functools.cache
def describe_residual(inputs, *sizes):
    return jinit.describe(Residual(*sizes), np.ones((1, inputs), "f4"))


@pytest.mark.slow
def test_mup_passes_the_coordinate_check(key):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(64, 32)).astype("f4"), rng.integers(10, size=64)
    widths, base = [128, 512, 2048], jinit.describe(Mlp(3, 128), x)
    rules = recipes.mup(base, readout="head/*", check_readout=False)

    def changes(width, use_mup):
        net = Mlp(3, width)
        params = jinit.init(key, net, x, rules=rules if use_mup else ())["params"]
        scales = recipes.mup_multipliers(params, base, readout="head/*")
        optimizer = (
            optax.chain(optax.adam(1e-3), scales) if use_mup else optax.adam(1e-3)
        )

        def forward(params):
            logits, seen = net.apply({"params": params}, x, capture_intermediates=True)
            return seen["intermediates"]["Dense_2"]["__call__"][0], logits * (
                scales.readout if use_mup else 1
            )

        @jax.jit
        def step(params):
            gradients = jax.grad(
                lambda p: optax.softmax_cross_entropy_with_integer_labels(
                    forward(p)[1], y
                ).mean()
            )(params)
            stepped = optax.apply_updates(
                params, optimizer.update(gradients, optimizer.init(params))[0]
            )
            return [
                abs(new - old).mean()
                for new, old in zip(forward(stepped), forward(params), strict=True)
            ]

        return step(params)

    standard, mup = (
        np.polyfit(np.log(widths), np.log([changes(w, use) for w in widths]), 1)[0]
        for use in (False, True)
    )
    assert (standard > 0.6).all(), standard
    assert (abs(mup) < 0.2).all(), mup


@pytest.mark.slow
def test_mup_stds_and_an_nnx_optimizer(key):
    base = nnx.eval_shape(lambda: NnxTransformer(key, depth=1, width=16, scan=True))
    rules = recipes.mup(base, readout="head/kernel", check_readout=False)
    model = jinit.init(key, lambda key: NnxTransformer(key, scan=True), rules=rules)
    before = by_path(model)
    stds = [
        before[path].std()
        for path in ("embed/embedding", "blocks/attn/out/kernel", "head/kernel")
    ]
    np.testing.assert_allclose(stds, [1 / 4, 1 / 8, 1 / 4], rtol=0.03)
    scales = recipes.mup_multipliers(model, base, readout="head/kernel")
    optimizer = nnx.Optimizer(model, optax.chain(optax.sgd(1.0), scales), wrt=nnx.Param)
    nnx.jit(
        lambda m, o: o.update(m, jax.tree.map(jnp.ones_like, nnx.state(m, nnx.Param)))
    )(model, optimizer)
    moved = {
        path: round(float((before[path] - after).mean()), 4)
        for path, after in by_path(model).items()
    }
    assert moved == {
        path: 0.25 if re.match("blocks.*kernel", path) else 1 for path in before
    }
    with pytest.raises(ValueError, match="base model has no such parameter"):
        jinit.plan(nnx.eval_shape(NnxTransformer, key), rules)


def zero_variables(layers):
    """Linen's variables for these layers, made without tracing or compiling."""
    flat = {path: np.zeros(leaf.shape, leaf.dtype) for path, leaf in layers.items()}
    return {"params": traverse_util.unflatten_dict(flat, sep="/")}


def stds(layers, rules):
    tree = {path: jax.ShapeDtypeStruct(p.shape, p.dtype) for path, p in layers.items()}
    plan = jinit.plan(tree, rules, layers=layers)
    return {path: parts[0].std for path, parts in plan.items()}


def from_zoo(name, library, factor, monkeypatch):
    with monkeypatch.context() as patch:
        for size in ("D", "F", "S"):
            patch.setattr(zoo, size, factor * getattr(zoo, size))
        function, inputs = zoo.MODELS[name]
        if inputs[0] is zoo.VECTORS:
            patch.setitem(zoo.MODELS, name, (function, (np.ones((2, 5, zoo.D), "f4"),)))
        net, inputs, options, truths = zoo.built(name, library, lambda n, _: f"p{n}")
        arguments = () if "inputs" in options else inputs
        layers = jinit.describe(net, *arguments, **options)
    prefix = "own/" if library is zoo.in_equinox else ""
    return layers, {prefix + path: truth for path, truth in truths.items()}


@pytest.mark.parametrize(
    ("name", "library", "readout", "attention"),
    [
        ("gemma", zoo.in_linen, 1 / 4, 6**0.5 / 24),
        ("vit", zoo.in_nnx, 1 / 4, 3**0.5 / 12),
        ("experts", zoo.in_equinox, 1, None),
        ("mamba", zoo.in_haiku, 1 / 4, None),
        ("neox", zoo.in_list, 1, 6**0.5 / 24),
        ("scanned", zoo.in_linen, 1, None),
        ("recurrent", zoo.in_list, 1 / 4, None),
    ],
)
def test_hand_written_weights(name, library, readout, attention, monkeypatch):
    base, before = from_zoo(name, library, 1, monkeypatch)
    layers, after = from_zoo(name, library, 4, monkeypatch)
    drawn = stds(layers, recipes.mup(base, check_readout=False))
    adam = recipes.mup_multipliers(layers, base)
    sgd = recipes.mup_multipliers(layers, base, optimizer="sgd")
    for path, (_, (shape, truth)) in after.items():
        small, was = before[path][1]
        rates = adam.learning_rate[path], sgd.learning_rate[path]
        size = np.prod(shape) / np.prod(small)
        if "kernel" in truth["role"] and not truth.get("head"):
            m = truth.get("fan_in", 4) / was.get("fan_in", 1)
            assert rates == (1 / m, size / m**2), path
            assert drawn[path] == pytest.approx(layers[path].fan_in ** -0.5)
        else:
            assert rates == (1, size), path
            if truth["role"] in ("kernel", "embedding"):
                assert drawn[path] == pytest.approx(base[path].fan_in ** -0.5)
    assert (adam.readout, adam.attention, adam.branch) == (readout, attention, 1)


@pytest.mark.slow
def test_a_tied_model_with_offsets_starts_near_a_uniform_guess(key, monkeypatch):
    base, _ = from_zoo("gemma", zoo.in_linen, 1, monkeypatch)
    net, inputs, _, truths = zoo.built("gemma", rename=lambda n, _: f"p{n}")
    variables = jinit.init(key, net, *inputs, rules=recipes.mup(base))
    for path, (_, (_, truth)) in truths.items():
        assert variables["params"][path].any() != ("offset" in truth)
    assert net.apply(variables, *inputs).std() < 2


@pytest.mark.parametrize("scan", [False, True])
@pytest.mark.parametrize("base_scan", [False, True])
@pytest.mark.parametrize(("depth", "base_depth"), [(4, 1), (1, 2)])
def test_a_base_of_another_depth(scan, base_scan, depth, base_depth):
    base = describe_transformer(base_depth, 16, base_scan)
    layers = describe_transformer(depth, 64, scan)
    if base_scan and not scan:  # shapes don't tell which axis is the base's stack
        with pytest.raises(ValueError, match="no such parameter, only 'blocks/"):
            recipes.mup_multipliers(layers, base)
        return
    drawn = stds(layers, recipes.mup(base, check_readout=False))
    n = depth / base_depth
    for narrow in (base, {path: param.shape for path, param in base.items()}):
        adam = recipes.mup_multipliers(layers, narrow)
        sgd = recipes.mup_multipliers(layers, narrow, optimizer="sgd")
        assert (adam.readout, adam.attention, adam.branch) == (1 / 4, 1 / 8, 1 / n)
        for path in layers:
            is_inside = path.startswith("blocks")
            is_hidden = is_inside and path.endswith("kernel")
            assert adam.learning_rate[path] == (1 / 4 if is_hidden else 1)
            width = 1 if is_hidden or path == "head/bias" else 4
            assert sgd.learning_rate[path] == width * (n if is_inside else 1)
            if is_hidden:
                assert drawn[path] == (128 if "down" in path else 64) ** -0.5
    assert drawn["head/kernel"] == drawn["embed/embedding"] == 1 / 4


class Residual(nn.Module):
    """Linen numbers all these layers alike, from the first to the head."""

    width: int
    depth: int
    hidden: int
    readout: float = 1.0
    branch: float = 1.0

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(self.width)(x)
        for _ in range(self.depth):
            hidden = nn.tanh(nn.Dense(self.hidden)(x))
            x += self.branch * nn.Dense(self.width)(hidden)
        return nn.Dense(3)(x * self.readout)


@pytest.mark.parametrize("inputs", [5, 8, 32])
@pytest.mark.parametrize(("narrow", "wide"), [(8, 32), (16, 64), (16, 16)])
@pytest.mark.parametrize(("depth", "base_depth"), [(3, 1), (1, 2)])
def test_numbers_that_mean_another_layer_in_the_base(
    inputs, narrow, wide, depth, base_depth
):
    base = describe_residual(inputs, 8, base_depth, narrow)
    layers = describe_residual(inputs, 32, depth, wide)
    variables = zero_variables(layers)
    expected = [1, *[1 / 4, narrow / wide] * depth, 1]
    for given in (layers, None):
        scales = recipes.mup_multipliers(variables, base, layers=given)
        rates = scales.learning_rate["params"]
        assert [rates[f"Dense_{n}"]["kernel"] for n in range(len(rates))] == expected
        assert (scales.readout, scales.branch) == (1 / 4, base_depth / depth)


def test_stages_that_each_grow_deeper():
    def stages(width, counts):
        sizes = [3, *(width << n for n, c in enumerate(counts) for _ in range(c)), 7]
        pairs = itertools.pairwise(sizes)
        return [{"kernel": np.zeros(pair, "f4")} for pair in pairs]

    model, base = stages(32, [3, 4, 3]), stages(8, [2, 2, 2])
    scales = recipes.mup_multipliers(model, base, readout="10/kernel")
    assert jax.tree.leaves(scales.learning_rate) == [1, *[1 / 4] * 9, 1]
    with pytest.raises(ValueError, match="unclear which of"):
        recipes.mup_multipliers(model, stages(8, [1]), readout="10/kernel")


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_step_moves_the_output_alike_at_any_width_and_depth(optimizer, key):
    """Only the branches learn, so a rate that forgot the depth would show."""
    x = np.random.default_rng(0).normal(size=(16, 5)).astype("f4")
    base = jinit.describe(Residual(64, 2, 64), x)

    def moved(width, depth):
        layers = jinit.describe(Residual(width, depth, width), x)
        scales = recipes.mup_multipliers(layers, base, optimizer=optimizer)
        net = Residual(width, depth, width, scales.readout, scales.branch)
        variables = jinit.init(key, net, x, rules=recipes.mup(base))
        chain = optax.chain(getattr(optax, optimizer)(1e-4), scales)

        @jax.jit
        def change(variables):
            grads = jax.grad(lambda v: (net.apply(v, x) * x[:, :3]).mean())(variables)
            for name in ("Dense_0", f"Dense_{2 * depth + 1}"):
                grads["params"][name] = jax.tree.map(
                    jnp.zeros_like, grads["params"][name]
                )
            updates, _ = chain.update(grads, chain.init(variables))
            after = net.apply(optax.apply_updates(variables, updates), x)
            return abs(after - net.apply(variables, x)).mean()

        return change(variables)

    assert 2 / 3 < moved(256, 8) / moved(64, 2) < 3 / 2


def test_without_a_computation_the_error_says_to_pass_inputs(key):
    base, model = (
        nnx.eval_shape(lambda d=depth, w=width: NnxTransformer(key, d, w))
        for depth, width in ((1, 16), (2, 64))
    )
    with pytest.raises(ValueError, match=r"Pass inputs.*readout="):
        jinit.plan(model, recipes.mup(base))
    with pytest.raises(ValueError, match=r"Pass inputs.*readout="):
        recipes.mup_multipliers(model, base)
    with pytest.raises(ValueError, match=r"branches. Pass inputs"):
        recipes.mup_multipliers(model, base, readout="head/*", optimizer="sgd")
    scales = recipes.mup_multipliers(model, base, readout="head/*")
    assert "attention=0.125, branch=unknown" in repr(pickle.loads(pickle.dumps(scales)))
    with pytest.raises(ValueError, match=r"branches. Pass inputs"):
        _ = scales.branch
    with pytest.raises(ValueError, match="optimizer"):
        recipes.mup_multipliers(model, base, optimizer="adamw")
    with pytest.raises(TypeError, match="a Transformer, holds no parameters"):
        recipes.mup_multipliers(Transformer(), base)


def test_more_heads_and_larger_heads_need_both_computations(monkeypatch):
    base, _ = from_zoo("neox", zoo.in_linen, 1, monkeypatch)
    monkeypatch.setattr(zoo, "H", 8)
    layers, _ = from_zoo("neox", zoo.in_linen, 1, monkeypatch)
    assert recipes.mup_multipliers(layers, base).attention == pytest.approx(6**-0.5)
    scales = recipes.mup_multipliers(layers, {p: base[p].shape for p in base})
    with pytest.raises(ValueError, match=r"head sizes. Pass inputs for both"):
        _ = scales.attention


def test_a_last_layer_as_wide_as_the_model_is_no_readout():
    base, layers = (
        jinit.describe(nn.Sequential([nn.Dense(w), nn.Dense(w)]), np.ones((1, 3)))
        for w in (4, 16)
    )
    scales = recipes.mup_multipliers(layers, base)
    assert (scales.readout, scales.learning_rate["layers_1/kernel"]) == (1, 1 / 4)
    assert stds(layers, recipes.mup(base))["layers_1/kernel"] == 1 / 4


@pytest.mark.parametrize(("optimizer", "second"), [("adam", 1), ("sgd", 4)])
def test_each_lora_factor_goes_by_its_own_inputs_and_outputs(optimizer, second):
    def layers(width):
        def build(key):
            rngs = nnx.Rngs(key)
            lora = nnx.LoRALinear(width, width, lora_rank=2, rngs=rngs)
            return nnx.Sequential(lora, nnx.Linear(width, 3, rngs=rngs))

        return jinit.describe(build, inputs=(np.ones((1, width)),))

    scales = recipes.mup_multipliers(layers(16), layers(4), optimizer=optimizer)
    rates = [scales.learning_rate[f"layers/0/lora/lora_{each}"] for each in "ab"]
    assert rates == [1 / 4, second]


def test_weights_that_only_their_shapes_describe():
    base, model = (
        {
            "mix": np.ones((w, 2 * w)),
            "proj": np.ones((w, 3, 2)),
            "kernel": np.ones((w, 3)),
        }
        for w in (4, 16)
    )
    with pytest.raises(ValueError, match="on it:\n  - proj\nPass layers="):
        recipes.mup_multipliers(model, base, readout="kernel")
    layers = dict(jinit.describe(model))
    layers["proj"] = layers["proj"].replace(role="kernel", in_axis=0)
    scales = recipes.mup_multipliers(model, base, readout="kernel", layers=layers)
    assert scales.learning_rate == {"mix": 1 / 4, "proj": 1 / 4, "kernel": 1}


@pytest.mark.parametrize("name", ["w", "weight", "w_in"])
def test_a_bare_input_kernel_may_be_stored_either_way(name):
    base, model = (
        {name: np.ones((w, 5), "f4"), "kernel": np.ones((w, 3), "f4")} for w in (4, 16)
    )
    with pytest.raises(ValueError, match=f"on it:\n  - {name}\n"):
        recipes.mup_multipliers(model, base, readout="kernel")
    layers = jinit.describe(
        model, np.ones((1, 5)), forward=lambda p, x: x @ p[name].T @ p["kernel"]
    )
    assert recipes.mup_multipliers(model, base, layers=layers).learning_rate[name] == 1


@pytest.mark.parametrize("is_transposed", [False, True])
def test_a_bias_tells_which_axis_has_the_outputs(is_transposed):
    def tree(width):
        sizes = {
            "first": (5, width),
            "hidden": (width, 2 * width),
            "last": (2 * width, 3),
        }
        order = -1 if is_transposed else 1
        return {
            name: {"w": np.ones(shape[::order], "f4"), "b": np.ones(shape[1], "f4")}
            for name, shape in sizes.items()
        }

    scales = recipes.mup_multipliers(tree(16), tree(4), readout="last/w")
    rates = [scales.learning_rate[name]["w"] for name in ("first", "hidden", "last")]
    assert (rates, scales.readout) == ([1, 1 / 4, 1], 1 / 4)


def test_a_matrix_that_the_base_lacks_has_no_rate():
    base = {"kernel": np.ones((4, 3), "f4")}
    model = {"kernel": np.ones((16, 3), "f4"), "mix": np.ones((16, 2, 16), "f4")}
    with pytest.raises(ValueError, match=r"'mix'.*no such parameter"):
        recipes.mup_multipliers(model, base, readout="kernel")


@pytest.mark.parametrize(
    ("name", "optimizer"),
    [
        ("adam", optax.adam(1e-3)),
        ("adam", optax.lion(1e-3, weight_decay=0)),
        ("adam", optax.rmsprop(1e-3)),
        ("adam", optax.adafactor(1e-3, multiply_by_parameter_scale=False)),
        ("adafactor", optax.adafactor(1e-3)),
        ("lamb", optax.lamb(1e-3)),
        ("lars", optax.lars(1.0)),
    ],
)
def test_only_hidden_steps_shrink_and_as_the_width_grows(name, optimizer):
    base, rng = describe_residual(5, 32, 1, 32), np.random.default_rng(0)

    def steps(width):
        layers = describe_residual(5, width, 1, width)
        std = stds(layers, recipes.mup(base, check_readout=False))
        params, grads = {}, {}
        for path in ("Dense_0/kernel", "Dense_1/kernel", "Dense_3/kernel"):
            signs = rng.choice(np.float32([-1, 1]), (2, *layers[path].shape))
            params[path], grads[path] = std[path] * signs[0], signs[1]
        scales = recipes.mup_multipliers(layers, base, optimizer=name)
        chain = optax.chain(optimizer, scales)
        step = jax.jit(lambda grads, p: chain.update(grads, chain.init(p), p)[0])
        return np.array([abs(np.array(u)).mean() for u in step(grads, params).values()])

    np.testing.assert_allclose(steps(32) / steps(512), [1, 16, 1], rtol=1e-3)


def describe_with_factor(width, spelling, factor):
    """A hand-written model, which has `factor` at one of several places."""
    shapes = {"first": (5, width), "last": (width, 3)}
    forwards = {
        "input": lambda w, h: (factor * h) @ w["last"],
        "output": lambda w, h: h @ w["last"] / (1 / factor),
        "weight": lambda w, h: h @ (w["last"] * factor),
        "pooled": lambda w, h: (jax.nn.relu(h) * factor).mean(1) @ w["last"],
        "before a norm": lambda w, h: zoo.rms(factor * h) @ w["last"],
        "tied": lambda w, h: (factor * h) @ w["first"].T,
    }

    def forward(w, tokens):
        return forwards[spelling](w, jnp.tanh(w["first"][tokens]))

    w = {name: jax.ShapeDtypeStruct(shape, "f4") for name, shape in shapes.items()}
    if spelling == "tied":
        del w["last"]
    return jinit.describe(w, np.zeros((2, 4), int), forward=forward)


@pytest.mark.parametrize("spelling", ["input", "output", "weight", "pooled", "tied"])
@pytest.mark.parametrize("base_factor", [1.0, 3.0, 1 / 8])
def test_the_model_must_apply_the_readouts_factor(spelling, base_factor, tmp_path):
    base = describe_with_factor(8, spelling, base_factor)
    readout = "first" if spelling == "tied" else "last"
    jinit.save_rules(recipes.mup(base), tmp_path / "rules.yaml")
    shapes = {path: leaf.shape for path, leaf in base.items()}
    right, *wrong = (
        describe_with_factor(32, spelling, base_factor / m) for m in (4, 1, 2, 16)
    )
    for rules in (
        recipes.mup(base),
        recipes.mup(base, readout=readout),
        recipes.mup(shapes, base_factor=base_factor),
        jinit.load_rules(tmp_path / "rules.yaml"),
    ):
        assert stds(right, rules)[readout] == stds(base, rules)[readout] == 8**-0.5
        for layers in wrong:
            with pytest.raises(ValueError, match=r"4 times as wide.*readout, 0\.25"):
                stds(layers, rules)


def test_a_factor_that_a_norm_undoes_or_that_is_unseen_is_refused():
    base = describe_with_factor(8, "before a norm", 1.0)
    layers = describe_with_factor(32, "before a norm", 1 / 4)
    with pytest.raises(ValueError, match=r"Its factor is 1, .*check_readout=False"):
        stds(layers, recipes.mup(base))
    base, model = ({"kernel": np.ones((width, 3), "f4")} for width in (8, 32))
    with pytest.raises(ValueError, match=r"Pass inputs.*check_readout=False"):
        jinit.plan(model, recipes.mup(base, readout="kernel"))


def test_weight_decay_does_not_change_with_the_width():
    x, rng = np.ones((1, 3), "f4"), np.random.default_rng(0)
    still = zero_variables(jinit.describe(Mlp(2, 32), x))
    variables = jax.tree.map(lambda zeros: rng.random(zeros.shape, "f4"), still)
    optimizer = optax.chain(
        optax.scale_by_adam(),
        recipes.mup_multipliers(variables, jinit.describe(Mlp(2, 8), x)),
        optax.add_decayed_weights(0.1),
        optax.scale_by_learning_rate(0.5),
    )

    @jax.jit
    def step(variables):
        return optimizer.update(still, optimizer.init(variables), variables)[0]

    updates = step(variables)
    for path, values in by_path(variables).items():
        np.testing.assert_allclose(by_path(updates)[path], -0.05 * values, rtol=1e-6)


def test_a_rule_file_needs_no_readout(tmp_path):
    base, layers = describe_residual(3, 4, 1, 4), describe_residual(3, 16, 1, 16, 1 / 4)
    jinit.save_rules(recipes.mup(base), tmp_path / "rules.json")
    loaded = jinit.load_rules(tmp_path / "rules.json")
    assert loaded == recipes.mup(base)
    assert stds(layers, loaded)["Dense_3/kernel"] == 1 / 2
