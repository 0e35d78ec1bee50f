"""Under fp16, keeps an overflow out of running averages such as BatchNorm's.

The optimizer skips that step, but never sees the model's state, which would stay NaN for good.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.values import Value
from autoprec._jax import Atom, Eqn, Var, size_of
from autoprec._passes.program import Program, Replacement, is_cheap, replacement, site_of
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE
from autoprec._policy.policy import uses_fp16

_STACKED = 2  # A mean and a mean of squares may travel between devices as one array.
_KEPT = marks.note("fired", "running_average", "it keeps its old value if fp16 overflows")


def guard(program: Program) -> Program:
    """Returns the program with each running average left as it was where it would not be finite."""
    if not program.site.region.block or not uses_fp16(program.site.region.block):
        return program
    eqns: list[Eqn] = []
    copies: dict[Var, Var] = {}
    for eqn in program.eqns:
        if (old := _averaged(program, eqn, copies.values())) is None:
            eqns.append(eqn)
            continue
        [out], new = eqn.outvars, Var(eqn.outvars[0].aval)
        copies[new] = out
        eqns += [eqn.replace(outvars=[new]), replacement(eqn, [new, old], [out], _FINITE)]
    return program.with_eqns(eqns, copies) if copies else program


def _averaged(program: Program, eqn: Eqn, earlier: Collection[Var]) -> Atom | None:
    """Returns the old average, if an op blends a batch's statistic into one that is returned."""
    if eqn.primitive.name not in ("add", "sub"):
        return None
    out = eqn.outvars[0]
    if not program.past(out).activation or out.aval.dtype not in CASTABLE or site_of(eqn).handled:
        return None
    shape = out.aval.shape

    def is_small(var: Var) -> bool:
        return size_of(var.aval) <= _STACKED * size_of(out.aval)

    def scaled(atom: Atom) -> Atom | None:
        """Returns what a value is a multiple of."""
        op = program.maker(atom)
        if op and op.primitive.name in ("mul", "div") and not all(x.aval.shape for x in op.invars):
            return max(op.invars, key=lambda x: len(x.aval.shape))
        return None

    def passes(op: Eqn) -> bool:
        return is_cheap(op) or safety.has(op, safety.ACROSS)

    for kept, fresh in (eqn.invars, eqn.invars[::-1]) if shape else ():
        old = scaled(kept) or kept
        is_state = not program.past(old).activation or _unmoved(program, old) in earlier
        if not is_state or old.aval.shape != shape or not scaled(fresh):
            continue
        ops = program.behind([fresh], is_small, passes)
        sums = (op for op in ops if safety.has(op, safety.SUMS) and not is_small(op.invars[0]))
        steps = (
            op for op in ops if op.primitive.name == "sub" and any(x is old for x in op.invars)
        )
        # As in `decay * old + rate * new`, or `old + rate * (new - old)`.
        if any(sums) and (old is not kept or any(steps)) and _is_returned(program, out):
            return old
    return None


def _unmoved(program: Program, atom: Atom) -> Atom:
    def hands_on(op: Eqn) -> bool:
        return safety.kind_of(op) in (safety.MOVE, safety.CAST)

    return _jax.origin(program.makers, atom, hands_on)


def _is_returned(program: Program, var: Var) -> bool:
    """Returns whether the program returns a value, or something of its size that is made of it."""
    seen, pending = {var}, [var]
    while pending:
        made = {x for eqn in program.readers[pending.pop()] for x in eqn.outvars} - seen
        alike = [x for x in made if size_of(x.aval) == size_of(var.aval) and x.aval.shape]
        seen.update(alike)
        pending += alike
    return not seen.isdisjoint(_jax.variables(program.outputs))


def _keep_finite(operands: list[Value]) -> list[Value]:
    with jax.named_scope(_KEPT), jax.named_scope(marks.REPLACED):
        new, old = (value.visible() for value in operands)
        return [Value(jnp.where(jnp.isfinite(new), new, old.astype(new.dtype)), operands[0].aval)]


_FINITE = Replacement(_keep_finite)
