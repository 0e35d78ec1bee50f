"""What an audit must know about FP8, whose range moves with each tensor's scale."""

import dataclasses
import functools

import jax
import numpy as np

from autoprec._formats.matmul import Format, Matmul
from autoprec._formats.operands import Layout
from autoprec._formats.quantized import Quantized
from autoprec._formats.scaling import quantize
from autoprec._policy.dtypes import BF16
from autoprec._policy.fp8 import FP8_DTYPES, ROLES, Scaled
from autoprec._reports.audit.ranges import limits


def run_first_step(format: Format, matmul: Matmul, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    """Runs a matmul with no history, as the first step of delayed scaling does."""
    if isinstance(format, Quantized):
        casts = {role: scaling(format, role) for role in ROLES}
        dynamic = {role: dataclasses.replace(c, history=0) for role, c in casts.items() if c}
        recipe = dataclasses.replace(format.recipe, **dynamic)  # type: ignore[arg-type]
        format = dataclasses.replace(format, recipe=recipe)
    return format.run(matmul, lhs, rhs)


def scaling(format: Format, role: str) -> Scaled | None:
    """Returns how `format` scales the tensors of one role, or None if it doesn't."""
    cast = getattr(format.recipe, role) if isinstance(format, Quantized) else None
    return cast if isinstance(cast, Scaled) else None


def window(cast: Scaled, largest: float) -> tuple[float, float]:
    """Returns the magnitudes that fit under the scale that a maximum of `largest` gets."""
    zero, top = limits(FP8_DTYPES[cast.dtype])
    ceiling = largest * 2**cast.margin
    return ceiling * zero / top, ceiling


def flushed(gradient: np.ndarray, cast: Scaled) -> np.ndarray:
    """Returns the elements of a result's gradient that `cast` rounds to zero."""
    return gradient[np.asarray(_becomes_zero(gradient, cast))]


@functools.partial(jax.jit, static_argnums=1)
def _becomes_zero(x: jax.Array, cast: Scaled) -> jax.Array:
    # Rows and blocks run along the last axis, as in a dense layer's input gradient.
    axes = range(x.ndim)
    return quantize(x.astype(BF16), cast, Layout(axes[-1:], axes[:-1], axes)).values == 0
