"""WeightNormPlan the shardings that traced code asks for to the leaves that they reach.

Programs run without those requests, and each finished leaf gets its own.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jinit._engine.ops import ELEMENTWISE
from jinit._engine.values import Value


def with_sharding(value: Any, sharding: Any) -> Any:
    if isinstance(sharding, jax.Device):
        sharding = jax.sharding.make_single_device_sharding(sharding)
    # A placeholder must stay the same object, since it is found by identity.
    is_placeholder = value is None or (value.node is None and value.data is None)
    if is_placeholder or not isinstance(sharding, Sharding):
        return value
    return dataclasses.replace(value, sharding=sharding)


def stacked_sharding(sharding: Any) -> Any:
    if not isinstance(sharding, NamedSharding):
        return sharding
    return NamedSharding(sharding.mesh, PartitionSpec(None, *sharding.spec))


def _requests(equation: Any, inputs: Sequence[Value]) -> Sequence[Any]:
    name, params = equation.primitive.name, equation.params
    if name in ELEMENTWISE:
        shape = equation.outvars[0].aval.shape
        alike = (each.sharding for each in inputs if each.shape == shape)
        return [sharding for sharding in alike if sharding is not None][:1]
    if name == "transpose" and isinstance(inputs[0].sharding, NamedSharding):
        mesh, axes = inputs[0].sharding.mesh, dict(enumerate(inputs[0].sharding.spec))
        spec = PartitionSpec(*map(axes.get, params["permutation"]))
        return [NamedSharding(mesh, spec)]
    if name == "shard_map":
        return [NamedSharding(params["mesh"], spec) for spec in params["out_specs"]]
    if name in ("sharding_constraint", "reshard", "mesh_cast"):
        return [params.get("sharding", params.get("dst_sharding"))]
    listed: Sequence[Any] = params.get("devices") or params.get("out_shardings") or ()
    return listed


def with_requested_shardings(
    equation: Any, inputs: Sequence[Value], results: Sequence[Any]
) -> list[Any]:
    requests = _requests(equation, inputs)
    if len(requests) != len(results):
        return list(results)
    return [with_sharding(*pair) for pair in zip(results, requests, strict=True)]
