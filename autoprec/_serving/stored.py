"""Runs a program that was traced for wide parameters on stored ones.

A stored weight goes through moves, calls and loops as it is, and is widened only for the op that
reads it. Widening it up front would copy a whole stack of scanned layers for each token.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._formats.bilinear import Bilinear, sharded_like
from autoprec._formats.dots import arrange
from autoprec._formats.matmul import Matmul
from autoprec._policy import safety
from autoprec._policy.dtypes import F32
from autoprec._serving.moves import sources


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["values", "scales"],
    meta_fields=["rounded", "dtype"],
)
@dataclasses.dataclass(frozen=True)
class Stored:
    """An array of type `dtype` that holds `values * scales`, rounded to the 16-bit `rounded`."""

    values: Any
    scales: Any  # None if the values have 16 bits already.
    rounded: np.dtype
    dtype: np.dtype

    def unscaled(self) -> "Stored":
        """Returns the same array with 16-bit values."""
        if self.scales is None:
            return self
        values = (self.values.astype(F32) * self.scales).astype(self.rounded)
        return dataclasses.replace(self, values=values, scales=None)


def run(jaxpr: Any, *operands: Any) -> list[Any]:
    """Returns a jaxpr's results, as arrays. Any operand may be `Stored`."""
    return _arrays(_jax.evaluate(jaxpr, operands, _apply))


def _arrays(operands: Sequence[Any]) -> list[Any]:
    return [x.unscaled().values.astype(x.dtype) if isinstance(x, Stored) else x for x in operands]


def _apply(eqn: Any, operands: list[Any]) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    if not any(isinstance(x, Stored) for x in operands):
        return _jax.bind(eqn, operands)
    if name in _CALLS and _can_rebuild(params):
        return _CALLS[name](params, operands)
    x, *rest = operands
    if name == "convert_element_type" and params["new_dtype"] in (F32, x.rounded):
        if params["sharding"] is None and not params["weak_type"]:
            return [dataclasses.replace(x, dtype=params["new_dtype"])]
    elif safety.has(eqn, safety.TAKES):
        return _move(eqn, x, rest)
    elif name == "dot_general":
        return _dot(eqn, operands)
    elif name == _jax.CUSTOM_JVP:
        return _custom_jvp(eqn, operands)
    return _jax.bind(eqn, _arrays(operands))


def _move(eqn: Any, x: Stored, indices: Sequence[Any]) -> list[Stored]:
    if eqn.primitive.name in ("transpose", "pvary"):
        return [jax.tree.map(lambda array: _jax.bind(eqn, [array])[0], x)]
    # Explicit shardings forbid the slices below, and another device may have other scales.
    if eqn.outvars[0].aval.sharding.mesh.explicit_axes or safety.has(eqn, safety.GATHERS):
        x = x.unscaled()
    if x.scales is None or eqn.primitive.name == "sharding_constraint":
        return [dataclasses.replace(x, values=y) for y in _jax.bind(eqn, [x.values, *indices])]

    def compact(scales: jax.Array) -> jax.Array:
        for axis, group in enumerate(sources(eqn)):
            if group and scales.shape[axis] and all(x.scales.shape[i] == 1 for i in group):
                scales = lax.slice_in_dim(scales, 0, 1, axis=axis)
        return scales

    # The scales carry what a gather gives out of bounds. XLA never stores their broadcast.
    fill = {"fill_value": 1} if "fill_value" in eqn.params else {}
    values = _jax.bind(eqn, [x.values, *indices], **fill)
    scales = _jax.bind(eqn, [jnp.broadcast_to(x.scales, x.values.shape), *indices])
    return [Stored(v, compact(s), x.rounded, x.dtype) for v, s in zip(values, scales, strict=True)]


