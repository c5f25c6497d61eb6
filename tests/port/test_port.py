"""What a port gives, what it leaves alone, and what it refuses."""

import ast
import copy
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec
from safetensors.numpy import save_file

import jinit
from tests.port.decoders import LENGTH, PlainDecoder, Spelling, TorchDecoder
from tests.port.helpers import (
    KEY,
    assert_close,
    assert_ports,
    channels_first,
    floats,
    run,
    tokens,
    torch,
    trained,
)
from tests.port.test_libraries import (
    LinenConvnet,
    LinenEncoder,
    TorchRecurrent,
    haiku_convnet,
    torch_convnet,
    torch_encoder,
)


def torch_mlp(classes=3):
    torch.manual_seed(0)
    layers = [torch.nn.Linear(4, 4), torch.nn.LayerNorm(4), torch.nn.Dropout()]
    return torch.nn.Sequential(*layers, torch.nn.Linear(4, classes))


def linen_mlp(classes=3):
    return nn.Sequential([nn.Dense(4), nn.LayerNorm(1e-5), nn.Dense(classes)])


def port_decoder(net, reference, example=None):
    example = tokens(2, LENGTH) if example is None else example
    return jinit.port(
        KEY, net.init, inputs=(example,), forward=net.apply, reference=reference
    )


def test_it_prints_a_row_for_each_layer():
    port = jinit.port(KEY, linen_mlp(), floats(5, 4), reference=torch_mlp())
    header, _, *rows, note = map(str.split, str(port).splitlines())
    assert header == ["ours", "theirs", "conversion", "difference"]
    assert [row[:-1] for row in rows] == [
        ["layers_0", "0", "transposed"],
        ["layers_1", "1"],
        ["layers_2", "3", "transposed"],
    ]
    assert all(float(row[-1]) < 1e-5 for row in rows)
    assert note[:2] == ["3", "layers."]


@pytest.mark.parametrize("classes", [3, 7])
def test_the_reference_stays_as_it_was(classes):
    reference = torch_mlp().train()
    reference[1].eval()
    reference[0].register_forward_hook(lambda *_: None)
    before, random_state = copy.deepcopy(reference.state_dict()), torch.get_rng_state()
    if classes == 3:
        port = jinit.port(KEY, linen_mlp(), floats(5, 4), reference=reference)
    else:
        with pytest.raises(ValueError, match="rules="):
            jinit.port(KEY, linen_mlp(classes), floats(5, 4), reference=reference)

    torch.testing.assert_close(reference.state_dict(), before, rtol=0, atol=0)
    assert [part.training for part in reference] == [True, False, True, True]
    assert [len(part._forward_hooks) for part in reference] == [1, 0, 0, 0]
    assert all(weight.requires_grad for weight in reference.parameters())
    assert torch.equal(torch.get_rng_state(), random_state)
    if classes == 3:
        reference[0].weight.data.zero_()
        kernel = port.tree["params"]["layers_0"]["kernel"]
        np.testing.assert_array_equal(kernel, before["0.weight"].T)


def test_a_reference_in_bfloat16_runs_in_float32():
    reference = torch_mlp().bfloat16()
    port = jinit.port(KEY, linen_mlp(), floats(5, 4), reference=reference)
    assert reference[0].weight.dtype == torch.bfloat16
    assert_ports(port, reference.float(), linen_mlp().apply, floats(5, 4, seed=1))


@pytest.mark.parametrize("has_old_head", [True, False])
@pytest.mark.parametrize("classes", [3, 7])
def test_rules_claim_a_new_head(classes, has_old_head):
    whole = trained(torch_mlp())
    reference = whole if has_old_head else whole[:2]
    rules = {"layers_2/*": jinit.constant(0.5)}
    port = jinit.port(
        KEY, linen_mlp(classes), floats(5, 4), reference=reference, rules=rules
    )
    features = run(whole[:2], floats(5, 4, seed=1))
    expected = np.repeat(0.5 * features.sum(1, keepdims=True) + 0.5, classes, 1)
    assert_close(linen_mlp(classes).apply(port.tree, floats(5, 4, seed=1)), expected)
    reference.load_state_dict(port.state_dict(port.tree), strict=True)


def test_a_mistake_before_a_new_head_is_found():
    net = nn.Sequential([nn.Dense(4), nn.LayerNorm(0.1), nn.Dense(7)])
    rules = {"layers_2/*": jinit.zeros}
    with pytest.raises(ValueError, match="epsilon"):
        jinit.port(KEY, net, floats(5, 4), reference=torch_mlp(), rules=rules)


def test_a_factor_on_the_other_side_of_a_kernel():
    class Halved(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x / 2)

    reference = Halved(4, 3, bias=False)
    net = nn.Sequential([nn.Dense(3, False), lambda x: x / 2])
    port = jinit.port(KEY, net, floats(5, 4), reference=reference)
    assert_ports(port, reference, net.apply, floats(5, 4, seed=1))
    with pytest.raises(ValueError, match="by a factor of 2"):
        jinit.port(KEY, nn.Dense(3, False), floats(5, 4), reference=reference)


