"""Reads the notes that rewrites and rules left in a program."""

from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import Jaxpr, JaxprEqn, Var

from autoprec import _jax
from autoprec._cast.marks import Labels, Note
from autoprec._reports.visits import Visit, holds_matmul, is_matmul

_TWICE = (
    "something else reads a value inside it, so its written-out copy stays alive and is computed "
    "too. Stop returning that value, or turn the rewrite off in the policy"
)


def find_notes(visits: Sequence[Visit], kind: str) -> Iterator[tuple[Visit, Note]]:
    """Yields each note of this kind, at the outermost equations that have it."""
    for visit in visits:
        for entry in visit.eqn.source_info.name_stack.stack:
            if isinstance(entry.name, Note) and entry.name.kind == kind:
                yield visit, entry.name


def find_duplicates(visits: Sequence[Visit]) -> Iterator[tuple[Visit, str, str]]:
    """Yields each matmul that runs beside a rewrite's copy of it, that rewrite's name, and why.

    It stands where a replaced op did, and it reads nothing that the rewrite does not.
    """
    matmuls: dict[Any, list[Visit]] = {}
    for visit in visits:
        if is_matmul(visit.eqn) and not visit.place.backward and not visit.place.shared:
            matmuls.setdefault((visit.jaxpr, visit.place.path, visit.place.source), []).append(
                visit
            )
    for fused, note in find_notes(visits, "fired"):
        if isinstance(note, Labels) and not fused.place.backward and holds_matmul(fused.eqn):
            for place in dict.fromkeys(fused.place.shared or ()):
                for visit in matmuls.get((fused.jaxpr, place.path, place.source), ()):
                    if _roots(visit.jaxpr, visit.eqn) <= _roots(fused.jaxpr, fused.eqn):
                        yield visit, note.name, _TWICE


def _roots(jaxpr: Jaxpr, eqn: JaxprEqn) -> set[Var]:
    """Returns the arguments and the nearest matmuls' results that an equation derives from."""
    roots = {*jaxpr.invars, *(e.outvars[0] for e in jaxpr.eqns if is_matmul(e))}
    behind = _jax.needed(jaxpr.eqns, eqn.invars, roots)
    return roots & {var for e in (*behind, eqn) for var in _jax.variables(e.invars)}
