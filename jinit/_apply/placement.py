"""Where each leaf goes."""

from typing import Any

import jax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, Sharding

from jinit._core.errors import in_context
from jinit._core.sharding import as_sharding, current_mesh, is_explicit
from jinit._frameworks.registry import is_box
from jinit._frameworks.walk import Keys
from jinit._jax.tracers import is_traced, is_tracing
from jinit._model.tree import Leaf, Tree
from jinit._params.paths import key_name


def _entries(shardings: Any, address: Keys = ()) -> dict[Keys, Any]:
    """The shardings in a tree by their addresses, which leave out metadata boxes."""
    if shardings is None:
        return {}
    children = []
    if not isinstance(shardings, Sharding | PartitionSpec):
        children = jax.tree.leaves_with_path(
            shardings, lambda node: node is not shardings
        )
        if not children:
            return {}
    if not children or not children[0][0]:
        if callable(shardings) or isinstance(shardings, int | float):
            # A Python leaf of an Equinox module, which has no placement.
            return {} if address else {address: as_sharding(shardings)}
        return {address: as_sharding(shardings)}
    is_boxed = is_box(shardings)
    found: dict[Keys, Any] = {}
    for path, child in children:
        found |= _entries(child, address if is_boxed else (*address, key_name(path[0])))
    return found


def requested(tree: Tree, shardings: Any) -> list[Any]:
    """For each leaf, what `shardings=` says: a tree, a prefix of one, or None."""
    entries = _entries(shardings)
    unused = dict.fromkeys(each for each in entries if each not in tree.python_leaves)

    def find(leaf: Leaf) -> Any:
        stored = leaf.addresses
        # Shardings for the variables also fit their "params" alone, and the reverse.
        rewrapped = [
            each[1:] if each[:1] == ("params",) else ("params", *each)
            for each in stored
        ]
        prefixes = [
            each[:n] for each in (*stored, *rewrapped) for n in range(len(each), -1, -1)
        ]
        hits = [prefix for prefix in prefixes if prefix in entries]
        for hit in hits:
            unused.pop(hit, None)
        return entries[hits[0]] if hits else None

    found = [find(leaf) if entries else None for leaf in tree.leaves]
    if unused and tree.leaves:
        raise ValueError(
            f"shardings= has an entry at {'/'.join(next(iter(unused)))!r}, where the "
            "tree has no array. It must be the tree's structure or a prefix of it, "
            f"with entries such as {'/'.join(tree.leaves[0].addresses[0])!r}."
        )
    return found


def own_sharding(value: Any) -> Any:
    """The sharding that an array or a shape was given, as opposed to a default."""
    if is_traced(value):
        sharding = jax.typeof(value).sharding
        return sharding if is_explicit(sharding) else None
    if isinstance(value, jax.Array):
        return value.sharding if value.committed else None
    return getattr(value, "sharding", None)


def on_devices(sharding: Any) -> Any:
    """A sharding from a trace, on the mesh in force. None if it can have no devices."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    if PartitionSpec.UNCONSTRAINED in sharding.spec:
        axes = (
            None if each is PartitionSpec.UNCONSTRAINED else each
            for each in sharding.spec
        )
        sharding = NamedSharding(sharding.mesh, PartitionSpec(*axes))
    if not isinstance(sharding.mesh, AbstractMesh):
        return sharding
    mesh = current_mesh()
    if mesh is None:
        return sharding if is_tracing() else None
    return NamedSharding(mesh, sharding.spec)


def declared(leaf: Leaf, own: Any = None) -> Any:
    """What Flax's partitioning metadata asks for, under the mesh in force."""
    if leaf.partitioning is None:
        return None
    try:
        sharding = leaf.partitioning(current_mesh())
    except ValueError as error:
        raise in_context(error, f"The partitioning metadata of {leaf.path!r}") from None
    # nnx.vmap adds an axis without naming it. The array's own sharding has it right.
    is_short = isinstance(sharding, NamedSharding) and len(sharding.spec) < len(
        leaf.shape
    )
    return own if is_short and isinstance(own, NamedSharding) else sharding


def replicated(mesh: Any = None) -> Any:
    mesh = current_mesh() if mesh is None else mesh
    return None if mesh is None else NamedSharding(mesh, PartitionSpec())


def first_given(leaf: Leaf, *shardings: Any) -> Any:
    """The first sharding that is not None, checked against the leaf's shape."""
    sharding = next((each for each in shardings if each is not None), None)
    if sharding is not None:
        try:
            if isinstance(sharding, NamedSharding):
                sharding.check_compatible_aval(leaf.shape)
            sharding.shard_shape(leaf.shape)
        except ValueError as error:
            raise ValueError(
                f"{leaf.path!r}, of shape {leaf.shape}, cannot have the sharding "
                f"{getattr(sharding, 'spec', sharding)}. Give it one of its own in "
                f"shardings=. {error}"
            ) from None
    return sharding