class TorchTowers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.value = trained(torch_mlp(), 1), trained(torch_mlp(), 2)

    def forward(self, x):
        return self.policy(x), self.value(x)


def test_equal_branches_that_run_in_another_order():
    class Towers(nn.Module):
        @nn.compact
        def __call__(self, x):
            value = linen_mlp()(x)
            return linen_mlp()(x), value

    reference = TorchTowers()
    port = jinit.port(KEY, Towers(), floats(5, 4), reference=reference)
    assert_ports(port, reference, Towers().apply, floats(5, 4, seed=1))


class TorchExperts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.router = torch.nn.Linear(4, 3)
        self.experts = torch.nn.ModuleList(
            torch.nn.Sequential(
                torch.nn.Linear(4, 6, False),
                torch.nn.Tanh(),
                torch.nn.Linear(6, 4, False),
            )
            for _ in range(3)
        )

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).max(-1)
        output = torch.zeros_like(x)
        for number in chosen.unique():
            output[chosen == number] = self.experts[number](x[chosen == number])
        return output * weights[:, None]


class Experts(nn.Module):
    is_stacked: bool

    @nn.compact
    def __call__(self, x):
        chances = nn.softmax(nn.Dense(3)(x))
        if self.is_stacked:
            up = self.param("up", nn.initializers.zeros, (3, 4, 6))
            down = self.param("down", nn.initializers.zeros, (3, 6, 4))
            hidden = jnp.tanh(jnp.einsum("td,edh->teh", x, up))
            outputs = jnp.einsum("teh,ehd->ted", hidden, down)
        else:
            outputs = [
                nn.Dense(4, False)(jnp.tanh(nn.Dense(6, False)(x))) for _ in "abc"
            ]
            outputs = jnp.stack(outputs, 1)
        weights = chances * nn.one_hot(chances.argmax(-1), 3)
        return jnp.einsum("te,ted->td", weights, outputs)


@pytest.mark.parametrize("is_stacked", [True, False])
def test_experts_that_each_see_some_tokens(is_stacked):
    net, reference = Experts(is_stacked), trained(TorchExperts())
    port = jinit.port(KEY, net, floats(40, 4), reference=reference)
    assert_ports(port, reference, jax.jit(net.apply), floats(40, 4, seed=1))


def test_an_idle_expert_is_refused():
    with pytest.raises(ValueError, match="example"):
        jinit.port(KEY, Experts(False), floats(1, 4), reference=trained(TorchExperts()))


def test_one_token_cannot_tell_queries_from_keys():
    with pytest.raises(ValueError, match="longer or more varied example"):
        jinit.port(KEY, LinenEncoder(), floats(2, 1, 8), reference=torch_encoder())


def test_a_tie_in_the_reference_alone():
    class Untied(nn.Module):
        @nn.compact
        def __call__(self, tokens):
            return nn.Dense(20, False)(nn.Embed(20, 16)(tokens))

    reference = TorchDecoder(depth=0)
    port = jinit.port(KEY, Untied(), tokens(2, 3), reference=reference)
    params = port.tree["params"]
    assert (params["Embed_0"]["embedding"] == params["Dense_0"]["kernel"].T).all()
    params["Dense_0"]["kernel"] += 1
    with pytest.raises(ValueError, match="now differ"):
        port.state_dict(port.tree)


def test_the_way_back_is_in_numpy_and_needs_the_statistics():
    images, reference = floats(2, 6, 6, 3), trained(torch_convnet())
    theirs = (channels_first(images),)
    port = jinit.port(
        KEY, LinenConvnet(), images, reference=reference, reference_inputs=theirs
    )
    state = port.state_dict(port.tree)
    assert all(isinstance(values, np.ndarray) for values in state.values())
    tensors = {name: torch.from_numpy(values) for name, values in state.items()}
    torch.testing.assert_close(tensors, reference.state_dict(), rtol=0, atol=0)
    with pytest.raises(ValueError, match="statistics"):
        port.state_dict({"params": port.tree["params"]})


# The options.


def loaded(port, reference, path, *args, **kwargs):
    """What the printed options load from a file of the reference's tensors."""
    tensors = {name: values.numpy() for name, values in reference.state_dict().items()}
    save_file(tensors, path / "model.safetensors")
    source = jinit.checkpoint(path, **ast.literal_eval(str(port.options)))
    return jinit.init(KEY, *args, rules={"**": jinit.copy_from(source)}, **kwargs)


def assert_equal_trees(ours, theirs):
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)


