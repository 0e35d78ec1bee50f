"""Float32 matmuls made of three or six bf16 passes."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._formats.bilinear import Bilinear, sharded_like
from autoprec._formats.matmul import Format, Matmul
from autoprec._formats.primitive import Rule, product
from autoprec._policy.dtypes import BF16, F32
from autoprec._policy.formats import register

_AMPERE = 8
_ALGORITHMS = {
    3: lax.DotAlgorithmPreset.BF16_BF16_F32_X3,
    6: lax.DotAlgorithmPreset.BF16_BF16_F32_X6,
}
_TPU_PRECISIONS = {3: lax.Precision.HIGH, 6: lax.Precision.HIGHEST}
# Which parts of the two operands each pass multiplies. Small terms come first, so that their sum
# loses least. Only the last pass sees infinities: in the others they would meet zeros and give NaN.
_H, _M, _L, _H_OR_INF = range(4)
_THREE = ((_H, _M), (_M, _H), (_H_OR_INF, _H_OR_INF))
_PASSES = {3: _THREE, 6: ((_M, _M), (_H, _L), (_L, _H), *_THREE)}


@dataclasses.dataclass(frozen=True)
class MultiPass:
    """Float32 operands, each split into bf16 parts, and a float32 result."""

    passes: int
    name: str
    operand_dtype: np.dtype = F32

    def choose(self, matmul: Matmul) -> tuple[Format, str]:
        return self, ""

    def run(self, matmul: Matmul, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        return product(Passes(Bilinear.of(matmul), self.passes), lhs, rhs, *matmul.extra)


for _passes in _PASSES:
    register(MultiPass(_passes, f"bf16x{_passes}"))


@dataclasses.dataclass(frozen=True, repr=False)
class Passes(Rule):
    """The rule for one multi-pass matmul. Its derivatives have as many passes."""

    passes: int

    def evaluate(self, operands: Sequence[jax.Array], hardware: _jax.Hardware | None) -> jax.Array:
        platform, capability, *_ = hardware or (None, None)
        # XLA:CPU accepts the algorithms but computes in float32, and convolutions ignore them.
        # For a card with no bf16 units, XLA refuses them.
        if self.op.is_dot and platform != "other" and (capability or _AMPERE) >= _AMPERE:
            return self.op.apply(operands, F32, _ALGORITHMS[self.passes])
        if platform in ("tpu", None):
            return self.op.apply(operands, F32, (_TPU_PRECISIONS[self.passes],) * 2)
        return self._emulate(*operands)

    def _emulate(self, lhs: jax.Array, rhs: jax.Array, *extra: jax.Array) -> jax.Array:
        # The parts stay in float32, where their products are as exact as in a matrix unit.
        def one_pass(a: jax.Array, b: jax.Array) -> jax.Array:
            return self.op.apply((a, b, *extra), F32, (lax.Precision.DEFAULT,) * 2)

        left, right = (sharded_like(jax.typeof(x), _split)(x) for x in (lhs, rhs))
        terms = [one_pass(left[i], right[j]) for i, j in _PASSES[self.passes]]
        return sum(terms[1:], terms[0])

    def __repr__(self) -> str:
        return f"bf16x{self.passes}"


def _split(x: jax.Array) -> list[jax.Array]:
    """Returns the three bf16 parts of `x`'s finite values, then the first with inf and NaN."""
    largest = float(jnp.finfo(BF16).max)
    rest, parts = jnp.where(jnp.isfinite(x), x, 0), []
    for _ in range(3):
        # XLA may drop a round trip through bf16, but not this.
        parts.append(lax.reduce_precision(jnp.clip(rest, -largest, largest), 8, 7))
        rest = rest - parts[-1]
    return [*parts, jnp.where(jnp.isfinite(x), parts[0], x)]
