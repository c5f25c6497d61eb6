"""Flax's partitioning metadata, as a sharding."""

from typing import Any, NamedTuple

from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jinit._params.paths import is_a


class Partitioning(NamedTuple):
    names: Any
    mesh: Any
    rules: Any  # from logical axis names to those of the mesh
    is_logical: bool  # Linen's kind, where a name without a rule is replicated

    def sharding(self, current_mesh: Any) -> Any:
        if isinstance(self.names, Sharding):
            return self.names
        mesh = current_mesh if self.mesh is None else self.mesh
        if mesh is None:
            return None
        from flax import linen

        if self.is_logical:
            spec = linen.logical_to_mesh_axes(self.names, self.rules)
            return NamedSharding(mesh, spec or PartitionSpec())
        rules = dict((*linen.get_logical_axis_rules(), *(self.rules or ())))
        return NamedSharding(
            mesh, PartitionSpec(*(rules.get(n, n) for n in self.names))
        )


def partitioning_of(box: Any) -> Partitioning | None:
    if is_a(box, "flax.core.meta", "Partitioned"):
        is_logical = is_a(box, "flax.linen", "LogicallyPartitioned")
        return Partitioning(
            box.names, box.mesh, getattr(box, "rules", None), is_logical
        )
    if is_a(box, "flax.nnx", "Variable"):
        metadata = box.get_metadata()
        if names := metadata.get("out_sharding"):
            rules = metadata.get("sharding_rules")
            return Partitioning(names, metadata.get("mesh"), rules, False)
    return None
