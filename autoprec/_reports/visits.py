"""Each equation of a jaxpr with its place, and what kind of op it is."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from autoprec import _jax
from autoprec._cast.marks import Labels, Note
from autoprec._formats.primitive import matmul_p
from autoprec._jax import Eqn, Jaxpr, is_inexact
from autoprec._policy import safety
from autoprec._reports.place import Place

TOP = Place()
_NOT_ARITHMETIC = (safety.CALL, safety.CAST, safety.MOVE, safety.REPEAT)


class Visit(NamedTuple):
    """One equation, the program that holds it, and how many times it runs."""

    eqn: Eqn
    jaxpr: Jaxpr
    place: Place
    count: int  # type: ignore[assignment]


def visit_all(jaxpr: Jaxpr, place: Place = TOP, count: int = 1) -> Iterator[Visit]:
    """Yields every equation, at any depth. A while loop's body counts once, as does each branch."""
    for eqn in jaxpr.eqns:
        here = place.enter(eqn)
        yield Visit(eqn, jaxpr, here, count)
        repeats = eqn.params["length"] if eqn.primitive.name == "scan" else devices(eqn)
        # A rewrite's cond guards against unusual inputs, so only its last branch counts.
        is_guard = here.is_replaced and eqn.primitive.name == "cond"
        for body in programs(eqn)[-1:] if is_guard else programs(eqn):
            yield from visit_all(body, here, count * repeats)


def find_notes(visits: Iterable[Visit], kind: str) -> Iterator[tuple[Visit, Note]]:
    """Yields each note of this kind, at the outermost equations that have it."""
    for visit in visits:
        # The cast of an operand can outlive the replacement that first asked for it.
        is_cast = safety.kind_of(visit.eqn) == safety.CAST
        for note in (entry.name for entry in visit.eqn.source_info.name_stack.stack):
            outlived = is_cast and isinstance(note, Labels) and note.steps
            if isinstance(note, Note) and note.kind == kind and not outlived:
                yield visit, note


def programs(eqn: Eqn) -> list[Jaxpr]:
    """Returns the programs that `eqn` runs. A kernel or a scatter's combiner is not one."""
    if safety.kind_of(eqn) != safety.CALL:
        return _jax.shown(eqn)
    found = _jax.bodies(eqn)
    # One alternative per platform, of which one runs. The first is the most specialised.
    return found[:1] if eqn.params.get("branches_platforms") else found


def is_short_float(value: Any) -> bool:
    """Returns whether `value` holds floating-point numbers of at most 16 bits."""
    return is_inexact(value) and value.dtype.itemsize <= 2


def is_matmul(eqn: Eqn) -> bool:
    """Returns whether `eqn` is a floating-point dot or convolution."""
    plain = safety.kind_of(eqn) == safety.MATMUL
    return (plain or eqn.primitive is matmul_p) and is_inexact(eqn.outvars[0].aval)


def unwrapped(eqn: Eqn) -> Eqn:
    """Returns the one dot or convolution that a matmul of our own stands for, or else `eqn`."""
    if eqn.primitive is not matmul_p:
        return eqn
    # It may multiply integers. Any before the last prepare its operands.
    inside = _jax.walk(eqn.params["jaxpr"], programs)
    return [op for op in inside if safety.kind_of(op) == safety.MATMUL][-1]


def holds_matmul(eqn: Eqn) -> bool:
    """Returns whether `eqn` runs a program with a matmul in it."""
    return any(is_matmul(inner) for body in programs(eqn) for inner in _jax.walk(body, programs))


def is_arithmetic(eqn: Eqn) -> bool:
    """Returns whether `eqn` computes with floats, rather than casting or moving them."""
    kind = safety.kind_of(eqn)
    has_floats = any(is_inexact(var.aval) for var in eqn.invars)
    return kind not in _NOT_ARITHMETIC and has_floats and not programs(eqn)


def devices(eqn: Eqn) -> int:
    """Returns how many devices each run the program that `eqn` holds."""
    return math.prod(_jax.mapped_axes(eqn).values())
