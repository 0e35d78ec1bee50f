"""Finds the calls that hold matmuls which autocast cannot reach."""

import re
from collections.abc import Iterator, Sequence

import jax

from autoprec import _jax
from autoprec._cast.marks import last_mark
from autoprec._cast.misses import asks_for_precision
from autoprec._formats.primitive import matmul_p
from autoprec._jax import Eqn, dtype_of, is_inexact
from autoprec._policy import safety
from autoprec._policy.dtypes import F32
from autoprec._reports.visits import Visit, is_matmul, programs

_LOWERED_MATMUL = re.compile(r"stablehlo\.(?:dot_general|convolution)(?!.*HIGH).*xf32>")
_OPAQUE = ("call_exported", _jax.HIJAX)
_HIDDEN = (
    "autocast cannot enter it, so its matmuls stay float32. If they may be narrow, put a block "
    "inside its function, or wrap the call in autoprec.cast_inputs"
)


def find_hidden(visits: Sequence[Visit]) -> Iterator[tuple[Visit, str]]:
    """Yields each op of a narrowing block that runs float32 matmuls unseen, with what to do."""
    for visit in visits:
        eqn, mark = visit.eqn, visit.place.mark
        if not (mark and mark.policy and mark.policy.compute != "f32") or mark.ran_in:
            continue
        if eqn.primitive is matmul_p or programs(eqn):
            continue
        if _holds_undecided(eqn):
            yield visit, _HIDDEN
        elif why := _opaque(eqn):
            yield visit, why


def _holds_undecided(eqn: Eqn) -> bool:
    """An op with a mark has met a block inside the call."""
    inside = (inner for body in _jax.bodies(eqn) for inner in body.eqns)
    unmarked = (inner for inner in inside if not last_mark(inner.source_info.name_stack.stack))
    return any(_could_be_narrow(inner) or _holds_undecided(inner) for inner in unmarked)


def _could_be_narrow(eqn: Eqn) -> bool:
    is_wide = is_matmul(eqn) and any(dtype_of(var.aval) == F32 for var in eqn.invars[:2])
    return is_wide and not asks_for_precision(eqn.params)


def _opaque(eqn: Eqn) -> str:
    """Another library's primitive, or an exported program, shows its ops only once lowered."""
    name, avals = eqn.primitive.name, [var.aval for var in eqn.invars]
    is_known = safety.lookup(name) is not safety.UNLISTED and name not in _OPAQUE
    if is_known or _jax.bodies(eqn) or not any(map(is_inexact, avals)):
        return ""
    try:
        text = jax.jit(lambda *args: _jax.bind(eqn, args)).lower(*avals).as_text()
    except Exception:  # It needs another platform, or the mesh around it.
        return "autocast cannot enter it, and it cannot be lowered here to look for matmuls"
    return _HIDDEN if _LOWERED_MATMUL.search(text) else ""
