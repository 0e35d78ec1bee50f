"""The one decision: from a policy, a primitive and its operands' types to how it runs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import lax
from jax.extend.core import Primitive

from autoprec._cast import misses
from autoprec._cast.marks import Mark
from autoprec._cast.region import Site
from autoprec._cast.values import CASTABLE, NARROW, Value, is_tracer, size_of
from autoprec._formats.matmul import Format, Matmul
from autoprec._formats.registry import format_for
from autoprec._policy import safety
from autoprec._policy.dtypes import F32, NAMES

# Ways to ask for no more than one 16-bit pass. `jax.nn.dot_product_attention` uses the presets.
_ORDINARY_PRECISIONS = (
    None,
    lax.Precision.DEFAULT,
    lax.DotAlgorithmPreset.DEFAULT,
    lax.DotAlgorithmPreset.BF16_BF16_F32,
    lax.DotAlgorithmPreset.F16_F16_F32,
)


def matmul_format(
    primitive: Primitive,
    params: dict[str, Any],
    operands: Sequence[Value],
    entry: safety.Entry,
    site: Site,
) -> tuple[Matmul, Format | None, Mark]:
    """Returns a matmul's description, its format (None to run it as written) and its mark."""
    lhs, rhs, *extra = operands
    asked = params.get("preferred_element_type")
    matmul = Matmul(
        primitive,
        params,
        (lhs.aval.shape, rhs.aval.shape),
        extra=tuple(value.data for value in extra),
        wide_result=asked is not None and asked == F32 and {lhs.dtype, rhs.dtype} <= NARROW,
        activations=(lhs.activation, rhs.activation),
        path=site.path,
        differentiated=site.differentiated,
        custom_rule=site.custom_rule,
    )
    rule, reason = _matmul_rule(matmul, (lhs.dtype, rhs.dtype), entry)
    if rule == safety.KEEP:
        return matmul, None, site.mark(rule, reason)
    compute = {
        safety.COMPUTE: site.policy.compute,
        safety.ACTIVATION: NAMES[site.policy.activation_dtype],
        safety.FULL: NAMES[F32],
    }[rule]
    chosen, why = format_for(compute).choose(matmul)
    misses.saw_matmul(compute, why)
    if not why and rule == safety.COMPUTE and entry is safety.lookup(primitive.name):
        origin = site.region.origin
        why = f"the rule for {origin}" if origin else "the policy's compute format"
    return matmul, chosen, site.mark(rule, why or reason, chosen.name)


def _matmul_rule(matmul: Matmul, dtypes: Sequence[Any], entry: safety.Entry) -> tuple[str, str]:
    asked = matmul.params.get("preferred_element_type")
    for dtype in dtypes if asked is None else (*dtypes, np.dtype(asked)):
        if dtype not in CASTABLE:
            return safety.KEEP, f"autocast leaves {dtype} alone"
    precision = matmul.params.get("precision")
    sides = precision if type(precision) is tuple else (precision,)
    if any(side not in _ORDINARY_PRECISIONS for side in sides):
        return safety.KEEP, "precision= or jax.default_matmul_precision asks for more"
    if matmul.is_dot and entry.rule == safety.COMPUTE:
        m, k, n = (size if isinstance(size, int) else np.inf for size in matmul.dot_sizes())
        if k <= 1:
            return safety.FULL, "it contracts at most one element, so it is a pointwise product"
        if m == n == 1:
            return safety.FULL, "a vector times a vector is a sum"
    return entry.rule, entry.why


def op_dtype(
    params: dict[str, Any], operands: Sequence[Value], entry: safety.Entry, site: Site
) -> np.dtype | None:
    """Returns the dtype in which any other op reads its floats; None to run it as written.

    Safe ops are float32 here. `recompute` narrows them once their consumer is known.
    """
    floats = [value for value in operands if value.dtype in CASTABLE]
    if entry.rule == safety.KEEP or not floats or params.get("out_dtype") is not None:
        return None
    if entry.rule == safety.COMPUTE:
        return site.policy.compute_dtype
    if all(value.dtype == F32 for value in floats):
        return None
    if entry.kind in (safety.MOVE, safety.REPEAT) and not any(
        value.stored_dtype == F32 or is_tracer(value.data) for value in floats
    ):
        return None  # Nothing to preserve and no gradient to sum, so don't copy an eager array.
    return F32


def honours_cast(value: Value, dtype: np.dtype) -> bool:
    """Returns whether a cast to `dtype` rounds what later ops see, as the program's own must.

    Two kinds are JAX's doing: promoting a Python scalar such as -1e30, and the last step of
    `jnp.sum` and its kin, which widen a 16-bit operand and narrow the result again.
    """
    if dtype not in NARROW or dtype == value.dtype or value.aval.weak_type:
        return False
    return not (value.reduced and value.widened_from is not None and value.widened_from == dtype)


def inherit(results: Sequence[Value], operands: Sequence[Value], kind: str) -> None:
    """Passes on what `honours_cast` and `activation_dtype` need to know of a value's past."""
    activation = any(value.activation for value in operands)
    widened = [value for value in operands if value.widened_from is not None]
    for result in results:
        result.activation = activation
        if result.dtype != F32:
            continue
        if kind == safety.CAST and operands[0].dtype in NARROW:
            result.widened_from = operands[0].dtype
        elif widened:
            result.widened_from = widened[0].widened_from
            result.reduced = kind == safety.REDUCTION or all(
                value.reduced and size_of(value.aval) >= size_of(result.aval) for value in widened
            )
