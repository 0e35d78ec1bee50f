"""Rounds a 16-bit sum as written where the program measures that rounding, as Kahan's sum does."""

from collections.abc import Sequence
from typing import TypeVar

import jax

from autoprec._cast import marks
from autoprec._cast.values import Value, cast, rounded
from autoprec._jax import Eqn, dtype_of
from autoprec._passes.program import Program, Replacement, replacement, site_of
from autoprec._policy.dtypes import F32, NARROW

T = TypeVar("T")
_KEPT = marks.note("fired", "compensation", "a term is subtracted again, so the sum is rounded")


def keep_roundings(program: Program) -> Program:
    """Returns the program with each `a + b` in `(a + b) - a` rounded to its declared dtype."""
    changed = {}
    for eqn in program.eqns:
        if eqn.primitive.name in ("add", "sub") and dtype_of(eqn.outvars[0].aval) in NARROW:
            for total, term in eqn.invars, eqn.invars[::-1]:
                made = program.maker(total)
                if made and not site_of(made).handled and _measures(eqn, made, term):
                    changed[made] = _as_written(made)
    return program.with_changed(changed)


def _measures(later: Eqn, made: Eqn, term: object) -> bool:
    terms = taken_out(made.primitive.name, later.primitive.name, made.invars)
    return any(x is term for x in terms)


def taken_out(first: str, then: str, terms: Sequence[T]) -> Sequence[T]:
    """Returns the operands of one op, a sum or a difference, that another would take out again."""
    cancelled = {("add", "sub"): terms, ("sub", "sub"): terms[:1], ("sub", "add"): terms[1:]}
    return cancelled.get((first, then), ())


def _as_written(eqn: Eqn) -> Eqn:
    [out], mark = eqn.outvars, site_of(eqn).mark("keep", _KEPT.reason)

    def run(operands: list[Value]) -> list[Value]:
        with jax.named_scope(_KEPT), jax.named_scope(mark):
            total = eqn.primitive.bind(*(value.read(F32) for value in operands))
            return [Value(rounded(cast(total, out.aval.dtype)), out.aval)]

    return replacement(eqn, eqn.invars, [out], Replacement(run))
