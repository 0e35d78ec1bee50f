"""Runs a chain so that its backward pass recomputes it, and saves as little as it can.

`jax.checkpoint` alone would recompute masks, and it puts an optimization barrier on the incoming
gradient too. That makes XLA write out gradients that it could have fused, often in float32. So the
chain has a derivative rule of its own, in which only the saved arrays are behind a barrier.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.values import cast, rounded, standing_in
from autoprec._jax import Array, DType, Eqn, Jaxpr, Var, size_of
from autoprec._passes.recompute import keeping, peepholes, relu
from autoprec._policy import safety
from autoprec._policy.dtypes import FP16, NARROW


@dataclasses.dataclass(frozen=True, eq=False)
class Chain:
    """A chain as it is cast.

    Attributes:
        jaxpr: Its ops.
        stored: The dtype in which each input was computed.
        products: For each input, whether it is a matmul's 16-bit result.
        dtype: The dtype in which a matmul reads it, if one does.
        scaled: Whether its policy's matmuls are scaled after their kernel.
    """

    jaxpr: Jaxpr
    stored: Sequence[Any]
    products: Sequence[bool]
    dtype: DType
    scaled: bool

    @functools.cached_property
    def rebuilding(self) -> keeping.Kept | None:
        """What rebuilds the result, if that is one cheap pass given a norm's statistics."""
        kept = keeping.choose(self.jaxpr, self.stored)
        size = size_of(self.jaxpr.outvars[0].aval)
        if any(size_of(var.aval) >= size for var in kept.exact):
            return None
        norm = any(map(keeping.is_statistic, self.jaxpr.eqns))
        return kept if norm and not keeping.has_extremes(self.jaxpr) else None


def recomputing(chain: Chain, rebuilding: keeping.Kept | None) -> Callable[..., Any]:
    """Returns the function that runs a chain, and gives what else `rebuilding` needs."""
    count = len(chain.jaxpr.outvars)
    extra = [*rebuilding.exact, *rebuilding.statistics] if rebuilding else []
    jaxpr = _jax.assemble(chain.jaxpr.invars, [*chain.jaxpr.outvars, *extra], chain.jaxpr.eqns)

    def arranged(values: Sequence[Any], operand: Callable[[Any], Any]) -> tuple[Any, Any]:
        with jax.named_scope(marks.RESTORE):
            last = [] if chain.dtype is None else [operand(values[0])]
        return [*values[:count], *last], list(values[count:])

    def narrow(array: Array) -> Any:
        return cast(array, chain.dtype)

    @jax.custom_jvp
    def recomputed(*arrays: Array) -> tuple[Any, Any]:
        return arranged(_jax.evaluate(jaxpr, arrays), narrow)

    def jvp(primals: Sequence[Array], tangents: Sequence[Array]) -> tuple[Any, Any]:
        moving = _jax.nonzero(tangents)
        # A frozen layer's result has no derivative to be `pinned` in.
        frozen = [made and i not in moving for i, made in enumerate(chain.products)]
        primals = [rounded(x) if pin else x for x, pin in zip(primals, frozen, strict=True)]
        edited = peepholes.edited(jaxpr, chain.products, chain.dtype)
        both = _jax.linearized(edited, [var.aval for var in jaxpr.invars], list(moving))
        values, operand, dots = _differentiate(chain, both, primals, list(moving.values()))

        def narrow_dot(dot: Eqn) -> Any:
            # This keeps XLA from widening a matmul's gradient before it transposes or stores it.
            # One that is yet to be scaled would take a pass for that.
            hides = chain.dtype in NARROW and not chain.scaled
            return keeping.hidden(narrow(dot)) if hides else narrow(dot)

        results, read = arranged(values, lambda _: operand), both.invars[len(primals) :]
        behind = _jax.needed(both.eqns, both.outvars[len(values) :])
        atoms = [*both.outvars, *(x for eqn in behind for x in eqn.invars)]
        if set(read).isdisjoint(_jax.variables(atoms)):  # As after a `stop_gradient`.
            return results, jax.tree.map(_jax.no_tangent, results)
        return results, arranged(dots, narrow_dot)

    recomputed.defjvp(jvp, symbolic_zeros=True)
    return recomputed