def _dot(eqn: Any, operands: list[Any]) -> list[Any]:
    """Scales the result. XLA's kernels widen 8 bits as they read them, but take no scales."""
    side, out = int(isinstance(operands[1], Stored)), eqn.outvars[0].aval
    x, shapes = operands[side], (eqn.invars[0].aval.shape, eqn.invars[1].aval.shape)
    op = Bilinear.of(Matmul(eqn.primitive, eqn.params, shapes))
    if (
        x.scales is None
        or out.sharding.spec.unreduced
        or any(x.scales.shape[i] != 1 for i in op.summed(side))
    ):
        return _jax.bind(eqn, _arrays(operands))
    operands[side] = x.values.astype(x.dtype)
    (sums,) = _jax.bind(eqn, _arrays(operands), preferred_element_type=F32)

    def scale(sums: jax.Array, scales: jax.Array) -> jax.Array:
        return (sums * arrange(scales, op.axes[side], op.axes[2])).astype(out.dtype)

    return [sharded_like(out, scale)(sums, x.scales)]


def _custom_jvp(eqn: Any, operands: list[Any]) -> list[Any]:
    """Autocast makes such calls itself, so weights enter them. Only the rule gets wide ones."""
    call = jax.custom_jvp(lambda operands: run(eqn.params["call_jaxpr"], *operands))
    call.defjvp(functools.partial(jax.jvp, lambda operands: _jax.bind(eqn, _arrays(operands))))
    return call(operands)


def _can_rebuild(params: dict[str, Any]) -> bool:
    """`lax` cannot spell a choice by platform again, nor a loop whose predicate `vmap` batched."""
    is_batched = "cond_jaxpr" in params and params["cond_jaxpr"].out_avals[0].shape
    return not is_batched and params.get("branches_platforms") is None


def _jit(params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
    def placed(values: Sequence[Any], shardings: Sequence[Any]) -> list[Any]:
        return [
            lax.with_sharding_constraint(x, sharding)
            if isinstance(sharding, jax.sharding.Sharding) and not isinstance(x, Stored)
            else x
            for x, sharding in zip(values, shardings, strict=True)
        ]

    results = _jax.evaluate(params["jaxpr"], placed(operands, params["in_shardings"]), _apply)
    return placed(results, params["out_shardings"])


def _checkpoint(params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
    return jax.checkpoint(lambda: run(params["jaxpr"], *operands), policy=params["policy"])()


def _scan(params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
    consts, carries = _jax.scan_arity(params)

    def step(carry: list[Any], rows: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        results = run(params["jaxpr"], *operands[:consts], *carry, *rows)
        return results[:carries], results[carries:]

    def stacked(x: Any) -> Any:  # The steps may share their scales.
        return jnp.broadcast_to(x, (params["length"], *x.shape[1:]))

    start = _arrays(operands[consts : consts + carries])
    stacks = [
        jax.tree.map(stacked, x) if isinstance(x, Stored) else x
        for x in operands[consts + carries :]
    ]
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, results = lax.scan(step, start, stacks, **options)
    return [*carry, *results]


def _while(params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
    first = params["cond_nconsts"]
    last = first + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: run(params["cond_jaxpr"], *operands[:first], *carry)[0],
        lambda carry: run(params["body_jaxpr"], *operands[first:last], *carry),
        _arrays(operands[last:]),
    )


def _shard_map(params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
    def spec_of(x: Any, spec: Any) -> Any:
        if not isinstance(x, Stored):
            return spec
        # An axis that shares one scale has nothing to split.
        shape = np.shape(x.scales)
        split = (axis if size > 1 else None for axis, size in zip(spec, shape, strict=False))
        return dataclasses.replace(x, values=spec, scales=jax.P(*split) if shape else None)

    return jax.shard_map(
        functools.partial(run, params["jaxpr"]),
        mesh=params["mesh"],
        in_specs=tuple(map(spec_of, operands, params["in_specs"])),
        out_specs=list(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*operands)


def _cond(params: dict[str, Any], operands: Sequence[Any]) -> list[Any]:
    branches = [functools.partial(run, branch, *operands[1:]) for branch in params["branches"]]
    return lax.switch(operands[0], branches)


_CALLS = {
    _jax.JIT: _jit,
    _jax.CHECKPOINT: _checkpoint,
    "scan": _scan,
    "while": _while,
    "cond": _cond,
    "shard_map": _shard_map,
}
