"""ResNet-18 in Flax NNX, from PyTorch's weights, names what a photograph shows."""

import json
import pathlib

import jax
import numpy as np
import transformers
from flax import nnx
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_sample_image

import jinit

REPOSITORY = "microsoft/resnet-18"


def conv(inputs, outputs, size, stride, rngs):
    # PyTorch pads both sides alike. At a stride of 2, Flax's "SAME" does not.
    window, padding = (size, size), size // 2
    return nnx.Conv(
        inputs, outputs, window, stride, padding=padding, use_bias=False, rngs=rngs
    )


class Block(nnx.Module):
    def __init__(self, inputs, outputs, rngs):
        stride = outputs // inputs
        self.conv1 = conv(inputs, outputs, 3, stride, rngs)
        self.norm1 = nnx.BatchNorm(outputs, rngs=rngs)
        self.conv2 = conv(outputs, outputs, 3, 1, rngs)
        self.norm2 = nnx.BatchNorm(outputs, rngs=rngs)
        self.has_shortcut = stride > 1
        if self.has_shortcut:
            self.shortcut = conv(inputs, outputs, 1, stride, rngs)
            self.shortcut_norm = nnx.BatchNorm(outputs, rngs=rngs)

    def __call__(self, x):
        y = self.norm2(self.conv2(nnx.relu(self.norm1(self.conv1(x)))))
        if self.has_shortcut:
            x = self.shortcut_norm(self.shortcut(x))
        return nnx.relu(x + y)


class ResNet18(nnx.Module):
    def __init__(self, key, classes=1000):
        rngs, widths = nnx.Rngs(key), (64, 64, 128, 256, 512)
        self.conv1 = conv(3, 64, 7, 2, rngs)
        self.norm1 = nnx.BatchNorm(64, rngs=rngs)
        self.stages = nnx.List(
            nnx.List([Block(widths[n], width, rngs), Block(width, width, rngs)])
            for n, width in enumerate(widths[1:])
        )
        self.head = nnx.Linear(512, classes, rngs=rngs)

    def __call__(self, images):
        """The logits for a batch of shape (images, height, width, 3)."""
        x = nnx.relu(self.norm1(self.conv1(images)))
        x = nnx.max_pool(x, (3, 3), (2, 2), ((1, 1), (1, 1)))
        for stage in self.stages:
            for block in stage:
                x = block(x)
        return self.head(x.mean((1, 2)))


def port() -> jinit.Port:
    reference = transformers.ResNetForImageClassification.from_pretrained(REPOSITORY)
    images = photographs()
    return jinit.port(
        jax.random.key(0),
        ResNet18,
        inputs=(images,),
        reference=reference,
        reference_inputs=(images.transpose(0, 3, 1, 2),),  # the channels first
    )


def load() -> ResNet18:
    """In evaluation mode, so that its norms use their running statistics."""
    model = port().tree
    model.eval()
    return model


def photographs() -> np.ndarray:
    """scikit-learn's two, of a temple and of a flower, as the model expects them."""
    images = np.stack([load_sample_image(n) for n in ("china.jpg", "flower.jpg")])
    squares = jax.image.resize(images[:, :, 106:533] / 255, (2, 224, 224, 3), "cubic")
    return np.float32(
        (squares - np.array([0.485, 0.456, 0.406])) / np.array([0.229, 0.224, 0.225])
    )


def main():
    config = pathlib.Path(hf_hub_download(REPOSITORY, "config.json"))
    names = json.loads(config.read_text())["id2label"]
    logits = nnx.jit(ResNet18.__call__)(load(), photographs())
    for title, chances in zip(("Temple", "Flower"), nnx.softmax(logits), strict=True):
        best = np.argsort(-chances)[:3]
        print(f"{title}:", "; ".join(f"{names[str(n)]} {chances[n]:.0%}" for n in best))


if __name__ == "__main__":
    main()
