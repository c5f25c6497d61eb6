"""A recipe refuses the weights that it can't place, and no others."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jinit
from jinit import recipes
from tests.graph import zoo

TREE = {
    "layer": {"kernel": jnp.ones((4, 3)), "bias": jnp.ones(3)},
    "experts": jnp.ones((2, 3, 5)),
    "cls": jnp.ones((1, 1, 3)),
    "temperature": jnp.ones(3),
}


@pytest.mark.parametrize(
    "rules",
    [
        recipes.bert(),
        recipes.resnet(),
        recipes.gpt2(1, residual="layer/*"),
        [*recipes.forget_bias(), *recipes.torch_default(), *recipes.keras_default()],
    ],
)
def test_one_error_has_all_the_paths(rules, key):
    with pytest.raises(ValueError, match="Pass inputs") as caught:
        jinit.reinit(key, TREE, rules)
    words = str(caught.value).split()
    assert [path for path in TREE if path in words] == ["experts", "cls"]


def test_no_error_for_what_is_known_or_claimed():
    kept = jinit.plan(TREE, [("{experts,cls}", jinit.keep), *recipes.bert()])
    assert not kept["experts"][0].changes
    assert jinit.plan(TREE, recipes.espnet("normal"))["experts"][0].changes
    assert not jinit.plan(TREE, recipes.forget_bias())["experts"][0].changes
    layers = {
        path: jinit.describe(TREE)[path].replace(role="other")
        for path in ("experts", "cls")
    }
    assert not jinit.plan(TREE, recipes.bert(), layers=layers)["cls"][0].changes
    layer = nnx.eval_shape(lambda: nnx.LoRALinear(8, 8, lora_rank=2, rngs=nnx.Rngs(0)))
    lora = nnx.state(layer)
    assert not jinit.plan(lora, recipes.bert())["lora/lora_a"][0].changes


def test_what_the_computation_reads_as_the_authors_own_is_no_doubt(key):
    net, inputs, _, _ = zoo.built("mamba")
    shapes, layers = (
        jax.eval_shape(net.init, key, *inputs),
        jinit.describe(net, *inputs),
    )
    plan = jinit.plan(shapes, recipes.bert(), layers=layers)
    assert {path for path in plan if not plan[path][0].changes} == {
        "A_log",
        "D",
        "dt_bias",
    }


@pytest.mark.parametrize(
    "use", [lambda x, w: x @ jnp.tanh(w), lambda x, w: x * w.sum()]
)
def test_what_the_computation_leaves_unclear(use, key):
    def build(key):
        return {"mixed": jnp.ones((2, 3, 3)), "unused": jnp.ones((2, 3, 3))}

    def forward(params, x):
        return use(x, params["mixed"])

    x = jnp.ones((1, 3))
    with pytest.raises(ValueError, match=r"(?s)unused.*replace"):
        jinit.init(key, build, inputs=(x,), forward=forward, rules=recipes.bert())
