"""The examples against PyTorch, on weights that it downloads: `make pretrained`."""

import equinox as eqx
import jax
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from flax import nnx
from huggingface_hub import hf_hub_download
from torch.nn import functional

import jinit
from examples import gpt2, resnet18, smollm2
from tests.checkpoints.helpers import KEY, pasted, rules_for

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TEXT = "A wrong transpose raises no error, so each example is held to PyTorch's logits."


def weights_of(example):
    return hf_hub_download(example.REPOSITORY, "model.safetensors")


def tokens_and_logits(example):
    tokens = np.array([example.tokenizer().encode(TEXT).ids])
    model = transformers.AutoModelForCausalLM.from_pretrained(
        example.REPOSITORY, dtype=torch.float32
    )
    with torch.no_grad():
        return tokens, model(torch.tensor(tokens)).logits.numpy()


def assert_same_logits(ours, theirs):
    print(f"The logits differ by at most {np.abs(ours - theirs).max():.1e}.")
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-3)


def test_gpt2():
    (tokens,), (expected,) = tokens_and_logits(gpt2)
    assert_same_logits(eqx.filter_jit(gpt2.load())(tokens), expected)


def test_smollm2():
    (tokens, expected), (net, variables) = tokens_and_logits(smollm2), smollm2.load()
    assert_same_logits(jax.jit(net.apply)(variables, tokens), expected)


def resnet18_in_pytorch(x):
    state = safetensors.torch.load_file(weights_of(resnet18))

    def normed(x, conv, norm, stride):
        kernel = state[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, None, stride, kernel.shape[-1] // 2)
        leaves = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(state[f"{norm}.{each}"] for each in leaves))

    x = functional.max_pool2d(normed(x, "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{n}" for stage in range(1, 5) for n in range(2)):
        halves = f"{block}.downsample.0.weight" in state
        y = normed(x, f"{block}.conv1", f"{block}.bn1", 1 + halves).relu()
        y = normed(y, f"{block}.conv2", f"{block}.bn2", 1)
        if halves:
            x = normed(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = (x + y).relu()
    return functional.linear(x.mean((2, 3)), state["fc.weight"], state["fc.bias"])


def test_resnet18():
    images = resnet18.photographs()
    expected = resnet18_in_pytorch(torch.tensor(images).permute(0, 3, 1, 2)).numpy()
    logits = nnx.jit(resnet18.ResNet18.__call__)(resnet18.load(), images)
    assert_same_logits(logits, expected)


def test_gpt2s_new_tokens_take_almost_no_probability():
    rules = {"**": jinit.copy_from(gpt2.checkpoint(), grow="mean")}
    model = jinit.init(KEY, gpt2.Gpt2, gpt2.VOCABULARY + 47, rules=rules)
    logits = eqx.filter_jit(model)(np.array(gpt2.tokenizer().encode(TEXT).ids))
    share = jax.nn.softmax(logits)[:, gpt2.VOCABULARY :].sum(1).max()
    print(f"47 new tokens take at most {share:.1e} of the probability.")
    assert share < 1e-3


@pytest.mark.parametrize(
    ("example", "arguments"),
    [
        (gpt2, [gpt2.Gpt2]),
        (resnet18, [resnet18.ResNet18]),
        (smollm2, [smollm2.SmolLM2(), np.zeros((1, 8), int)]),
    ],
)
def test_two_rounds_of_messages_lead_to_the_same_weights(example, arguments):
    expected = jinit.init(
        KEY, *arguments, rules={"**": jinit.copy_from(example.checkpoint())}
    )
    options, loaded = {}, None
    for _ in range(3):
        try:
            rules = rules_for(weights_of(example), **options)
            loaded = jinit.init(KEY, *arguments, rules=rules)
            break
        except ValueError as error:
            options |= pasted(error)
    assert len(options["rename"]) <= 10
    pairs = zip(jax.tree.leaves(loaded), jax.tree.leaves(expected), strict=True)
    assert all(np.array_equal(*pair) for pair in pairs)
