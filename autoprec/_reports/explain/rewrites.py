"""Reads the notes that rewrites and rules left in a program."""

from collections.abc import Iterator, Sequence

from autoprec._cast.marks import Labels, Note
from autoprec._policy import safety
from autoprec._reports.visits import Visit

TWICE = (
    "something else reads a value inside it, so its written-out copy stays alive, and runs too. "
    "Stop using that value, or turn this rewrite off in the policy"
)


def find_notes(visits: Sequence[Visit], kind: str) -> Iterator[tuple[Visit, Note]]:
    """Yields each note of this kind, at the outermost equations that have it."""
    for visit in visits:
        # The cast of an operand can outlive the replacement that first asked for it.
        is_cast = safety.kind_of(visit.eqn) == safety.CAST
        for note in (entry.name for entry in visit.eqn.source_info.name_stack.stack):
            if isinstance(note, Note) and note.kind == kind and not (is_cast and _replaces(note)):
                yield visit, note


def _replaces(note: Note) -> bool:
    return isinstance(note, Labels) and bool(note.steps)
