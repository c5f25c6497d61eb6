"""A tree of arrays as a checkpoint: its paths are the names, and its layout is ours.

A leaf is copied as it is, unless it is a kernel under another library's name. Then the
two libraries' layers say how its axes map.
"""

import re
from collections import Counter

from jinit._checkpoints import converting
from jinit._checkpoints.checkpoint import Checkpoint
from jinit._checkpoints.converting import MisfitError, is_matrix, is_square
from jinit._checkpoints.files import as_lazy
from jinit._checkpoints.lazy import Lazy
from jinit._checkpoints.names import leaf_name
from jinit._model.reading import read_params
from jinit._model.tree import Tree
from jinit._params import aliases, stock
from jinit._params.param import Param, spec_of
from jinit._params.paths import parent_of
from jinit._params.spec import Spec

# A flattened dict of variables has the collection in each of its keys.
_COLLECTION = re.compile("^(params|batch_stats|constants)/")


def tree_as_checkpoint(source: object) -> Checkpoint:
    """A tree's arrays as a source, without random streams, caches and optimizers."""
    tree = Tree(source)
    leaves = [leaf for leaf in tree.leaves if not leaf.is_transient]
    if not leaves:
        raise TypeError(
            f"The source, a {type(source).__name__}, holds no arrays. Pass a tree of "
            "arrays. For a file or PyTorch's tensors, pass "
            "jinit.checkpoint(source, layout='torch')."
        )
    leaves_per_module = Counter(parent_of(leaf.path) for leaf in leaves)
    paths = {leaf.path for leaf in leaves}
    # These need their collection, to tell them from a parameter.
    repeated = {path for path in paths if _COLLECTION.sub("", path) in paths}
    tensors = {}
    for leaf in leaves:
        # The paths of a tie share one tensor, by which they are known to be equal.
        tensor = as_lazy(leaf.value)
        for path in leaf.paths:
            name = path if path in repeated else _COLLECTION.sub("", path)
            # Restored without a target, a box of Flax is a dict {"value": array}.
            if leaves_per_module[parent_of(path)] == 1:
                name = name.removesuffix("/value")
            tensors[name] = tensor
    return Checkpoint("a tree", tensors, params=read_params(tree))


def is_named_alike(name: str, leaf: Param) -> bool:
    """False for a kernel or a table whose name ends otherwise than our leaf's."""
    theirs = leaf_name(name)
    is_weight = theirs in aliases.KERNEL + aliases.EMBEDDING
    return theirs == leaf_name(leaf.path.removesuffix("/value")) or not is_weight


def _axes_are_clear(name: str, theirs: Spec, leaf: Param, ours: Spec) -> bool:
    """Whether two libraries' kernels are known well enough to map one to the other."""
    if theirs.cell or ours.cell:
        return False
    # A `weight` that belongs to no known layer may lie either way.
    if theirs.inferred and leaf_name(name) == "weight":
        return False
    if ours.inferred and is_square(ours):
        return leaf_name(leaf.path) in ("kernel", "w")
    if converting.is_transposed(ours.weight):
        is_mirrored = theirs.weight.flipped or ours.weight.flipped
        return not is_mirrored and not (theirs.inferred and is_square(ours))
    return True


def from_tree(
    source: Checkpoint, name: str, tensor: Lazy, leaf: Param, spec: Spec
) -> Lazy:
    """Gives one layer of the tree's leaf `name` the axes of `spec`."""
    if not is_matrix(spec) and tensor.ndim != len(spec.weight.shape):
        return converting.converted(tensor, spec, "flax")
    if not is_matrix(spec) or is_named_alike(name, leaf):
        return tensor

    theirs = Spec("other", "other", stock.plain(tensor.shape), inferred=True)
    if name in source.params:
        theirs = spec_of(source.params[name])
    if not _axes_are_clear(name, theirs, leaf, spec):
        raise MisfitError(
            "it is another library's kernel, and nothing says how its axes map to "
            "ours. Pass the arrays as jinit.checkpoint(arrays, layout=...)"
        )
    if theirs.role == "embedding":  # as a head
        return converting.converted(tensor, spec, "torch")
    if theirs.weight.has_axes and theirs.weight.shape == tensor.shape:
        kernel = converting.merged_in_flax_order(tensor, theirs.weight)
        return converting.from_flax_order(kernel, spec.weight)
    is_weight = leaf_name(name) == "weight"
    return converting.converted(tensor, spec, "torch" if is_weight else "flax")
