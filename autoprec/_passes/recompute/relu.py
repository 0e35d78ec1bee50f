"""Recognises a ReLU by what it does, and stores its masks in its result."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._cast.values import cast
from autoprec._jax import Atom, DType, Eqn, Jaxpr, Literal, Var
from autoprec._policy.dtypes import F32, FP16

_BELOW, _ABOVE = -3.0, 5.0
# With no constant but 0, these ops make a power of x times a constant on each side of 0. So one
# point a side shows what they do everywhere.
_OPS: dict[str, Callable[..., Any]] = {
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "gt": np.greater,
    "ge": np.greater_equal,
    "lt": np.less,
    "le": np.less_equal,
    "not": np.logical_not,
    "select_n": lambda which, *cases: cases[int(which)],
}
_SAME = ("convert_element_type", "broadcast_in_dim", "pvary")

Makers = Mapping[Any, Any]


def operand(makers: Makers, result: Any, dtype: DType = None) -> Any:
    """Returns the `x` of which `result` is `max(x, 0)`, however that is spelt; or None.

    On the way it may be rounded to `dtype`, and to nothing else.
    """
    candidates = [result]
    for _ in range(4):
        eqns = [makers[var] for var in _jax.variables(candidates) if var in makers]
        candidates = [*dict.fromkeys(var for eqn in eqns for var in _jax.variables(eqn.invars))]
        for x in candidates:
            if x.aval.shape == result.aval.shape and jnp.issubdtype(x.aval.dtype, jnp.floating):
                values = [at(makers, result, {x: point}, dtype) for point in (_BELOW, 0.0, _ABOVE)]
                if values == [0, 0, _ABOVE]:
                    return x
    return None


def is_flat_at_zero(ops: Jaxpr) -> bool:
    """Returns whether a ReLU has the derivative `x > 0`."""
    derivative = _jax.linearized(lambda x: _jax.evaluate(ops, [x]), [ops.invars[0].aval], [0])
    (primal, tangent), slope = derivative.invars, derivative.outvars[1]
    known = {v: eqn for v, eqn in _jax.makers(derivative).items() if not _jax.bodies(eqn)}
    points = ({primal: point, tangent: 7.0} for point in (_BELOW, 0.0, _ABOVE))
    return [at(known, slope, point) for point in points] == [0, 0, 7]


def at(makers: Makers, atom: Atom, given: dict[Any, Any], dtype: DType = None) -> Any:
    """Returns an element of `atom`, given one of some variables; None if we cannot tell."""
    if isinstance(atom, Literal):
        return 0.0 if atom.val == 0 else None
    if atom not in given and atom in makers:
        given[atom] = _result(makers, makers[atom], atom, given, dtype)
    return given.get(atom)


def _result(makers: Makers, eqn: Eqn, var: Atom, given: dict[Any, Any], dtype: DType) -> Any:
    name = eqn.primitive.name
    if name not in (*_OPS, *_SAME, _jax.JIT, _jax.CUSTOM_JVP):
        return None
    operands = [at(makers, x, given, dtype) for x in eqn.invars]
    if any(value is None for value in operands):
        return None
    for body in _jax.bodies(eqn):
        inner = dict(zip(body.invars, operands, strict=True))
        return at(_jax.makers(body), body.outvars[eqn.outvars.index(var)], inner, dtype)
    if name in _OPS:
        return _OPS[name](*operands)
    kept = eqn.invars[0].aval.dtype in (bool, var.aval.dtype) or operands[0] == 0
    exact = kept or var.aval.dtype == F32 or (dtype is not None and var.aval.dtype == dtype)
    moved = name == "broadcast_in_dim" and eqn.invars[0].aval.shape
    return operands[0] if exact and not moved else None


def tells_zero_from_below(mask: Eqn, x: Var) -> bool:
    """Returns whether a comparison of `x` with 0 needs more than a ReLU's plain result."""
    return mask.primitive.name not in (("gt", "le") if mask.invars[0] is x else ("lt", "ge"))


def encoded(result: Any, x: Any, dtype: DType, signed: bool) -> Any:
    """Returns a ReLU's result in 16 bits, from which `mask_from` can tell the sign of `x`.

    If `signed`, the zeros that stand for negative values are -0.0. No matmul can tell.
    """
    result = cast(result, F32)
    if dtype == FP16:  # Or a tiny positive value would round to 0.
        least = float(np.finfo(np.float16).smallest_subnormal)
        result = jnp.where(x > 0, jnp.maximum(result, least), result)
    return cast(jnp.where(x >= 0, abs(result), -abs(result)) if signed else result, dtype)


def mask_from(result: Any, mask: Eqn, x: Var, signed: bool) -> Any:
    """Returns the comparison of `x` with 0 that `mask` makes, given the `encoded` result."""
    value = lax.bitcast_convert_type(result, np.int16) if signed else result
    zero = lax.full_like(value, 0)
    return mask.primitive.bind(*(value if atom is x else zero for atom in mask.invars))
