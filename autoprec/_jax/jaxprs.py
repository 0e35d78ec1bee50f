"""The one toolkit for jaxprs: trace, evaluate, walk, and map over the programs inside them.

Until JAX 0.10 is dropped, a jaxpr may be closed or not. Every function here takes both.
"""

import collections
import functools
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core, sharding_impls, util
from jax._src import linear_util as lu
from jax._src.ad_util import SymbolicZero, Zero
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import jaxprs_in_params
from jax.extend.core.primitives import jit_p, remat_p

from autoprec._jax import source
from autoprec._jax.ops import CUSTOM_JVP, JIT
from autoprec._jax.types import (
    AnyJaxpr,
    Atom,
    Aval,
    ClosedJaxpr,
    Eqn,
    Jaxpr,
    Literal,
    Params,
    Primitive,
    Some,
    Var,
)

Apply = Callable[[Eqn, list[Any]], Sequence[Any]]

_UNNAMED = core.DebugInfo("autocast", "autoprec", None, None)

# For whatever traces: keyed by JAX's settings too, and emptied by `jax.clear_caches`.
cache = util.cache(max_size=1024)


_by_jaxpr: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()


def cached_on(jaxpr: AnyJaxpr, key: Hashable, fn: Callable[[AnyJaxpr], Any]) -> Any:
    """Returns `fn(jaxpr)`, computed once for each key for as long as the jaxpr lives."""
    known = _by_jaxpr.setdefault(jaxpr, {})
    if key not in known:
        result = fn(jaxpr)
        if result is jaxpr:  # It would keep itself alive.
            return result
        known[key] = result
    return known[key]


def with_eqns(closed: AnyJaxpr, eqns: Sequence[Eqn]) -> AnyJaxpr:
    """Returns a jaxpr of the same kind, with other equations."""
    jaxpr = split_closed(closed)[0].replace(eqns=eqns)
    return ClosedJaxpr(jaxpr, closed.consts) if isinstance(closed, ClosedJaxpr) else jaxpr


def is_jaxpr(item: Any) -> bool:
    return isinstance(item, (Jaxpr, ClosedJaxpr))


def split_closed(jaxpr: AnyJaxpr) -> tuple[Any, Sequence[Any]]:
    """Returns a jaxpr's equations and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def trace(fn: Callable[..., Any], avals: Sequence[Aval], debug_info: Any = None) -> ClosedJaxpr:
    """Returns the jaxpr of a function from arrays to a list of arrays. Nothing is cached."""
    debug_info = debug_info or _UNNAMED
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(lu.wrap_init(fn, debug_info=debug_info), avals)
    return ClosedJaxpr(jaxpr, consts)


def retrace(like: Any, fn: Callable[..., Any], avals: Sequence[Aval] | None = None) -> Any:
    """Returns `fn` as a jaxpr without dead code that can stand where `like` does."""
    original, had_consts = split_closed(like)
    avals = [var.aval for var in original.invars] if avals is None else avals
    closed = trace(fn, avals, original.debug_info)
    if closed.consts and not had_consts:  # Not every primitive takes constants, as jit does.
        closed = trace(jax.jit(fn), avals, original.debug_info)
    if not closed.consts:
        closed = without_dead_code(closed)
    return closed if isinstance(like, ClosedJaxpr) else closed.jaxpr


def without_dead_code(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Returns a jaxpr with the same inputs and outputs, and no op that they don't need."""
    jaxpr, consts = split_closed(closed)
    jaxpr, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)
    return ClosedJaxpr(jaxpr, consts)


def used_inputs(closed: ClosedJaxpr) -> list[bool]:
    """Returns, for each input, whether a result or an effect needs it."""
    jaxpr, _ = split_closed(closed)
    return list(pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1])


def dependent_outputs(closed: ClosedJaxpr, inputs: Sequence[bool]) -> list[bool]:
    """Returns, for each result, whether it is computed from any of the marked `inputs`."""
    return list(pe.partial_eval_jaxpr_nounits(closed, tuple(inputs), False)[2])


