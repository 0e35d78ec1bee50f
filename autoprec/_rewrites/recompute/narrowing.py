"""Casts a chain, with its safe ops in 16 bits where the policy asks for that.

By now the whole chain is known, so no look-ahead is needed to tell a GELU, which may be narrow,
from the start of a softmax, which may not.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn

from autoprec import _jax
from autoprec._cast.values import CASTABLE, Past, Value, dtype_of
from autoprec._policy import safety
from autoprec._policy.dtypes import F32
from autoprec._rewrites.window import Window

_SAFE = {(safety.ACTIVATION, x) for x in (safety.POINTWISE, safety.SUM, safety.LINEAR, safety.MOVE)}
_DECIDES = (safety.COMPARES | safety.JUMPS | safety.PICKS) - {"select_n"}


def narrowable(window: Window) -> set[JaxprEqn]:
    """Returns the safe ops that lead to no sensitive maths or decision, and follow no reduction."""
    jaxpr = window.jaxpr
    entries = {eqn: window.op(eqn, ()).entry for eqn in jaxpr.eqns}
    active = {var for var, x in zip(jaxpr.invars, window.inputs, strict=True) if x.activation}
    after, before, found = set[Any](), set[Any](), set[JaxprEqn]()
    for eqn, entry in entries.items():
        operands = _jax.variables(eqn.invars)
        if not active.isdisjoint(operands):
            active.update(eqn.outvars)
        if entry.kind in (safety.REDUCTION, safety.CALL) or not after.isdisjoint(operands):
            after.update(eqn.outvars)
    for eqn, entry in reversed(entries.items()):
        wide = entry.rule == safety.FULL or eqn.primitive.name in _DECIDES
        if wide or any(var in before or var in after for var in eqn.outvars):
            before.update(_jax.variables(eqn.invars))
        elif (entry.rule, entry.kind) in _SAFE and eqn.outvars[0] in active:
            found.add(eqn)
    return {eqn for eqn in found if dtype_of(eqn.outvars[0].aval) in CASTABLE}


def run(window: Window, narrow: set[JaxprEqn], dtype: np.dtype, *arrays: Any) -> list[Any]:
    """Returns the window's results as they are computed, with the ops in `narrow` in `dtype`."""

    def apply(eqn: JaxprEqn, operands: list[Value]) -> list[Value]:
        op = window.op(eqn, operands)
        if eqn not in narrow:
            return window.caster.bind(op)
        mark = op.site.mark(op.entry.rule, op.entry.why)
        if op.entry.kind != safety.MOVE:
            with jax.named_scope(mark):
                op = op._replace(operands=_broadcast(operands))
        return window.caster.emit(op, mark, dtype, op.result_avals())

    inputs = [Value(x, i.aval, i.past) for x, i in zip(arrays, window.inputs, strict=True)]
    return [value.data for value in _jax.evaluate(window.jaxpr, inputs, apply, constant=Value)]


def _broadcast(operands: Sequence[Value]) -> list[Value]:
    """The backward pass sums over a broadcast, which must happen in float32."""
    shape = jnp.broadcast_shapes(*(value.aval.shape for value in operands))
    like = next((value for value in operands if value.aval.shape == shape), operands[-1]).data

    def full(value: Value) -> Value:
        if (
            value.dtype not in CASTABLE
            or value.aval.shape == shape
            or not _jax.is_tracer(value.data)
        ):
            return value
        array = _jax.broadcast(value.read(F32), shape, like)
        return Value(
            array, jax.typeof(array).update(dtype=value.dtype), Past(value.past.activation)
        )

    return list(map(full, operands))
