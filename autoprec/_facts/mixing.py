"""Which ops depend on where a row stands in its batch, so that dealing the rows changes them."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from autoprec._jax import Atom, Eqn, is_inexact, size_of
from autoprec._policy import safety

# What a value knows of the rows' places: something, exactly their numbers, or an order that sorts
# them by an integer, as an MoE does before it puts them back.
NUMBERED, NUMBERS, SHUFFLED = 1, 2, 3


class Twins(NamedTuple):
    """One op, as traced on a batch and on one of twice the rows."""

    eqn: Eqn
    twin: Eqn

    @property
    def given(self) -> list[tuple[int, ...]]:
        """The dimensions of each operand that hold rows."""
        return list(map(row_dims, self.eqn.invars, self.twin.invars))

    @property
    def made(self) -> list[tuple[int, ...]]:
        """Those of each result."""
        return list(map(row_dims, self.eqn.outvars, self.twin.outvars))


def row_dims(atom: Atom, twin: Atom) -> tuple[int, ...]:
    shapes = (getattr(x.aval, "shape", ()) for x in (atom, twin))
    return tuple(i for i, (a, b) in enumerate(zip(*shapes, strict=False)) if a != b)


def place_of_constant(array: np.ndarray, dim: int) -> int:
    """Returns what a constant with rows along `dim` knows of their places."""
    rows = np.moveaxis(array, dim, -1)
    if (rows == rows[..., :1]).all():
        return 0
    return NUMBERS if (rows == np.arange(rows.shape[-1])).all() else NUMBERED


def place(op: Twins, places: Sequence[int], rows: int, *, data: bool) -> int:
    """Returns what the result of an op with rows knows of their places."""
    name, params = op.eqn.primitive.name, op.eqn.params
    if name == "iota":
        return NUMBERS * (params["dimension"] in op.made[0])
    if _shuffles(op):
        return SHUFFLED
    if name == "reshape" and not data and (sizes := _up_to_rows(op))[0] % rows:
        return NUMBERED if sizes[1] > sizes[0] else places[0]  # As `jnp.tile` makes.
    if name.startswith("random_"):
        return 0
    if name == "tile" and not op.given[0] and op.eqn.invars[0].aval.shape[op.made[0][0]] > 1:
        return NUMBERED
    if (indexed := _indexed(op)) is not None:
        picks_own = places[1] == NUMBERS and {*op.given[0]} & {*indexed}
        return max(places[0], NUMBERED * (places[1] in (NUMBERED, NUMBERS) and not picks_own))
    if SHUFFLED in places:
        return SHUFFLED * (name == "convert_element_type" or not is_inexact(op.eqn.outvars[0].aval))
    return max(places, default=0) if _moves(op.eqn) else NUMBERED * any(places)


def flaw(op: Twins, places: Sequence[int], result: int, rows: int, parts: int, data: bool) -> str:
    """Returns how an op's result would change if the rows were dealt into parts, or nothing."""
    eqn, given, made = op.eqn, op.given, op.made
    for var, other, dims in zip(eqn.outvars, op.twin.outvars, made, strict=True):
        if len(dims) > 1 or size_of(other.aval) == 4 * size_of(var.aval) > 0:
            return "compares each row with every other"
        sizes = ((var.aval.shape[i], other.aval.shape[i]) for i in dims)
        if any(twice != 2 * size or size % parts for size, twice in sizes):
            return "picks rows by their place in the batch"
    if not any(made):
        return ""
    if safety.has(eqn, safety.UPDATES) and not any(given[1:]):
        return "picks rows by their place in the batch"
    if given and not {*given[0]}.isdisjoint(_along(op, places)):
        return "works along the rows"
    if eqn.primitive.name == "reshape":
        old, new = _up_to_rows(op)
        if new % old and new % rows:
            return "groups neighbouring rows"
    meets_data = data and result != SHUFFLED and not _moves(eqn)
    is_used = result and (is_inexact(eqn.outvars[0].aval) or meets_data)
    return "uses the number of a row" if is_used else ""


def _along(op: Twins, places: Sequence[int]) -> Sequence[int]:
    """Returns the dimensions of an op's first operand along which it moves or combines values."""
    name, params = op.eqn.primitive.name, op.eqn.params
    if name == "rev":
        return params["dimensions"]
    if name == "slice":
        return [i for i, stride in enumerate(params["strides"] or ()) if stride != 1]
    if (indexed := _indexed(op)) is not None:
        return () if places[1] in (NUMBERS, SHUFFLED) else indexed
    works_along = safety.has(op.eqn, safety.RUNNING_TOTAL | safety.SELECTS) and not _shuffles(op)
    return [params[x] for x in ("axis", "dimension") if x in params and works_along]


def _indexed(op: Twins) -> Sequence[int] | None:
    """Returns the dimensions that a gather or a scatter indexes, and None for any other op."""
    numbers = op.eqn.params.get("dimension_numbers")
    return getattr(
        numbers, "start_index_map", getattr(numbers, "scatter_dims_to_operand_dims", None)
    )


def _shuffles(op: Twins) -> bool:
    eqn = op.eqn
    sorts = eqn.primitive.name == "sort" and eqn.params["dimension"] in op.given[0]
    return sorts and not any(is_inexact(x.aval) for x in eqn.invars)


def _up_to_rows(op: Twins) -> tuple[int, int]:
    """Returns the size of a reshape's operand and result, up to and with the rows' dimension."""
    pairs = (op.eqn.invars[0], op.given[0]), (op.eqn.outvars[0], op.made[0])
    old, new = (math.prod(x.aval.shape[: dims[0] + 1]) for x, dims in pairs)
    return old, new


def _moves(eqn: Eqn) -> bool:
    moves = safety.kind_of(eqn) in (safety.MOVE, safety.REPEAT, safety.CAST)
    return moves or eqn.primitive.name == "select_n"
