"""Flax's partitioning metadata as a sharding, for both Linen and NNX."""

import dataclasses
from typing import Any

from flax import linen
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding


@dataclasses.dataclass(frozen=True)
class Partitioned:
    names: Any
    mesh: Mesh | None
    rules: Any  # from logical axis names to those of the mesh
    is_logical: bool = False  # Linen's kind, where a name without a rule is replicated

    def __call__(self, current_mesh: Mesh | None) -> Sharding | None:
        if isinstance(self.names, Sharding):
            return self.names
        mesh = current_mesh if self.mesh is None else self.mesh
        if mesh is None:
            return None
        if self.is_logical:
            spec = linen.logical_to_mesh_axes(self.names, self.rules)
            return NamedSharding(mesh, spec or PartitionSpec())
        rules = dict((*linen.get_logical_axis_rules(), *(self.rules or ())))
        axes = (rules.get(name, name) for name in self.names)
        return NamedSharding(mesh, PartitionSpec(*axes))
