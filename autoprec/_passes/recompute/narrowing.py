"""Casts a chain, with its safe ops in 16 bits where the policy asks for that.

By now the whole chain is known, so no look-ahead is needed to tell a GELU, which may be narrow,
from the start of a softmax, which may not.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.values import Value, pinned
from autoprec._facts.pasts import Past
from autoprec._jax import Array, Eqn, dtype_of
from autoprec._passes.fragments import Fragment
from autoprec._passes.program import Replacement, replacement, site_of
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE, F32

_SAFE = {(safety.ACTIVATION, x) for x in (safety.POINTWISE, safety.SUM, safety.LINEAR, safety.MOVE)}
_DECIDES = safety.COMPARES | safety.JUMPS | safety.PICKS


@_jax.cache
def narrowable(fragment: Fragment) -> set[Eqn]:
    """Returns the safe ops that lead to no sensitive maths or decision, and follow no reduction."""
    jaxpr = fragment.jaxpr
    entries = {eqn: fragment.op(eqn).entry for eqn in jaxpr.eqns}
    active = {var for var, x in zip(jaxpr.invars, fragment.pasts, strict=True) if x.activation}
    after, before, found = set[Any](), set[Any](), set[Eqn]()
    for eqn, entry in entries.items():
        operands = _jax.variables(eqn.invars)
        if not active.isdisjoint(operands):
            active.update(eqn.outvars)
        if entry.kind in (safety.REDUCTION, safety.CALL) or not after.isdisjoint(operands):
            after.update(eqn.outvars)
    for eqn, entry in reversed(entries.items()):
        wide = entry.rule == safety.FULL or entry.traits & _DECIDES
        if wide or any(var in before or var in after for var in eqn.outvars):
            before.update(_jax.variables(eqn.invars))
        elif (entry.rule, entry.kind) in _SAFE and eqn.outvars[0] in active:
            found.add(eqn)
    return {eqn for eqn in found if dtype_of(eqn.outvars[0].aval) in CASTABLE}


def run(fragment: Fragment, narrow: set[Eqn], dtype: np.dtype, *arrays: Array) -> list[Any]:
    """Returns the fragment's results as they are computed, with the ops in `narrow` in `dtype`."""

    def apply(eqn: Eqn, operands: list[Value]) -> list[Value]:
        op = fragment.op(eqn, operands)
        if eqn not in narrow:
            return fragment.caster.bind(op)
        mark = op.site.mark(op.entry.rule, op.entry.why)
        if op.entry.kind != safety.MOVE:
            with jax.named_scope(mark):
                op = op._replace(operands=_broadcast(operands))
        return fragment.caster.emit(op, mark, dtype, op.result_avals())

    inputs = list(map(Value, arrays, (var.aval for var in fragment.jaxpr.invars), fragment.pasts))
    return [value.data for value in _jax.evaluate(fragment.jaxpr, inputs, apply, constant=Value)]


def residual_sum(caster: Caster, add: Eqn, dtype: np.dtype) -> Eqn:
    """Returns the equation that runs a sum of two layers' results in `dtype`."""
    site, entry = site_of(add), safety.lookup("add", site_of(add).policy.ops)

    def run(addends: list[Value]) -> list[Value]:
        op, mark = Op.of(add, addends, site), site.mark(entry.rule, entry.why)
        [total] = caster.emit(op, mark, dtype, op.result_avals())
        with jax.named_scope(mark):
            return [Value(pinned(total.data) if site.is_plain else total.data, total.aval)]

    return replacement(add, add.invars, add.outvars, Replacement(run))


def _broadcast(operands: Sequence[Value]) -> list[Value]:
    """The backward pass sums over a broadcast, which must happen in float32."""
    shape = jnp.broadcast_shapes(*(value.aval.shape for value in operands))
    like = next((value for value in operands if value.aval.shape == shape), operands[-1]).data

    def full(value: Value) -> Value:
        if value.dtype not in CASTABLE or value.aval.shape == shape:
            return value
        array = _jax.broadcast(jnp.asarray(value.read(F32)), shape, like)
        return Value(
            array, jax.typeof(array).update(dtype=value.dtype), Past(value.past.activation)
        )

    return list(map(full, operands))
