import jax
import pytest
from flax import linen as nn

import jinit
from tests.helpers import TOKENS, Transformer
from tests.recycling.models import VECTORS, dense, random_params


def selected(net, x, order):
    """The parts that `where(order=)` selects, with a stack's index if they have one."""
    selector, names = jinit.where(order=order), set()
    for leaf in jinit.describe(net, x).values():
        for part in filter(selector, leaf.parts):
            names.add(part.path if part.index is None else (part.path, part.index))
    return names


class Policy(nn.Module):
    @nn.compact
    def __call__(self, x):
        last, first = nn.Dense(2, name="a"), nn.Dense(4, name="z")
        x = last(nn.relu(nn.LayerNorm(name="norm")(first(x))))
        return x * self.param("temperature", nn.initializers.ones, ())


@pytest.mark.parametrize(
    ("order", "paths"),
    [
        (0, {"z/kernel", "z/bias"}),
        (-1, {"a/kernel", "a/bias"}),
        ([1, -1], {"norm/scale", "norm/bias", "a/kernel", "a/bias"}),
        (3, set()),
    ],
)
def test_layers_count_in_running_order_whatever_their_names(order, paths):
    assert selected(Policy(), VECTORS, order) == paths


def test_a_stack_counts_layer_by_layer_as_its_unrolled_form_does():
    stacked, unrolled = (Transformer(2, 8, scan) for scan in (True, False))
    assert selected(unrolled, TOKENS, -3) == {
        "blocks_1/down/kernel",
        "blocks_1/down/bias",
    }
    assert selected(stacked, TOKENS, -3) == {
        ("blocks/down/kernel", 1),
        ("blocks/down/bias", 1),
    }


def test_a_recurrent_cell_is_one_layer():
    net = nn.Sequential([nn.RNN(nn.GRUCell(4)), nn.Dense(2)])
    layers = jinit.describe(net, VECTORS[None])
    assert {param.order for param in layers.values()} == {0, 1}
    assert selected(net, VECTORS[None], 1) == {"layers_1/kernel", "layers_1/bias"}


def test_a_tied_table_is_the_first_layer_and_the_last():
    class Tied(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            table = nn.Embed(16, 4, name="table")
            return table.attend(nn.relu(nn.Dense(4)(table(tokens))))

    for order in (0, -1):
        assert selected(Tied(), TOKENS, order) == {"table/embedding"}


def test_a_kernel_that_passes_a_function_goes_with_its_bias():
    def binary_dot(x, kernel, *args, **kwargs):
        return jax.lax.dot_general(x, jax.numpy.sign(kernel), *args, **kwargs)

    net = nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(2, dot_general=binary_dot)])
    assert selected(net, VECTORS, -1) == {"layers_2/kernel", "layers_2/bias"}


def test_order_needs_the_computation_and_is_read_from_a_file(key, tmp_path):
    file = tmp_path / "rules.yaml"
    jinit.save_rules([(jinit.where(order=-1), jinit.zeros)], file)
    params, rules = random_params(z=(3, 4), a=(4, 2)), jinit.load_rules(file)
    with pytest.raises(ValueError, match="'order', which only the model's computation"):
        jinit.plan(params, rules)

    def forward(params, x):
        return dense(params["a"], jax.nn.relu(dense(params["z"], x)))

    plan = jinit.plan(params, rules, inputs=(VECTORS,), forward=forward)
    assert plan.mask == {"a": {"w": True, "b": True}, "z": {"w": False, "b": False}}
