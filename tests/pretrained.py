"""Ports of real weights, which it downloads, against PyTorch: `make pretrained`.

Each port is compared on other inputs than those that it was found with.
"""

import equinox as eqx
import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from huggingface_hub import hf_hub_download

import jinit
from examples import gpt2, resnet18, smollm2
from tests.port import pretrained_models as models
from tests.port.helpers import KEY, channels_first, floats

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
TEXT = "A wrong transpose raises no error, so each port is held to PyTorch's outputs."


def pretrained(kind, repository):
    return getattr(transformers, kind).from_pretrained(repository, dtype=torch.float32)


def tokens(seed, length=12):
    return np.random.default_rng(seed).integers(1000, 20000, (1, length))


def assert_same(port, ours, reference, *inputs):
    with torch.no_grad():
        output = reference.eval()(
            *(x if x is None else torch.tensor(x) for x in inputs)
        )
    theirs = output[0].numpy()
    difference = np.abs(ours - theirs).max() / np.abs(theirs).max()
    print(f"The error is {port.error:.1e}, and {difference:.1e} on other inputs.")
    assert max(port.error, difference) < 1e-4


def assert_options_load_the_file(port, repository, *arguments, ignore=()):
    options = {**port.options, "ignore": [*port.options.get("ignore", ()), *ignore]}
    source = jinit.checkpoint(
        hf_hub_download(repository, "model.safetensors"), **options
    )
    loaded = jinit.init(KEY, *arguments, rules={"**": jinit.copy_from(source)})
    pairs = zip(jax.tree.leaves(loaded), jax.tree.leaves(port.tree), strict=True)
    assert all(np.array_equal(*pair) for pair in pairs)
    return source


def test_gpt2():
    port, text = gpt2.port(), np.array(gpt2.tokenizer().encode(TEXT).ids)
    reference = pretrained("AutoModelForCausalLM", gpt2.REPOSITORY)
    assert_same(port, eqx.filter_jit(port.tree)(text), reference, text[None])
    masks = ["h.*.attn.bias"]  # which only the file has
    source = assert_options_load_the_file(
        port, gpt2.REPOSITORY, gpt2.Gpt2, ignore=masks
    )

    rules = {"**": jinit.copy_from(source, grow="mean")}
    grown = jinit.init(KEY, gpt2.Gpt2, gpt2.VOCABULARY + 47, rules=rules)
    logits = eqx.filter_jit(grown)(text)
    share = jax.nn.softmax(logits)[:, gpt2.VOCABULARY :].sum(1).max()
    print(f"47 new tokens take at most {share:.1e} of the probability.")
    assert share < 1e-3


def test_smollm2():
    port, net = smollm2.port(), smollm2.SmolLM2()
    text = np.array([smollm2.tokenizer().encode(TEXT).ids])
    reference = pretrained("AutoModelForCausalLM", smollm2.REPOSITORY)
    assert_same(port, jax.jit(net.apply)(port.tree, text), reference, text)
    assert_options_load_the_file(port, smollm2.REPOSITORY, net, text)


def test_resnet18():
    port, images = resnet18.port(), resnet18.photographs()[:, ::-1].copy()
    reference = pretrained("ResNetForImageClassification", resnet18.REPOSITORY)
    port.tree.eval()
    logits = nnx.jit(resnet18.ResNet18.__call__)(port.tree, images)
    assert_same(port, logits, reference, channels_first(images))
    assert_options_load_the_file(port, resnet18.REPOSITORY, resnet18.ResNet18)


def test_bert():
    reference = pretrained("AutoModel", "sentence-transformers/all-MiniLM-L6-v2")
    init, apply = models.bert
    port = jinit.port(KEY, init, tokens(0), forward=apply, reference=reference)
    assert_same(port, jax.jit(apply)(port.tree, tokens(1)), reference, tokens(1))


def test_vit():
    reference = pretrained("ViTForImageClassification", "google/vit-base-patch16-224")
    first, second = resnet18.photographs()[:, None]
    port = jinit.port(
        KEY,
        models.Vit,
        inputs=(first,),
        reference=reference,
        reference_inputs=(channels_first(first),),
    )
    logits = nnx.jit(models.Vit.__call__)(port.tree, second)
    assert_same(port, logits, reference, channels_first(second))


def test_t5():
    reference = pretrained("T5ForConditionalGeneration", "google-t5/t5-small")
    source, target = tokens(0), tokens(1, 7)
    port = jinit.port(
        KEY,
        models.t5_init,
        inputs=(source, target),
        forward=models.t5_apply,
        reference=reference,
        reference_inputs=(source, None, target),
    )
    source, target = tokens(2, 40), tokens(3, 30)
    logits = jax.jit(models.t5_apply)(port.tree, source, target)
    assert_same(port, logits, reference, source, None, target)


def test_whisper():
    reference = pretrained("WhisperForConditionalGeneration", "openai/whisper-tiny")
    net, sound = models.Whisper(), 0.5 * floats(1, 3000, 80)
    theirs = (channels_first(sound), None, tokens(0))
    port = jinit.port(
        KEY, net, sound, tokens(0), reference=reference, reference_inputs=theirs
    )
    sound = 0.5 * floats(1, 3000, 80, seed=1)
    logits = jax.jit(net.apply)(port.tree, sound, tokens(1))
    assert_same(port, logits, reference, channels_first(sound), None, tokens(1))
