"""Tells when two `custom_jvp` calls do the same thing. Their rules are closures, never equal."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
from jax.extend.core import Literal, Primitive

from autoprec import _jax


class Callee(NamedTuple):
    """What a `custom_jvp` call in a chain runs.

    Attributes:
        key: Equal only for calls with the same function and the same rule. None if the rule is
            a user's, which may close over anything, tracers included.
        is_relu: Whether it is JAX's own `max(x, 0)`, whose rule reads only the sign of `x`.
    """

    key: Hashable = None
    is_relu: bool = False


@dataclasses.dataclass(frozen=True)
class Bound:
    """A call without its operands, equal to any other with the same callee."""

    callee: Callee
    primitive: Primitive
    params: dict[str, Any] = dataclasses.field(compare=False)


@functools.partial(jax.jit, static_argnums=0, inline=True)
def call(bound: Bound, *arrays: Any) -> Any:
    """Makes the call. The jit lets JAX differentiate it once for all layers."""
    return bound.primitive.bind(*arrays, **bound.params)


def identify(closed: Any, context: Hashable) -> Callee:
    """Returns the callee whose function is this jaxpr. `context` is all that its casts rest on."""
    jaxpr, consts = _jax.split_closed(closed)
    if consts or not _jax.is_library(jaxpr):
        return Callee()
    # JAX's own rules follow from the function that they are for.
    numbers = {var: number for number, var in enumerate(jaxpr.invars)}

    def name(atom: Any) -> Hashable:
        if isinstance(atom, Literal):
            return repr(atom.val), atom.aval
        return numbers.setdefault(atom, len(numbers)), atom.aval

    eqns = tuple(
        (eqn.primitive, tuple(eqn.params.items()), *map(name, (*eqn.invars, *eqn.outvars)))
        for eqn in jaxpr.eqns
    )
    key = jaxpr.debug_info.func_src_info, eqns, tuple(map(name, jaxpr.outvars)), context
    return Callee(key, _is_relu(jaxpr))


def _is_relu(jaxpr: Any) -> bool:
    if len(jaxpr.eqns) != 1 or len(jaxpr.invars) != 1:
        return False
    [eqn] = jaxpr.eqns
    if eqn.primitive.name == _jax.JIT:
        return _is_relu(_jax.split_closed(eqn.params["jaxpr"])[0])
    zeros = [atom for atom in eqn.invars if isinstance(atom, Literal) and atom.val == 0]
    return eqn.primitive.name == "max" and bool(zeros)
