"""The least and the most that each element of a value can be, whatever a program's inputs are.

That finds the constant part of a mask however it was combined: `causal & padding`, a product, a
minimum, or a bias that is chosen by any of them.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._jax import AnyJaxpr, Array, Atom, Aval, Eqn
from autoprec._policy import safety
from autoprec._policy.dtypes import F32


class Range(NamedTuple):
    """Two float32 arrays, or two numbers if they hold for every element."""

    low: Array
    high: Array


def program(closed: AnyJaxpr, atom: Atom, fn: Callable[[Range], Array]) -> AnyJaxpr | None:
    """Returns a flat program without inputs for `fn` of a value's range, if that says anything."""
    jaxpr, consts = _jax.split_closed(_jax.without_mesh(closed))
    constants = dict(zip(jaxpr.constvars, consts, strict=True))
    ops = _jax.closed_jaxpr(constants, jaxpr.invars, [atom], jaxpr.eqns)

    def run() -> list[Array]:
        [found] = _jax.evaluate(ops, [_any(var.aval) for var in jaxpr.invars], _apply)
        return [] if _is_uniform(found) else [fn(_spread(_ranged(found), atom.aval))]

    traced = _jax.elsewhere(lambda: _jax.inlined(_jax.trace(run, [])))
    return traced if traced.out_avals else None


def _apply(eqn: Eqn, operands: list[Any]) -> Sequence[Any]:
    if not any(isinstance(x, Range) for x in operands):
        return _jax.bind(eqn, operands)
    name, aval, first = eqn.primitive.name, eqn.outvars[0].aval, operands[0]
    if safety.has(eqn, safety.RESHAPES | safety.LABEL | safety.TAKES) and not operands[1:]:
        if _is_uniform(first):
            return [first] * len(eqn.outvars)
        moved = (_jax.bind(eqn, [x]) for x in _spread(first, eqn.invars[0].aval))
        return list(map(Range, *moved))
    # Positions that meet an input in any other way leave nothing known, and would be slow to read.
    known = any(isinstance(x, Range) and not _is_uniform(x) for x in operands)
    known |= all(isinstance(x, Range) or not np.ndim(x) for x in operands)
    if name in _RULES and (known or name in _ABSORBING) and eqn.invars[0].aval.dtype.kind != "c":
        return [_RULES[name](aval, *map(_ranged, operands))]
    return [_any(var.aval) for var in eqn.outvars]


def _any(aval: Aval) -> Range:
    return Range(0.0, 1.0) if aval.dtype == np.bool_ else Range(-np.inf, np.inf)


def _is_uniform(value: Any) -> bool:
    return isinstance(value, Range) and not np.ndim(value.low) and not np.ndim(value.high)


def _ranged(value: Any) -> Range:
    return value if isinstance(value, Range) else Range(*[jnp.asarray(value, F32)] * 2)


def _spread(value: Range, aval: Aval) -> Range:
    return Range(*(jnp.broadcast_to(jnp.asarray(x, F32), aval.shape) for x in value))


def _truth(surely: Array, possibly: Array) -> Range:
    return Range(jnp.asarray(surely, F32), jnp.asarray(possibly, F32))


def _is(x: Range, number: Any) -> Array:
    return (x.low == number) & (x.high == number)


def _not(_: Aval, x: Range) -> Range:
    return Range(1 - x.high, 1 - x.low)


def _equal(_: Aval, x: Range, y: Range) -> Range:
    return _truth(_is(x, y.low) & _is(y, x.low), (x.low <= y.high) & (y.low <= x.high))


def _each(fn: Callable[..., Array]) -> Callable[..., Range]:
    """The rule of an op that never falls as an operand rises."""
    return lambda _, *xs: Range(*map(fn, *xs))


def _product(_: Aval, x: Range, y: Range) -> Range:
    pairs = itertools.product(x, y)
    corners = [jnp.where((a == 0) | (b == 0), 0, jnp.multiply(a, b)) for a, b in pairs]
    return Range(*(functools.reduce(fn, corners) for fn in (jnp.minimum, jnp.maximum)))


def _only_where(known: Array, x: Range) -> Range:
    return Range(jnp.where(known, x.low, -np.inf), jnp.where(known, x.high, np.inf))


def _and(aval: Aval, x: Range, y: Range) -> Range:
    if aval.dtype == np.bool_:
        return _each(jnp.minimum)(aval, x, y)
    return _only_where(_is(x, 0) | _is(y, 0), Range(0.0, 0.0))


def _select(aval: Aval, which: Range, *cases: Range) -> Range:
    taken = [(which.low <= i) & (i <= which.high) for i in range(len(cases))]
    lows = (jnp.where(on, x.low, np.inf) for on, x in zip(taken, cases, strict=True))
    highs = (jnp.where(on, x.high, -np.inf) for on, x in zip(taken, cases, strict=True))
    return Range(functools.reduce(jnp.minimum, lows), functools.reduce(jnp.maximum, highs))


def _cast(aval: Aval, x: Range) -> Range:
    if aval.dtype == np.bool_:
        return _not(aval, _equal(aval, x, Range(0.0, 0.0)))
    if jnp.issubdtype(aval.dtype, jnp.floating):
        return Range(*(jnp.asarray(end).astype(aval.dtype).astype(F32) for end in x))
    return _only_where((x.low >= 0) & (x.high <= 1), Range(jnp.floor(x.low), jnp.ceil(x.high)))


def _logical(rule: Callable[..., Range]) -> Callable[..., Range]:
    return lambda aval, *xs: rule(aval, *xs) if aval.dtype == np.bool_ else _any(aval)


def _signed(rule: Callable[..., Range]) -> Callable[..., Range]:
    return lambda aval, *xs: _any(aval) if aval.dtype.kind == "u" else rule(aval, *xs)


_RULES: dict[str, Callable[..., Range]] = {
    "and": _and,
    "or": _logical(_each(jnp.maximum)),
    "not": _logical(_not),
    "min": _each(jnp.minimum),
    "max": _each(jnp.maximum),
    "add": _each(jnp.add),
    "sub": _signed(lambda _, x, y: Range(x.low - y.high, x.high - y.low)),
    "neg": _signed(lambda _, x: Range(-x.high, -x.low)),
    "mul": _product,
    "log": _each(lambda x: jnp.log(jnp.maximum(x, 0))),
    "select_n": _select,
    "convert_element_type": _cast,
    "eq": _equal,
    "ne": lambda aval, x, y: _not(aval, _equal(aval, x, y)),
    "lt": lambda _, x, y: _truth(x.high < y.low, x.low < y.high),
    "le": lambda _, x, y: _truth(x.high <= y.low, x.low <= y.high),
    "gt": lambda _, x, y: _truth(y.high < x.low, y.low < x.high),
    "ge": lambda _, x, y: _truth(y.high <= x.low, y.low <= x.high),
}
# A constant operand of these can decide the result alone.
_ABSORBING = ("and", "or", "min", "mul", "select_n")
