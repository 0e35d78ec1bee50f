"""Reads the notes that rewrites and rules left in a program."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from jax.extend.core import JaxprEqn, Var

from autoprec import _jax
from autoprec._cast.marks import Labels, Note
from autoprec._policy import safety
from autoprec._reports.visits import Visit, holds_matmul, is_matmul

_TWICE = (
    "something else reads a value inside it, so its written-out copy stays alive, and runs too. "
    "Stop using that value, or turn this rewrite off in the policy"
)


def find_notes(visits: Sequence[Visit], kind: str) -> Iterator[tuple[Visit, Note]]:
    """Yields each note of this kind, at the outermost equations that have it."""
    for visit in visits:
        # The cast of an operand can outlive the replacement that first asked for it.
        is_cast = safety.lookup(visit.eqn.primitive.name).kind == safety.CAST
        for note in (entry.name for entry in visit.eqn.source_info.name_stack.stack):
            if isinstance(note, Note) and note.kind == kind and not (is_cast and _replaces(note)):
                yield visit, note


def find_duplicates(visits: Sequence[Visit]) -> Iterator[tuple[Visit, str, str]]:
    """Yields each matmul that runs beside a rewrite's copy of it, that rewrite's name, and why.

    It stands where a replaced op did, and it reads nothing that the rewrite does not.
    """
    forward = [visit for visit in visits if not visit.place.backward and _multiplies(visit.eqn)]
    fused = {v.eqn: (v, note) for v, note in find_notes(forward, "fired") if _replaces(note)}
    made, written = defaultdict(set), defaultdict(list)
    for visit in visits:  # A call under a matmul's mark gives that matmul its derivative.
        if _jax.bodies(visit.eqn) and visit.place.mark and visit.place.mark.ran_in:
            made[visit.jaxpr].update(visit.eqn.outvars)
    for visit in forward:
        made[visit.jaxpr].update(visit.eqn.outvars)
        if visit.eqn not in fused:
            written[visit.jaxpr, visit.place.path, visit.place.source].append(visit)

    def roots(visit: Visit) -> set[Var]:
        """Returns the arguments and the nearest matmuls' results that an op derives from."""
        known = {*visit.jaxpr.invars, *made[visit.jaxpr]}
        behind = _jax.needed(visit.jaxpr.eqns, visit.eqn.invars, known)
        return known & {var for eqn in (*behind, visit.eqn) for var in _jax.variables(eqn.invars)}

    for rewrite, note in fused.values():
        for path, source in {(place.path, place.source) for place in rewrite.place.shared or ()}:
            for visit in written[rewrite.jaxpr, path, source]:
                if roots(visit) <= roots(rewrite):
                    yield visit, note.name, _TWICE


def _multiplies(eqn: JaxprEqn) -> bool:
    return is_matmul(eqn) or holds_matmul(eqn)


def _replaces(note: Note) -> bool:
    return isinstance(note, Labels) and bool(note.steps)
