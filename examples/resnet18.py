"""ResNet-18 in Flax NNX, from timm's weights, names what a photograph shows."""

import json
import pathlib

import jax
import numpy as np
from flax import nnx
from huggingface_hub import hf_hub_download
from sklearn.datasets import load_sample_image

import jinit

REPOSITORY = "timm/resnet18.a1_in1k"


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


def checkpoint():
    return jinit.checkpoint(
        hf_hub_download(REPOSITORY, "model.safetensors"),
        layout="torch",
        rename={
            **{f"layer{n + 1}": f"stages/{n}" for n in range(4)},
            "bn1": "norm1",
            "bn2": "norm2",
            "downsample.0": "shortcut",
            "downsample.1": "shortcut_norm",
            "fc": "head",
        },
    )


def load() -> ResNet18:
    """In evaluation mode, so that its norms use their running statistics."""
    rules = {"**": jinit.copy_from(checkpoint())}
    model = jinit.init(jax.random.key(0), ResNet18, rules=rules)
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
    # timm's repository has no names for ImageNet's classes, and this one does.
    config = pathlib.Path(hf_hub_download("microsoft/resnet-50", "config.json"))
    names = json.loads(config.read_text())["id2label"]
    logits = nnx.jit(ResNet18.__call__)(load(), photographs())
    for title, chances in zip(("Temple", "Flower"), nnx.softmax(logits), strict=True):
        best = np.argsort(-chances)[:3]
        print(f"{title}:", "; ".join(f"{names[str(n)]} {chances[n]:.0%}" for n in best))


if __name__ == "__main__":
    main()
