"""Under `shard_map`, casts a weight before it is spread over the devices, rather than after."""

import functools
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.values import Value, cast
from autoprec._jax import Atom, Eqn, Var
from autoprec._passes import fragments
from autoprec._passes.program import Program, Replacement, in_rewrite, replacement, site_of
from autoprec._policy import safety
from autoprec._policy.dtypes import F32, NARROW

_WHY = "a weight is gathered in the dtype that its matmul reads, and scattered in reduce_dtype"


def cast_first(program: Program) -> Program:
    """Returns the program with a narrow copy of each gathered or replicated weight."""
    if not any(map(_spreads, program.eqns)):
        return program
    eqns, copies = [], {}
    for eqn in program.eqns:
        operands = list(eqn.invars)
        for i, dtype in enumerate(program.operand_dtypes(eqn)):
            if dtype in NARROW and (new := _narrowed(program, operands[i], eqn, dtype)):
                eqns.append(new)
                copies[new.outvars[0]], operands[i] = operands[i], new.outvars[0]
        eqns.append(eqn.replace(operands))
    return program.with_eqns(eqns, copies)


def _spreads(eqn: Eqn) -> bool:
    return safety.has(eqn, safety.GATHERS) or eqn.primitive.name == "pvary"


def _is_on_the_way(eqn: Eqn) -> bool:
    moves = safety.has(eqn, safety.RESHAPES) and safety.kind_of(eqn) == safety.MOVE
    return (moves or _spreads(eqn)) and len(eqn.invars) == 1 and not site_of(eqn).handled


def _narrowed(program: Program, weight: Atom, reader: Eqn, dtype: np.dtype) -> Eqn | None:
    site, shard, moves = site_of(reader), weight, list[Eqn]()
    if program.past(weight).activation or site.differentiated or site.custom_rule:
        return None
    while (eqn := program.maker(shard)) and _is_on_the_way(eqn):
        # If anything else needs it in float32, a narrow copy would only send more.
        if not all(_is_on_the_way(x) or program.operand_dtypes(x) for x in program.readers[shard]):
            return None
        shard, moves = eqn.invars[0], [eqn, *moves]
    reduce_dtype = site.policy.reduce_dtype
    gathers = any(safety.has(eqn, safety.GATHERS) for eqn in moves)
    if not (gathers or (any(map(_spreads, moves)) and reduce_dtype != F32)):
        return None
    found = fragments.cut(program, moves, [weight])
    scope = found.scope("narrow_gather", _WHY, reader)

    def run(operands: list[Value]) -> list[Value]:
        with in_rewrite(scope, marks.REPLACED):
            array = _spread(found, dtype, reduce_dtype, operands[0].read(F32))
        return [Value(array, weight.aval)]

    return replacement(reader, [shard], [Var(weight.aval)], Replacement(run, stores=dtype))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1, 2))
def _spread(moves: fragments.Fragment, dtype: np.dtype, reduce_dtype: np.dtype, shard: Any) -> Any:
    return _jax.evaluate(moves.jaxpr, [cast(shard, dtype)])[0]


@_spread.defjvp
def _spread_jvp(
    moves: fragments.Fragment, dtype: np.dtype, reduce_dtype: np.dtype, primals: Any, tangents: Any
) -> tuple[Any, Any]:
    out, dot = (
        _jax.evaluate(moves.jaxpr, [cast(x, sent)])[0]
        for x, sent in ((*primals, dtype), (*tangents, reduce_dtype))
    )
    return out, cast(dot, dtype)
