"""Decides what a backward pass is given, since its copy of a chain may differ by a rounding.

The copies differ in float32's last bit at most, as XLA fuses them differently.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._cast.values import cast
from autoprec._jax import Array, Atom, Eqn, Jaxpr, Literal, Var, dtype_of, size_of
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE, NARROW

_PASS_ON = (safety.CAST, safety.MOVE, safety.REPEAT)
SHRINKS = 16  # A value is small beside one that is this many times its size.


@dataclasses.dataclass(frozen=True, eq=False)
class Kept:
    """What the backward pass needs to compute a jaxpr's results again.

    Attributes:
        jaxpr: The ops. Its first inputs are the chain's, and any others are tangents.
        dtypes: The dtype in which each of the chain's inputs is saved.
        exact: Values that a rounding must not change: masks, steps, and operands near a pole.
        statistics: Small reductions, which it would take a pass to compute again.
    """

    jaxpr: Jaxpr
    dtypes: Sequence[Any]
    exact: list[Var]
    statistics: list[Var]

    def stored(self, arrays: Sequence[Array]) -> list[Any]:
        """Returns the chain's inputs as they are saved."""
        return [cast(x, d) if d in NARROW else x for x, d in zip(arrays, self.dtypes, strict=True)]

    def forward(self, jaxpr: Jaxpr, arrays: Sequence[Array]) -> list[Any]:
        """Returns the results of the forward pass, which computes the kept values.

        Nothing saves the operand of a maximum, so XLA would compute it once for the maximum and
        again for the comparison with it. Behind a barrier there is one copy.
        """
        after: set[Var] = set()
        shared: set[Var] = set()
        for eqn in jaxpr.eqns:
            operands = _jax.variables(eqn.invars)
            if safety.has(eqn, safety.EXTREME) or not after.isdisjoint(operands):
                shared.update(x for x in operands if x not in after)
                after.update(eqn.outvars)
        largest = max((size_of(var.aval) for var in shared), default=0)
        if not any(var in after and size_of(var.aval) >= largest for var in self.exact):
            return _jax.evaluate(jaxpr, arrays)

        def apply(eqn: Eqn, operands: list[Any]) -> list[Any]:
            pairs = zip(eqn.outvars, _jax.bind(eqn, operands), strict=True)
            large = {var for var in eqn.outvars if var in shared and size_of(var.aval) >= largest}
            return [hidden(x) if var in large else x for var, x in pairs]

        return _jax.evaluate(jaxpr, arrays, apply)

    def run(self, arrays: Sequence[Array], given: Mapping[Var, Any]) -> list[Any]:
        """Returns the results, from the `stored` inputs, any tangents, and the kept values."""
        inputs: Sequence[Any] = self.jaxpr.invars
        count = len(self.dtypes)
        env = dict(zip(inputs, arrays, strict=True)) | dict(given)
        for var in inputs[:count]:
            if dtype_of(var.aval) in CASTABLE:
                env[var] = cast(hidden(env[var]), var.aval.dtype)
        ops = _jax.assemble(list(env), self.jaxpr.outvars, self.jaxpr.eqns)
        return _jax.evaluate(ops, list(env.values()))


def hidden(array: Array) -> Any:
    """Keeps XLA from seeing that the forward pass has computed the same things from `array`."""
    return lax.optimization_barrier(array) if jax.typeof(array).shape else array


def choose(jaxpr: Jaxpr, dtypes: Sequence[Any]) -> Kept:
    """Returns what to keep of a chain, for the results of `jaxpr`. See `Kept` for both."""
    inputs, makers = jaxpr.invars[: len(dtypes)], _jax.makers(jaxpr)
    behind: dict[Any, frozenset[Var]] = {var: frozenset((var,)) for var in jaxpr.invars}
    for eqn in jaxpr.eqns:
        found = frozenset[Var]().union(*(behind[var] for var in _jax.variables(eqn.invars)))
        behind.update(dict.fromkeys(eqn.outvars, found))
    known = {var for var in makers if behind[var] and behind[var].issubset(inputs)}
    # Some elements equal an extreme exactly, so both sides of that must come from one pass. XLA
    # also fuses a softmax into one kernel only if its statistics have no other users.
    extremes = has_extremes(jaxpr)

    def walk(recomputed: Collection[Var]) -> tuple[list[Var], list[Var], set[Var]]:
        live, near_pole = set(_jax.variables(jaxpr.outvars)), set[Var]()
        exact, statistics = [], []
        for eqn in reversed(jaxpr.eqns):
            results = [var for var in eqn.outvars if var in live]
            if not results:
                continue
            if results[0] in known and results[0] not in recomputed:
                if _decides(eqn) or not near_pole.isdisjoint(results):
                    exact += results
                    continue
                if is_statistic(eqn) and not extremes:
                    statistics += results
                    continue
            live.update(_jax.variables(eqn.invars))
            near_pole.update(_near_pole(eqn, makers))
        return exact, statistics, live

    def is_free(var: Var) -> bool:
        """Whether the backward pass reads the large inputs behind `var` anyway."""
        return all(x in live or size_of(x.aval) * SHRINKS <= largest for x in behind[var])

    def is_threshold(eqn: Eqn) -> bool:
        constant = any(isinstance(x, Literal) or not behind[x] for x in eqn.invars)
        return constant and safety.has(eqn, safety.COMPARES)

    exact, _, live = walk(())
    largest = max(size_of(var.aval) for var in inputs) if inputs else 0
    masks = [
        var
        for var in exact
        if not extremes
        and is_threshold(makers[var])
        and is_free(var)
        and size_of(var.aval) >= largest
    ]
    again, steady = set(masks), _steady(jaxpr, known)
    kept = Kept(jaxpr, dtypes, *walk(again)[:2])
    # What cannot differ between the passes is computed again too, if that saves less in all.
    while not extremes and (more := steady.intersection(walk(again)[0])):
        again |= more
    other = Kept(jaxpr, dtypes, *walk(again)[:2])
    return min(kept, other, key=_saved_bytes)


