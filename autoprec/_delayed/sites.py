"""Finds the delayed FP8 matmuls in a jaxpr, and names the layer that each belongs to.

A layer is known by the argument that its weight comes from. That name is the same forward and
backward, in every micro-batch, with or without remat, and from one release of JAX to the next.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from autoprec import _jax
from autoprec._formats.primitive import matmul_p
from autoprec._formats.scaled_product import ScaledProduct
from autoprec._policy import safety

# These run their one jaxpr on their operands.
CALLS = (_jax.JIT, _jax.CHECKPOINT, *_jax.CUSTOM_RULES, "closed_call", "shard_map")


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
class Site:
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


# By equation number: a site, or a plan for each jaxpr in an equation that holds some.
Plan: TypeAlias = "dict[int, Site | list[Plan]]"
Origins: TypeAlias = Sequence[Origin | None]

_ACTIVATION = Origin("")


def find_sites(
    jaxpr: Any, inputs: Origins, lengths: tuple[int, ...] = (), constants: Origins = ()
) -> tuple[Plan, Origins]:
    """Returns the sites of `jaxpr` and the origins of its results, inside scans of `lengths`."""
    jaxpr, _ = _jax.split_closed(jaxpr)
    origins = dict(zip(jaxpr.invars, inputs, strict=True))
    origins.update(zip(jaxpr.constvars, constants, strict=False))
    plan: Plan = {}

    def read(atoms: Sequence[Any]) -> Origins:
        return [None if isinstance(atom, Literal) else origins.get(atom) for atom in atoms]

    for number, eqn in enumerate(jaxpr.eqns):
        operands = read(eqn.invars)
        rule = eqn.params.get("rule") if eqn.primitive is matmul_p else None
        if isinstance(rule, ScaledProduct) and rule.is_delayed:
            plan[number] = _site(rule, operands[-1] or _ACTIVATION, lengths)
        inner, results = _follow(eqn, operands, lengths)
        if any(inner):
            plan[number] = inner
        origins.update(zip(eqn.outvars, results, strict=True))
    return plan, read(jaxpr.outvars)


def each_site(plan: Plan) -> Iterator[Site]:
    """Yields the sites of `plan`, at any depth."""
    for step in plan.values():
        if isinstance(step, Site):
            yield step
        else:
            for inner in step:
                yield from each_site(inner)


def _site(rule: ScaledProduct, weight: Origin, lengths: tuple[int, ...]) -> Site:
    layers = tuple(lengths[depth] for depth in weight.loops)
    return Site(weight.name + "".join(f"[{n}]" for n in layers), weight.loops, layers, rule)


def _follow(
    eqn: JaxprEqn, operands: Origins, lengths: tuple[int, ...]
) -> tuple[list[Plan], Origins]:
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS:
        plan, results = find_sites(next(iter(jaxprs_in_params(params))), operands, lengths)
        return [plan], results
    if name == "scan":
        return _follow_scan(eqn, operands, lengths)
    if name == "cond":
        branches = [find_sites(branch, operands[1:], lengths) for branch in params["branches"]]
        # A branch returns zeros for the residuals of the others.
        merged = [
            next(filter(None, found), None) for found in zip(*(b[1] for b in branches), strict=True)
        ]
        return [plan for plan, _ in branches], merged
    if name == "while":
        start = params["cond_nconsts"]
        plan, results = find_sites(params["body_jaxpr"], operands[start:], lengths)
        return [plan], results
    if name == "optimization_barrier":
        return [], operands
    return [], [_derived(eqn, operands, var.aval) for var in eqn.outvars]


def _derived(eqn: JaxprEqn, operands: Origins, aval: Any) -> Origin | None:
    """A result takes after its largest operand, so a masked or normalised weight keeps its name."""
    if eqn.primitive is matmul_p or safety.lookup(eqn.primitive.name).kind == safety.MATMUL:
        return _ACTIVATION
    floats: list[tuple[Origin, Any]] = [
        (origin, var.aval)
        for origin, var in zip(operands, eqn.invars, strict=True)
        if origin and jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.floating)
    ]
    if not floats:
        return None
    origin, source = max(floats, key=lambda pair: _size(pair[1]))
    return (
        origin
        if source.shape == getattr(aval, "shape", None)
        else Origin(origin.name, origin.loops)
    )


def _size(aval: Any) -> float:
    return aval.size if isinstance(aval.size, int) else float("inf")


def _follow_scan(
    eqn: JaxprEqn, operands: Origins, lengths: tuple[int, ...]
) -> tuple[list[Plan], Origins]:
    consts, carries = _jax.scan_arity(eqn.params)
    depth = len(lengths)

    def sliced(x: Origin) -> Origin:
        differs = x.stacked[0] if x.stacked else bool(x.name)
        return Origin(x.name, (*x.loops, depth) if differs else x.loops, x.stacked[1:])

    def left(x: Origin, is_stacked: bool) -> Origin:
        stacked = (depth in x.loops, *x.stacked) if is_stacked else x.stacked
        return Origin(x.name, tuple(loop for loop in x.loops if loop != depth), stacked)

    inputs = [x and (sliced(x) if i >= consts + carries else x) for i, x in enumerate(operands)]
    plan, results = find_sites(eqn.params["jaxpr"], inputs, (*lengths, eqn.params["length"]))
    return [plan], [x and left(x, i >= carries) for i, x in enumerate(results)]
