"""Finds the delayed FP8 matmuls in a jaxpr, and names the layer that each belongs to.

A layer is known by the argument that its weight comes from. That name is the same forward and
backward, in every micro-batch, with or without remat, and from one release of JAX to the next.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from autoprec import _jax
from autoprec._formats.primitive import matmul_p
from autoprec._formats.scaled_product import ScaledProduct
from autoprec._jax import AnyJaxpr, Aval, Eqn, is_inexact
from autoprec._policy import safety


@dataclasses.dataclass(frozen=True)
class Origin:
    """Where a value comes from.

    Attributes:
        name: The argument; empty for an activation, which comes from a matmul.
        loops: The depths of the enclosing scans that each take their own slice of it.
        stacked: For each leading axis that a scan has stacked, whether its slices differ.
    """

    name: str
    loops: tuple[int, ...] = ()
    stacked: tuple[bool, ...] = ()


@dataclasses.dataclass(frozen=True)
class Delayed:
    """One matmul's place in the state.

    Attributes:
        key: Its layer's name; empty for a product of two activations, which has no history.
        loops: The depths of the scans that step through layers, rather than reuse this one.
        layers: The lengths of those scans.
        rule: The matmul.
    """

    key: str
    loops: tuple[int, ...]
    layers: tuple[int, ...]
    rule: ScaledProduct

    def entries(self) -> dict[int, tuple[str, str]]:
        """Returns the layer and the role of each operand that has a history."""
        sides = self.rule.history_lengths() if self.key else {}
        return {side: (self.key, self.rule.roles[side]) for side in sides}


# For each equation of a jaxpr: a delayed matmul, or the steps of each jaxpr that it holds.
Steps: TypeAlias = "list[Delayed | list[Steps]]"
Origins: TypeAlias = Sequence[Origin | None]

_ACTIVATION = Origin("")


def find_steps(
    jaxpr: AnyJaxpr, inputs: Origins, lengths: tuple[int, ...] = (), constants: Sequence[Any] = ()
) -> tuple[Steps, Origins]:
    """Returns the steps of `jaxpr` and the origins of its results, inside scans of `lengths`."""
    steps: Steps = []

    def apply(eqn: Eqn, operands: Origins) -> Origins:
        inner, results = _follow(eqn, operands, lengths)
        rule = eqn.params.get("rule") if eqn.primitive is matmul_p else None
        if isinstance(rule, ScaledProduct) and rule.is_delayed:
            steps.append(_delayed(rule, operands[-1] or _ACTIVATION, lengths))
        else:
            steps.append(inner if any(map(any, inner)) else [])
        return results

    named = {id(value): Origin(f"constant {i}") for i, value in enumerate(constants)}
    return steps, _jax.evaluate(jaxpr, inputs, apply, constant=lambda x, _: named.get(id(x)))


def each_matmul(steps: Steps) -> Iterator[Delayed]:
    """Yields the delayed matmuls among `steps`, at any depth."""
    for step in steps:
        if isinstance(step, Delayed):
            yield step
        else:
            for inner in step:
                yield from each_matmul(inner)


def _delayed(rule: ScaledProduct, weight: Origin, lengths: tuple[int, ...]) -> Delayed:
    layers = tuple(lengths[depth] for depth in weight.loops)
    return Delayed(weight.name + "".join(f"[{n}]" for n in layers), weight.loops, layers, rule)


def _follow(eqn: Eqn, operands: Origins, lengths: tuple[int, ...]) -> tuple[list[Steps], Origins]:
    if eqn.primitive.name == "optimization_barrier":
        return [], operands
    if safety.kind_of(eqn) != safety.CALL:
        return [], [_derived(eqn, operands, var.aval) for var in eqn.outvars]
    found = [_enter(eqn, body, operands, lengths) for body in _jax.to_run(eqn) if body.returns]
    # A branch returns zeros for the residuals of the others.
    results = zip(*(origins for _, origins in found), strict=True)
    return [steps for steps, _ in found], [next(filter(None, each), None) for each in results]


def _derived(eqn: Eqn, operands: Origins, aval: Aval) -> Origin | None:
    """A result takes after its largest operand, so a masked or normalised weight keeps its name."""
    if eqn.primitive is matmul_p or safety.kind_of(eqn) == safety.MATMUL:
        return _ACTIVATION
    pairs = zip(operands, eqn.invars, strict=True)
    floats = [(origin, var.aval) for origin, var in pairs if origin and is_inexact(var.aval)]
    if not floats:
        return None
    origin, source = max(floats, key=lambda pair: _size(pair[1]))
    same = source.shape == getattr(aval, "shape", None)
    return origin if same else Origin(origin.name, origin.loops)


def _size(aval: Aval) -> float:
    return aval.size if isinstance(aval.size, int) else float("inf")


def _enter(
    eqn: Eqn, body: _jax.Body, operands: Origins, lengths: tuple[int, ...]
) -> tuple[Steps, Origins]:
    """Follows a body once. A `Walker` would join a carry's origins, and so rename its layer."""
    inputs, depth = [operands[i] for i in body.operands], len(lengths)
    if eqn.primitive.name != "scan":
        return find_steps(body.jaxpr, inputs, lengths)

    def sliced(x: Origin) -> Origin:
        differs = x.stacked[0] if x.stacked else bool(x.name)
        return Origin(x.name, (*x.loops, depth) if differs else x.loops, x.stacked[1:])

    def left(x: Origin, is_stacked: bool) -> Origin:
        stacked = (depth in x.loops, *x.stacked) if is_stacked else x.stacked
        return Origin(x.name, tuple(loop for loop in x.loops if loop != depth), stacked)

    inputs = [x and (sliced(x) if i in body.rows else x) for i, x in enumerate(inputs)]
    steps, results = find_steps(body.jaxpr, inputs, (*lengths, eqn.params["length"]))
    return steps, [x and left(x, i >= len(body.carries)) for i, x in enumerate(results)]
