"""The one decision: from a policy, a primitive and its operands' types to how it runs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast import by_use, misses
from autoprec._cast.marks import Mark
from autoprec._cast.op import Op
from autoprec._cast.values import Value
from autoprec._facts import summaries
from autoprec._formats.fp8 import format_for
from autoprec._formats.matmul import Format, Matmul
from autoprec._formats.unscaled import Unscaled
from autoprec._jax import is_tracer
from autoprec._policy import safety, uses
from autoprec._policy.dtypes import CASTABLE, F32, NAMES, NARROW


def matmul_format(op: Op, *, eagerly: bool = False) -> tuple[Matmul, Format | None, Mark]:
    """Returns a matmul's description, its format (None to run it as written) and its mark."""
    primitive, params, (lhs, rhs, *extra), site, _ = op
    entry = op.entry
    asked = params.get("preferred_element_type")
    matmul = Matmul(
        primitive,
        params,
        (lhs.aval.shape, rhs.aval.shape),
        extra=tuple(value.data for value in extra),
        wide_result=asked is not None and asked == F32 and {lhs.dtype, rhs.dtype} <= NARROW,
        activations=(lhs.past.activation, rhs.past.activation),
        path=site.path,
        differentiated=site.differentiated,
        custom_rule=site.custom_rule,
        weights=_weights(op),
        reduce_dtype=site.policy.reduce_dtype,
        takes_custom_rules=site.region.custom_rules,
        reported=site.region.report is not None,
    )
    rule, reason = _matmul_rule(matmul, (lhs.dtype, rhs.dtype), entry)
    if rule == safety.KEEP:
        return matmul, None, site.mark(rule, reason)
    compute = {
        safety.COMPUTE: site.policy.compute,
        safety.ACTIVATION: NAMES[site.policy.activation_dtype],
        safety.FULL: NAMES[F32],
    }[rule]
    by_default = rule == safety.COMPUTE and entry is safety.lookup(primitive.name)
    reads_use = by_default and site.policy.by_use and compute not in ("f32", "bf16x6")
    found = []
    if reads_use and not site.region.has_own_format:
        found = [*by_use.found(op, matmul), *filter(None, [site.use, site.adapter])]
        # Eager code widens each result at once, for the program to see.
        if eagerly and not site.differentiated and not by_use.is_trial(matmul, 1, alone=True):
            found.append(uses.SHARP)
    use = uses.strongest(found)  # It sets the format, and any other can still widen the result.
    if any(use.gets == uses.RESULT for use in found):
        matmul = dataclasses.replace(matmul, wide_result=True)
    if use and use.gets == uses.RANGE:
        compute = "bf16"
    elif use and use.gets == uses.PASSES and _is_large(op):
        compute = "bf16x3"
    elif use and use.gets != uses.RESULT:
        rule, compute = safety.FULL, "f32"
    chosen, why = format_for(compute).choose(matmul)
    misses.saw_matmul(compute, why)
    # A loss scale does not reach a gradient that is taken inside the block.
    unscaled = not site.region.scaled or (site.differentiated and not site.custom_rule)
    if chosen.name == "fp16" and unscaled and site.region.custom_rules:
        chosen = Unscaled()
    if use and not why:
        why = str(use)
    elif by_default and not why:
        origin = site.region.origin
        why = f"the rule for {origin}" if origin else "the policy's compute format"
    return matmul, chosen, site.mark(rule, why or reason, chosen.name, use.name if use else "")


def _is_large(op: Op) -> bool:
    eqn = _jax.equation(op.primitive, op.params, [x.aval for x in op.operands], op.result_avals())
    return summaries.multiplications(eqn) > uses.LARGE


def _weights(op: Op) -> tuple[bool, bool]:
    """Returns for each operand whether the compiler may add up its gradient across devices."""
    lhs, rhs = op.operands[:2]
    mesh = jax.sharding.get_abstract_mesh()
    one_device = op.site.region.eager and all(v.aval.sharding.mesh.size <= 1 for v in (lhs, rhs))
    if op.site.differentiated or one_device or (mesh.axis_names and mesh.are_all_axes_manual):
        return False, False
    return not lhs.past.activation, not rhs.past.activation


def _matmul_rule(matmul: Matmul, dtypes: Sequence[Any], entry: safety.Entry) -> tuple[str, str]:
    asked = matmul.params.get("preferred_element_type")
    for dtype in dtypes if asked is None else (*dtypes, np.dtype(asked)):
        if dtype not in CASTABLE:
            return safety.KEEP, f"autocast leaves {dtype} alone"
    if misses.asks_for_precision(matmul.params):
        return safety.KEEP, "precision= or jax.default_matmul_precision asks for more"
    if matmul.params.get("reduction_order") is not None and entry.rule != safety.KEEP:
        return safety.FULL, "reduction_order= makes it a running total in its result's dtype"
    if matmul.is_dot and entry.rule == safety.COMPUTE:
        m, k, n = (size if isinstance(size, int) else np.inf for size in matmul.dot_sizes())
        if k <= 1:
            return safety.FULL, "it contracts at most one element, so it is a pointwise product"
        if m == n == 1:
            return safety.FULL, "a vector times a vector is a sum"
    return entry.rule, entry.why


def op_dtype(op: Op) -> np.dtype | None:
    """Returns the dtype in which any other op reads its floats; None to run it as written.

    Safe ops are float32 here. A rewrite narrows them once their consumer is known.
    """
    _, params, operands, site, _ = op
    entry = op.entry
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
    past = value.past
    return not (past.reduced and past.widened_from is not None and past.widened_from == dtype)