def bind(eqn: Eqn, args: Sequence[Any], **changed: Any) -> list[Any]:
    """Returns the results of `eqn`'s op on `args`, with any `changed` parameters, as a list."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changed} if changed else eqn.params)
    results = eqn.primitive.bind(*args, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def jit_with_sources(
    args: Sequence[Any], params: Params, wanted: Callable[[Eqn], bool]
) -> tuple[list[Any], dict[int, Any]]:
    """Binds a jit. Also returns, by position, the operand of each result of a `wanted` op."""
    positions, longer = _with_sources(params["jaxpr"], wanted)
    if positions:
        params = params | {
            "jaxpr": longer,
            "out_shardings": params["out_shardings"]
            + (sharding_impls.UNSPECIFIED,) * len(positions),
            "out_layouts": params["out_layouts"] + (None,) * len(positions),
        }
    results = list(jit_p.bind(*args, **params))
    count = len(results) - len(positions)
    return results[:count], dict(zip(positions, results[count:], strict=True))


@util.weakref_lru_cache
def _with_sources(closed: AnyJaxpr, wanted: Callable[[Eqn], bool]) -> tuple[list[int], Any]:
    jaxpr, consts = split_closed(closed)
    made = {eqn.outvars[0]: eqn.invars[0] for eqn in jaxpr.eqns if wanted(eqn)}
    found = {i: made[v] for i, v in enumerate(jaxpr.outvars) if isinstance(v, Var) and v in made}
    if not found:
        return [], None
    info = jaxpr.debug_info._replace(result_paths=None)
    longer = jaxpr.replace(outvars=[*jaxpr.outvars, *found.values()], debug_info=info)
    return list(found), ClosedJaxpr(longer, consts)


def evaluate(
    closed: AnyJaxpr,
    args: Sequence[Any],
    apply: Apply = bind,
    *,
    constant: Callable[[Any, Any], Any] = lambda value, aval: value,
) -> list[Any]:
    """Returns a jaxpr's results. Each value is let go after its last use.

    Args:
        closed: The jaxpr.
        args: Its arguments: arrays, or whatever else `apply` works on.
        apply: Gives one equation's results from its operands. It runs under the equation's
            scopes, source line and settings.
        constant: Turns a literal or a constant, given with its type, into an operand.
    """
    jaxpr, consts = split_closed(closed)
    env = {v: constant(x, v.aval) for v, x in zip(jaxpr.constvars, consts, strict=True)}
    env.update(zip(jaxpr.invars, args, strict=True))
    last_use = {var: eqn for eqn in jaxpr.eqns for var in variables(eqn.invars)}
    last_use.update(dict.fromkeys(variables(jaxpr.outvars)))

    def read(atom: Atom) -> Any:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else env[atom]

    outer, library = source.name_stack(), is_library(jaxpr)
    for eqn in jaxpr.eqns:
        # JAX's own functions are traced once, so their tracebacks lead to the first caller.
        traceback = None if library else eqn.source_info.traceback
        with source.located(traceback, outer + eqn.source_info.name_stack), eqn.ctx.manager:
            env.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars))), strict=True))
        for var in variables(eqn.invars):
            if last_use[var] is eqn:
                env.pop(var, None)
    return list(map(read, jaxpr.outvars))


def bodies(eqn: Eqn) -> list[Jaxpr]:
    """Returns the jaxprs that an equation holds, be it a call, a kernel or a scatter."""
    held = getattr(eqn.params.get("_prim"), "params", eqn.params)
    traced = [item.jaxpr for item in held.values() if isinstance(item, jax.stages.Traced)]
    return [*jaxprs_in_params(held), *(split_closed(jaxpr)[0] for jaxpr in traced)]


def called(eqn: Eqn) -> Any:
    """Returns the program that a call other than control flow runs on its operands."""
    if "_prim" in eqn.params:  # JAX's newer calls hold functions, and may drop operands.
        expand = functools.partial(eqn.primitive.to_lojax, **eqn.params)
        return trace(expand, [var.aval for var in eqn.invars])
    return next(filter(is_jaxpr, eqn.params.values()))


def walk(closed: AnyJaxpr, into: Callable[[Eqn], Sequence[Any]] = bodies) -> Iterator[Eqn]:
    """Yields every equation, and after each those of the jaxprs that `into` gives for it."""
    for eqn in split_closed(closed)[0].eqns:
        yield eqn
        for body in into(eqn):
            yield from walk(body, into)


def map_bodies(params: Params, fn: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns an op's parameters with `fn(jaxpr)` in place of each jaxpr."""

    def mapped(item: Any) -> Any:
        if type(item) is tuple and item and all(map(is_jaxpr, item)):
            return tuple(map(fn, item))
        return fn(item) if is_jaxpr(item) else item

    return {name: mapped(item) for name, item in params.items()}


