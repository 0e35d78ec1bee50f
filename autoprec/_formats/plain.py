"""Matmuls in one pass of f32, bf16 or fp16."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.custom_derivatives import SymbolicZero

from autoprec._formats.matmul import Format, Matmul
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
        if wide and dtype != F32:
            return _with_wide_result(matmul, lhs, rhs)
        return matmul.bind(lhs, rhs, dtype)


for _dtype in NAMES:
    register(Plain(_dtype))


def _with_wide_result(matmul: Matmul, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """JAX's own derivative of a float32 result would make the backward matmuls float32."""

    @jax.custom_jvp
    def product(lhs: jax.Array, rhs: jax.Array, extra: Any) -> jax.Array:
        return dataclasses.replace(matmul, extra=extra).bind(lhs, rhs, F32)

    def jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
        (lhs, rhs, extra), (lhs_dot, rhs_dot, _) = primals, tangents
        op = dataclasses.replace(template, extra=extra)
        terms = [
            op.bind(a, b, lhs.dtype).astype(F32)
            for a, b in ((lhs_dot, rhs), (lhs, rhs_dot))
            if not isinstance(a, SymbolicZero) and not isinstance(b, SymbolicZero)
        ]
        out = product(*primals)
        return out, sum(terms[1:], terms[0]) if terms else jax.numpy.zeros_like(out)

    # The rule outlives this trace, so it must not hold the extra operands' tracers.
    extra, template = matmul.extra, dataclasses.replace(matmul, extra=())
    matmul = template
    product.defjvp(jvp, symbolic_zeros=True)
    return product(lhs, rhs, extra)
