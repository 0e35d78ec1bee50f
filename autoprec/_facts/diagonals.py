"""Whether a mask depends only on the distance from a query to a key, as causal ones and windows do.

Its first row and column then say it all, so a long context takes no longer to read than that.
"""

from typing import Any

import numpy as np

from autoprec._facts.axes import Plan
from autoprec._facts.layouts import Axis, Layout, axes_of
from autoprec._jax import Atom, Eqn, Literal
from autoprec._policy import safety

_EXACT = 2**22  # Positions and offsets below this neither round nor wrap around in 32 bits.


def are_constant(plan: Plan, queries: Axis, keys: Axis) -> bool:
    """Returns whether a plan's result stays the same when both the query and the key move on."""
    along = {queries, keys}
    if max(queries.size, keys.size) >= _EXACT:
        return False
    # How much each value grows with such a move. Those that are left out are not known.
    slopes: dict[Any, float] = {x: 0 for x in plan.sources if along.isdisjoint(axes_of(x[1]))}

    def slope(atom: Atom, layout: Layout) -> float | None:
        if isinstance(atom, Literal):
            return 0 if along.isdisjoint(axes_of(layout)) else None
        return slopes.get((atom, layout))

    for eqn, operands, results, _ in plan.steps:
        found = list(map(slope, eqn.invars, operands))
        if eqn.primitive.name == "iota":
            dim = results[0][eqn.params["dimension"]]
            result: float | None = 0 if along.isdisjoint(dim) else 1 if len(dim) == 1 else None
        else:
            result = None if None in found else _slope(eqn, found)
        if result is not None and (not result or eqn.outvars[0].aval.dtype.itemsize >= 4):
            slopes.update(dict.fromkeys(zip(eqn.outvars, results, strict=True), result))
    return all(slope(*pair) == 0 for pair in plan.wanted)


def _slope(eqn: Eqn, slopes: list[Any]) -> float | None:
    name = eqn.primitive.name
    if not any(slopes):
        return 0
    if any(
        isinstance(x, Literal) and not (abs(x.val) < _EXACT and x.val % 1 == 0) for x in eqn.invars
    ):
        return None
    if safety.has(eqn, safety.RESHAPES | safety.LABEL) or safety.kind_of(eqn) == safety.CAST:
        return slopes[0]
    if safety.has(eqn, safety.COMPARES):
        return 0 if slopes[0] == slopes[1] else None
    if name in ("add", "sub", "neg") and eqn.outvars[0].aval.dtype.kind != "u":
        return slopes[0] + slopes[1] if name == "add" else sum(slopes[:-1]) - slopes[-1]
    return None


def extents(column: np.ndarray, row: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    """Returns each query's first key and its end, and whether all between are seen in every head.

    Args:
        column: Which queries see the first key, along the last axis.
        row: Which keys the first query sees.
    """
    queries, keys = column.shape[-1], row.shape[-1]
    seen = np.concatenate([column[..., :0:-1], row], -1).reshape(-1, queries + keys - 1)
    starts = queries - 1 - np.arange(queries)  # Where each query's first key is in that.
    places = np.concatenate([[-1], np.flatnonzero(seen.any(0)), [seen.shape[1]]])
    first = np.minimum(places[np.searchsorted(places, starts)] - starts, keys)
    end = np.maximum(places[np.searchsorted(places, starts + keys) - 1] + 1 - starts, 0)
    totals = np.concatenate([[0], np.cumsum(seen.all(0))])
    return first, end, bool(np.all(totals[starts + keys] - totals[starts] == end - first))
