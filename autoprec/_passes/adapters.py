"""Multiplies a weight's low-rank term on its own: `x @ (w + a @ b)` becomes `x @ w + x @ a @ b`.

Rounded with the weight, a small term would be lost. Apart, its gradient is small too.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.region import change
from autoprec._facts import axes, links, regions
from autoprec._facts.layouts import Layout, named
from autoprec._jax import AnyJaxpr, Array, Atom, Eqn, size_of
from autoprec._passes import fragments, handing, opening
from autoprec._passes.program import Program, site_of
from autoprec._policy import safety

_WHY = "a weight's low-rank term is multiplied on its own, so it is not rounded away"
_SCOPES = change("adapter", adapter=None), marks.note("fired", "adapter", _WHY)
_STEPS = 16  # How many ops may lie between a term and the matmul that reads it.


class _Term(NamedTuple):
    """One term of a sum, and the ops that take it there, each with the operand that it is."""

    atom: Atom
    steps: Sequence[tuple[Eqn, int]] = ()
    dot: Eqn | None = None  # What makes it, if it has a low rank.


def separate(program: Program) -> Program:
    """Returns the program with its adapters apart. The rules by use widen any that it leaves."""
    merged = [x for x in program.eqns if site_of(x).adapter and x.primitive.name == "dot_general"]
    changed = {dot: _apart(program, dot, 1) or _apart(program, dot, 0) for dot in merged}
    changed |= {x: _into_scan(program, x) for x in program.eqns if x.primitive.name == "scan"}
    if not any(changed.values()):
        return program
    eqns = [new for eqn in program.eqns for new in changed.get(eqn) or [eqn]]
    return opening.open_calls(program.with_eqns(eqns))


def _terms(program: Program, atom: Atom, depth: int = _STEPS) -> list[_Term]:
    """Returns a value as a sum of low-rank products and of whatever else is added to them."""
    eqn = program.maker(atom)
    if eqn is None or not depth or site_of(eqn).handled:
        return [_Term(atom)]
    is_low_rank = eqn.primitive.name == "dot_general" and regions.is_low_rank(eqn)
    if is_low_rank and not any(program.past(x).activation for x in eqn.invars):
        return [_Term(atom, dot=eqn)]
    name, size = eqn.primitive.name, size_of(atom.aval)
    whole = [i for i, x in enumerate(eqn.invars) if size_of(x.aval) == size]
    scalars = sum(size_of(x.aval) == 1 for x in eqn.invars)
    moves = safety.has(eqn, safety.RESHAPES) or safety.kind_of(eqn) == safety.CAST or name == "neg"
    scales = scalars == 1 and (name == "mul" or (name == "div" and whole == [0]))
    if not (moves or scales or name in ("add", "sub")) or len(whole) + scales < len(eqn.invars):
        return [_Term(atom)]
    found = [
        term._replace(steps=[*term.steps, (eqn, i)])
        for i in whole
        for term in _terms(program, eqn.invars[i], depth - 1)
    ]
    return found if any(term.dot for term in found) else [_Term(atom)]


def _apart(program: Program, dot: Eqn, side: int) -> list[Eqn]:
    """Returns what stands for a dot whose operand on one side is merged, if anything can."""
    weight, x = dot.invars[side], dot.invars[1 - side]
    terms = _terms(program, weight)
    adapters, bases = ([t for t in terms if bool(t.dot) == kind] for kind in (True, False))
    if not adapters or len(bases) != 1 or weight.aval.sharding.mesh.explicit_axes:
        return []
    flows = []
    for term in adapters:
        ops = _jax.closed_jaxpr({}, [], [weight], [eqn for eqn, _ in term.steps])
        flows.append(flow := axes.follow(ops, term.atom))
        if flow.mixed or flow.reduced:
            return []
    scaling = (
        eqn for term in terms for eqn, _ in term.steps if eqn.primitive.name in ("mul", "div")
    )
    read = [x, bases[0].atom, *(v for term in adapters for v in term.dot.invars)]  # type: ignore[union-attr]
    read += [v for eqn in scaling for v in eqn.invars if size_of(v.aval) == 1]
    inputs = list(dict.fromkeys(_jax.variables(read)))

    def run(*arrays: Array) -> list[Array]:
        env = dict(zip(inputs, arrays, strict=True))

        def value(atom: Atom) -> Array:
            return atom.val if isinstance(atom, _jax.Literal) else env[atom]

        def moved(term: _Term, array: Array, *, is_factor: bool = False) -> Array:
            for eqn, i in term.steps:
                name = eqn.primitive.name
                if name in ("mul", "div"):
                    scalar = jnp.reshape(value(eqn.invars[1 - i]), ()).astype(array.dtype)
                    array = array * scalar if name == "mul" else array / scalar
                elif name == "neg" or (name, i) == ("sub", 1):
                    array = -array
                elif name not in ("add", "sub") and not is_factor:
                    [array] = _jax.bind(eqn, [array])
            return array

        operands = [value(x), moved(bases[0], value(bases[0].atom))]
        [total] = _jax.bind(dot, operands[:: 1 if side else -1])
        for term, flow in zip(adapters, flows, strict=True):
            a, b = map(value, term.dot.invars)  # type: ignore[union-attr]
            layouts = flow.layouts[term.atom], flow.layouts[weight]
            factors = a, moved(term, b, is_factor=True)
            total += _product(dot, side, term.dot, layouts, value(x), factors).astype(total.dtype)
        return [total]

    eqns = handing.in_place_of(dot, _jax.flat(run, [var.aval for var in inputs]), inputs)
    return [functools.reduce(marks.scoped, _SCOPES, x) for x in eqns]


def _into_scan(program: Program, scan: Eqn) -> list[Eqn]:
    """Returns a scan that merges its own weights, so that the pass meets them in its body."""
    [body] = _jax.entered(scan)
    merges: dict[int, AnyJaxpr] = {}
    for i, atom in enumerate(scan.invars if not site_of(scan).handled else ()):
        terms = _terms(program, atom) if i not in body.carries else []
        if any(term.dot for term in terms) and len(terms) > 1:
            eqns = {x for term in terms for x in (term.dot, *dict(term.steps)) if x}
            merges[i] = fragments.cut(
                program, sorted(eqns, key=program.order.__getitem__), [atom]
            ).written
    scopes = (x.name for eqn in _jax.walk(body.jaxpr) for x in eqn.source_info.name_stack.stack)
    if not merges or not any(getattr(x, "fields", {}).get("adapter") for x in scopes):
        return []
    return handing.made_inside(scan, merges)


def _product(
    dot: Eqn,
    side: int,
    low: Eqn,
    layouts: tuple[Layout, Layout],
    x: Array,
    factors: Sequence[Array],
) -> Array:
    """Returns `dot` of `x` and the product `low` of two factors, which it never forms.

    `layouts` has that product's axes as it is made, and as `dot` reads it.
    """
    numbers = itertools.count()
    labels: dict[Any, int] = {}

    def spelt(array: Array, eqn: Eqn, side: int, known: dict[Any, Any]) -> list[Any]:
        """Returns an operand of `einsum`, and names in `known` the dimensions that are new."""
        for target, own in zip(links.links(eqn).operands[side], named(array.shape), strict=True):
            known.setdefault(target, [axis._replace(dim=-1 - next(numbers)) for axis in own])
        held = [axis for target in links.links(eqn).operands[side] for axis in known[target]]
        return [jnp.reshape(array, [axis.size for axis in held]), numbered(held)]

    def numbered(held: Sequence[Any]) -> list[int]:
        return [labels.setdefault(axis, len(labels)) for axis in held]

    inner: dict[Any, Any] = dict(enumerate(layouts[0]))
    outer = dict(zip(links.links(dot).operands[side], layouts[1], strict=True))
    operands = [*spelt(x, dot, 1 - side, outer)]
    for i, factor in enumerate(factors):
        operands += spelt(factor, low, i, inner)
    result = dot.outvars[0].aval
    wanted = numbered([axis for dim in range(result.ndim) for axis in outer[dim]])
    return jnp.einsum(*operands, wanted).reshape(result.shape)
