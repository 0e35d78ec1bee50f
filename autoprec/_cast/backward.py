"""Runs a chain so that its backward pass recomputes it, and saves as little as it can.

`jax.checkpoint` alone would do, but it puts an optimization barrier on the incoming gradient too.
That makes XLA write out gradients that it could have fused, often in float32. So the chain has a
derivative rule of its own, in which only the saved arrays are behind a barrier.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.custom_derivatives import SymbolicZero

from autoprec import _jax
from autoprec._cast import marks, replay
from autoprec._cast.replay import Program, Slot
from autoprec._cast.values import CASTABLE, NARROW, cast, dtype_of


class Plan(NamedTuple):
    """How to differentiate a chain.

    Attributes:
        program: The chain.
        dtype: The dtype in which its consumer reads it.
        saved: Small values that the backward pass is given rather than recomputes.
        rounded: Values whose gradient is rounded to `dtype`.
        rectified: The operand of a final ReLU, for which the result in `dtype` stands in.
        centred: For each `(x - mean) * gain` whose last two have one small shape, the
            difference and the product. The mean's gradient is `-gain * sum(g)`, which shares its
            sum with a bias's, where autodiff would make another pass for `-sum(g * gain)`.
        rebuilt: Whether a matmul's backward pass should `rebuild` the result, and not save it.
    """

    program: Program
    dtype: np.dtype
    saved: tuple[Slot, ...]
    rounded: frozenset[Slot]
    rectified: Slot | None
    centred: tuple[tuple[Slot, Slot], ...]
    rebuilt: bool


def recomputing(plan: Plan) -> Callable[..., tuple[Any, Any, dict[Slot, Any]]]:
    """Returns a function of the chain's inputs.

    It gives the result as computed, the result in `plan.dtype`, and what else `rebuild` needs.
    """

    @jax.jit
    def forward(arrays: Sequence[Any]) -> tuple[tuple[Any, Any], dict[Slot, Any]]:
        values: dict[Slot, Any] = {}
        result = replay.run(plan.program, arrays, lambda slot, x, _: values.setdefault(slot, x))
        with jax.named_scope(marks.RESTORE):
            operand = cast(result, plan.dtype)
        saved = {slot: values[slot] for slot in plan.saved}
        return (result, operand), saved

    @jax.custom_jvp
    def recomputed(*arrays: Any) -> tuple[Any, Any, dict[Slot, Any]]:
        (result, operand), saved = forward(arrays)
        return result, operand, saved if plan.rebuilt else {}

    def jvp(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
        results, saved = forward(primals)
        derivative = jax.checkpoint(functools.partial(_tangent, plan), prevent_cse=False)
        with jax.named_scope(marks.RECOMPUTE):
            tangent = derivative(primals, saved, results[1], nonzero(tangents))
            narrow = cast(tangent, plan.dtype)
            # This keeps XLA from widening a matmul's gradient before it transposes or stores it.
            narrow = _hide(narrow) if plan.dtype in NARROW else narrow
        needed = saved if plan.rebuilt else {}
        # `rebuild` takes only their values, and derives their tangents itself.
        zeros = {slot: SymbolicZero(jax.typeof(x).to_tangent_aval()) for slot, x in needed.items()}
        return (*results, needed), (tangent, narrow, zeros)

    recomputed.defjvp(jvp, symbolic_zeros=True)
    return recomputed


def rebuild(plan: Plan, arrays: Sequence[Any], saved: dict[Slot, Any]) -> Any:
    """Returns the chain's result in `plan.dtype` once more, for a backward pass."""

    def edit(slot: Slot, array: Any, _: Sequence[Any]) -> Any:
        return _standing_in(saved[slot], array) if slot in saved else array

    # The ops' scopes are relative to the chain's place, not to the caller's.
    steps = (dataclasses.replace(x, names=_jax.NO_NAMES) for x in plan.program.instructions)
    program = plan.program._replace(instructions=tuple(steps))
    return cast(replay.run(program, list(map(_hide, arrays)), edit), plan.dtype)


def _tangent(
    plan: Plan, arrays: Sequence[Any], saved: dict[Slot, Any], operand: Any, moving: dict[int, Any]
) -> Any:
    """Returns the tangent of the chain's result, given those of some of its inputs."""
    arrays = list(map(_hide, arrays))
    if plan.rectified is not None:
        saved = {**saved, plan.rectified: _hide(operand)}

    products, means = dict(plan.centred), {}

    def edit(slot: Slot, array: Any, operands: Sequence[Any]) -> Any:
        if slot in products:
            x, means[products[slot]] = operands
            array = _standing_in(array, x)
        elif slot in means:
            gain = next(x for x in operands if x.shape == means[slot].shape)
            array = _with_mean_gradient(array, means[slot], gain)
        if slot in saved:
            array = _standing_in(cast(saved[slot], array.dtype), array)
        return _with_rounded_gradient(plan.dtype, array) if slot in plan.rounded else array

    return partial_tangent(lambda *inputs: replay.run(plan.program, inputs, edit), arrays, moving)


def nonzero(tangents: Sequence[Any]) -> dict[int, Any]:
    """Returns the tangents that are not symbolic zeros, by position."""
    return {i: x for i, x in enumerate(tangents) if not isinstance(x, SymbolicZero)}


def partial_tangent(fn: Callable[..., Any], arrays: Sequence[Any], moving: dict[int, Any]) -> Any:
    """Returns the tangent of `fn(*arrays)`, holding constant the arrays with none in `moving`."""

    def of_moved(moved: dict[int, Any]) -> Any:
        return fn(*(moved.get(i, x) for i, x in enumerate(arrays)))

    return jax.jvp(of_moved, ({i: arrays[i] for i in moving},), (moving,))[1]


def _hide(array: Any) -> Any:
    """Keeps XLA from seeing that the forward pass has computed the same things from `array`."""
    aval = jax.typeof(array)
    return lax.optimization_barrier(array) if dtype_of(aval) in CASTABLE and aval.shape else array


@jax.custom_jvp
def _standing_in(value: Any, array: Any) -> Any:
    """Returns `value` with the derivative of `array`."""
    return value


@_standing_in.defjvp
def _standing_in_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return primals[0], tangents[1]


@jax.custom_jvp
def _with_mean_gradient(product: Any, mean: Any, gain: Any) -> Any:
    """Returns `(x - mean) * gain`, given that product with the mean held constant."""
    return product


@_with_mean_gradient.defjvp
def _with_mean_gradient_jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
    return primals[0], lax.add(tangents[0], lax.mul(tangents[1], lax.neg(primals[2])))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_rounded_gradient(dtype: np.dtype, array: Any) -> Any:
    return array


@_with_rounded_gradient.defjvp
def _with_rounded_gradient_jvp(dtype: np.dtype, primals: Any, tangents: Any) -> tuple[Any, Any]:
    # XLA removes a bare pair of casts.
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(cast(tangents[0], dtype), info.nexp, info.nmant)
    return primals[0], cast(rounded, primals[0].dtype)
