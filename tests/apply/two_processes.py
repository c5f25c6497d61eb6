"""One of two processes that initialize a model together, and that model."""

import sys
from unittest import mock

import jax
import numpy as np
from flax import linen as nn
from jax.experimental import multihost_utils
from safetensors.numpy import save_file

import jinit
from jinit._checkpoints import files
from tests.helpers import by_path, scanned

X = np.ones((8, 16), "f4")
RULES = [
    ("plain/kernel", jinit.blend("he_uniform", 0.5, 0.5)),
    ("logical/kernel", jinit.orthogonal()),
    ("**", jinit.lecun_normal()),
]
DEFAULT = nn.initializers.lecun_normal()


class Layer(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return nn.Dense(
            16, False, kernel_init=nn.with_partitioning(DEFAULT, (None, "b"))
        )(x), None


class Partitioned(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(
            16, kernel_init=nn.with_partitioning(DEFAULT, ("a", "b")), name="plain"
        )(x)
        logical = nn.with_logical_partitioning(DEFAULT, ("embed", "hidden"))
        x = nn.Dense(16, False, kernel_init=logical, name="logical")(x)
        return scanned(Layer, 8, metadata_params={nn.PARTITION_NAME: "a"})(
            name="stack"
        )(x)


def main(address, folder, rank):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        initialization_timeout=120,
        coordinator_bind_address=address,
    )
    mesh = jax.make_mesh((2, 2), ("a", "b"), (jax.sharding.AxisType.Auto,) * 2)
    for number, rules in enumerate(((), RULES)):
        with jax.set_mesh(mesh), nn.logical_axis_rules([("hidden", "b")]):
            variables = jinit.init(jax.random.key(0), Partitioned(), X, rules=rules)
        kernel = variables["params"]["plain"]["kernel"].value
        assert [shard.data.shape for shard in kernel.addressable_shards] == [(8, 8)] * 2
        gathered = multihost_utils.process_allgather(variables, tiled=True)
        np.savez(f"{folder}/{rank}_{number}.npz", **by_path(gathered))
    loads_only_its_share(mesh, f"{folder}/{rank}.safetensors")


def loads_only_its_share(mesh, file):
    weight = np.arange(64, dtype="f4").reshape(8, 8)
    save_file({"weight": weight}, file)
    rules = {"**": jinit.copy_from(jinit.checkpoint(file, layout="torch"))}
    shapes = {"kernel": jax.ShapeDtypeStruct((8, 8), np.float32)}
    with (
        mock.patch.object(files, "store", wraps=files.store) as store,
        jax.set_mesh(mesh),
    ):
        loaded = jinit.reinit(
            jax.random.key(0), shapes, rules, shardings=jax.P("a", "b")
        )
    assert [call.args[1].size for call in store.call_args_list] == [16, 16]
    gathered = multihost_utils.process_allgather(loaded["kernel"], tiled=True)
    np.testing.assert_array_equal(gathered, weight.T)


if __name__ == "__main__":
    main(*sys.argv[1:])
