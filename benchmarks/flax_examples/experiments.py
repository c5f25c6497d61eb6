"""Each model's small configuration, task and loss.

Choices such as tied tables follow the example's default configuration, and dropout is
off. Sizes, steps and rates were chosen by training from the author's start alone.
"""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jinit
from benchmarks.flax_examples import tasks, vision
from benchmarks.flax_examples.source import import_example
from benchmarks.flax_examples.tasks import BATCH, CLASSES, LENGTH, VOCABULARY
from benchmarks.flax_examples.training import Experiment

WORDS = np.full((BATCH, LENGTH), tasks.FIRST_WORD, np.int32)
HIGH_RATES = (3e-3, 1e-2, 3e-2)
SMALL_TRANSFORMER = {
    "vocab_size": VOCABULARY,
    "emb_dim": 32,
    "qkv_dim": 32,
    "mlp_dim": 64,
    "num_heads": 2,
    "num_layers": 2,
    "max_len": LENGTH,
    "dropout_rate": 0.0,
    "attention_dropout_rate": 0.0,
}


def cross_entropy(logits, labels):
    return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def linen_init(model, *args, **kwargs):
    """An experiment's `init`, for a Linen model that is called with these arguments."""

    def init(key, rules):
        variables = jinit.init(key, model, *args, model_kwargs=kwargs, rules=rules)
        return {"params": nn.unbox(variables["params"])}

    return init


def wmt():
    models = import_example("wmt")
    config = models.TransformerConfig(
        **SMALL_TRANSFORMER,
        output_vocab_size=VOCABULARY,
        share_embeddings=True,
        logits_via_embedding=True,
        deterministic=True,
    )
    model = models.Transformer(config)

    def loss(params, sources, targets):
        return cross_entropy(model.apply(params, sources, targets), targets)

    init = linen_init(model, WORDS, WORDS)
    rates = (3e-3, 6e-3, 1.2e-2)
    return Experiment(init, loss, tasks.translation, steps=600, rates=rates)


def lm1b():
    models = import_example("lm1b")
    config = models.TransformerConfig(
        **SMALL_TRANSFORMER, output_vocab_size=VOCABULARY, deterministic=True
    )
    model = models.TransformerLM(config)

    def loss(params, words):
        # The model shifts its inputs itself. Nothing predicts the first two words.
        return cross_entropy(model.apply(params, words)[:, 2:], words[:, 2:])

    init = linen_init(model, WORDS)
    return Experiment(init, loss, tasks.text, steps=300, rates=HIGH_RATES)


def gemma():
    transformer = import_example("gemma", "transformer")
    attention_types = transformer.modules.AttentionType
    config = transformer.TransformerConfig.gemma3_1b(
        num_layers=2,
        num_embed=VOCABULARY,
        embed_dim=32,
        hidden_dim=96,
        num_heads=2,
        head_dim=16,
        attention_types=(attention_types.LOCAL_SLIDING, attention_types.GLOBAL),
        sliding_window_size=4,
    )
    positions = np.tile(np.arange(LENGTH), (BATCH, 1))
    mask = np.tile(np.tri(LENGTH, dtype=bool), (BATCH, 1, 1))

    def make_model(key):
        return transformer.Transformer(config, rngs=nnx.Rngs(key))

    def forward(model, words):
        logits, _ = model(words, positions, None, mask)
        return logits

    def init(key, rules):
        model = jinit.init(
            key, make_model, inputs=(WORDS,), forward=forward, rules=rules
        )
        return nnx.to_pure_dict(nnx.state(model))

    graph, _ = nnx.split(nnx.eval_shape(lambda: make_model(0)))

    def loss(params, words):
        logits = forward(nnx.merge(graph, params), words)
        return cross_entropy(logits[:, 1:-1], words[:, 2:])

    return Experiment(init, loss, tasks.text, steps=300, rates=HIGH_RATES)


def nlp_seq():
    models = import_example("nlp_seq")
    config = models.TransformerConfig(**SMALL_TRANSFORMER, output_vocab_size=CLASSES)
    model = models.Transformer(config)

    def loss(params, words, tags):
        return cross_entropy(model.apply(params, inputs=words, train=False), tags)

    init = linen_init(model, inputs=WORDS, train=False)
    return Experiment(init, loss, tasks.tagging, steps=300, rates=HIGH_RATES)