def _saved_bytes(kept: Kept) -> int:
    given, count = [*kept.exact, *kept.statistics], len(kept.dtypes)
    eqns = _jax.needed(kept.jaxpr.eqns, kept.jaxpr.outvars, set(given))
    read = {var for eqn in eqns for var in _jax.variables(eqn.invars)}
    inputs = [x for x in zip(kept.jaxpr.invars[:count], kept.dtypes, strict=True) if x[0] in read]
    saved = [*inputs, *((var, dtype_of(var.aval)) for var in given)]
    return sum(size_of(var.aval) * getattr(dtype, "itemsize", 4) for var, dtype in saved)


def _steady(jaxpr: Jaxpr, known: Collection[Var]) -> set[Var]:
    """Returns those values that XLA computes alike in any fusion.

    It may round a product and a sum as one, or add a row up in another order. JAX's own functions
    count as single ops.
    """
    makers, unsteady = _jax.makers(jaxpr), set[Var]()

    def is_product(atom: Atom) -> bool:
        atom = _jax.origin(makers, atom, passes_on)
        made = makers.get(atom) if isinstance(atom, Var) else None
        return bool(
            made and (made.primitive.name in ("mul", "div") or safety.has(made, safety.POWER))
        )

    def passes_on(eqn: Eqn) -> bool:
        return eqn.primitive.name == "neg" or safety.kind_of(eqn) in _PASS_ON

    for eqn in jaxpr.eqns:
        sums = eqn.primitive.name in ("add", "sub", "add_any") and any(map(is_product, eqn.invars))
        foreign = not all(map(_jax.is_library, _jax.bodies(eqn)))
        inside = (x for body in _jax.bodies(eqn) for x in _jax.walk(body))
        reduces = any(safety.kind_of(x) == safety.REDUCTION for x in (eqn, *inside))
        if sums or foreign or reduces or not unsteady.isdisjoint(_jax.variables(eqn.invars)):
            unsteady.update(eqn.outvars)
    return set(known) - unsteady


def _decides(eqn: Eqn) -> bool:
    """Returns whether a small change of an op's floating-point operands can make a large one."""
    floats = [x for x in eqn.invars if jnp.issubdtype(x.aval.dtype, jnp.inexact)]
    if not floats:
        return False
    for body in _jax.bodies(eqn):
        ops = _jax.split_closed(_jax.inlined(body))[0]
        return any(_decides(op) or _near_pole(op, _jax.makers(ops)) for op in ops.eqns)
    if jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.inexact):
        return safety.has(eqn, safety.JUMPS)
    infinite = any(isinstance(x, Literal) and np.isinf(x.val) for x in floats)
    with_itself = len(floats) == 2 and floats[0] is floats[1]
    return not (infinite or with_itself or eqn.primitive.name == "is_finite")


def has_extremes(jaxpr: Jaxpr) -> bool:
    return any(safety.has(eqn, safety.EXTREME) for eqn in _jax.walk(jaxpr))


def is_statistic(eqn: Eqn) -> bool:
    if safety.kind_of(eqn) != safety.REDUCTION:
        return False
    return math.prod(size_of(eqn.invars[0].aval.shape[a]) for a in eqn.params["axes"]) >= SHRINKS


def _near_pole(eqn: Eqn, makers: Mapping[Var, Eqn]) -> list[Var]:
    """Returns the operands that a rounding could push onto a pole, or out of the op's domain."""
    name = eqn.primitive.name
    if safety.has(eqn, safety.POLE):
        return _jax.variables(eqn.invars)
    if not safety.has(eqn, safety.POLE_AT_ZERO) and not (
        name == "integer_pow" and eqn.params["y"] < 0
    ):
        return []
    operand = eqn.invars[name == "div"]
    return [] if _floor(makers, operand) == _POSITIVE else _jax.variables([operand])


_ANY, _NOT_NEGATIVE, _POSITIVE = range(3)


def _floor(makers: Mapping[Var, Eqn], atom: Atom, depth: int = 8) -> int:
    """Returns what is known of a value's sign by the way that it is made."""
    if isinstance(atom, Literal):
        return _POSITIVE if atom.val > 0 else _NOT_NEGATIVE if atom.val == 0 else _ANY
    if atom not in makers or not depth:
        return _ANY
    eqn = makers[atom]
    name, floor = eqn.primitive.name, functools.partial(_floor, makers, depth=depth - 1)
    if safety.has(eqn, safety.POSITIVE):
        return _POSITIVE
    even = name == "integer_pow" and eqn.params["y"] % 2 == 0
    if even or name in ("abs", "square") or (name == "mul" and eqn.invars[0] is eqn.invars[1]):
        return max(_NOT_NEGATIVE, floor(eqn.invars[0]))
    if name == "max":
        return max(map(floor, eqn.invars))
    if name == "add":
        floors = list(map(floor, eqn.invars))
        return max(floors) if min(floors) else _ANY
    if name in ("mul", "div", "min", "select_n"):
        return min(map(floor, eqn.invars[name == "select_n" :]))
    same = ("sqrt", "rsqrt", "reduce_sum", "convert_element_type", "broadcast_in_dim", "reshape")
    return floor(eqn.invars[0]) if name in (*same, "integer_pow") else _ANY
