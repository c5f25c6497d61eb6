"""When the forward passes differ, the error names the first layer and the cause."""

import random

import flax.linen as nn
import jax
import pytest

import jinit
from tests.port.decoders import LENGTH, PlainDecoder, TorchDecoder
from tests.port.helpers import KEY, channels_first, floats, tokens, torch, trained

DEPTH = 4


def complaint(*args, **kwargs):
    with pytest.raises(ValueError, match="differ") as error:
        jinit.port(KEY, *args, **kwargs)
    return str(error.value)


def decoder_complaint(mistake, depth, **kwargs):
    net = PlainDecoder(depth=DEPTH, mistake=mistake, mistake_depth=depth)
    reference = trained(TorchDecoder(depth=DEPTH))
    inputs = (tokens(2, LENGTH),)
    return complaint(
        net.init, inputs=inputs, forward=net.apply, reference=reference, **kwargs
    )


@pytest.mark.parametrize(
    ("mistake", "layer", "cause"),
    [
        ("epsilon", "norm1", "epsilon: ours is 0.01"),
        ("scale", "out", "attention's scale"),
        ("mask", "out", "attention's mask: ours hides 0%"),
        ("gelu", "down", "ours is the tanh GELU"),
        ("activation", "down", "ours is silu, and the reference's the exact GELU"),
        ("factor", "down", "we multiply by 0.5"),
    ],
)
def test_in_a_decoder(mistake, layer, cause):
    depth = random.Random(mistake).randrange(DEPTH)
    message = decoder_complaint(mistake, depth)
    assert cause in message
    assert message.count("\n  - ") == 3, "one cause, and the weights on both sides"
    assert f"blocks/{depth}/{layer}" in message
    assert f"h.{depth}.{layer}" in message


def test_a_larger_tolerance_accepts_the_other_gelu():
    net = PlainDecoder(mistake="gelu", mistake_depth=0)
    port = jinit.port(
        KEY,
        net.init,
        inputs=(tokens(2, LENGTH),),
        forward=net.apply,
        reference=trained(TorchDecoder()),
        tolerance=1e-2,
    )
    assert 1e-6 < port.error < 1e-2


class Convolutions(nn.Module):
    same_at: int | None = None
    is_training: bool = False

    @nn.compact
    def __call__(self, x):
        for depth in range(3):
            x = nn.Conv(4, (3, 3), 2, "SAME" if depth == self.same_at else 1)(x)
            x = nn.relu(nn.BatchNorm(not self.is_training)(x))
        return x


def torch_convolutions():
    layers = []
    for _ in range(3):
        layers += [
            torch.nn.Conv2d(4, 4, 3, 2, 1),
            torch.nn.BatchNorm2d(4),
            torch.nn.ReLU(),
        ]
    return trained(torch.nn.Sequential(*layers))


def image_complaint(net):
    images = floats(2, 16, 16, 4)
    theirs = (channels_first(images),)
    return complaint(
        net, images, reference=torch_convolutions(), reference_inputs=theirs
    )


def test_padding():
    depth = random.Random("padding").randrange(3)
    assert (
        f"padding: our Conv_{depth}/kernel has ((0, 1), (0, 1)), and the reference's "
        f"{3 * depth}.weight has ((1, 1), (1, 1))"
    ) in image_complaint(Convolutions(same_at=depth))


def test_training_mode():
    assert "training mode" in image_complaint(Convolutions(is_training=True))


def two_layers(bias=True):
    layers = torch.nn.Linear(4, 6, bias), torch.nn.Tanh(), torch.nn.Linear(6, 3)
    return torch.nn.Sequential(*layers)


def test_a_bias_that_only_the_reference_has_even_at_zero():
    reference = two_layers()
    torch.nn.init.zeros_(reference[0].bias)
    net = nn.Sequential([nn.Dense(6, use_bias=False), jax.nn.tanh, nn.Dense(3)])
    message = complaint(net, floats(5, 4), reference=reference)
    assert "nothing for the reference's 0.bias" in message


def test_a_bias_that_only_we_have():
    net = nn.Sequential([nn.Dense(6), jax.nn.tanh, nn.Dense(3)])
    with pytest.raises(ValueError, match=r"(?s)nothing for.*rules=.*layers_0/bias"):
        jinit.port(KEY, net, floats(5, 4), reference=two_layers(bias=False))


def test_other_inputs():
    net = nn.Sequential([nn.Dense(6), jax.nn.tanh, nn.Dense(3)])
    x = floats(5, 4)
    message = complaint(net, x, reference=two_layers(), reference_inputs=(x / 255,))
    assert "compare the two inputs" in message
