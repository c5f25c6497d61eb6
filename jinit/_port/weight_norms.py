"""The reference's weight norms, for a model of ours that has plain kernels instead."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

_DIRECTION = re.compile(r"(.*)parametrizations\.(\w+)\.original1|(.+)_v")


class NormedKernel(NamedTuple):
    """The names of the two tensors that PyTorch stores in a kernel's place."""

    magnitude: str
    direction: str

    def folded(self, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
        magnitude, direction = tensors[self.magnitude], tensors[self.direction]
        return np.asarray(direction * (magnitude / _norm(direction, magnitude)))

    def unfolded(
        self, kernel: np.ndarray, old_magnitude: np.ndarray
    ) -> dict[str, np.ndarray]:
        return {self.magnitude: _norm(kernel, old_magnitude), self.direction: kernel}


def _norm(kernel: np.ndarray, like: np.ndarray) -> np.ndarray:
    """The kernel's norm over the axes on which `like` has no entries of its own."""
    sizes = like.shape or (1,) * kernel.ndim
    axes = tuple(axis for axis, size in enumerate(sizes) if size == 1)
    return np.asarray(np.sqrt(np.square(kernel).sum(axes))).reshape(like.shape)


def normed_kernels(names: Collection[str]) -> dict[str, NormedKernel]:
    """By the name that each would have as a plain kernel, in both of the spellings."""
    kernels = {}
    for match in filter(None, map(_DIRECTION.fullmatch, names)):
        if match[3]:
            name, magnitude = match[3], f"{match[3]}_g"
        else:
            name, magnitude = match[1] + match[2], f"{match[0][:-1]}0"
        if magnitude in names and name not in names:
            kernels[name] = NormedKernel(magnitude, match[0])
    return kernels
