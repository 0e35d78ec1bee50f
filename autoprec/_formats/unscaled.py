"""fp16 for gradients that no loss scale has touched.

Such a gradient never takes the type float16, in which it could underflow. Each backward matmul
scales its cotangent by that array's own maximum, and takes the scale out of its float32 result.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._formats.bilinear import Bilinear
from autoprec._formats.matmul import Format, Matmul
from autoprec._formats.primitive import Rule, product
from autoprec._jax import Array, Aval, Eqn, Some
from autoprec._policy import safety
from autoprec._policy.dtypes import F32, FP16

_OPERAND = 15  # A matmul's operand is scaled to just below 2 to this power.
_INCOMING = 3  # And so is the cotangent of a whole kernel, whose sums need room to grow.


@dataclasses.dataclass(frozen=True)
class Unscaled:
    """The same forward values as plain fp16, from float32 operands and in a float32 array."""

    name: str = "fp16"
    operand_dtype: np.dtype = F32

    def choose(self, matmul: Matmul) -> tuple[Format, str]:
        return self, ""

    def run(self, matmul: Matmul, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        # Then either operand may be a cotangent.
        derived = matmul.differentiated or bool(matmul.custom_rule)
        rounds = not (matmul.wide_result or matmul.is_batched or derived)
        rule = _Scaling(Bilinear.of(matmul), (derived, derived), rounds)
        if derived or _jax.is_being_checked():
            return product(rule, lhs, rhs, *matmul.extra)
        run = _plain_until_differentiated if matmul.reported else _shared
        return run(rule, lhs, rhs, *matmul.extra)


def _plain_until_differentiated(rule: "_Scaling", *operands: jax.Array) -> jax.Array:
    """Returns `product(rule, *operands)`, such that a forward pass holds JAX's own matmul."""
    matmul = jax.custom_jvp(lambda *xs: rule.evaluate(xs, None))

    def jvp(xs: Sequence[Array], tangents: Sequence[Array]) -> tuple[Array, Array]:
        [out], [dot] = _jax.pushed(lambda *xs: [product(rule, *xs)], xs, _jax.nonzero(tangents))
        return out, dot

    matmul.defjvp(jvp, symbolic_zeros=True)
    return matmul(*operands)


_shared = jax.jit(_plain_until_differentiated, static_argnums=0, inline=True)  # For JAX's caches.


@dataclasses.dataclass(frozen=True, repr=False)
class _Scaling(Rule):
    """The rule for one such matmul.

    Attributes:
        scaled: For each operand, whether it is a gradient.
        rounds: Whether the result is rounded to float16.
        is_tangent: Whether one operand is a tangent. It is not known which.
    """

    scaled: tuple[bool, bool]
    rounds: bool = False
    is_tangent: bool = False

    def evaluate(self, operands: Sequence[jax.Array], hardware: _jax.Hardware | None) -> jax.Array:
        given, powers = list(operands), []
        for side, x in enumerate(operands[:2]):
            if self.scaled[side] or self.is_tangent:
                powers.append(_power([x], _OPERAND))
                given[side] = x * powers[-1]

        def apply(eqn: Eqn, arrays: list[Array]) -> list[Any]:
            if safety.kind_of(eqn) != safety.MATMUL:
                return _jax.bind(eqn, arrays)
            narrow = [*(x.astype(FP16) for x in arrays[:2]), *arrays[2:]]
            [total] = _jax.bind(eqn, narrow, preferred_element_type=FP16 if self.rounds else F32)
            if self.rounds and hardware:  # Or XLA:CPU would drop the rounding in one pass alone.
                total = lax.reduce_precision(total, 5, 10)
            return [total.astype(F32)]

        # A transposed op has its cotangent's dtype throughout, so its matmul alone is narrowed.
        wide = _jax.flat(lambda *xs: [self.op.apply(xs, F32, None)], list(map(jax.typeof, given)))
        [result] = _jax.evaluate(wide, given, apply)
        for power in powers:
            result = result / power
        return result

    def tangent(self) -> Self:
        return dataclasses.replace(self, rounds=False, is_tangent=True)

    def transposed(self, side: int, aval: Aval) -> Self:
        scaled = (self.scaled[0] or side == 0, self.scaled[1] or side == 1)
        return type(self)(self.op.transposed(side, aval), scaled)

    def __repr__(self) -> str:
        return "fp16"


def with_scaled_gradient(fn: Callable[..., Sequence[Array]], *arrays: Array) -> list[Array]:
    """Returns `fn(*arrays)`, for a function that is float16 inside. Its backward pass reruns it."""
    jaxpr, consts = _jax.split_closed(_jax.trace(fn, list(map(jax.typeof, arrays))))
    jaxpr = _jax.closed_jaxpr({}, [*jaxpr.constvars, *jaxpr.invars], jaxpr.outvars, jaxpr.eqns)
    count, types = len(jaxpr.in_avals), [x.to_tangent_aval() for x in jaxpr.out_avals]
    floats = [i for i, aval in enumerate(types) if _jax.is_inexact(aval)]

    def run(*xs: Array) -> list[Array]:
        return _jax.evaluate(jaxpr, xs)

    def smooth(*xs: Array) -> list[Array]:
        return [x for i, x in enumerate(run(*xs)) if i in floats]

    def jvp(xs: Sequence[Array], tangents: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        out: Any = function(*xs)
        dots = _jax.nonzero(tangents)
        moving = list(dots)

        def pushed(*args: Array) -> list[Array]:
            return _jax.pushed(smooth, args[:count], dict(zip(moving, args[count:], strict=True)))[
                1
            ]

        def transposed(args: list[Array], given: Some) -> Some:
            cotangents = _jax.swapped([_jax.zeros(types[i]) for i in floats], given)
            power = _power(cotangents, _INCOMING)
            pull = _jax.pulled(smooth, args[:count], moving)[1]
            [grads] = pull([(x * power).astype(x.dtype) for x in cotangents])
            return dict(enumerate(((x / power).astype(x.dtype) for x in grads.values()), count))

        avals = [types[i] for i in floats]
        rules: Any = {"transposed": transposed, "on_devices": _jax.needs_devices(jaxpr)}
        tangent = _jax.Deferred("scaled_gradient", pushed, avals, **rules)
        moved = dict(zip(floats, tangent(*xs, *dots.values()), strict=True))
        return out, _jax.swapped(list(map(_jax.no_tangent, out)), moved)

    function: Any = jax.custom_jvp(run)
    function.defjvp(jvp, symbolic_zeros=True)
    return function(*consts, *arrays)


def _power(arrays: Sequence[Array], exponent: int) -> jax.Array:
    """Returns the power of two that takes the largest finite value to just below `2**exponent`."""
    sizes = (jnp.abs(lax.stop_gradient(x)).astype(F32) for x in arrays)
    largest = jnp.array([jnp.where(x < jnp.inf, x, 0).max(initial=0) for x in sizes]).max(initial=0)
    shift = jnp.clip(exponent - jnp.frexp(largest)[1], -120, 120)
    return lax.bitcast_convert_type((shift + 127) << 23, F32)