def _differentiate(
    chain: Chain, both: Jaxpr, primals: Sequence[Array], tangents: Sequence[Array]
) -> tuple[list[Any], Any, list[Any]]:
    """Returns a chain's results, the first in its matmul's dtype, and the results' tangents."""
    count, eqns = len(both.outvars) // 2, _with_direct_masks(both)
    results, dots = both.outvars[:count], both.outvars[count:]
    kept = keeping.choose(_jax.assemble(both.invars, dots, eqns), chain.stored)

    # The matmul saves a final ReLU's result, so that can hold its masks for nothing.
    makers = {var: eqn for eqn in eqns for var in eqn.outvars}
    x: Any = relu.operand(makers, results[0], chain.dtype) if chain.dtype in NARROW else None
    saved = [*kept.exact, *kept.statistics]
    masks = [var for var in saved if x is not None and _compares_with_zero(makers, var, x)]
    saved = [var for var in saved if var not in masks]
    signed = any(relu.tells_zero_from_below(makers[var], x) for var in masks)

    wanted = [*results, *saved, *[x] * bool(masks)]
    values = kept.forward(_jax.assemble(both.invars[: len(primals)], wanted, eqns), primals)
    with jax.named_scope(marks.RESTORE):
        operand = values[0] if chain.dtype is None else cast(values[0], chain.dtype)
        if masks and (signed or chain.dtype == FP16):
            operand = standing_in(relu.encoded(values[0], values[-1], chain.dtype, signed), operand)

    def tangent(arrays: Any, given: Any, result: Any) -> list[Any]:
        given = dict(zip(saved, given, strict=True))
        for var in masks:
            given[var] = relu.mask_from(keeping.hidden(*result), makers[var], x, signed)
        return kept.run(arrays, given)

    with jax.named_scope(marks.RECOMPUTE):
        arrays = [*kept.stored(primals), *tangents]
        given = values[count : count + len(saved)]
        dots = _jax.checkpoint(tangent, arrays, given, [operand] * bool(masks))
    return values[:count], operand, dots


def _compares_with_zero(makers: relu.Makers, mask: Var, x: Var) -> bool:
    eqn = makers[mask]
    others = [atom for atom in eqn.invars if atom is not x]
    if not safety.has(eqn, safety.COMPARES) or len(others) != 1:
        return False
    return relu.at(makers, others[0], {}) == 0


def _with_direct_masks(jaxpr: Jaxpr) -> list[Eqn]:
    """Returns the ops with `a >= b` in place of `a == max(a, b)`, which a rounding would break."""
    makers: relu.Makers = _jax.makers(jaxpr)

    def same(a: Any, b: Any) -> bool:
        def spreads(eqn: Eqn) -> bool:
            is_scalar = eqn.primitive is lax.broadcast_in_dim_p and not eqn.invars[0].aval.shape
            return is_scalar and eqn.outvars[0] is not b

        a = _jax.origin(makers, a, spreads)
        return a is b or (not isinstance(a, Var) and not isinstance(b, Var) and a.val == b.val)

    def direct(eqn: Eqn) -> Eqn:
        if eqn.primitive is lax.eq_p and isinstance(eqn.invars[1], Var):
            a, made = eqn.invars[0], makers.get(eqn.invars[1])
            order = made and {lax.max_p: lax.ge_p, lax.min_p: lax.le_p}.get(made.primitive)
            for one, other in (made.invars, made.invars[::-1]) if made and order else ():
                if same(a, one):
                    return eqn.replace(invars=[one, other], primitive=order)
        return eqn

    return list(map(direct, jaxpr.eqns))
