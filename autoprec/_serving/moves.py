"""The ops that rearrange an array, and where each puts its axes."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

from autoprec._policy import safety


def sources(eqn: Any) -> list[Sequence[int]]:
    """Returns, for each axis of a move's result, the operand's axes that it runs along."""
    name, params = eqn.primitive.name, eqn.params
    before, after = eqn.invars[0].aval.shape, eqn.outvars[0].aval.shape
    if name == "reshape":
        order = params["dimensions"] or range(len(before))
        spans = dict(zip(order, _spans([before[axis] for axis in order]), strict=True))
        cuts = sorted({end for _, end in (*spans.values(), *_spans(after))})
        if 0 in cuts or any(b % a for a, b in itertools.pairwise(cuts)):
            return [order] * len(after)  # As from 4 x 6 to 6 x 4, where no axis stays whole.
        return [
            [axis for axis, (a, b) in spans.items() if max(a, start) < min(b, end)]
            for start, end in _spans(after)
        ]
    old, new = list(range(len(before))), list(range(len(after)))
    if name == "transpose":
        old = params["permutation"]
    elif name in ("squeeze", "unstack"):
        old = [axis for axis in old if axis not in params.get("dimensions", [params.get("axis")])]
    elif name == "stack":
        new.remove(params["axis"])
    elif safety.has(eqn, safety.GATHERS) and not params["tiled"]:
        new.remove(params["all_gather_dimension"])
    elif name == "broadcast_in_dim":
        new = params["broadcast_dimensions"]
    elif name == "gather":
        numbers = params["dimension_numbers"]
        dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
        old, new = [axis for axis in old if axis not in dropped], numbers.offset_dims
    return [[old[new.index(axis)]] if axis in new else [] for axis in range(len(after))]


def _spans(shape: Sequence[Any]) -> list[tuple[int, int]]:
    """Returns the number of elements before each axis, and with it. A symbolic size counts as 1."""
    sizes = (size if isinstance(size, int) else 1 for size in shape)
    return list(itertools.pairwise(itertools.accumulate(sizes, operator.mul, initial=1)))
