"""Running one FP8 matmul, forward or backward."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec._formats.bilinear import Axes, Bilinear, exchange, sharded_like
from autoprec._formats.scaling import quantize
from autoprec._policy.dtypes import BF16, F32
from autoprec._policy.fp8 import FP8, Scaled, histories

# Each of a layer's matmuls multiplies two roles, and is known by the one that it leaves out.
_MATMUL_WITHOUT = {"gradients": "output", "inputs": "input_gradient", "weights": "weight_gradient"}


@dataclasses.dataclass(frozen=True, repr=False)
class ScaledProduct:
    """The rule for one FP8 matmul.

    Attributes:
        recipe: How each role is rounded.
        op: The matmul.
        roles: The roles of its two operands, and of its result's cotangent.
        dtype: The dtype of its result.
        order: How many times it has been differentiated.
    """

    recipe: FP8
    op: Bilinear
    roles: tuple[str, str, str]
    dtype: np.dtype
    order: int = 0

    @property
    def is_backward(self) -> bool:
        """Whether one operand is a gradient."""
        return self.roles[2] != "gradients"

    @property
    def is_delayed(self) -> bool:
        """Whether the recipe delays any role. If so, the last operand is the layer's weight."""
        return bool(histories(self.recipe))

    def history_lengths(self) -> dict[int, int]:
        """Returns each operand's history length. Tangents and second derivatives have none."""
        if self.order > self.is_backward:
            return {}
        casts = enumerate(map(self._cast, (0, 1)))
        return {side: cast.history for side, cast in casts if cast and cast.history}

    def evaluate(self, operands: Sequence[jax.Array], platform: str | None) -> jax.Array:
        # With no platform the program is only being read, as `explain` does, and not run.
        if platform and self.is_backward and self.is_delayed:
            raise ValueError(
                f"{self.recipe!r} uses delayed scaling, but a gradient is being taken without its "
                "state. Call the gradient function through autoprec.delayed_scaling, or set "
                "history=0 for dynamic scaling."
            )
        return self.with_history(operands, {}, may_be_empty=False)

    def with_history(
        self, operands: Sequence[jax.Array], past: Mapping[int, jax.Array], may_be_empty: bool
    ) -> jax.Array:
        """Returns the product, given the largest past magnitude of each operand that has one."""

        def scaled(side: int, x: jax.Array, past: Any) -> tuple[jax.Array, jax.Array | None]:
            return self._quantize(side, x, (past[side], may_be_empty) if side in past else None)

        def dot(lhs: jax.Array, rhs: jax.Array, past: Any) -> jax.Array:
            return _scaled_dot(self.op.axes, scaled(0, lhs, past), scaled(1, rhs, past), self.dtype)

        def rounded(side: int) -> jax.Array:
            def restore(x: jax.Array, past: Any) -> jax.Array:
                values, factor = scaled(side, x, past)
                return values if factor is None else (values.astype(F32) * factor).astype(BF16)

            return sharded_like(jax.typeof(operands[side]), restore)(operands[side], past)

        def plain(*operands: jax.Array) -> jax.Array:
            return self.op.apply(operands, self.dtype, None)

        if self.op.is_dot:
            if not any(jax.typeof(x).sharding.mesh.explicit_axes for x in operands):
                return dot(operands[0], operands[1], past)
            (aval,) = jax.make_jaxpr(plain)(*operands).out_avals
            # Only the op as written can leave its result as a partial sum on each device.
            if not aval.sharding.spec.unreduced:
                return sharded_like(aval, dot)(operands[0], operands[1], past)
        return plain(rounded(0), rounded(1), *operands[2:])

    def _cast(self, side: int) -> Scaled | None:
        cast = getattr(self.recipe, self.roles[side])
        is_quantized = _MATMUL_WITHOUT[self.roles[2]] in self.recipe.matmuls
        return cast if is_quantized and isinstance(cast, Scaled) else None

    def _quantize(
        self, side: int, x: jax.Array, remembered: tuple[jax.Array, bool] | None
    ) -> tuple[jax.Array, jax.Array | None]:
        cast = self._cast(side)
        if cast is None:
            return x, None
        names, summed = self.op.axes[side], self.op.summed(side)
        pooled = [i for i, name in enumerate(names) if i in summed or name not in self.op.separate]
        rows = [i for i in pooled if i not in summed and names[i] not in self.op.axes[1 - side]]
        return quantize(x, cast, summed=summed, rows=rows, pooled=pooled, remembered=remembered)

    def tangent(self) -> ScaledProduct:
        return dataclasses.replace(self, order=self.order + 1)

    def transposed(self, side: int, aval: Any) -> ScaledProduct:
        op, roles = self.op.transposed(side, aval), exchange(self.roles, side)
        return dataclasses.replace(self, op=op, roles=roles, dtype=BF16)

    def mapped(self, dims: tuple[int | None, ...]) -> ScaledProduct:
        return dataclasses.replace(self, op=self.op.mapped(dims))

    def __repr__(self) -> str:
        return f"{self.recipe!r}.{_MATMUL_WITHOUT[self.roles[2]]}"


def _scaled_dot(
    axes: tuple[Axes, Axes, Axes],
    lhs: tuple[jax.Array, jax.Array | None],
    rhs: tuple[jax.Array, jax.Array | None],
    dtype: np.dtype,
) -> jax.Array:
    """XLA picks an FP8 kernel only for FP8 operands, so the factors are applied afterwards."""
    (a, a_factor), (b, b_factor), (a_axes, b_axes, out_axes) = lhs, rhs, axes
    is_fp8 = a_factor is not None and b_factor is not None
    if not is_fp8:
        a, b = a.astype(BF16), b.astype(BF16)
    shared = [name for name in a_axes if name in b_axes]
    summed, batch = ([name for name in shared if (name in out_axes) == kept] for kept in (0, 1))
    numbers: Any = tuple(
        ([a_axes.index(name) for name in names], [b_axes.index(name) for name in names])
        for names in (summed, batch)
    )
    factors = [
        _arrange(factor, names, out_axes)
        for factor, names in ((a_factor, a_axes), (b_factor, b_axes))
        if factor is not None
    ]
    out = lax.dot_general(a, b, numbers, preferred_element_type=F32 if is_fp8 else dtype)
    out = _arrange(out, (*batch, *(n for n in a_axes + b_axes if n not in shared)), out_axes)
    return (out.astype(F32) * math.prod(factors)).astype(dtype) if factors else out


def _arrange(x: jax.Array, names: Axes, wanted: Axes) -> jax.Array:
    """Reorders the axes of `x` as `wanted`, dropping and adding axes of size 1."""
    kept = [name for name in names if name in wanted]
    x = lax.squeeze(x, [i for i, name in enumerate(names) if name not in wanted])
    x = x.transpose([kept.index(name) for name in wanted if name in kept])
    return jnp.expand_dims(x, [i for i, name in enumerate(wanted) if name not in kept])