@pytest.mark.parametrize(
    "is_scanned", [pytest.param(False, marks=pytest.mark.slow), True]
)
def test_options_load_a_deeper_model(is_scanned, tmp_path):
    theirs = Spelling("heads", fuses_mlp=True, rotary="neighbours", offset=1.0)
    small = PlainDecoder(is_scanned=is_scanned)
    port = port_decoder(small, TorchDecoder(theirs))
    net, reference = (
        PlainDecoder(depth=11, is_scanned=is_scanned),
        TorchDecoder(theirs, 11),
    )
    params = loaded(port, trained(reference), tmp_path, net.init)
    assert_close(
        jax.jit(net.apply)(params, tokens(2, LENGTH)), run(reference, tokens(2, LENGTH))
    )


def test_options_follow_automatic_names_and_other_widths(tmp_path):
    def torch_stack(depth, width):
        pairs = [[torch.nn.Linear(width, width) for _ in "ab"] for _ in range(depth)]
        blocks = (torch.nn.Sequential(a, torch.nn.Tanh(), b) for a, b in pairs)
        return torch.nn.Sequential(*blocks)

    class Stack(nn.Module):
        depth: int

        @nn.compact
        def __call__(self, x):
            for _ in range(self.depth):
                hidden = jnp.tanh(nn.Dense(x.shape[1])(x))
                x = nn.Dense(x.shape[1])(hidden)
            return x

    port = jinit.port(KEY, Stack(2), floats(5, 4), reference=torch_stack(2, 4))
    assert port.options["leaves"]["Dense_{2*i+1}/kernel"] == "<{i}.2.weight>.T"
    reference, x = torch_stack(5, 6), floats(5, 6)
    variables = loaded(port, reference, tmp_path, Stack(5), x)
    assert_close(Stack(5).apply(variables, x), run(reference, x))


def test_options_load_statistics(tmp_path):
    images, reference = floats(2, 6, 6, 3), trained(torch_convnet())
    port = jinit.port(
        KEY,
        haiku_convnet.init,
        images,
        forward=lambda tree, x: haiku_convnet.apply(*tree, x, is_training=False),
        reference=reference,
        reference_inputs=(channels_first(images),),
    )
    tree = loaded(port, reference, tmp_path, haiku_convnet.init, images)
    assert_equal_trees(tree, port.tree)


@pytest.mark.slow
def test_options_load_cells(tmp_path):
    net, reference, x = nn.RNN(nn.GRUCell(4)), TorchRecurrent("GRU"), floats(2, 5, 4)
    port = jinit.port(KEY, net, x, reference=reference)
    assert_equal_trees(loaded(port, reference, tmp_path, net, x), port.tree)


def test_options_load_into_shards_without_pytorch(tmp_path, monkeypatch):
    net, reference, x = LinenEncoder(0), trained(torch_encoder()), floats(2, 5, 8)
    port = jinit.port(KEY, net, x, reference=reference)
    monkeypatch.setitem(sys.modules, "torch", None)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("model",))
    sharding = NamedSharding(mesh, PartitionSpec(None, "model"))
    variables = loaded(port, reference, tmp_path, net, x, shardings=sharding)
    assert_equal_trees(variables, port.tree)
    assert all(leaf.sharding == sharding for leaf in jax.tree.leaves(variables))


# Wrong arguments.


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"reference": {}}, TypeError, "torch.nn.Module"),
        ({"reference_inputs": np.ones(4)}, TypeError, "must be a tuple"),
        ({"reference_inputs": (np.ones((5, 9)),)}, ValueError, "reference fails"),
        ({"rules": {"**": jinit.zeros}}, ValueError, "claims every parameter"),
        ({"tolerance": -1}, ValueError, "tolerance"),
    ],
)
def test_wrong_arguments(changes, kind, message):
    with pytest.raises(kind, match=message):
        jinit.port(
            KEY, linen_mlp(), floats(5, 4), **{"reference": torch_mlp()} | changes
        )


def test_it_needs_values_and_a_forward_pass():
    shape = jax.ShapeDtypeStruct((5, 4), np.float32)
    with pytest.raises(TypeError, match="arrays, not shapes"):
        jinit.port(KEY, linen_mlp(), shape, reference=torch_mlp())
    with pytest.raises(TypeError, match="inputs="):
        jinit.port(KEY, PlainDecoder().init, reference=torch_mlp())


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("is_plain", [True, False])
def test_weight_norm_in_both_spellings(is_plain, tmp_path):
    reference = torch_mlp()
    torch.nn.utils.weight_norm(reference[0])
    torch.nn.utils.parametrizations.weight_norm(reference[3])

    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            def dense(width):
                return nn.Dense(width) if is_plain else nn.WeightNorm(nn.Dense(width))

            return dense(3)(nn.LayerNorm(1e-5)(dense(4)(x)))

    x = floats(5, 4)
    port = jinit.port(KEY, Net(), x, reference=trained(reference))
    variables = loaded(port, reference, tmp_path, Net(), x)
    jax.tree.map(assert_close, variables, port.tree)
    assert_ports(port, reference, jax.jit(Net().apply), floats(5, 4, seed=1))
