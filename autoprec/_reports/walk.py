"""Reads a jaxpr without running it: its equations, their FLOPs and what autodiff saves."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

from autoprec._formats.primitive import matmul_p
from autoprec._policy import safety
from autoprec._reports.place import Place

_TOP = Place()
_NOT_ARITHMETIC = (safety.CALL, safety.CAST, safety.MOVE, safety.REPEAT)


class Visit(NamedTuple):
    """One equation, the program that holds it, and how many times it runs."""

    eqn: JaxprEqn
    jaxpr: Jaxpr
    place: Place
    count: int  # type: ignore[assignment]


def walk(jaxpr: Jaxpr, place: Place = _TOP, count: int = 1) -> Iterator[Visit]:
    """Yields every equation, at any depth. A while loop's body counts once, as does each branch."""
    for eqn in jaxpr.eqns:
        here = place.enter(eqn)
        yield Visit(eqn, jaxpr, here, count)
        for body in bodies(eqn):
            yield from walk(body, here, count * _repeats(eqn))


def bodies(eqn: JaxprEqn) -> list[Jaxpr]:
    """Returns the programs that `eqn` runs. A kernel or a scatter's combiner is not one."""
    if safety.lookup(eqn.primitive.name).kind != safety.CALL:
        return []
    found = list(jaxprs_in_params(eqn.params))
    # One alternative per platform, of which one runs. The first is the most specialised.
    return found[:1] if eqn.params.get("branches_platforms") else found


def is_float(value: Any) -> bool:
    """Returns whether an array or abstract value holds real or complex floating-point numbers."""
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jnp.inexact)


def is_narrow(value: Any) -> bool:
    """Returns whether `value` holds floating-point numbers of at most 16 bits."""
    return is_float(value) and value.dtype.itemsize <= 2


def is_matmul(eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` is a floating-point dot or convolution."""
    plain = safety.lookup(eqn.primitive.name).kind == safety.MATMUL
    return (plain or eqn.primitive is matmul_p) and is_float(eqn.outvars[0].aval)


def unwrapped(eqn: JaxprEqn) -> JaxprEqn:
    """Returns the one dot or convolution that a multi-pass or FP8 matmul stands for, or `eqn`."""
    if eqn.primitive is not matmul_p:
        return eqn
    return next(v.eqn for v in walk(eqn.params["jaxpr"].jaxpr) if is_matmul(v.eqn))


def is_arithmetic(eqn: JaxprEqn) -> bool:
    """Returns whether `eqn` computes with floats, rather than casting or moving them."""
    kind = safety.lookup(eqn.primitive.name).kind
    return kind not in _NOT_ARITHMETIC and any(is_float(var.aval) for var in eqn.invars)


def flops(eqn: JaxprEqn) -> int:
    """Returns two per multiply-add for a matmul, and one per element for anything else."""
    eqn = unwrapped(eqn)
    shapes = [getattr(var.aval, "shape", ()) for var in (*eqn.invars, *eqn.outvars)]
    if not is_matmul(eqn):
        return max(math.prod(shape) for shape in shapes)
    lhs, rhs, out = shapes[0], shapes[1], shapes[-1]
    numbers = eqn.params.get("dimension_numbers")
    if eqn.primitive.name == "conv_general_dilated":
        assert numbers is not None
        outputs = rhs[numbers.rhs_spec[0]]
        return 2 * math.prod(out) * math.prod(rhs) // max(outputs, 1)
    if numbers is not None:
        return 2 * math.prod(out) * math.prod(lhs[axis] for axis in numbers[0][0])
    # Each row of a ragged dot meets one group's matrix only.
    ragged = eqn.params["ragged_dot_dimension_numbers"]
    (_, summed), (_, shared) = ragged.dot_dimension_numbers
    taken = (*summed, *shared, *ragged.rhs_group_dimensions)
    return 2 * math.prod(lhs) * math.prod(n for axis, n in enumerate(rhs) if axis not in taken)


def saved_bytes(jaxpr: Jaxpr, place: Place = _TOP) -> int:
    """Returns the size of what the forward pass makes and the backward pass reads."""
    made: set[Var] = set()
    read: set[Var] = set()
    inside = 0
    for eqn in jaxpr.eqns:
        here = place.enter(eqn)
        if here.backward:
            read.update(var for var in eqn.invars if isinstance(var, Var))
        else:
            made.update(eqn.outvars)
            # Iterations and branches that hold both passes reuse one another's memory.
            largest = max((saved_bytes(body, here) for body in bodies(eqn)), default=0)
            inside += largest * _devices(eqn)
    return inside + sum(_nbytes(var.aval) for var in made & read)


def _nbytes(aval: Any) -> int:
    return math.prod(aval.shape) * aval.dtype.itemsize if hasattr(aval, "dtype") else 0


def _repeats(eqn: JaxprEqn) -> int:
    return eqn.params["length"] if eqn.primitive.name == "scan" else _devices(eqn)


def _devices(eqn: JaxprEqn) -> int:
    if eqn.primitive.name != "shard_map":
        return 1
    return math.prod(eqn.params["mesh"].shape[axis] for axis in eqn.params["newly_manual_axes"])
