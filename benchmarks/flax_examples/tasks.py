"""Seeded tasks that need no download. Each function draws a batch from a generator.

A tenth of the labels are drawn anew at random. So no model gets near a loss of 0, where
a ratio of two losses would mean nothing.
"""

import functools

import numpy as np
from sklearn.datasets import load_digits

BATCH = 16
LENGTH = 8
VOCABULARY = 32
CLASSES = 10
LABEL_NOISE = 0.1
# The examples take token 0 for padding, and 1 for the end or for an unknown word.
FIRST_WORD = 2

_PARTNER = np.random.default_rng(1).permutation(np.arange(FIRST_WORD, VOCABULARY))


def _words(rng, shape):
    return rng.integers(FIRST_WORD, VOCABULARY, shape)


def _partners(words):
    """A fixed one-to-one map of the words."""
    return _PARTNER[words - FIRST_WORD]


def _with_noise(rng, labels, least, limit):
    is_replaced = rng.random(labels.shape) < LABEL_NOISE
    return np.where(is_replaced, rng.integers(least, limit, labels.shape), labels)


def translation(rng):
    """Sentences, and the same with each word replaced by its partner."""
    sources = _words(rng, (BATCH, LENGTH))
    return sources, _with_noise(rng, _partners(sources), FIRST_WORD, VOCABULARY)


def text(rng):
    """Sentences in which a word is the partner of the one two places before it."""
    words = _words(rng, (BATCH, LENGTH))
    for place in range(2, LENGTH):
        partners = _partners(words[:, place - 2])
        words[:, place] = _with_noise(rng, partners, FIRST_WORD, VOCABULARY)
    return (words,)


def tagging(rng):
    """Sentences, and for each word a tag that the word before it decides."""
    words = _words(rng, (BATCH, LENGTH))
    tags = np.roll(words, 1, axis=1) % CLASSES
    return words, _with_noise(rng, tags, 0, CLASSES)


def sentiment(rng):
    """Sentences, and whether more than half of their words are odd."""
    words = _words(rng, (BATCH, LENGTH))
    labels = (np.mean(words % 2, axis=1) > 0.5).astype(int)
    return words, _with_noise(rng, labels, 0, 2)


@functools.cache
def _digits():
    data = load_digits()
    return (data.images[..., None] / 16).astype(np.float32), data.target


def digits(rng, size=8):
    """scikit-learn's digits, stretched to (size, size, 1) with pixels from 0 to 1."""
    images, labels = _digits()
    chosen = rng.integers(len(images), size=BATCH)
    pixels = np.arange(size) * 8 // size
    stretched = images[chosen][:, pixels][:, :, pixels]
    return stretched, _with_noise(rng, labels[chosen], 0, CLASSES)


def standard_digits(rng, size=8):
    """The same, with a mean of 0 and a std of 1."""
    images, labels = digits(rng, size)
    all_images, _ = _digits()
    return (images - all_images.mean()) / all_images.std(), labels


def noised_digits(rng):
    """Digits at a random step of a diffusion, the step, the labels and the noise."""
    images, labels = digits(rng)
    steps = rng.integers(1000, size=BATCH)
    kept_variance = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))[steps]
    kept_variance = kept_variance.reshape(BATCH, 1, 1, 1)
    noise = rng.normal(size=images.shape)
    noised = np.sqrt(kept_variance) * (2 * images - 1)
    noised += np.sqrt(1 - kept_variance) * noise
    return noised.astype(np.float32), steps, labels, noise.astype(np.float32)
