"""Moves the making of an attention's mask into the call that uses it.

A model builds its mask once, and hands it to each layer's `jit`, `scan` or checkpoint. In there it
would be an unknown array of queries by keys. Made in place, it is known for what it is.
"""

import collections
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from autoprec import _jax
from autoprec._facts import summaries
from autoprec._jax import AnyJaxpr, Array, Eqn, Var, size_of
from autoprec._passes.program import named_jit
from autoprec._policy import safety

MASK = "autoprec_mask"  # The jit that makes one. It holds any constants, and is always opened.
_KINDS = (safety.POINTWISE, safety.SUM, safety.LINEAR, safety.MOVE, safety.CAST)


def sink_masks(closed: AnyJaxpr, skips: Callable[[Eqn], Any]) -> AnyJaxpr:
    """Returns a flat program whose calls make their own masks, from far smaller operands."""
    calls = [eqn for eqn in closed.eqns if not skips(eqn) and _exponentials(eqn) and _masks(eqn)]
    if not calls:
        return closed
    jaxpr, consts = _jax.split_closed(closed)
    constants, makers = dict(zip(jaxpr.constvars, consts, strict=True)), _jax.makers(jaxpr)
    changed: dict[Eqn, Eqn] = {}
    traced: dict[Any, AnyJaxpr] = {}
    values = {var: _jax.known_array(x) for var, x in constants.items()}
    known = {var: x for var, x in values.items() if x is not None}
    unknown = [*jaxpr.invars, *(constants.keys() - known)]
    varying = _jax.downstream(jaxpr.eqns, unknown)
    recipe_of = functools.cache(functools.partial(_recipe, jaxpr, makers, known, varying))
    for call in calls:
        recipes = {i: recipe_of(call.invars[i]) for i in _masks(call)}
        if recipes := {i: recipe for i, recipe in recipes.items() if recipe}:
            kept = [x for i, x in enumerate(call.invars) if i not in recipes]
            sources = [var for recipe in recipes.values() for var in _inputs(recipe)]
            key = call.primitive, *call.params.items(), *recipes.items()  # Equal for equal layers.
            if key not in traced:
                traced[key] = _rebuilt(call, recipes)
            changed[call] = call.replace([*kept, *sources], params={"sunk": traced[key]})
    if not changed:
        return closed
    eqns = [changed.get(eqn, eqn) for eqn in jaxpr.eqns]
    sunk = _jax.closed_jaxpr(constants, jaxpr.invars, jaxpr.outvars, eqns)
    return _jax.inlined(sunk, lambda eqn: eqn.params.get("sunk"), lines=True)


def _exponentials(call: Eqn) -> set[tuple[Any, ...]]:
    """Returns the shapes of those in a call that also multiplies, and that we can bind again."""
    if safety.kind_of(call) != safety.CALL or not (_jax.jit_body(call) or _jax.can_rebind(call)):
        return set()
    traits = summaries.traits_of(call)
    if _jax.mapped_axes(call) or not (traits & safety.EXP and traits & safety.MULTIPLIES):
        return set()

    def shapes(body: AnyJaxpr) -> set[tuple[Any, ...]]:
        return {x.outvars[0].aval.shape for x in _jax.walk(body) if safety.has(x, safety.EXP)}

    return set().union(*(_jax.cached_on(x, _exponentials, shapes) for x in _jax.bodies(call)))


def _masks(call: Eqn) -> list[int]:
    """Returns the operands that no loop changes, and whose last two sizes the scores have too."""
    bodies = _jax.entered(call)
    changing = {body.operands[i] for body in bodies for i in (*body.carries, *body.rows)}
    scores = [collections.Counter(shape) for shape in _exponentials(call)]

    def fits(atom: Any) -> bool:
        sizes = _sizes(atom)
        return len(sizes) == 2 and any(collections.Counter(sizes) <= x for x in scores)

    operands = enumerate(call.invars)
    return [i for i, x in operands if isinstance(x, Var) and i not in changing and fits(x)]


def _recipe(
    jaxpr: AnyJaxpr,
    makers: Mapping[Var, Eqn],
    constants: Mapping[Var, Any],
    varying: set[Var],
    mask: Var,
) -> AnyJaxpr | None:
    """Returns the cheap ops that spread some smaller arrays, or only constants, to a mask."""
    plane = math.prod(_sizes(mask))
    eqns, inputs, known, pending = set[Eqn](), dict[Var, None](), dict[Var, Any](), [mask]
    while pending:
        eqn = makers.get(var := pending.pop())
        if eqn and _is_cheap(eqn) and (size_of(var.aval) >= plane or var not in varying):
            pending += _jax.variables(eqn.invars) if eqn not in eqns else []
            eqns.add(eqn)
        elif var in constants and _is_pattern(constants[var]):
            known[var] = constants[var]
        else:
            inputs[var] = None
    if any(size_of(var.aval) >= size_of(mask.aval) for var in inputs):
        return None
    bare = _jax.SourceInfo(None, _jax.NO_NAMES)
    ops = [eqn.replace(source_info=bare) for eqn in jaxpr.eqns if eqn in eqns]
    return _jax.closed_jaxpr(known, list(inputs), [mask], ops)


def _rebuilt(call: Eqn, recipes: Mapping[int, AnyJaxpr]) -> AnyJaxpr:
    """Returns the call as a program of its other operands, and then of the recipes' inputs."""
    bodies = _jax.to_run(call)
    kept = [i for i in range(len(call.invars)) if i not in recipes]

    def run(*arrays: Array) -> Sequence[Array]:
        operands: dict[int, Any] = dict(zip(kept, arrays, strict=False))
        rest = iter(arrays[len(kept) :])
        operands |= {i: [next(rest) for _ in _inputs(x)] for i, x in recipes.items()}

        def made(i: int, x: Any) -> Array:
            if i not in recipes:
                return x
            return named_jit(lambda *xs: _jax.evaluate(recipes[i], xs)[0], MASK)(*x)

        def step(body: _jax.Body, given: Sequence[Any], state: Any = None, *_: Any) -> Any:
            return _jax.evaluate(body.jaxpr, list(map(made, body.operands, given))), state

        given = [operands[i] for i in range(len(call.invars))]
        if _jax.jit_body(call):
            return named_jit(lambda *xs: step(bodies[0], xs)[0], call.params["name"])(*given)
        return _jax.rebind(call, [functools.partial(step, body) for body in bodies], given)[0]

    avals = [call.invars[i].aval for i in kept]
    avals += [var.aval for recipe in recipes.values() for var in _inputs(recipe)]
    return _jax.trace(run, avals)


def _inputs(recipe: AnyJaxpr) -> list[Var]:
    return _jax.split_closed(recipe)[0].invars


def _is_cheap(eqn: Eqn) -> bool:
    """A gather is left out, since a table of biases is better looked up once."""
    passes = safety.has(eqn, safety.RESHAPES | safety.RESIZES) or eqn.primitive.name == "iota"
    return (passes or safety.kind_of(eqn) in _KINDS) and not safety.has(eqn, safety.JOINS)


def _sizes(atom: Any) -> list[int]:
    return [n for n in getattr(atom.aval, "shape", ()) if type(n) is int and n > 1][-2:]


def _is_pattern(array: Array) -> bool:
    """Returns whether a constant may be part of a mask. A frozen weight has many values."""
    sample = _jax.elsewhere(lambda: np.asarray(array.ravel()[:: array.size // 64 + 1]))
    return len(np.unique(sample)) <= 2
