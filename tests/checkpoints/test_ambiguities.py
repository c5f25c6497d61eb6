"""Where a tensor fits in several ways, what each axis is decides, or nothing does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen as nn

import jinit
from tests.checkpoints.helpers import KEY, rules_for, tensors, zeros
from tests.checkpoints.torch_layers import LAYERS

X = tensors({"x": (3, 4)}, seed=1)["x"]


def loaded(shapes, forward, values, x=X, **options):
    """Plain arrays of these shapes, whose meaning only `forward` shows."""
    model = {name: zeros(*shape) for name, shape in shapes.items()}
    rules = rules_for(values, **options)
    return jinit.reinit(KEY, model, rules, inputs=(x,), forward=forward)


@pytest.mark.parametrize("name", ["projection", "w"])
def test_a_square_parameter_that_belongs_to_no_layer(name):
    values = tensors({name: (4, 4)})

    def matrix(layout):
        return loaded({name: (4, 4)}, lambda p, x: x @ p[name], values, layout=layout)[
            name
        ]

    for blanket in ("torch", {"**": "torch"}, {"*": "torch"}):
        with pytest.raises(ValueError, match="glob of its own in layout="):
            matrix(blanket)
    np.testing.assert_array_equal(matrix({name: "flax"}), values[name])
    np.testing.assert_array_equal(matrix({name: "torch"}), values[name].T)


def test_a_bare_convolution_that_may_be_transposed():
    values = tensors({"up.weight": (4, 4, 2, 2), "up.bias": (4,)})
    bare = {"up": {"kernel": zeros(2, 2, 4, 4), "bias": zeros(4)}}
    with pytest.raises(ValueError, match=r"may be a transposed convolution.*inputs="):
        jinit.plan(bare, rules_for(values))


def test_a_transposed_convolution_of_stride_one_by_hand():
    def forward(params, x):
        return jax.lax.conv_transpose(x[None], params["deconv"], (1,), "SAME")

    with pytest.raises(ValueError, match="suggests a transposed convolution"):
        loaded({"deconv": (3, 4, 4)}, forward, tensors({"deconv.weight": (4, 4, 3)}))


def test_a_fused_tensor_for_heads_that_take_turns():
    layer = LAYERS["attention"]
    values = {name.replace("in_proj_", "qkv."): t for name, t in layer.tensors.items()}

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            qkv = nn.Dense(12, name="qkv")(x).reshape(3, 2, 3, 2)
            mixed = nn.dot_product_attention(qkv[:, :, 0], qkv[:, :, 1], qkv[:, :, 2])
            return nn.Dense(4, name="out_proj")(mixed.reshape(3, 4))

    with pytest.raises(ValueError, match="q, k and v in your order"):
        jinit.init(KEY, Net(), layer.x, rules=rules_for(values))
    rules = rules_for(values, rename={"qkv": ("qkv/0", "qkv/1", "qkv/2")})
    output = jax.jit(Net().apply)(jinit.init(KEY, Net(), layer.x, rules=rules), layer.x)
    np.testing.assert_allclose(output, layer.expected, atol=2e-5)


def test_an_axis_of_heads_after_the_axis_within_a_head():
    def forward(params, x):
        q, k, v = (jnp.einsum("td,dkh->thk", x, params[name]) for name in "qkv")
        return jnp.einsum("thk,khd->td", nn.dot_product_attention(q, k, v), params["o"])

    values = tensors(
        {f"{name}.weight": (6, 4) for name in "qkv"} | {"o.weight": (4, 6)}
    )
    shapes = dict.fromkeys("qkv", (4, 3, 2)) | {"o": (3, 2, 4)}
    q, k, v = ((X @ values[f"{name}.weight"].T).reshape(3, 2, 3) for name in "qkv")
    expected = nn.dot_product_attention(q, k, v).reshape(3, 6) @ values["o.weight"].T
    output = jax.jit(forward)(loaded(shapes, forward, values), X)
    np.testing.assert_allclose(output, expected, atol=1e-5)


@pytest.mark.parametrize("layers_axis", [0, 1])
@pytest.mark.parametrize(
    "name", ["layers.{layer}.experts.{expert}", "experts.{expert}.layers.{layer}"]
)
def test_as_many_experts_as_layers(name, layers_axis):
    path = (
        name.replace("{layer}", "")
        .replace("{expert}", "")
        .replace("..", "/")
        .strip(".")
    )

    def forward(params, x):
        def layer(x, experts):
            return jnp.tanh(jnp.einsum("td,edf->etf", x, experts)).prod(0), None

        return jax.lax.scan(layer, x, jnp.moveaxis(params[path], layers_axis, 0))[0]

    names = [
        [name.format(layer=n, expert=e) + ".weight" for e in range(2)] for n in range(2)
    ]
    values = tensors(dict.fromkeys(np.ravel(names).tolist(), (4, 4)))
    kernel = loaded({path: (2, 2, 4, 4)}, forward, values)[path]
    expected = [[values[tensor].T for tensor in layer] for layer in names]
    np.testing.assert_array_equal(np.moveaxis(kernel, layers_axis, 0), expected)


def test_experts_in_a_scan_of_stock_layers():
    class Layer(nn.Module):
        @nn.compact
        def __call__(self, x, _):
            options = {"split_rngs": {"params": True}, "in_axes": None, "axis_size": 2}
            experts = nn.vmap(nn.Dense, {"params": 0}, **options)
            return jnp.tanh(experts(4, False, name="experts")(x)).mean(0), None

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            options = {"split_rngs": {"params": True}, "length": 2}
            return nn.scan(Layer, {"params": 1}, **options)(name="layers")(x, None)[0]

    values = tensors(
        {f"layers.{n}.experts.{e}.weight": (4, 4) for n, e in np.ndindex(2, 2)}
    )
    params = jinit.init(KEY, Net(), X, rules=rules_for(values))["params"]
    kernel = params["layers"]["experts"]["kernel"]
    np.testing.assert_array_equal(kernel[1, 0], values["layers.0.experts.1.weight"].T)


@pytest.mark.parametrize("count", [2, 4])
@pytest.mark.parametrize("is_numbered", [False, True])
def test_a_down_projection_that_sums_over_experts(is_numbered, count):
    def forward(params, hidden):
        return jnp.einsum("tef,efd->td", hidden, params["down"])

    experts, hidden = tensors({"w": (count, 4, 3), "x": (5, count, 3)}).values()
    values = {"down": experts}
    if is_numbered:
        values = {f"down.{n}.weight": weight for n, weight in enumerate(experts)}
    params = loaded({"down": (count, 3, 4)}, forward, values, hidden)
    np.testing.assert_array_equal(params["down"], experts.swapaxes(1, 2))
