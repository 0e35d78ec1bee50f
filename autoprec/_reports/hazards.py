"""Finds sensitive maths that runs in 16 bits, as hand-placed casts often leave it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from autoprec import _jax
from autoprec._policy import safety
from autoprec._reports.walk import Visit, bodies, is_narrow

SOFTMAX, SUM, RUNNING_TOTAL, SENSITIVE = "softmax", "sum", "running total", "sensitive op"

_SUMS = ("reduce_sum", "reduce_prod", "reduce_window_sum", "scatter-add", "psum", "psum_invariant")
_RUNNING = ("cumsum", "cumprod", "cumlogsumexp")


def find_hazards(visits: Sequence[Visit]) -> Iterator[tuple[Visit, str, Any, str]]:
    """Yields each hazardous equation with its kind, its 16-bit dtype and what goes wrong."""
    flows: dict[int, _Flow] = {}
    totals: set[int] = set()
    for visit in visits:
        eqn, name = visit.eqn, visit.eqn.primitive.name
        if name in ("scan", "while"):
            totals.update(id(add) for add in _running_totals(eqn))
        entry = safety.lookup(name)
        if id(eqn) in totals:
            why = "a loop carries it in 16 bits, where it stops growing or overflows"
            yield visit, RUNNING_TOTAL, _carry_dtype(visit), why
        elif entry.rule == safety.FULL and name != "add_any":
            if id(visit.jaxpr) not in flows:
                flows[id(visit.jaxpr)] = _Flow(visit.jaxpr)
            if found := _judge(visit, entry, flows[id(visit.jaxpr)]):
                yield visit, *found


class _Flow:
    """Which equation makes each variable of one jaxpr, and which read it."""

    def __init__(self, jaxpr: Jaxpr) -> None:
        self.maker = {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}
        self.readers: dict[Var, list[JaxprEqn]] = defaultdict(list)
        for eqn in jaxpr.eqns:
            for var in _variables(eqn):
                self.readers[var].append(eqn)

    def origin(self, atom: Any) -> Any:
        """Returns the value that `atom` is a cast of, or `atom` itself."""
        while isinstance(atom, Var) and atom in self.maker and _is_cast(self.maker[atom]):
            atom = self.maker[atom].invars[0]
        return atom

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
    if is_narrow(out.aval):
        if name in _SUMS or name in _RUNNING:
            return SUM if name in _SUMS else RUNNING_TOTAL, out.aval.dtype, entry.why
        if name == "exp" and flow.is_summed(out):
            return SOFTMAX, out.aval.dtype, "its exponentials keep only two or three digits"
        # A derivative's own ops follow its primal, which is judged by itself.
        if visit.place.mark is None and not visit.place.backward:
            return SENSITIVE, out.aval.dtype, entry.why
    elif name == "reduce_sum" and visit.place.mark is None:
        # This is how jnp.sum treats 16-bit input.
        casts: list[Any] = [eqn.outvars[0] for eqn in flow.readers[out] if _is_cast(eqn)]
        if casts and is_narrow(casts[0].aval) and is_narrow(flow.origin(eqn.invars[0]).aval):
            why = "it adds in float32, but the total is rounded to 16 bits"
            return SUM, casts[0].aval.dtype, why
    return None


def _running_totals(loop: JaxprEqn) -> Iterator[JaxprEqn]:
    """Yields each `carry + x` of a 16-bit carry. If x depends on the carry it is a residual."""
    if loop.primitive.name == "scan":
        (body,) = bodies(loop)
        start, size = _jax.scan_arity(loop.params)
    else:
        body = loop.params["body_jaxpr"].jaxpr
        start, size = loop.params["body_nconsts"], len(body.outvars)
    flow = _Flow(body)
    for before, after in zip(body.invars[start : start + size], body.outvars[:size], strict=True):
        total = flow.origin(after)
        add = flow.maker.get(total) if isinstance(total, Var) else None
        if is_narrow(before.aval) and add and add.primitive.name in ("add", "add_any"):
            derived = {before}
            for eqn in body.eqns:
                if derived.intersection(_variables(eqn)):
                    derived.update(eqn.outvars)
            terms = [var for var in _variables(add) if var in derived]
            if len(terms) == 1 and flow.origin(terms[0]) is before:
                yield add


def _carry_dtype(visit: Visit) -> Any:
    flow = _Flow(visit.jaxpr)
    total = visit.eqn.outvars[0]
    carries: list[Any] = [var for var in visit.jaxpr.outvars if flow.origin(var) is total]
    return carries[0].aval.dtype


def _variables(eqn: JaxprEqn) -> list[Var]:
    return [atom for atom in eqn.invars if isinstance(atom, Var)]


def _is_cast(eqn: JaxprEqn) -> bool:
    return safety.lookup(eqn.primitive.name).kind == safety.CAST


def _only_moves(eqn: JaxprEqn) -> bool:
    name = eqn.primitive.name
    return (
        safety.lookup(name).kind in (safety.CAST, safety.MOVE, safety.REPEAT) or name == "select_n"
    )
