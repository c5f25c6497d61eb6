"""`auto` on plain stacks whose activations are more than a fixed function of one."""

import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jinit
from tests.recipes.test_auto import AUTO, KEY, noise, planned, rms


def plain_stack(activation, depth, *, fused=1, slope=None, has_bias=True):
    """Layers of width 32, as a function that gives each one's output, and its start."""

    def forward(p, x):
        def step(x, q):
            y = x @ q["w"] + q["b"] if has_bias else x @ q["w"]
            return (activation(y) if slope is None else activation(y, q["s"])), None

        return jax.lax.scan(step, x, p["layers"])[0] @ p["head"]

    layers = {"w": np.ones((depth, 32, 32 * fused)), "b": np.ones((depth, 32 * fused))}
    if slope is not None:
        layers["s"] = np.broadcast_to(slope, (depth, 32))
    tree = jax.tree.map(jnp.float32, {"layers": layers, "head": np.ones((32, 32))})
    plan = jinit.plan(
        tree, AUTO, layers=jinit.describe(tree, noise(32), forward=forward)
    )
    return forward, tree, plan


def prelu(x, slope):
    return jnp.where(x > 0, x, slope * x)


def swiglu(x):
    return nn.silu(x[..., :32]) * x[..., 32:]


@pytest.mark.parametrize("source", ["traced", "held"])
def test_a_learned_slope_counts_as_its_author_starts_it(source):
    def build(key):
        kernels = dict(zip("abc", jax.random.normal(key, (3, 50, 50)), strict=True))
        return kernels | {"log": jnp.log(jnp.full(50, 0.5))}

    def forward(p, x):
        return jnp.tanh(prelu(x @ p["a"], jnp.exp(p["log"])) @ p["b"]) @ p["c"]

    tree = build(KEY)
    model = build if source == "traced" else tree
    layers = jinit.describe(model, inputs=(noise(50),), forward=forward)
    plan = jinit.plan(tree, AUTO, layers=layers)
    # He et al., 2015, equation 15.
    assert plan["b"][0].std == pytest.approx((2 / (1 + 0.5**2) / 50) ** 0.5, rel=1e-4)
    assert not plan["log"][0].changes


@pytest.mark.parametrize("scale", [0, 1e-5])
def test_a_learned_factor_that_starts_shut_is_not_undone(scale):
    def forward(p, x):
        return (p["scale"] * (x @ p["a"])) @ p["b"] @ p["c"]

    tree = {name: jnp.ones((4, 4)) for name in "abc"} | {
        "scale": jnp.full(4, scale, float)
    }
    layers = jinit.describe(tree, noise(4), forward=forward)
    (part,) = jinit.plan(tree, AUTO, layers=layers)["b"]
    assert (part.std, part.reason) == (0.5, "input size unknown: gain 1")


def test_a_dropout_that_multiplies_hides_no_activation():
    def forward(p, x, key):
        return hk.dropout(key, 0.2, nn.relu(x @ p["a"])) @ p["b"] @ p["c"]

    plan = planned(forward, dict.fromkeys("abc", (50, 50)), noise(50), KEY)
    assert plan["b"][0].std == pytest.approx((2 / 50) ** 0.5, rel=1e-4)


@pytest.mark.parametrize("unit", [nn.glu, swiglu])
def test_a_deep_stack_of_fused_gated_units_starts_linear(unit):
    forward, tree, plan = plain_stack(unit, 12, fused=2)
    x = noise(64, 32)
    once, twice = jax.jit(forward)(plan.apply(KEY, tree), np.stack([x, 2 * x]))
    assert rms(once) == pytest.approx(0.35, rel=0.1)
    assert rms(twice - 2 * once) < 0.1 * rms(twice)


def test_neither_term_of_a_sum_is_taken_for_a_gate():
    def forward(p, x):
        x = nn.relu(x @ p["a"])
        return nn.relu(nn.relu(x @ p["b"] + x @ p["c"]) @ p["d"]) @ p["e"]

    plan = planned(forward, dict.fromkeys("abcde", (8, 8)), noise(8))
    assert plan["b"][0].std == plan["c"][0].std == pytest.approx(0.5, rel=1e-4)


@pytest.mark.parametrize("activation", [nn.relu, nn.gelu, nn.tanh])
def test_a_kernel_that_many_layers_share_keeps_the_size(activation):
    def forward(p, x):
        x = x @ p["first"]
        for _ in range(20):
            x = activation(x) @ p["shared"]
        return activation(x) @ p["head"]

    shapes, x = dict.fromkeys(["first", "shared", "head"], (32, 32)), noise(64, 32)
    tree = {name: np.ones(shape, "float32") for name, shape in shapes.items()}
    params = planned(forward, shapes, x).apply(KEY, tree)
    assert rms(forward(params, x)) == pytest.approx(0.35, rel=0.15)


def test_a_deep_stack_may_end_in_a_vector():
    def forward(p, x):
        for name in "abcdef":
            x = nn.relu(x @ p[name])
        return x @ p["v"]

    plan = planned(forward, dict.fromkeys("abcdef", (8, 8)) | {"v": (8,)}, noise(2, 8))
    assert plan["v"][0].std == pytest.approx(0.35 * (2 / 8) ** 0.5, rel=1e-4)


def reasons(plan):
    return [part.reason for part in plan["layers/w"]]


@pytest.mark.parametrize(
    ("activation", "depth", "options"),
    [
        (lambda x: nn.relu(x) ** 2, 3, {}),
        (swiglu, 4, {"fused": 2, "has_bias": False}),
        (jnp.abs, 20, {}),
    ],
)
def test_a_stack_without_a_stable_size_is_left_alone(activation, depth, options):
    _, _, plan = plain_stack(activation, depth, **options)
    assert set(reasons(plan)) == {"a stable size unknown: gain 1"}


@pytest.mark.parametrize(
    ("activation", "depth", "options"),
    [
        (lambda x: nn.relu(x) ** 2, 2, {}),
        (nn.gelu, 8, {}),
        (prelu, 8, {"slope": 0.25}),
        (prelu, 8, {"slope": np.linspace(0, 1, 32)}),
    ],
)
def test_a_stack_with_a_stable_size_gets_it(activation, depth, options):
    forward, tree, plan = plain_stack(activation, depth, **options)
    assert not any("unknown" in reason for reason in reasons(plan))
    assert 0.15 < rms(forward(plan.apply(KEY, tree), noise(64, 32))) < 0.8