def variables(atoms: Sequence[Atom]) -> list[Var]:
    """Returns the operands that are not literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def makers(jaxpr: Jaxpr) -> dict[Var, Eqn]:
    """Returns the equation that makes each variable."""
    return {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}


def readers(jaxpr: Jaxpr) -> dict[Var, list[Eqn]]:
    """Returns the equations that read each variable, which is an empty list if none does."""
    found = collections.defaultdict(list)
    for eqn in jaxpr.eqns:
        for var in variables(eqn.invars):
            found[var].append(eqn)
    return found


def origin(makers: Mapping[Var, Eqn], atom: Atom, through: Callable[[Eqn], Any]) -> Atom:
    """Returns the value behind `atom`, by the first operand of each op that is gone `through`."""
    while isinstance(atom, Var) and atom in makers and through(makers[atom]):
        atom = makers[atom].invars[0]
    return atom


def downstream(
    eqns: Iterable[Eqn], sources: Iterable[Var], takes: Callable[[Aval], Any] = lambda _: True
) -> set[Var]:
    """Returns some variables, and all of the types that it `takes` that are computed from them."""
    found = set(sources)
    for eqn in eqns:
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(var for var in eqn.outvars if takes(var.aval))
    return found


def needed(
    eqns: Sequence[Eqn], wanted: Sequence[Atom], given: Any = (), *, effects: bool = False
) -> list[Eqn]:
    """Returns the equations, in order, that compute `wanted` if the variables `given` are known."""
    live, found = set(variables(wanted)).difference(given), []
    for eqn in reversed(eqns):
        if (effects and eqn.effects) or not live.isdisjoint(eqn.outvars):
            live.update(var for var in variables(eqn.invars) if var not in given)
            found.append(eqn)
    return found[::-1]


def assemble(inputs: Sequence[Var], outputs: Sequence[Any], eqns: Sequence[Eqn]) -> Jaxpr:
    """Returns the jaxpr of those pure equations that lead from `inputs` to `outputs`."""
    return Jaxpr((), inputs, outputs, needed(eqns, outputs, set(inputs)), debug_info=_UNNAMED)


def closed_jaxpr(
    constants: Mapping[Var, Any],
    inputs: Sequence[Var],
    outputs: Sequence[Atom],
    eqns: Sequence[Eqn],
) -> AnyJaxpr:
    """Returns a jaxpr for `evaluate`, without dead code. It does not list its effects."""
    eqns = needed(eqns, outputs, effects=True)
    jaxpr = Jaxpr(list(constants), inputs, outputs, eqns, debug_info=_UNNAMED)
    return ClosedJaxpr(jaxpr, list(constants.values()))


def jit_body(eqn: Eqn) -> AnyJaxpr | None:
    """Returns the program of a plain jit, and None for any other op."""
    return eqn.params["jaxpr"] if is_plain_jit(eqn.primitive, eqn.params) else None


def inlined(
    closed: AnyJaxpr, opens: Callable[[Eqn], AnyJaxpr | None] = jit_body, *, lines: bool = False
) -> AnyJaxpr:
    """Returns a jaxpr with the equations of `opens(eqn)` in place of each op for which that is one.

    Its equations are new, and `opens` may change their `source_info`. Without `lines` they have no
    tracebacks, so that they can stay in a cache.
    """
    eqns: list[Eqn] = []
    constants: dict[Var, Any] = {}

    def splice(closed: AnyJaxpr, args: Sequence[Atom], around: source.SourceInfo) -> list[Atom]:
        jaxpr, consts = split_closed(closed)
        env = {var: Var(var.aval) for var in jaxpr.constvars}
        constants.update(zip(env.values(), consts, strict=True))
        env.update(zip(jaxpr.invars, args, strict=True))
        own_lines = lines and not is_library(jaxpr)

        def read(atoms: Sequence[Atom]) -> list[Atom]:
            return [atom if isinstance(atom, Literal) else env[atom] for atom in atoms]

        for eqn in jaxpr.eqns:
            names, outer = eqn.source_info.name_stack, around.name_stack
            info = source.SourceInfo(
                (own_lines and eqn.source_info.traceback) or around.traceback,
                outer + names if outer.stack and names.stack else names if names.stack else outer,
            )
            new = eqn.replace(
                read(eqn.invars), [Var(x.aval) for x in eqn.outvars], source_info=info
            )
            if (body := opens(new)) is None:
                eqns.append(new)
            results = new.outvars if body is None else splice(body, new.invars, new.source_info)
            env.update(zip(eqn.outvars, results, strict=True))
        return read(jaxpr.outvars)

    inputs = split_closed(closed)[0].invars
    outputs = splice(closed, inputs, source.SourceInfo(None, source.NO_NAMES))
    return closed_jaxpr(constants, inputs, outputs, eqns)


def flat(fn: Callable[..., Any], avals: Sequence[Aval]) -> AnyJaxpr:
    """Returns the equations of a function that holds no constant, with its jits inlined."""
    return split_closed(inlined(trace(fn, avals)))[0]


def structure(jaxpr: AnyJaxpr, what: Callable[[Eqn], Hashable] | None = None) -> Hashable:
    """Returns a key that is equal for jaxprs of the same ops, given a key for each op.

    By default that is its primitive and its parameters, leaving out any derivative rule.
    """
    numbers: dict[Var, int] = {}

    def name(atom: Atom) -> Hashable:
        if isinstance(atom, Literal):
            return np.asarray(atom.val).tobytes(), atom.aval
        return numbers.setdefault(atom, len(numbers)), atom.aval

    def plainly(eqn: Eqn) -> Hashable:
        if eqn.primitive.name == CUSTOM_JVP:
            return structure(eqn.params["call_jaxpr"])
        return eqn.primitive, *eqn.params.items()

    jaxpr, _ = split_closed(jaxpr)
    inputs = tuple(map(name, jaxpr.invars))
    eqns = tuple(((what or plainly)(x), *map(name, (*x.invars, *x.outvars))) for x in jaxpr.eqns)
    return inputs, eqns, tuple(map(name, jaxpr.outvars))


def checkpoint(fn: Callable[..., list[Any]], *trees: Any, barrier: bool = False) -> list[Any]:
    """Returns `fn(*trees)`, all of which autodiff leaves to the pass that needs a result.

    `jax.checkpoint` cannot do so inside a derivative rule once `jax_remat3` is set. With a
    `barrier`, XLA can neither share the work with the forward pass nor start it before it is due.
    """
    arrays, tree = jax.tree.flatten(trees)
    closed = trace(lambda *xs: fn(*jax.tree.unflatten(tree, xs)), list(map(jax.typeof, arrays)))
    ops, consts = split_closed(closed)
    jaxpr = assemble([*ops.constvars, *ops.invars], ops.outvars, ops.eqns)
    options = {"prevent_cse": barrier, "differentiated": False, "policy": None}
    return remat_p.bind(*consts, *arrays, jaxpr=jaxpr, **options)


def swapped(items: Sequence[Any], others: Mapping[int, Any]) -> list[Any]:
    """Returns `items` with `others` at their positions."""
    return [others.get(i, item) for i, item in enumerate(items)]


def nonzero(tangents: Sequence[Any]) -> Some:
    """Returns the tangents that are not symbolic zeros."""
    return {i: x for i, x in enumerate(tangents) if not isinstance(x, (Zero, SymbolicZero))}


def no_tangent(array: Any) -> Any:
    """Returns what a `custom_jvp` with symbolic zeros gives for a result that does not move."""
    return SymbolicZero(jax.typeof(array).to_tangent_aval())


def of_some(fn: Callable[..., Any], args: Sequence[Any]) -> Callable[[dict[int, Any]], list[Any]]:
    """Returns `fn` as a function of a dictionary that replaces some of `args`, by position."""
    return lambda given: list(fn(*swapped(args, given)))


def pushed(fn: Callable[..., Any], args: Sequence[Any], dots: dict[int, Any]) -> tuple[Any, Any]:
    """Returns `fn(*args)` and its tangents, given those of the arguments at some positions."""
    return jax.jvp(of_some(fn, args), ({i: args[i] for i in dots},), (dots,))


def pulled(fn: Callable[..., Any], args: Sequence[Any], moving: Iterable[int]) -> tuple[Any, Any]:
    """Returns `fn(*args)`, and the function from its cotangent to `Some` of the arguments'."""
    return jax.vjp(lambda given: fn(*swapped(args, given)), {i: args[i] for i in moving})


