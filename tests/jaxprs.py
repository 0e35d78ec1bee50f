"""Reads jaxprs with JAX alone, but for the program behind a fused attention."""

import math

import jax
import numpy as np
from jax.extend.core import Literal, jaxprs_in_params

from autoprec import _jax

MATMULS = ("dot_general", "conv_general_dilated", "ragged_dot_general")


def walk(jaxpr, times=1):
    """Yields every live equation, with how often the scans around it run it."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    needed = {var for var in jaxpr.outvars if not isinstance(var, Literal)}
    live = []
    for eqn in reversed(jaxpr.eqns):
        if eqn.effects or needed.intersection(eqn.outvars):
            needed.update(var for var in eqn.invars if not isinstance(var, Literal))
            live.append(eqn)
    for eqn in reversed(live):
        yield eqn, times
        for inner in [*jaxprs_in_params(eqn.params), *_attention(eqn)]:
            yield from walk(inner, times * (eqn.params["length"] if name(eqn) == "scan" else 1))


def deferred(jaxpr):
    """The names of the calls that are traced when they are lowered."""
    return {str(eqn.params["call"]) for eqn in eqns(jaxpr, "autoprec_deferred")}


def _attention(eqn):
    if name(eqn) != "autoprec_deferred" or str(eqn.params["call"]) != "attention":
        return []
    return _jax.shown(eqn)


def name(eqn):
    return eqn.primitive.name


def trace(fn, *args):
    """Traces afresh: `make_jaxpr` would reuse an earlier trace of the same function."""
    return jax.make_jaxpr(lambda *args: fn(*args))(*args)


def eqns(jaxpr, *names):
    return [eqn for eqn, _ in walk(jaxpr) if name(eqn) in names]


def operand_dtypes(jaxpr, *names):
    """The names of the floating dtypes that these primitives receive."""
    return {
        var.aval.dtype.name
        for eqn in eqns(jaxpr, *names)
        for var in eqn.invars
        if jax.dtypes.issubdtype(var.aval.dtype, np.floating)
    }


def matmul_dtypes(fn, *args):
    return operand_dtypes(trace(fn, *args), *MATMULS)


def flops(eqn):
    lhs, rhs = (var.aval.shape for var in eqn.invars[:2])
    dims = eqn.params.get("dimension_numbers")
    if name(eqn) == "dot_general":
        summed = math.prod(lhs[axis] for axis in dims[0][0])
    elif name(eqn) == "conv_general_dilated":
        summed = math.prod(rhs) // rhs[dims.rhs_spec[0]]
    else:
        summed = lhs[-1]
    return 2 * summed * math.prod(eqn.outvars[0].aval.shape)


def narrow_share(jaxpr):
    """The share of matmul FLOPs whose operands both have at most 16 bits."""
    narrow = total = 0
    for eqn, times in walk(jaxpr):
        if name(eqn) in MATMULS:
            total += times * flops(eqn)
            narrow += times * flops(eqn) * all(v.aval.dtype.itemsize <= 2 for v in eqn.invars[:2])
    return narrow / total
