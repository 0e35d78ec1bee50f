"""Running one quantised matmul, forward or backward."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np

from autoprec import _jax
from autoprec._formats.balancing import balanced
from autoprec._formats.bilinear import exchange, sharded_like
from autoprec._formats.dots import block_dot, scaled_dot
from autoprec._formats.operands import Layout, Operand
from autoprec._formats.primitive import Rule
from autoprec._formats.scaling import quantize
from autoprec._jax import Aval
from autoprec._policy.dtypes import BF16, F32
from autoprec._policy.fp8 import FP8, MATMULS, Scaled, histories

# Each of a layer's matmuls multiplies two roles, and is known by the one that it leaves out.
_MATMUL_WITHOUT = {"gradients": "output", "inputs": "input_gradient", "weights": "weight_gradient"}
_BLACKWELL = 10

Cast: TypeAlias = Callable[[jax.Array, Layout], Operand]


@dataclasses.dataclass(frozen=True, repr=False)
class Recipe:
    """What `FP8` says of a layer, for a format that brings its own function for each role.

    One with little range is `balanced`: see `balancing.py`.
    """

    name: str
    inputs: Cast
    weights: Cast
    gradients: Cast
    matmuls: tuple[str, ...] = MATMULS
    min_size: int = FP8.min_size
    batched: bool = False
    convolutions: bool = False
    weight_side: str = "auto"
    balanced: bool = False

    def __repr__(self) -> str:
        return self.name


@dataclasses.dataclass(frozen=True, repr=False)
class ScaledProduct(Rule):
    """The rule for one quantised matmul.

    Attributes:
        op: The matmul.
        recipe: How each role is rounded.
        roles: The roles of its two operands, and of its result's cotangent.
        dtype: The dtype of its result.
        reduce_dtype: The dtype in which devices add up a weight's gradient.
        order: How many times it has been differentiated.
    """

    recipe: FP8 | Recipe
    roles: tuple[str, str, str]
    dtype: np.dtype
    reduce_dtype: np.dtype = F32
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
        return {
            side: cast.history for side, cast in casts if isinstance(cast, Scaled) and cast.history
        }

    def evaluate(self, operands: Sequence[jax.Array], hardware: _jax.Hardware | None) -> jax.Array:
        # With no hardware the program is only being read, as `explain` does, and not run.
        if hardware and self.is_backward and self.is_delayed:
            raise ValueError(
                f"{self.recipe!r} uses delayed scaling, but a gradient is being taken without its "
                "state. Call the gradient function through autoprec.delayed_scaling, or set "
                "history=0 for dynamic scaling."
            )
        return self.with_history(operands, {}, may_be_empty=False, hardware=hardware)

    def with_history(
        self,
        operands: Sequence[jax.Array],
        past: Mapping[int, jax.Array],
        may_be_empty: bool,
        hardware: _jax.Hardware | None = None,
    ) -> jax.Array:
        """Returns the product, given the largest past magnitude of each operand that has one."""
        alone = hardware is not None and hardware.devices == 1
        # XLA cannot partition a program that holds a scaled dot, even under shard_map.
        has_blocks = hardware and alone and (hardware.capability or 0) >= _BLACKWELL
        on_a_gpu = hardware is not None and hardware.platform == "cuda"

        def scaled(side: int, x: jax.Array, past: Any) -> Operand:
            cast, layout = self._cast(side), self._layout(side, alone and on_a_gpu)
            if isinstance(cast, Scaled):
                return quantize(
                    x, cast, layout, (past[side], may_be_empty) if side in past else None
                )
            return cast(x, layout) if cast else Operand(x)

        def dot(lhs: jax.Array, rhs: jax.Array, past: Any) -> jax.Array:
            if self.roles[2] == "weights" and getattr(self.recipe, "balanced", False):
                lhs, rhs = balanced(self.op.axes, lhs, rhs)
            a, b = scaled(0, lhs, past), scaled(1, rhs, past)
            dtypes = self.dtype, self._sum_dtype(a, b, alone)
            if has_blocks and a.blocks and b.blocks and lhs.size and rhs.size:
                orders = self._layout(0).order(lhs.ndim), self._layout(1).order(rhs.ndim)
                return block_dot(self.op.axes, a, b, orders, *dtypes)
            return scaled_dot(self.op.axes, a, b, *dtypes, on_a_gpu=on_a_gpu)

        def rounded(side: int) -> jax.Array:
            def restore(x: jax.Array, past: Any) -> jax.Array:
                values, factor, *_ = scaled(side, x, past)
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

    def _cast(self, side: int) -> Scaled | Cast | None:
        cast = getattr(self.recipe, self.roles[side])
        is_quantized = _MATMUL_WITHOUT[self.roles[2]] in self.recipe.matmuls
        return cast if is_quantized and cast != "bf16" else None

    def _layout(self, side: int, alone_on_a_gpu: bool = False) -> Layout:
        names, summed = self.op.axes[side], self.op.summed(side)
        pooled = [i for i, name in enumerate(names) if i in summed or name not in self.op.separate]
        rows = [i for i in pooled if i not in summed and names[i] not in self.op.axes[1 - side]]
        matmul = _MATMUL_WITHOUT[self.roles[2]]
        return Layout(summed, rows, pooled, matmul, self.roles[side], alone_on_a_gpu)

    def _sum_dtype(self, lhs: Operand, rhs: Operand, alone: bool) -> np.dtype:
        """Returns the dtype in which the kernel hands back its sums, before the factors."""
        if self.roles[2] == "weights" and not alone:
            # Unscaled sums need float32's range, so fp16 would not do.
            return F32 if self.reduce_dtype == F32 else BF16
        # A kernel takes no factor for each row, so its result goes through memory first. A power
        # of two changes no digit, so that result can already be rounded.
        return self.dtype if all(x.factor is None or x.is_shift for x in (lhs, rhs)) else F32

    def tangent(self) -> ScaledProduct:
        return dataclasses.replace(self, order=self.order + 1)

    def transposed(self, side: int, aval: Aval) -> ScaledProduct:
        op, roles = self.op.transposed(side, aval), exchange(self.roles, side)
        return dataclasses.replace(self, op=op, roles=roles, dtype=BF16)

    def __repr__(self) -> str:
        return f"{self.recipe!r}.{_MATMUL_WITHOUT[self.roles[2]]}"
