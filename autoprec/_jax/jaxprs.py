"""The one toolkit for jaxprs: trace, evaluate, walk, and map over the programs inside them.

Until JAX 0.10 is dropped, a jaxpr may be closed or not. Every function here takes both.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax._src import core, sharding_impls, util
from jax._src import linear_util as lu
from jax._src.interpreters import partial_eval as pe
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Primitive, Var, jaxprs_in_params
from jax.extend.core.primitives import jit_p

from autoprec._jax import source
from autoprec._jax.ops import JIT

Apply = Callable[[JaxprEqn, list[Any]], Sequence[Any]]

_UNNAMED = core.DebugInfo("autocast", "autoprec", None, None)


def is_jaxpr(item: Any) -> bool:
    return isinstance(item, (Jaxpr, ClosedJaxpr))


def split_closed(jaxpr: Any) -> tuple[Any, Sequence[Any]]:
    """Returns a jaxpr's equations and its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def trace(fn: Callable[..., Any], avals: Sequence[Any], debug_info: Any = None) -> ClosedJaxpr:
    """Returns the jaxpr of a function from arrays to a list of arrays. Nothing is cached."""
    debug_info = debug_info or _UNNAMED
    jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(lu.wrap_init(fn, debug_info=debug_info), avals)
    return ClosedJaxpr(jaxpr, consts)


def retrace(like: Any, fn: Callable[..., Any], avals: Sequence[Any] | None = None) -> Any:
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


def bind(eqn: JaxprEqn, args: Sequence[Any], **changed: Any) -> list[Any]:
    """Returns the results of `eqn`'s op on `args`, with any `changed` parameters, as a list."""
    params = eqn.primitive.get_bind_params({**eqn.params, **changed} if changed else eqn.params)
    results = eqn.primitive.bind(*args, **params)
    return list(results) if eqn.primitive.multiple_results else [results]


def jit_with_sources(
    args: Sequence[Any], params: dict[str, Any], wanted: Callable[[JaxprEqn], bool]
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
def _with_sources(closed: Any, wanted: Callable[[JaxprEqn], bool]) -> tuple[list[int], Any]:
    jaxpr, consts = split_closed(closed)
    made = {eqn.outvars[0]: eqn.invars[0] for eqn in jaxpr.eqns if wanted(eqn)}
    found = {i: made[v] for i, v in enumerate(jaxpr.outvars) if isinstance(v, Var) and v in made}
    if not found:
        return [], None
    info = jaxpr.debug_info._replace(result_paths=None)
    longer = jaxpr.replace(outvars=[*jaxpr.outvars, *found.values()], debug_info=info)
    return list(found), ClosedJaxpr(longer, consts)


def evaluate(
    closed: Any,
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

    def read(atom: Any) -> Any:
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


def bodies(eqn: JaxprEqn) -> list[Jaxpr]:
    """Returns the jaxprs that an equation holds, be it a call, a kernel or a scatter."""
    held = getattr(eqn.params.get("_prim"), "params", eqn.params)
    traced = [item.jaxpr for item in held.values() if isinstance(item, jax.stages.Traced)]
    return [*jaxprs_in_params(held), *(split_closed(jaxpr)[0] for jaxpr in traced)]


def walk(closed: Any, into: Callable[[JaxprEqn], Sequence[Any]] = bodies) -> Iterator[JaxprEqn]:
    """Yields every equation, and after each those of the jaxprs that `into` gives for it."""
    for eqn in split_closed(closed)[0].eqns:
        yield eqn
        for body in into(eqn):
            yield from walk(body, into)


def map_bodies(params: dict[str, Any], fn: Callable[[Any], Any]) -> dict[str, Any]:
    """Returns an op's parameters with `fn(jaxpr)` in place of each jaxpr."""

    def mapped(item: Any) -> Any:
        if type(item) is tuple and item and all(map(is_jaxpr, item)):
            return tuple(map(fn, item))
        return fn(item) if is_jaxpr(item) else item

    return {name: mapped(item) for name, item in params.items()}


def variables(atoms: Sequence[Any]) -> list[Var]:
    """Returns the operands that are not literals."""
    return [atom for atom in atoms if isinstance(atom, Var)]


def makers(jaxpr: Jaxpr) -> dict[Var, JaxprEqn]:
    """Returns the equation that makes each variable."""
    return {var: eqn for eqn in jaxpr.eqns for var in eqn.outvars}


def readers(jaxpr: Jaxpr) -> dict[Var, list[JaxprEqn]]:
    """Returns the equations that read each variable, which is an empty list if none does."""
    found = collections.defaultdict(list)
    for eqn in jaxpr.eqns:
        for var in variables(eqn.invars):
            found[var].append(eqn)
    return found


def needed(eqns: Sequence[JaxprEqn], wanted: Sequence[Any], given: Any = ()) -> list[JaxprEqn]:
    """Returns the equations, in order, that compute `wanted` if the variables `given` are known."""
    live, found = set(variables(wanted)).difference(given), []
    for eqn in reversed(eqns):
        if not live.isdisjoint(eqn.outvars):
            live.update(var for var in variables(eqn.invars) if var not in given)
            found.append(eqn)
    return found[::-1]


def assemble(inputs: Sequence[Var], outputs: Sequence[Any], eqns: Sequence[JaxprEqn]) -> Jaxpr:
    """Returns the jaxpr of those pure equations that lead from `inputs` to `outputs`."""
    return Jaxpr((), inputs, outputs, needed(eqns, outputs, set(inputs)), debug_info=_UNNAMED)


def is_library(jaxpr: Any) -> bool:
    """Returns whether the traced function is one of JAX's own."""
    return source.JAX_FOLDER in (split_closed(jaxpr)[0].debug_info.func_src_info or "")


def is_plain_jit(primitive: Primitive, params: dict[str, Any]) -> bool:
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


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """Returns how many constants and how many carries a scan has."""
    if "num_carry" in params:  # Until JAX 0.10 is dropped.
        return params["num_consts"], params["num_carry"]
    consts, carries, _ = params["ft_in"].unpack()
    return len(consts), len(carries)
