"""The replacement for a chain."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.values import Value, cast
from autoprec._formats.fp8 import format_for
from autoprec._formats.quantized import Quantized
from autoprec._jax import Array, Eqn, Var
from autoprec._passes.fragments import Fragment
from autoprec._passes.program import Replacement, in_rewrite, named_jit, replacement, site_of
from autoprec._passes.recompute import derivative, narrowing, pooling
from autoprec._passes.recompute.derivative import Chain
from autoprec._passes.recompute.keeping import Kept
from autoprec._passes.recompute.rebuilding import Rebuildable
from autoprec._policy.dtypes import CASTABLE, NARROW

_NARROW = "safe ops that lead to a matmul run in the policy's activation_dtype"
_RECOMPUTE = "the backward pass computes these cheap ops again, rather than saving float32 values"


class _Recomputed(NamedTuple):
    """How to bind a chain.

    Attributes:
        run: Maps the chain's inputs to its results, and to what else `rebuilds` needs.
        rebuilds: Maps those two to a matmul's operand once more, if it need not be saved.
    """

    run: Callable[..., tuple[list[Any], list[Any]]]
    rebuilds: Kept | None = None


def chain(
    found: Fragment,
    results: Sequence[Var],
    dtype: np.dtype | None,
    narrow: np.dtype,
    *,
    recompute: bool,
) -> Eqn:
    """Returns the equation that stands for a chain.

    Args:
        found: The chain.
        results: Its results as they are computed. If a matmul reads it, that operand follows.
        dtype: The dtype in which a matmul reads its one result; None for other consumers.
        narrow: The dtype of its safe ops.
        recompute: Whether the backward pass should compute it again.
    """
    scope = found.scope(
        *(("recompute", _RECOMPUTE) if recompute else ("narrow_activations", _NARROW))
    )

    def run(operands: list[Value]) -> list[Value]:
        stored = tuple(value.stored_dtype for value in operands)
        plan = _plan(found, stored, dtype, narrow, recompute)
        with in_rewrite(scope, marks.RECOMPUTE):
            arrays = [x.share(x.stored_dtype) if x.dtype in CASTABLE else x.data for x in operands]
            out, saved = plan.run(*arrays)
        values = [Value(x, var.aval) for x, var in zip(out, results, strict=True)]
        if plan.rebuilds:
            values[-1] = Rebuildable(out[-1], results[-1].aval, plan.rebuilds, (arrays, saved))
        return values

    return replacement(found.written.eqns[-1], found.written.invars, results, Replacement(run))


@_jax.cache
def _plan(
    fragment: Fragment, stored: Sequence[Any], dtype: np.dtype | None, narrow: np.dtype, again: bool
) -> _Recomputed:
    narrowed = narrowing.narrowable(fragment) if narrow in NARROW else set()
    forward = functools.partial(narrowing.run, fragment, narrowed, narrow)
    if not again:

        def run(*arrays: Array) -> tuple[list[Any], list[Any]]:
            [result] = forward(*arrays)
            return [result, cast(result, dtype)], []  # type: ignore[arg-type]

        return _Recomputed(named_jit(run, "narrow_activations"))
    products = [
        x.activation and own in NARROW for x, own in zip(fragment.pasts, stored, strict=True)
    ]

    scaled = isinstance(format_for(site_of(fragment.written.eqns[-1]).policy.compute), Quantized)

    @functools.cache
    def cast_for(*avals: Any) -> Chain:
        jaxpr = _jax.flat(forward, avals)
        return Chain(pooling.pool_before_relu(jaxpr), stored, products, dtype, scaled)

    def recomputed(*arrays: Array) -> tuple[list[Any], list[Any]]:
        found = cast_for(*map(jax.typeof, arrays))
        return derivative.recomputing(found, found.rebuilding if rebuilds else None)(*arrays)

    pairs = zip(fragment.jaxpr.invars, stored, strict=True)
    avals = (var.aval.update(dtype=own) for var, own in pairs)
    rebuilds = cast_for(*avals).rebuilding if narrow in NARROW else None
    return _Recomputed(named_jit(recomputed, "recompute"), rebuilds)
