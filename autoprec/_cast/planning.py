"""Decides what a chain's backward pass is given, and which of its gradients are narrow."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Sequence

import numpy as np
from jax import lax

from autoprec._cast.backward import Plan
from autoprec._cast.chains import Op
from autoprec._cast.replay import Program, Slot
from autoprec._cast.values import NARROW, Value, size_of
from autoprec._policy import safety
from autoprec._policy.dtypes import F32

_SHRINKS = 16  # A reduction is worth saving if it is this many times smaller than its operand.


def plan(
    program: Program,
    ops: Sequence[Op],
    narrow: set[Op],
    slot: Callable[[Op | Value], Slot],
    dtype: np.dtype,
    activation_dtype: np.dtype,
) -> Plan:
    """Returns how to differentiate a chain.

    Args:
        program: The chain.
        ops: Its ops, with the one that makes its result last.
        narrow: Those that run in 16 bits.
        slot: Finds an op's result, or a value, in `program`.
        dtype: The dtype in which its consumer reads it.
        activation_dtype: The dtype of its safe ops.
    """
    wide = [op for op in ops if op not in narrow]
    uses = collections.Counter(operand for op in ops for operand in op.operands)
    centred = tuple(
        (slot(difference), slot(op))
        for op in wide
        if (difference := _centred_factor(op)) and uses[difference] == 1
    )
    rounded, rectified = set(), None
    if dtype in NARROW:
        # The gradient of a matmul's result is narrow anyway. If the bias sums that same array,
        # XLA has no float32 copy to write out.
        rounded = {slot(op) for op in wide if _adds_bias(op)}
        last = ops[-1]
        if last.callee and last.callee.is_relu and (x := last.operands[0]).aval.shape:
            # Exact, unless a skip connection adds to the gradient. Then XLA stores half as much.
            rounded.add(slot(x))
            if not (x.step and x.step.saves):  # Nothing else needs what `x` was made from.
                rectified = slot(x)
    # XLA fuses a softmax before a matmul into one kernel, unless its statistics have other users.
    softmax = dtype in NARROW and any(op.primitive is lax.reduce_max_p for op in ops)
    saved = () if softmax else tuple(slot(op) for op in ops if _is_statistic(op))
    # Given its statistics, a norm is one cheap pass over a 16-bit array that is saved anyway.
    rebuilt = bool(saved) and rectified is None and activation_dtype in NARROW
    return Plan(program, dtype, saved, frozenset(rounded), rectified, centred, rebuilt)


def _is_statistic(op: Op) -> bool:
    """Returns whether `op` reduces to something small, such as a row's sum or a batch's mean."""
    if op.kind != safety.REDUCTION:
        return False
    sizes = [op.operands[0].aval.shape[axis] for axis in op.params["axes"]]
    return not all(isinstance(size, int) for size in sizes) or math.prod(sizes) >= _SHRINKS


def _adds_bias(op: Op) -> bool:
    """Returns whether `op` adds something smaller to a 16-bit matmul result."""
    if op.kind != safety.SUM:
        return False
    bias, product = sorted(op.operands, key=_distinct_size)
    return (
        product.step is None
        and product.activation
        and product.stored_dtype in NARROW
        and 1 < _distinct_size(bias) < size_of(product.aval)
    )


def _distinct_size(value: Value) -> int:
    """Returns a value's size before any broadcast."""
    while value.step is not None and value.step.op.kind == safety.REPEAT:
        value = value.step.op.operands[0]
    return size_of(value.aval)


def _centred_factor(op: Op) -> Value | None:
    """Returns `x - mean` if `op` multiplies that by something as small as the mean."""
    if op.primitive is not lax.mul_p or op.dtypes != (F32, F32):
        return None
    for difference, gain in (op.operands, op.operands[::-1]):
        source = difference.step.op if difference.step else None
        if source and source.primitive is lax.sub_p and source.dtypes == (F32, F32):
            x, mean = (value.aval.shape for value in source.operands)
            if x == difference.aval.shape != mean == gain.aval.shape != ():
                return difference
    return None
