"""Runs a kernel on each device's shard, however the compiler decides to shard its operands.

JAX's `custom_partitioning` alone needs a concrete mesh, which an export may lack, and writes an
address into the program, so that the persistent compilation cache never hits.
"""

import dataclasses
import functools
import hashlib
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src import custom_partitioning, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lib import xla_client
from jax._src.lib.mlir import ir

from autoprec._jax.lowering import elsewhere
from autoprec._jax.types import Array, Primitive

_partitioned_p = Primitive("autoprec_partitioned")
_DEVICES = "devices"

# `local(psum, *shards)`, where `psum(x, names)` adds up the shards along those dimensions.
Local = Callable[..., Sequence[Array]]


def on_each_shard(
    local: Local,
    arrays: Sequence[Array],
    dims: tuple[Sequence[Sequence[str]], Sequence[Sequence[str]]],
    free: Mapping[str, str],
    sizes: Mapping[str, int],
) -> list[Array]:
    """Returns `local` of each shard. The first array's sharding decides that of all others.

    Args:
        local: What each device runs.
        arrays: Its operands.
        dims: Each dimension of each operand and of each result, as a sharding rule spells it.
        free: The dimensions along which it may be split, each with the name that it is split by.
        sizes: Those of the rule's factors that the shapes leave open.
    """
    rule = " -> ".join(", ".join(map(" ".join, side)) for side in dims)
    named: Any = [[[free.get(dim) for dim in names] for names in side] for side in dims]
    if (typed := jax.typeof(arrays[0]).sharding).mesh.explicit_axes:
        split = {name: x for name, x in zip(named[0][0], typed.spec, strict=False) if name}
        given, out = ([jax.P(*map(split.get, names)) for names in side] for side in named)

        def psum(x: Array, names: Collection[str]) -> Array:
            return lax.psum(x, tuple(jax.tree.leaves([split.get(name) for name in names])))

        mapped = jax.shard_map(
            lambda xs: list(local(psum, *xs)),
            mesh=typed.mesh,
            in_specs=(given,),
            out_specs=out,
            check_vma=False,
        )
        return mapped(jax.sharding.reshard([*arrays], [typed.update(spec=x) for x in given]))

    @jax.jit  # It holds any constants, which JAX's partitioner does not take.
    def whole(*xs: Array) -> Sequence[Array]:
        return local(lambda x, _: x, *xs)

    def partition(_: Any, operands: Any, results: Any) -> tuple[Any, ...]:
        tiles = _Tiles(operands[0], named[0][0])
        given, out = (tuple(map(tiles.sharding, side)) for side in named)
        mesh = jax.sharding.AbstractMesh((tiles.count,), (_DEVICES,))
        return mesh, functools.partial(local, tiles.psum), list(out), given

    call: Any = custom_partitioning.custom_partitioning(lambda *xs: list(whole(*xs)))
    call.def_partition(
        partition,
        infer_sharding_from_operands=lambda *args: partition(*args)[2],
        decode_shardings=False,
        sharding_rule=rule,
        **sizes,
    )
    [eqn] = jax.make_jaxpr(call)(*arrays).eqns
    return _partitioned_p.bind(*arrays, call=_Call(eqn, whole, repr((rule, named))))


class _Tiles:
    """Which device holds which part of an array, along the named dimensions that divide evenly."""

    def __init__(self, operand: Any, names: Sequence[str]) -> None:
        self._like, self.count = operand.sharding, operand.sharding.num_devices
        hlo = operand.sharding._to_xla_hlo_sharding(operand.ndim)
        self._grid, self._kept = np.arange(self.count), dict[str, int]()
        if hlo.is_tiled() and not hlo.is_replicated():
            self._grid = np.reshape(hlo.tile_assignment_devices(), hlo.tile_assignment_dimensions())
            parts = enumerate(zip(names, operand.shape, self._grid.shape, strict=False))
            self._kept = {name: i for i, (name, n, m) in parts if name and n % m == 0}

    def _along(self, names: Sequence[str]) -> np.ndarray:
        """Returns the devices by these dimensions, and last by whatever else tells them apart."""
        first = [self._kept[name] for name in names if name in self._kept]
        shape = [self._grid.shape[self._kept[x]] if x in self._kept else 1 for x in names]
        return np.moveaxis(self._grid, first, range(len(first))).reshape(*shape, -1)

    def sharding(self, names: Sequence[str]) -> Any:
        grid, proto = self._along(names), xla_client.OpSharding()
        proto.type = xla_client.OpSharding.Type.REPLICATED
        if (copies := grid.shape[-1]) < self.count:
            proto.type = xla_client.OpSharding.Type.OTHER
            proto.tile_assignment_dimensions = grid.shape if copies > 1 else grid.shape[:-1]
            proto.tile_assignment_devices = grid.ravel().tolist()
            proto.replicate_on_last_tile_dim = copies > 1
        return sharding_impls.GSPMDSharding(self._like._device_assignment, proto)

    def psum(self, x: Array, names: Collection[str]) -> Array:
        grid = self._along(list(names))
        groups = grid.reshape(math.prod(grid.shape[:-1]), -1).T.tolist()
        return lax.psum(x, _DEVICES, axis_index_groups=groups) if len(groups[0]) > 1 else x


@dataclasses.dataclass(frozen=True, eq=False)
class _Call:
    """JAX's own equation, the function that it splits, and how."""

    eqn: Any
    whole: Any
    text: str


def with_some_devices(ctx: Any) -> Any:
    """Returns a lowering context that names devices. A partitioner only counts them."""
    module, axes = ctx.module_context, ctx.module_context.axis_context
    if not isinstance(axes, sharding_impls.ShardingContext) or axes.device_assignment:
        return ctx
    devices = ((module.backend or jax).devices()[0],) * axes.num_devices
    context = sharding_impls.ShardingContext(axes.num_devices, devices)
    return ctx.replace(module_context=module.replace(axis_context=context))


def _lower(ctx: Any, *operands: Any, call: _Call) -> Any:
    rule = custom_partitioning._custom_partitioning_lowering_rule
    results = rule(ctx, *operands, **call.eqn.params)
    attributes, callbacks = results[0].owner.attributes, custom_partitioning._sharding_callbacks
    shapes = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in ctx.avals_in]
    platforms = tuple(ctx.module_context.platforms)
    lowered = elsewhere(
        lambda: call.whole.trace(*shapes).lower(lowering_platforms=platforms).as_text()
    )
    # The name stands for all that the callback will add to the program.
    content = repr((lowered, call.text, platforms, ctx.module_context.axis_context.num_devices))
    name = f"autoprec_{hashlib.sha256(content.encode()).hexdigest()}"
    callback = callbacks.pop(attributes["backend_config"].value.encode())
    ctx.module_context.add_keepalive(callbacks.setdefault(name.encode(), callback))
    attributes["backend_config"] = ir.StringAttr.get(name)
    return results


_partitioned_p.multiple_results = True
_partitioned_p.def_abstract_eval(lambda *_, call: [var.aval for var in call.eqn.outvars])
mlir.register_lowering(_partitioned_p, _lower)


def fitted(sharding: Any, shape: tuple[int, ...]) -> Any:
    """Returns a sharding with those axes whole that its devices could not share evenly."""
    if not isinstance(sharding, jax.NamedSharding):
        return sharding
    counts = (math.prod(map(sharding.mesh.shape.get, jax.tree.leaves(x))) for x in sharding.spec)
    axes = zip(sharding.spec, counts, shape, strict=False)
    return sharding.update(spec=jax.P(*(None if size % n else names for names, n, size in axes)))
