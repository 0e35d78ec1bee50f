"""What an op is, or what the programs inside it hold, at any depth."""

import functools
from typing import NamedTuple

from autoprec import _jax
from autoprec._formats.matmul import Matmul
from autoprec._jax import AnyJaxpr, Eqn, dtype_of, size_of
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE, NARROW


class Summary(NamedTuple):
    """What a jaxpr holds.

    Attributes:
        traits: Those of all its primitives, on the safety list.
        length: How many ops it has.
        floats: Whether it has any value that autocast could cast.
        plain: Whether it has no matmul, no 16-bit value and no custom derivative rule, so that
            the safety list changes nothing.
        flat: Whether it has no control flow, checkpoint or `shard_map`.
        cheap: Whether it is pure and could be part of a chain.
    """

    traits: int = 0
    length: int = 0
    floats: bool = False
    plain: bool = True
    flat: bool = True
    cheap: bool = True

    def joined(self, other: "Summary") -> "Summary":
        return Summary(
            self.traits | other.traits,
            self.length + other.length,
            self.floats or other.floats,
            self.plain and other.plain,
            self.flat and other.flat,
            self.cheap and other.cheap,
        )


def summarise(jaxpr: AnyJaxpr) -> Summary:
    """Returns what `jaxpr` holds."""
    return _jax.cached_on(_jax.split_closed(jaxpr)[0], Summary, _summarise)


def _summarise(jaxpr: AnyJaxpr) -> Summary:
    empty = Summary(cheap=not jaxpr.effects and not jaxpr.constvars)
    return functools.reduce(Summary.joined, map(summarise_eqn, jaxpr.eqns), empty)


def summarise_eqn(eqn: Eqn) -> Summary:
    """Returns what one equation is or holds."""
    name, entry = eqn.primitive.name, safety.lookup(eqn.primitive.name)
    dtypes = {dtype_of(var.aval) for var in (*eqn.invars, *eqn.outvars)}
    floats = bool(dtypes & CASTABLE)
    if entry.kind != safety.CALL:
        plain = entry.kind != safety.MATMUL and not dtypes & NARROW
        return Summary(entry.traits, 1, floats, plain, True, is_cheap(eqn))
    expression = name == _jax.CUSTOM_JVP or _jax.is_plain_jit(eqn.primitive, eqn.params)
    plain = name not in (*_jax.CUSTOM_RULES, _jax.HIJAX)
    summary = Summary(0, 1, floats, plain, expression, expression)
    for body in _jax.bodies(eqn):
        summary = summary.joined(summarise(body))
    return summary


def traits_of(eqn: Eqn) -> int:
    """Returns the traits of an op's primitive, or of those inside a call."""
    entry = safety.lookup(eqn.primitive.name)
    traits = entry.traits
    for body in _jax.bodies(eqn) if entry.kind == safety.CALL else ():
        traits |= summarise(body).traits
    return traits


def is_cheap(eqn: Eqn) -> bool:
    """Returns whether a primitive is computed again for little, and the same up to a rounding."""
    return safety.kind_of(eqn) in safety.CHEAP_KINDS or eqn.primitive.name == "iota"


def dot_sizes(eqn: Eqn) -> tuple[int, int, int]:
    """Returns (M, K, N) for a `dot_general`, leaving out batch dimensions."""
    m, k, n = map(size_of, Matmul.of(eqn).dot_sizes())
    return m, k, n


def multiplications(eqn: Eqn) -> int:
    """Returns about how many a matmul makes."""
    outputs, kernel = size_of(eqn.outvars[0].aval), eqn.invars[1].aval
    if eqn.primitive.name == "dot_general":
        return outputs * dot_sizes(eqn)[1]
    numbers = eqn.params.get("dimension_numbers")
    channels = kernel.shape[numbers.rhs_spec[0] if numbers else -1]
    return outputs * size_of(kernel) // (size_of(channels) or 1)


def is_product(eqn: Eqn) -> bool:
    """Returns whether an op is a matmul of floats, and not a scaling or a sum written as one."""
    if safety.kind_of(eqn) != safety.MATMUL or dtype_of(eqn.outvars[0].aval) not in CASTABLE:
        return False
    if eqn.primitive.name != "dot_general":
        return True
    m, k, n = dot_sizes(eqn)
    return k > 1 and m * n > 1


def is_batched(eqn: Eqn) -> bool:
    """Returns whether an op is a dot with batch dimensions, as attention's are."""
    return eqn.primitive.name == "dot_general" and bool(eqn.params["dimension_numbers"][1][0])


def only_scales(eqn: Eqn) -> bool:
    """Returns whether an op is a dot that contracts no axis."""
    return eqn.primitive.name == "dot_general" and not eqn.params["dimension_numbers"][0][0]
