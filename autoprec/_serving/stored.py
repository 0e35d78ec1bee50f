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
from autoprec._jax import AnyJaxpr, Eqn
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


def run(jaxpr: AnyJaxpr, *operands: Any) -> list[Any]:
    """Returns a jaxpr's results, as arrays. Any operand may be `Stored`."""
    return _arrays(_jax.evaluate(jaxpr, operands, _apply))


def _array(x: Any) -> Any:
    return x.unscaled().values.astype(x.dtype) if isinstance(x, Stored) else x


def _arrays(operands: Sequence[Any]) -> list[Any]:
    return list(map(_array, operands))


def _apply(eqn: Eqn, operands: list[Any]) -> Sequence[Any]:
    name, params = eqn.primitive.name, eqn.params
    if not any(isinstance(x, Stored) for x in operands):
        return _jax.bind(eqn, operands)
    if name == _jax.JIT:
        return _jit(eqn, operands)
    if _jax.can_rebind(eqn):
        return _call(eqn, operands)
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


def _move(eqn: Eqn, x: Stored, indices: Sequence[Any]) -> list[Stored]:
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


def _dot(eqn: Eqn, operands: list[Any]) -> list[Any]:
    """Scales the result. XLA's kernels widen 8 bits as they read them, but take no scales."""
    side, out = int(isinstance(operands[1], Stored)), eqn.outvars[0].aval
    x, op = operands[side], Bilinear.of(Matmul.of(eqn))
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


def _custom_jvp(eqn: Eqn, operands: list[Any]) -> list[Any]:
    """Autocast makes such calls itself, so weights enter them. Only the rule gets wide ones."""
    call = jax.custom_jvp(lambda operands: run(_jax.called(eqn), *operands))
    call.defjvp(functools.partial(jax.jvp, lambda operands: _jax.bind(eqn, _arrays(operands))))
    return call(operands)


def _jit(eqn: Eqn, operands: Sequence[Any]) -> list[Any]:
    def placed(x: Any, sharding: Any) -> Any:
        is_free = sharding is None or isinstance(x, Stored)
        return x if is_free else lax.with_sharding_constraint(x, sharding)

    ins, outs = _jax.jit_shardings(eqn)
    results = _jax.evaluate(_jax.called(eqn), list(map(placed, operands, ins)), _apply)
    return list(map(placed, results, outs))


def _call(eqn: Eqn, operands: Sequence[Any]) -> Sequence[Any]:
    """A body returns arrays, so what a loop carries must start as one."""
    bodies = _jax.to_run(eqn)
    carried = {body.operands[i] for body in bodies for i in body.carries}
    operands = [_array(x) if i in carried else x for i, x in enumerate(operands)]
    runs = [lambda args, *_, body=body: (run(body.jaxpr, *args), None) for body in bodies]
    return _jax.rebind(eqn, runs, operands)[0]
