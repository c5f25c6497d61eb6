"""Recycling on hand-made networks. Gradients say which weights read a unit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import relu

import jinit
from tests.recycling.models import (
    IMAGES,
    VECTORS,
    changed,
    conv,
    dense,
    pool,
    random_params,
    recycled,
)

DEAD = np.array([False, True, False, False, False, True])


def flat(x):
    return x.reshape(len(x), -1)


def with_stack(params, x):
    def step(h, layer):
        return jax.nn.softplus(dense(layer, h)), None

    stack = jax.tree.map(lambda *x: jnp.stack(x), params["c"], params["d"])
    return lax.scan(step, x, stack)[0]


def over_time(params, h):
    def step(state, h):
        return jnp.tanh(dense(params["c"], h) + state @ params["d"]["w"]), None

    return lax.scan(step, jnp.zeros(4), h)[0]


# What follows the layer "a", whose activations are h: kernels' shapes, and the code.
AFTER_DENSE = {
    "a head": ({"z": (6, 2)}, lambda p, h, x: dense(p["z"], h)),
    "two heads": (
        {"y": (6, 1), "z": (6, 2)},
        lambda p, h, x: {"value": dense(p["y"], h), "policy": dense(p["z"], h)},
    ),
    "transposed": ({"z": (2, 6)}, lambda p, h, x: (p["z"]["w"] @ h.T).T),
    "product and sum": (
        {"z": (6, 2)},
        lambda p, h, x: (h[..., None] * p["z"]["w"]).sum(1),
    ),
    "concatenated": (
        {"c": (3, 4), "z": (13, 2)},
        lambda p, h, x: dense(p["z"], jnp.hstack([x, h, relu(dense(p["c"], x))])),
    ),
    "twice": ({"z": (12, 2)}, lambda p, h, x: dense(p["z"], jnp.hstack([h, h**2]))),
    "split": (
        {"y": (2, 1), "z": (4, 2)},
        lambda p, h, x: (dense(p["y"], h[:, :2]), dense(p["z"], h[:, 2:])),
    ),
    "reversed": ({"z": (3, 2)}, lambda p, h, x: dense(p["z"], h[:, ::-1][:, ::2])),
    "halves of a kernel": (
        {"z": (9, 2)},
        lambda p, h, x: x @ p["z"]["w"][:3] + h @ p["z"]["w"][3:],
    ),
    "joined kernels": (
        {"y": (6, 1), "z": (6, 2)},
        lambda p, h, x: h @ jnp.hstack([p["y"]["w"], p["z"]["w"]]),
    ),
    "gated": (
        {"c": (3, 6), "z": (6, 2)},
        lambda p, h, x: dense(p["z"], h * dense(p["c"], x)),
    ),
    "an ensemble": (
        {"z": (3, 6, 2)},
        lambda p, h, x: jnp.einsum("bi,eio->ebo", h, p["z"]["w"]),
    ),
    "a graph": ({"z": (6, 2)}, lambda p, h, x: dense(p["z"], x @ x.T @ h)),
    "segments": (
        {"z": (6, 2)},
        lambda p, h, x: dense(p["z"], jax.ops.segment_sum(h, np.arange(8) % 2, 2)),
    ),
    "unflattened": (
        {"z": (1, 1, 3, 2)},
        lambda p, h, x: conv(p["z"], h.reshape(1, 4, 2, 6)[..., 3:]),
    ),
    "a scan over layers": (
        {"c": (6, 6), "d": (6, 6), "z": (6, 2)},
        lambda p, h, x: dense(p["z"], with_stack(p, h)),
    ),
    "a recurrence": (
        {"c": (6, 4), "d": (4, 4), "z": (4, 2)},
        lambda p, h, x: dense(p["z"], over_time(p, h)),
    ),
}
AFTER_CONV = {
    "a convolution": ({"z": (3, 3, 6, 2)}, lambda p, h, x: conv(p["z"], pool(h))),
    "groups": ({"z": (3, 3, 2, 6)}, lambda p, h, x: conv(p["z"], h, groups=3)),
    "depthwise": ({"z": (3, 3, 1, 12)}, lambda p, h, x: conv(p["z"], h, groups=6)),
    "flattened": ({"z": (24, 2)}, lambda p, h, x: dense(p["z"], flat(pool(h)))),
    "channels first": (
        {"z": (96, 2)},
        lambda p, h, x: dense(p["z"], flat(h.transpose(0, 3, 1, 2))),
    ),
    "mean and maximum": (
        {"z": (12, 2)},
        lambda p, h, x: dense(p["z"], jnp.hstack([h.mean((1, 2)), h.max((1, 2))])),
    ),
    "a skip": (
        {"z": (3, 3, 8, 2)},
        lambda p, h, x: conv(p["z"], jnp.concatenate([x, h], -1)),
    ),
    "padded and resized": (
        {"z": (3, 3, 6, 2)},
        lambda p, h, x: conv(
            p["z"],
            jax.image.resize(
                jnp.pad(h, ((0, 0), (1, 1), (1, 1), (0, 0)), "wrap"),
                (4, 8, 8, 6),
                "bilinear",
            ),
        ),
    ),
}


def network(case, cases):
    """The parameters, the forward pass and the input. Two units of "a" are dead."""
    shapes, rest = cases[case]
    first, x = (conv, IMAGES) if cases is AFTER_CONV else (dense, VECTORS)
    params = random_params(a=(3, 3, 2, 6) if first is conv else (3, 6), **shapes)
    params["a"]["b"][DEAD] = -100
    # On positive inputs, a unit with equal positive weights always fires.
    return params, lambda p, x: rest(p, relu(first(p["a"], x)), x), abs(x)


QUICK = ["concatenated", "groups", "channels first"]
SLOW = [case for case in (*AFTER_DENSE, *AFTER_CONV) if case not in QUICK]


@pytest.mark.parametrize(
    "case", QUICK + [pytest.param(case, marks=pytest.mark.slow) for case in SLOW]
)
def test_exactly_the_weights_that_read_dead_units_are_zeroed(case):
    params, forward, x = network(
        case, AFTER_CONV if case in AFTER_CONV else AFTER_DENSE
    )

    def total(params):
        outputs = jax.tree.leaves(forward(params, x))
        return sum(jnp.sin(output).sum() for output in outputs)

    @jax.jit
    def run(params):
        sizes = jinit.activity(params, x, forward=forward)
        new = recycled(params, {"a/w": DEAD}, x, forward=forward)
        both = jax.tree.map(lambda *leaves: jnp.stack(leaves), params, new)
        return sizes, new, lax.map(jax.value_and_grad(total), both)

    sizes, new, ((before, after), gradients) = jax.device_get(run(params))
    np.testing.assert_array_equal(sizes["a/w"] == 0, DEAD)
    assert after == before
    changes = changed(params, new)
    assert (changes.pop("a/w") == DEAD).all()
    assert (changes.pop("a/b") == DEAD).all()
    assert not new["a"]["b"][DEAD].any()
    for name in params.keys() - {"a"}:
        # A weight reads a recycled unit if it had no gradient, and now has one.
        old_gradient, gradient = gradients[name]["w"]
        revived = (old_gradient == 0) & (gradient != 0)
        np.testing.assert_array_equal(new[name]["w"] == 0, revived)
        np.testing.assert_array_equal(changes.pop(f"{name}/w", False), revived)
    assert not changes


def attend(params, h):
    return jax.nn.softmax(h @ h.T) @ dense(params["z"], h)


OBSTACLES = {
    "residual": (
        {"c": (6, 6), "z": (6, 2)},
        lambda p, h, x: dense(p["z"], h + dense(p["c"], h)),
    ),
    "another signal": (
        {"c": (3, 6), "z": (6, 2)},
        lambda p, h, x: dense(p["z"], relu(h + dense(p["c"], x))),
    ),
    "maxout": ({"z": (3, 2)}, lambda p, h, x: dense(p["z"], h[:, :3] * h[:, 3:])),
    "softmax": ({"z": (6, 2)}, lambda p, h, x: dense(p["z"], jax.nn.softmax(h))),
    "mixed": ({"z": (6, 2)}, lambda p, h, x: dense(p["z"], h.cumsum(1))),
    "mixed by more": (
        {"z": (6, 2)},
        lambda p, h, x: dense(
            p["z"], lax.reduce_window(h, 0.0, lax.add, (1, 3), (1, 1), "SAME")
        ),
    ),
    "attention": ({"z": (6, 2)}, lambda p, h, x: attend(p, h)),
    "sort": ({"z": (6, 2)}, lambda p, h, x: dense(p["z"], h.sort())),
    "output": ({"z": (6, 2)}, lambda p, h, x: (dense(p["z"], h), h)),
    "shared layer": (
        {"z": (6, 2)},
        lambda p, h, x: (dense(p["z"], h), dense(p["z"], jnp.hstack([x, x]))),
    ),
    "serve other signals": ({"z": (8, 2)}, lambda p, h, x: dense(p["z"], h.T)),
    "changes before": (
        {"z": (6, 2)},
        lambda p, h, x: h @ (p["z"]["w"] - p["z"]["w"].mean(0)),
    ),
}


@pytest.mark.parametrize("case", OBSTACLES)
def test_units_that_cannot_be_followed_are_an_error_that_says_why(case):
    params, forward, x = network(case, OBSTACLES)
    layers = jinit.describe(params, x, forward=forward)
    assert not layers["a/w"].recyclable
    with pytest.raises(ValueError, match=f"Those of 'a/w' .*{case}"):
        jinit.plan(params, jinit.recipes.recycle({"a/w": DEAD}), layers=layers)
    # They still have an activity, and a mask that chooses none of them is no error.
    shapes = jax.eval_shape(lambda p: jinit.activity(p, x, forward=forward), params)
    assert shapes["a/w"].shape == (6,)
    rules = jinit.recipes.recycle({"a/w": np.zeros(6, bool)})
    assert not any(jax.tree.leaves(jinit.plan(params, rules, layers=layers).mask))


def test_two_layers_that_are_summed_before_the_activation_share_their_units():
    params = random_params(a=(3, 6), c=(3, 6), z=(6, 2))
    params["c"]["b"][DEAD] = -100

    def forward(p, x):
        return dense(p["z"], relu(dense(p["a"], x) + dense(p["c"], x**2)))

    sizes = jinit.activity(params, VECTORS, forward=forward)
    masks = {path: size == 0 for path, size in sizes.items()}
    new = recycled(params, masks, VECTORS, forward=forward)
    assert set(changed(params, new)) == {"a/w", "a/b", "c/w", "c/b", "z/w"}
    np.testing.assert_allclose(forward(new, VECTORS), forward(params, VECTORS))


@pytest.mark.parametrize(
    "activation",
    [jax.nn.gelu, jax.nn.selu, jax.nn.leaky_relu, jnp.tanh, lambda x: x * (x > 0)],
)
def test_activity_is_measured_after_the_activation_and_before_pooling(activation):
    params = random_params(a=(3, 3, 2, 6), c=(24, 5), z=(5, 2))

    def hidden(params, x):
        first = activation(conv(params["a"], x))
        return first, activation(dense(params["c"], flat(pool(first))))

    def forward(params, x):
        return dense(params["z"], hidden(params, x)[1])

    @jax.jit
    def both(params):
        sizes = jinit.activity(params, IMAGES, forward=forward)
        assert list(sizes) == ["a/w", "c/w"]
        return sizes, hidden(params, IMAGES)

    sizes, (first, second) = jax.device_get(both(params))
    np.testing.assert_allclose(sizes["a/w"], abs(first).mean((0, 1, 2)), rtol=1e-5)
    np.testing.assert_allclose(sizes["c/w"], abs(second).mean(0), rtol=1e-5)


@pytest.mark.parametrize("reverse", [False, True])
def test_activity_counts_every_step_of_a_loop_over_time(reverse):
    params = random_params(a=(3, 6), z=(6, 2))

    def forward(params, x):
        def step(total, x):
            return total + dense(params["z"], relu(dense(params["a"], x))), None

        return lax.scan(step, jnp.zeros(2), x, reverse=reverse)[0]

    sizes = jinit.activity(params, VECTORS, forward=forward)
    expected = np.maximum(dense(params["a"], VECTORS), 0).mean(0)
    np.testing.assert_allclose(sizes["a/w"], expected, rtol=1e-5)