def sst2():
    model = import_example("sst2").TextClassifier(
        embedding_size=32,
        hidden_size=32,
        vocab_size=VOCABULARY,
        output_size=1,
        dropout_rate=0.0,
        word_dropout_rate=0.0,
        deterministic=True,
    )
    lengths = jnp.full(BATCH, LENGTH)

    def loss(params, words, labels):
        logits = model.apply(params, words, lengths)[:, 0]
        return optax.sigmoid_binary_cross_entropy(logits, labels).mean()

    return Experiment(
        linen_init(model, WORDS, lengths),
        loss,
        tasks.sentiment,
        steps=300,
        rates=(0.1, 0.3, 1.0),
        optimizer=functools.partial(optax.sgd, momentum=0.9),
    )


def vae():
    latents = 20
    model = import_example("vae").model(latents)

    def draw_batch(rng):
        images, _ = tasks.digits(rng, size=28)
        return images.reshape(BATCH, -1), rng.integers(2**31)

    def loss(params, images, seed):
        logits, mean, logvar = model.apply(params, images, jax.random.key(seed))
        reconstruction = optax.sigmoid_binary_cross_entropy(logits, images).sum(1)
        divergence = 0.5 * jnp.sum(mean**2 + jnp.exp(logvar) - 1 - logvar, axis=1)
        return jnp.mean(reconstruction + divergence)

    init = linen_init(model, jnp.zeros((BATCH, 784)), jax.random.key(0))
    return Experiment(init, loss, draw_batch, steps=150)


def imagenet():
    models = import_example("imagenet")
    model = models.ResNet(
        stage_sizes=[2, 1],
        block_cls=models.BottleneckResNetBlock,
        num_classes=CLASSES,
        num_filters=8,
    )

    def shard_logits(params, images):
        # Training never reads the running statistics, so they start anew on each call.
        logits, _ = model.apply(params, images, mutable=["batch_stats"])
        return logits

    def loss(params, images, labels):
        # The batch norms average over devices, along an axis with this name.
        on_one_device = jax.vmap(shard_logits, (None, 0), axis_name="batch")
        return cross_entropy(on_one_device(params, images[None])[0], labels)

    return Experiment(
        linen_init(model, jnp.zeros((BATCH, 16, 16, 1))),
        loss,
        functools.partial(tasks.standard_digits, size=16),
        rates=(0.03, 0.1, 0.3),
        optimizer=functools.partial(optax.sgd, momentum=0.9, nesterov=True),
    )


def ppo():
    """Taught by labels, not by play: the action is a digit, the value its parity."""
    model = import_example("ppo").ActorCritic(CLASSES)

    def loss(params, images, labels):
        log_probabilities, values = model.apply(params, 255 * images)
        value_loss = jnp.mean((values[:, 0] - labels % 2) ** 2)
        return cross_entropy(log_probabilities, labels) + 0.5 * value_loss

    init = linen_init(model, jnp.zeros((BATCH, 8, 8, 1)))
    return Experiment(init, loss, tasks.digits)


def vit():
    model = vision.ViT(CLASSES, depth=2)

    def loss(params, images, labels):
        return cross_entropy(model.apply(params, images), labels)

    init = linen_init(model, jnp.zeros((BATCH, 8, 8, 1)))
    return Experiment(init, loss, tasks.standard_digits, steps=300)


def dit():
    model = vision.DiT(CLASSES, depth=2)

    def loss(params, images, steps, labels, noise):
        return jnp.mean((model.apply(params, images, steps, labels) - noise) ** 2)

    integers = jnp.zeros(BATCH, int)
    init = linen_init(model, jnp.zeros((BATCH, 8, 8, 1)), integers, integers)
    return Experiment(init, loss, tasks.noised_digits, rates=HIGH_RATES)


EXPERIMENTS = {
    "wmt": wmt,
    "lm1b": lm1b,
    "gemma": gemma,
    "nlp_seq": nlp_seq,
    "sst2": sst2,
    "vae": vae,
    "imagenet": imagenet,
    "ppo": ppo,
    "vit": vit,
    "dit": dit,
}
