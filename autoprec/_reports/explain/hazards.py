"""Finds sensitive maths that runs in 16 bits, as hand-placed casts often leave it."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from autoprec import _jax
from autoprec._jax import Atom, Eqn, Jaxpr, Var
from autoprec._policy import safety
from autoprec._reports.render import dtype_name
from autoprec._reports.visits import Visit, find_notes, is_short_float

SOFTMAX, SUM, RUNNING_TOTAL, SENSITIVE = "softmax", "sum", "running total", "sensitive op"


def find_hazards(visits: Sequence[Visit]) -> Iterator[tuple[Visit, str, str, str]]:
    """Yields each hazardous equation with its kind, its 16-bit dtype and what goes wrong."""
    flow = functools.cache(_Flow)
    totals: dict[int, Any] = {}
    for visit in visits:
        eqn, name = visit.eqn, visit.eqn.primitive.name
        if name in ("scan", "while"):
            totals.update(_running_totals(eqn))
        entry = safety.lookup(name)
        is_sensitive = entry.rule == safety.FULL and name != "add_any"
        if id(eqn) in totals:
            why = "a loop carries it in 16 bits, where it stops growing or overflows"
            yield visit, RUNNING_TOTAL, dtype_name(totals[id(eqn)]), why
        elif is_sensitive and (found := _judge(visit, entry, flow(visit.jaxpr))):
            yield visit, found[0], dtype_name(found[1]), found[2]
    for visit, note in find_notes(visits, "hazard"):
        mark = visit.place.mark
        if mark and mark.policy and not visit.place.backward:
            yield visit, note.name, dtype_name(mark.policy.compute_dtype), note.reason


class _Flow:
    """Which equation makes each variable of one jaxpr, and which read it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.maker, self.readers = _jax.makers(jaxpr), _jax.readers(jaxpr)

    def origin(self, atom: Atom) -> Any:
        """Returns the value that `atom` is a cast of, or `atom` itself."""
        return _jax.origin(self.maker, atom, _is_cast)

    def is_summed(self, var: Var) -> bool:
        """Returns whether `var` reaches a sum, perhaps after casts, masks and reshapes."""
        return any(
            eqn.primitive.name == "reduce_sum"
            or (_only_moves(eqn) and self.is_summed(eqn.outvars[0]))
            for eqn in self.readers[var]
        )


def _judge(visit: Visit, entry: safety.Entry, flow: _Flow) -> tuple[str, Any, str] | None:
    eqn, name = visit.eqn, visit.eqn.primitive.name
    out: Any = eqn.outvars[0]
    if is_short_float(out.aval):
        if entry.traits & (safety.SUMS | safety.RUNNING_TOTAL):
            return SUM if entry.traits & safety.SUMS else RUNNING_TOTAL, out.aval.dtype, entry.why
        if name == "exp" and flow.is_summed(out):
            return SOFTMAX, out.aval.dtype, "its exponentials keep only two or three digits"
        # A derivative's own ops follow its primal, which is judged by itself.
        if visit.place.mark is None and not visit.place.backward:
            return SENSITIVE, out.aval.dtype, entry.why
    elif name == "reduce_sum" and visit.place.mark is None:
        # This is how jnp.sum treats 16-bit input.
        casts: list[Any] = [eqn.outvars[0] for eqn in flow.readers[out] if _is_cast(eqn)]
        if casts and all(is_short_float(x.aval) for x in (casts[0], flow.origin(eqn.invars[0]))):
            why = "it adds in float32, but the total is rounded to 16 bits"
            return SUM, casts[0].aval.dtype, why
    return None


def _running_totals(loop: Eqn) -> Iterator[tuple[int, Any]]:
    """Yields the id and dtype of each 16-bit `carry + x`, unless x depends on the carry."""
    entered = _jax.entered(loop)[0]
    body = _jax.split_closed(entered.jaxpr)[0]
    flow = _Flow(body)
    for before, after in zip((body.invars[i] for i in entered.carries), body.outvars, strict=False):
        total = flow.origin(after)
        add = flow.maker.get(total) if isinstance(total, Var) else None
        if is_short_float(before.aval) and add and add.primitive.name in ("add", "add_any"):
            derived = _jax.downstream(body.eqns, [before])
            terms = [var for var in _jax.variables(add.invars) if var in derived]
            if len(terms) == 1 and flow.origin(terms[0]) is before:
                yield id(add), before.aval.dtype


def _is_cast(eqn: Eqn) -> bool:
    return safety.kind_of(eqn) == safety.CAST


def _only_moves(eqn: Eqn) -> bool:
    moves = safety.kind_of(eqn) in (safety.CAST, safety.MOVE, safety.REPEAT)
    return moves or eqn.primitive.name == "select_n"
