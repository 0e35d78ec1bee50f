"""A quantised format: which matmuls it takes, and which operand of each is the weight."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np

from autoprec._formats.bilinear import Bilinear
from autoprec._formats.matmul import Format, Matmul
from autoprec._formats.plain import Plain
from autoprec._formats.primitive import product
from autoprec._formats.ragged import clear_unused
from autoprec._formats.scaled_product import Recipe, ScaledProduct
from autoprec._policy.dtypes import BF16, F32
from autoprec._policy.fp8 import FP8, histories


@dataclasses.dataclass(frozen=True)
class Quantized:
    """bf16 operands, scaled and rounded as `recipe` says, and normally a bf16 result."""

    recipe: FP8 | Recipe
    name: str
    operand_dtype: np.dtype = BF16

    def choose(self, matmul: Matmul) -> tuple[Format, str]:
        if matmul.differentiated and not matmul.custom_rule:
            raise ValueError(
                f"autocast({self.name}) is around jax.grad or jax.jvp, where it cannot tell "
                "gradients from inputs. Put autocast inside, as in "
                "jax.grad(autoprec.autocast(policy)(loss_fn))."
            )
        reason = self._reason_for_bf16(matmul)
        return (Plain(BF16), reason) if reason else (self, "")

    def _reason_for_bf16(self, matmul: Matmul) -> str:
        recipe = self.recipe
        is_fp8 = isinstance(recipe, FP8)  # The others have no options to point to.
        family = "FP8" if is_fp8 else self.name
        if matmul.custom_rule == "backward":
            return f"{family} cannot tell gradients from inputs in a custom_vjp's backward rule"
        if matmul.is_convolution:
            if not recipe.convolutions:
                return "convolutions stay in bf16" + is_fp8 * " unless FP8(convolutions=True)"
        elif (matmul.is_batched or not matmul.is_dot) and not recipe.batched:
            return "batched and ragged matmuls stay in bf16" + is_fp8 * " unless FP8(batched=True)"
        sizes = _sizes(matmul)
        # A symbolic size counts as large.
        if any(isinstance(size, (int, np.integer)) and size < recipe.min_size for size in sizes):
            shape = " x ".join(map(str, sizes))
            least = "(min_size={})" if is_fp8 else ", which starts at {}"
            return f"{shape} is too small to gain from {family}{least.format(recipe.min_size)}"
        return ""

    def run(self, matmul: Matmul, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        left = self._weight_is_left(matmul)
        roles = ("weights", "inputs", "gradients") if left else ("inputs", "weights", "gradients")
        dtype = F32 if matmul.wide_result else BF16
        rule = ScaledProduct(Bilinear.of(matmul), self.recipe, roles, dtype, matmul.reduce_dtype)
        # A layer's history is filed under its weight, so all three matmuls carry that along.
        label = [lhs if left else rhs] if rule.is_delayed else []
        lhs, rhs = clear_unused(matmul, lhs, 0), clear_unused(matmul, rhs, 1)
        return clear_unused(matmul, product(rule, lhs, rhs, *matmul.extra, *label), 2)

    def _weight_is_left(self, matmul: Matmul) -> bool:
        if self.recipe.weight_side != "auto":
            return self.recipe.weight_side == "left"
        if not matmul.is_dot:
            return False
        if matmul.activations[0] != matmul.activations[1]:
            return matmul.activations[1]
        in_equinox_linear = any(scope.startswith("eqx.nn.Linear") for scope in matmul.path)
        return in_equinox_linear or len(matmul.shapes[1]) == 1


def is_delayed(format: Format | None) -> bool:
    """Returns whether `format` takes its scales from a history of earlier steps."""
    return isinstance(format, Quantized) and bool(histories(format.recipe))


def _sizes(matmul: Matmul) -> tuple[Any, Any, Any]:
    """Returns (M, K, N). A convolution counts as the matmul of its patches with its kernel."""
    if matmul.is_dot:
        return matmul.dot_sizes()
    op = Bilinear.of(matmul)
    lhs, rhs = (dict(zip(op.axes[i], matmul.shapes[i], strict=True)) for i in (0, 1))
    return (
        math.prod(size for name, size in lhs.items() if name.startswith(("m", "image"))),
        math.prod(size for name, size in rhs.items() if name.startswith(("k", "window"))),
        math.prod(size for name, size in rhs.items() if name[0] == "n" and name in op.axes[2]),
    )
