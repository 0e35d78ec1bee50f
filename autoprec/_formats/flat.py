"""Spells a dot so that a CPU reads its operands where they lie.

XLA's kernels read a matrix by rows or by columns. But if a dot has several axes of one kind, or a
batch axis that is not first, XLA first copies both operands into one fixed order.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from autoprec._jax import Array, Eqn, Hardware


def suits(hardware: Hardware | None) -> bool:
    """Returns whether to flatten dots. Joining sharded axes would move data between devices."""
    return hardware is not None and hardware.platform in ("cpu", "other") and hardware.devices == 1


def bound(bind: Callable[..., Any], eqn: Eqn, *arrays: Array, **changed: Any) -> list[Any]:
    """Returns `bind(eqn, *arrays, **changed)`, with a dot's operands as stacks of matrices."""
    if eqn.primitive.name != "dot_general" or eqn.params["out_sharding"] is not None:
        return bind(eqn, *arrays, **changed)
    summed, batch = eqn.params["dimension_numbers"]
    (lhs, k_lhs, rows), (rhs, k_rhs, columns) = map(_matrices, arrays, summed, batch)
    numbers = ((k_lhs,), (k_rhs,)), ((0,) * bool(batch[0]),) * 2
    [out] = bind(eqn, lhs, rhs, **changed, dimension_numbers=numbers)
    return [out.reshape(*(np.shape(arrays[0])[i] for i in batch[0]), *rows, *columns)]


def _matrices(x: Array, summed: Any, batch: Any) -> tuple[Array, int, list[int]]:
    """Returns the stack, its axis to sum over, and the sizes that its other axis joins."""
    shape = np.shape(x)
    free = [i for i in range(len(shape)) if i not in (*summed, *batch)]
    by_rows = max(summed, default=-1) > max(free, default=-1)
    groups = [batch] * bool(batch) + ([free, summed] if by_rows else [summed, free])
    moved = jax.lax.transpose(x, [i for group in groups for i in group])
    stack = moved.reshape([math.prod(shape[i] for i in group) for group in groups])
    return stack, stack.ndim - (1 if by_rows else 2), [shape[i] for i in free]
