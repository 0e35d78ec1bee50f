"""Under `shard_map`, casts a weight before it is spread over the devices, rather than after."""

import functools
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.region import Site
from autoprec._cast.values import NARROW, Value, cast
from autoprec._policy.dtypes import F32
from autoprec._rewrites import window
from autoprec._rewrites.tape import GATHERS, Tape

_ON_THE_WAY = GATHERS | {"pvary", "reshape", "transpose", "squeeze"}
_WHY = "a weight is gathered in the dtype that its matmul reads, and scattered in reduce_dtype"


def narrowed(tape: Tape, value: Value, site: Site, dtype: np.dtype) -> Value | None:
    """Returns a copy of `value` in `dtype`, if it is a gathered or replicated weight."""
    if dtype not in NARROW or value.past.activation or site.differentiated or site.custom_rule:
        return None
    shard, names = value, set[str]()
    while (
        (step := tape.maker(shard))
        and step.names <= _ON_THE_WAY
        and len(step.operands) == 1
        and not step.rule
    ):
        # If anything else needs the first copy, a second would only send more.
        if not all(x.is_matmul or x.names <= _ON_THE_WAY for x in tape.readers(shard)):
            return None
        shard, names = step.operands[0], names | step.names
    reduce_dtype = site.policy.reduce_dtype
    if not (names & GATHERS or ("pvary" in names and reduce_dtype != F32)):
        return None
    found = window.cut(tape, [value], lambda source: source is shard)
    with found.scope("narrow_gather", _WHY), jax.named_scope(marks.REPLACED):
        array = _spread(found.window, dtype, reduce_dtype, shard.read(F32))
    return Value(array, value.aval, value.past)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _spread(moves: window.Window, dtype: np.dtype, reduce_dtype: np.dtype, shard: Any) -> Any:
    return _jax.evaluate(moves.jaxpr, [cast(shard, dtype)])[0]


@_spread.defjvp
def _spread_jvp(
    moves: window.Window, dtype: np.dtype, reduce_dtype: np.dtype, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    out, dot = (
        _jax.evaluate(moves.jaxpr, [cast(x, sent)])[0]
        for x, sent in ((*primals, dtype), (*tangents, reduce_dtype))
    )
    return out, cast(dot, dtype)
