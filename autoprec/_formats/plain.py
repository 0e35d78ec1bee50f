"""Matmuls in one pass of f32, bf16 or fp16."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from autoprec import _jax
from autoprec._formats import flat
from autoprec._formats.bilinear import Bilinear
from autoprec._formats.matmul import Format, Matmul
from autoprec._formats.primitive import Rule, product
from autoprec._jax import Array, Aval, Eqn
from autoprec._policy import safety
from autoprec._policy.dtypes import F32, FP16, NAMES
from autoprec._policy.formats import register


@dataclasses.dataclass(frozen=True)
class Plain:
    """Operands in one dtype, and normally the result too."""

    operand_dtype: np.dtype

    @property
    def name(self) -> str:
        return NAMES[self.operand_dtype]

    def choose(self, matmul: Matmul) -> tuple[Format, str]:
        return self, ""

    def run(self, matmul: Matmul, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        dtype = self.operand_dtype
        # Attention scores overflow fp16, and no loss scale can mend a forward pass.
        wide = matmul.wide_result or (dtype == FP16 and matmul.is_batched)
        result = F32 if wide else dtype
        summed = matmul.weights if matmul.reduce_dtype != dtype else (False, False)
        if dtype == F32 or not (wide or any(summed)) or not matmul.takes_custom_rules:
            return matmul.bind(lhs, rhs, result)
        rule = _OnePass(Bilinear.of(matmul), result, summed, matmul.reduce_dtype)
        operands = lhs, rhs, *matmul.extra
        # A derivative rule may pass tangents, and only the primitive transposes as it should.
        if matmul.custom_rule or _jax.is_being_checked():
            return product(rule, *operands)
        # JAX 0.10 inlines a jit with the source lines of its first caller.
        run = one_pass if matmul.reported else _shared
        return run(rule, None if wide else matmul.bind(lhs, rhs, dtype), *operands)


for _dtype in NAMES:
    register(Plain(_dtype))


@dataclasses.dataclass(frozen=True, repr=False)
class _OnePass(Rule):
    """The rule for a 16-bit matmul whose derivative JAX would get wrong for us.

    After a float32 result, JAX's backward matmuls would be float32. And devices add up their parts
    of a weight's gradient in the dtype of its matmul's result, which would be 16-bit.

    Attributes:
        op: The matmul.
        dtype: The dtype of its result.
        summed: For each operand, whether devices may add up its gradient.
        reduce_dtype: The dtype in which they should.
        is_sum: Whether this is such a gradient.
    """

    dtype: np.dtype
    summed: tuple[bool, bool]
    reduce_dtype: np.dtype
    is_sum: bool = False

    def evaluate(self, operands: Sequence[jax.Array], hardware: _jax.Hardware | None) -> jax.Array:
        if operands[0].dtype != operands[1].dtype:  # See `WideSum`.
            narrow = min((x.dtype for x in operands[:2]), key=lambda dtype: dtype.itemsize)
            operands = [*(x.astype(narrow) for x in operands[:2]), *operands[2:]]
        # A CPU gains nothing from a wide sum, and under JAX 0.10 it has no kernel for one.
        wide = self.is_sum and self.dtype == F32 and operands[0].dtype != F32
        if wide and hardware and hardware.platform == "other":
            rounded = dataclasses.replace(self, dtype=operands[0].dtype)
            return rounded.evaluate(operands, hardware).astype(F32)
        flattens = self.is_sum and self.op.is_dot and flat.suits(hardware)
        if (
            not self.is_sum
            or hardware is None
            or (hardware.devices == 1 and not (wide or flattens))
        ):
            return self.op.apply(operands, self.dtype, None)

        def apply(eqn: Eqn, arrays: list[Array]) -> list[Any]:
            if flattens:
                return flat.bound(lambda eqn, *xs, **kw: _jax.bind(eqn, xs, **kw), eqn, *arrays)
            if safety.kind_of(eqn) != safety.MATMUL:
                return _jax.bind(eqn, arrays)
            [total] = _jax.bind(eqn, arrays, preferred_element_type=self.reduce_dtype)
            return [total.astype(self.dtype)]

        avals = list(map(jax.typeof, operands))
        jaxpr = _jax.trace(lambda *xs: [self.op.apply(xs, self.dtype, None)], avals)
        return _jax.evaluate(jaxpr, operands, apply)[0]

    def transposed(self, side: int, aval: Aval) -> _OnePass:
        op, summed = self.op.transposed(side, aval), list(self.summed)
        is_sum, summed[side] = summed[side], False
        return _OnePass(op, aval.dtype, (summed[0], summed[1]), self.reduce_dtype, is_sum)

    def __repr__(self) -> str:
        return f"sum_in_{NAMES[self.reduce_dtype]}" if self.is_sum else NAMES[self.dtype]


@dataclasses.dataclass(frozen=True)
class WideSum:
    """A plain format whose gradient for one operand comes out of its matmul in float32.

    XLA can then add it to a running total within that matmul's kernel.

    Attributes:
        inner: The format.
        side: Which operand that is.
        wide: That operand in float32.
    """

    inner: Plain
    side: int
    wide: jax.Array

    @property
    def name(self) -> str:
        return self.inner.name

    @property
    def operand_dtype(self) -> np.dtype:
        return self.inner.operand_dtype

    def choose(self, matmul: Matmul) -> tuple[Format, str]:
        return self, ""

    def run(self, matmul: Matmul, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        run, side = functools.partial(self.inner.run, matmul), self.side
        summed = (side == 0, side == 1)

        def jvp(primals: Any, tangents: Any) -> tuple[Array, Array]:
            (operands, _), (dots, wide_dot) = primals, tangents
            moved = {i: x for i, x in _jax.nonzero(dots).items() if i != side}
            out, terms = multiply(*primals), []
            if moved:
                terms += _jax.pushed(lambda *xs: [run(*xs)], operands, moved)[1]
            if not isinstance(wide_dot, SymbolicZero):
                rule = _OnePass(Bilinear.of(matmul), out.dtype, summed, matmul.reduce_dtype)
                terms.append(product(rule, *_jax.swapped(operands, {side: wide_dot})))
            return out, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(out)

        multiply: Any = jax.custom_jvp(lambda operands, _: run(*operands))
        multiply.defjvp(jvp, symbolic_zeros=True)
        return multiply((lhs, rhs), self.wide)


def one_pass(rule: _OnePass, result: jax.Array | None, *operands: jax.Array) -> jax.Array:
    """Returns `product(rule, *operands)`, with JAX's own op wherever that is as good.

    A 16-bit `result` is given, so that whatever reads the program finds a plain matmul there.
    """
    dtype = operands[0].dtype

    @jax.custom_jvp
    def matmul(result: jax.Array | None, operands: Any) -> jax.Array:
        return rule.op.apply(operands, rule.dtype, None) if result is None else result

    def jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (out, operands), (_, dots) = primals, tangents

        def term(side: int) -> jax.Array:
            moved = *operands[:side], dots[side], *operands[side + 1 :]
            if rule.summed[side]:
                return product(rule, *moved)
            return rule.op.apply(moved, dtype, None).astype(rule.dtype)

        terms = [term(side) for side in (0, 1) if not isinstance(dots[side], SymbolicZero)]
        out = product(rule, *operands) if out is None else out
        return out, sum(terms[1:], terms[0]) if terms else jnp.zeros_like(out)

    matmul.defjvp(jvp, symbolic_zeros=True)
    return matmul(result, operands)


_shared = jax.jit(one_pass, static_argnums=0, inline=True)  # For JAX's caches.