def linearized(fn: Callable[..., Any], avals: Sequence[Aval], moving: Sequence[int]) -> AnyJaxpr:
    """Returns a flat jaxpr from `fn`'s arguments and some tangents to its results and theirs."""

    def both(*args: Any) -> list[Any]:
        dots = dict(zip(moving, args[len(avals) :], strict=True))
        results, tangents = pushed(fn, args[: len(avals)], dots)
        return [*results, *tangents]

    return flat(both, [*avals, *(avals[i].to_tangent_aval() for i in moving)])


def equation(
    primitive: Primitive, params: Any, operands: Sequence[Aval], results: Sequence[Aval]
) -> Eqn:
    """Returns an equation, with new variables of these types for its operands and results."""
    where = source.SourceInfo(None, source.NO_NAMES)
    invars, outvars = ([Var(x) for x in avals] for avals in (operands, results))
    return core.new_jaxpr_eqn(invars, outvars, primitive, params, core.no_effects, where)


def behind_loop_test(params: Params) -> tuple[Jaxpr, Jaxpr]:
    """Returns the parts of a while loop's test and body that decide when it stops."""
    test, body = (split_closed(params[name])[0] for name in ("cond_jaxpr", "body_jaxpr"))
    test, read = pe.dce_jaxpr(test, [True])
    carries = read[params["cond_nconsts"] :]
    while True:
        needed, read = pe.dce_jaxpr(body, carries)
        more = [a or b for a, b in zip(carries, read[params["body_nconsts"] :], strict=True)]
        if more == list(carries):
            return test, needed
        carries = more


def is_library(jaxpr: AnyJaxpr) -> bool:
    """Returns whether the traced function is one of JAX's own."""
    return source.JAX_FOLDER in (split_closed(jaxpr)[0].debug_info.func_src_info or "")


def name_of(primitive: Primitive, params: Params) -> str:
    """Returns an op's name. In eager code, a function of `jnp` is a jit that stands for one."""
    if primitive.name != JIT or not is_library(params["jaxpr"]):
        return primitive.name
    return {"subtract": "sub", "power": "pow"}.get(name := params["name"].lstrip("_"), name)


def is_plain_jit(primitive: Primitive, params: Params) -> bool:
    """Returns whether this is a jit that asks for nothing but its function's result."""
    return (
        primitive.name == JIT
        and not any(params["donated_invars"])
        and not params["compiler_options_kvs"]
        and all(layout is None for layout in (*params["in_layouts"], *params["out_layouts"]))
        and all(
            isinstance(sharding, sharding_impls.UnspecifiedValue)
            for sharding in (*params["in_shardings"], *params["out_shardings"])
        )
    )
