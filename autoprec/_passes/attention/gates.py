"""Moves a factor of whole rows of the weights, such as BERT's head mask, onto the result."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from autoprec import _jax
from autoprec._facts.layouts import axes_of
from autoprec._jax import AnyJaxpr, Array, Eqn
from autoprec._passes.attention.roles import Roles, Side
from autoprec._passes.attention.terms import Term
from autoprec._policy.dtypes import F32

Gates = Sequence[tuple[Eqn, Term]]


def without(closed: AnyJaxpr, gates: Gates) -> AnyJaxpr:
    """Returns an attention that hands its weights on unchanged where it gated them."""
    eqns, changed = _jax.split_closed(closed)[0].eqns, {}
    first = next(eqn for eqn in eqns if eqn.primitive.name == "dot_general")
    derived = _jax.downstream(eqns, first.outvars)
    for eqn, _ in gates:
        weights = [x for x in _jax.variables(eqn.invars) if x in derived]
        changed[eqn] = eqn.replace(weights, primitive=lax.copy_p, params={})
    return _jax.with_eqns(closed, [changed.get(eqn, eqn) for eqn in eqns])


def apply(roles: Roles, gates: Gates, xs: Sequence[Array], out: jax.Array) -> jax.Array:
    """Returns the result of such an attention as the gates would have made it."""
    layout, gated = roles.flow.layouts[roles.result], out.astype(F32)
    axes = [axis for dim in layout for axis in dim]
    unnamed = [i for i, axis in enumerate(axes) if axis.dim is None]
    for _, term in gates:
        gate = Side(roles, term.atom, term.layout)(xs, axes_of(layout), {}).astype(F32)
        gate = jnp.broadcast_to(jnp.expand_dims(gate, unnamed), [axis.size for axis in axes])
        gated = (jnp.multiply if term.number > 0 else jnp.divide)(gated, gate.reshape(out.shape))
    return gated.astype(out.dtype)
