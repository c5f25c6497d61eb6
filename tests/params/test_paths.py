"""Keys derive from paths, so a path that changes is a value that changes."""

import dataclasses

import jax
import numpy as np

import jinit

KERNEL = np.zeros((2, 3), "f4")


@dataclasses.dataclass(frozen=True)
class FieldKey:
    name: str


@jax.tree_util.register_pytree_with_keys_class
class Struct:
    def __init__(self, kernel):
        self.kernel = kernel

    def tree_flatten_with_keys(self):
        return [(FieldKey("kernel"), self.kernel)], None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


def test_a_flattened_dict_has_the_paths_of_the_nested_one():
    assert list(jinit.describe({("up", 0, "kernel"): KERNEL})) == ["up/0/kernel"]


def test_a_librarys_own_class_of_key_gives_its_name():
    assert list(jinit.describe({"up": [Struct(KERNEL)]})) == ["up/0/kernel"]
