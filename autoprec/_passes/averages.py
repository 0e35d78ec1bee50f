"""Under fp16, keeps an overflow out of running averages such as BatchNorm's.

The optimizer skips that step, but never sees the model's state, which would stay NaN for good.
"""

import jax
import jax.numpy as jnp

from autoprec._cast import marks
from autoprec._cast.values import Value
from autoprec._jax import Atom, Eqn, Var, size_of
from autoprec._passes.program import Program, Replacement, is_cheap, replacement, site_of
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE
from autoprec._policy.policy import uses_fp16

_KEPT = marks.note("fired", "running_average", "it keeps its old value if fp16 overflows")


def guard(program: Program) -> Program:
    """Returns the program with each running average left as it was where it would not be finite."""
    if not program.site.region.block or not uses_fp16(program.site.region.block):
        return program
    eqns, copies = [], {}
    for eqn in program.eqns:
        if (old := _averaged(program, eqn)) is None:
            eqns.append(eqn)
            continue
        [out], new = eqn.outvars, Var(eqn.outvars[0].aval)
        copies[new] = out
        eqns += [eqn.replace(outvars=[new]), replacement(eqn, [new, old], [out], _FINITE)]
    return program.with_eqns(eqns, copies) if copies else program


def _averaged(program: Program, eqn: Eqn) -> Atom | None:
    """Returns the old average, if an op blends a batch's statistic into one that no layer reads."""
    if eqn.primitive.name not in ("add", "sub") or eqn in program.before_matmuls:
        return None
    out = eqn.outvars[0]
    if not program.past(out).activation or out.aval.dtype not in CASTABLE or site_of(eqn).handled:
        return None
    size = size_of(out.aval)

    def is_small(var: Var) -> bool:
        return size_of(var.aval) <= size

    def scales(op: Eqn) -> bool:
        return op.primitive.name == "mul" and any(size_of(x.aval) == 1 for x in op.invars)

    for kept, fresh in eqn.invars, eqn.invars[::-1]:
        if program.past(kept).activation or size_of(kept.aval) != size or size == 1:
            continue
        ops, decayed = program.behind([fresh], is_small, is_cheap), program.maker(kept)
        if decayed and scales(decayed):
            old = max(decayed.invars, key=lambda x: size_of(x.aval))
        elif any(op.primitive.name == "sub" and any(x is kept for x in op.invars) for op in ops):
            old = kept  # As in `old + rate * (new - old)`.
        else:
            continue
        sums = (op for op in ops if safety.has(op, safety.SUMS) and not is_small(op.invars[0]))
        weighed = (maker := program.maker(fresh)) and scales(maker)
        if weighed and any(sums) and old.aval.shape == out.aval.shape:
            return old if _is_only_stored(program, out) else None
    return None


def _is_only_stored(program: Program, var: Var) -> bool:
    """Returns whether all that is made of a value has its size, as its debiased form has."""
    seen, pending = {var}, [var]
    while pending:
        made = {x for eqn in program.readers[pending.pop()] for x in eqn.outvars} - seen
        if any(size_of(x.aval) != size_of(var.aval) for x in made):
            return False
        seen |= made
        pending += made
    return True


def _keep_finite(operands: list[Value]) -> list[Value]:
    with jax.named_scope(_KEPT), jax.named_scope(marks.REPLACED):
        new, old = (value.visible() for value in operands)
        return [Value(jnp.where(jnp.isfinite(new), new, old.astype(new.dtype)), operands[0].aval)]


_FINITE = Replacement(_keep_finite)
