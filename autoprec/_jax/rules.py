"""Custom derivative rules, and other functions that primitives take."""

import copy as copying
from collections.abc import Callable, Hashable
from typing import Any

import jax
from jax._src import ad_util
from jax._src import linear_util as lu
from jax.extend.core import primitives

from autoprec._jax.jaxprs import (
    bind,
    cached_on,
    evaluate,
    inlined,
    jit_body,
    map_bodies,
    needed,
    pulled,
    split_closed,
    structure,
    trace,
    variables,
)
from autoprec._jax.types import ClosedJaxpr, Eqn, Params, Var, is_inexact

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

# The members of JAX's newer `custom_vjp` call that are rules, and the pass that each belongs to.
_RULES = {"fwd": "forward", "bwd": "backward", "bwd_accums": "backward"}


def decorate(function: Any, decorator: Decorator) -> Any:
    """Returns one of a bind's `subfuns` with `decorator` around it."""
    if not isinstance(function, lu.WrappedFun):
        return decorator(function)
    if not function.transforms and hasattr(function.f, "call_with_accums"):
        rule = copying.copy(function.f)  # Autodiff looks for this class to pass it references.
        rule.bwd = decorator(rule.bwd)  # type: ignore[attr-defined]
        return lu.wrap_init(rule, debug_info=function.debug_info)
    return function.wrap(_call_decorated, (decorator,), None)


def _call_decorated(fn: Any, decorator: Decorator, *args: Any, **kwargs: Any) -> Any:
    return decorator(fn)(*args, **kwargs)


def map_call(
    params: Params, program: Callable[[Any], Any], rule: Callable[[Any, str], Any]
) -> dict[str, Any]:
    """Returns a call's parameters with its jaxprs and rules replaced, wherever it keeps them.

    Args:
        params: The parameters.
        program: Maps a jaxpr to another of the same type.
        rule: Maps a function, and "forward" or "backward", to another function.
    """
    if "_prim" in params:
        return {**params, "_prim": _map_members(params["_prim"], program, rule)}
    if thunk := params.get("fun_jaxpr_thunk"):  # Runs where `optimize_remat` needs no residuals.
        return {
            **map_bodies(params, program),
            "fun_jaxpr_thunk": lambda: split_closed(program(ClosedJaxpr(*thunk()))),
        }
    return map_bodies(params, program)


def is_checkpoint(name: str, params: Params) -> bool:
    """Returns whether this is `jax.checkpoint`, with or without `jax_remat3`."""
    return name == primitives.remat_p.name or _class_of(params) == "RematTraced"


def is_foreign_call(params: Params) -> bool:
    """Returns whether this is a `call_hi_primitive` whose members we don't know."""
    return _class_of(params) not in (None, "RematTraced", "CustomVJPTraced", "OptRemat")


def _class_of(params: Params) -> str | None:
    return type(params["_prim"]).__name__ if "_prim" in params else None


def _map_members(prim: Any, program: Callable[[Any], Any], rule: Callable[[Any, str], Any]) -> Any:
    members = map_bodies(prim.params, program)
    for name, member in prim.params.items():
        if isinstance(member, jax.stages.Traced):
            members[name] = copying.copy(member)
            members[name]._params = {**member._params, "jaxpr": program(member.jaxpr)}
            members[name]._lojax = None
        elif name == "orig":
            members[name] = _map_members(member, program, rule)
        elif name == "remat_rules" and member:
            members[name] = tuple(map(rule, member, ("forward", "forward", "backward")))
        elif name in _RULES and member:
            members[name] = rule(member, _RULES[name])
    changed = copying.copy(prim)
    vars(changed).update(members, params=members)
    return changed


def classic_custom_jvp(params: Params) -> tuple[Any, dict[str, Any]] | None:
    """Returns the older primitive and its parameters, if this is a call of `jax_custom_jvp3`."""
    if _class_of(params) != "CustomJVPTraced":
        return None
    prim = params["_prim"]
    zeros = prim.symbolic_zeros

    def function(*args: Any) -> list[Any]:
        if len(args) == len(prim.traced.jaxpr.in_avals):  # Expanded, its ops would be in a call.
            return evaluate(prim.traced.jaxpr, args)
        return prim.out_tree.flatten_up_to(prim.expand(*prim.in_tree.unflatten(args)))

    def rule(*args: Any) -> list[Any]:
        primals, tangents = args[: len(args) // 2], args[len(args) // 2 :]
        given = map(ad_util.replace_rule_output_symbolic_zeros, tangents)
        results = prim.jvp(prim.in_tree.unflatten(primals), prim.in_tree.unflatten(given))
        outputs, dots = map(prim.out_tree.flatten_up_to, results)
        return [*outputs, *map(ad_util.instantiate, dots)]

    debug_info = prim.traced.jaxpr.debug_info.with_unknown_names()
    subfuns = tuple(lu.wrap_init(fn, debug_info=debug_info) for fn in (function, rule))
    return primitives.custom_jvp_call_p, {"subfuns": subfuns, "symbolic_zeros": zeros}


def as_classic(eqn: Eqn) -> Any:
    """Returns a program of that older primitive, which the passes know, if there is one."""
    if not (classic := classic_custom_jvp(eqn.params)):
        return None
    primitive, params = classic
    return trace(lambda *xs: primitive.bind(*xs, **params), [var.aval for var in eqn.invars])


def reverse_rule(eqn: Eqn) -> Any:
    """Returns both rules of a `custom_vjp` as one flat program, or None if they are not pure.

    It goes from the operands and the float results' cotangents to those of the float operands.
    """
    count, moving = len(eqn.invars), float_operands(eqn)
    floats = [i for i, var in enumerate(eqn.outvars) if is_inexact(var.aval)]

    def function(*args: Any) -> list[Any]:
        return [x for i, x in enumerate(bind(eqn, args)) if i in floats]

    def both(*args: Any) -> list[Any]:
        return [*pulled(function, args[:count], moving)[1]([*args[count:]])[0].values()]

    def opens(op: Eqn) -> Any:  # A forward rule usually calls its own function.
        is_same = op.primitive is eqn.primitive
        return op.params["call_jaxpr"] if is_same else jit_body(op) or as_classic(op)

    def traced(_: Any) -> Any:
        avals = [x.aval for x in (*eqn.invars, *(eqn.outvars[i] for i in floats))]
        try:
            closed = trace(both, avals)
        except Exception:  # If the program is differentiated, JAX raises it again.
            return None
        held = any(isinstance(x, jax.core.Tracer) for x in closed.consts)
        return None if held or closed.effects else inlined(closed, opens)

    return cached_on(eqn.params["call_jaxpr"], (eqn.params["bwd"], *moving), traced)


def float_operands(eqn: Eqn) -> list[int]:
    """Returns the positions of a custom rule's operands that may have a derivative."""
    operands = list(enumerate(eqn.invars))[eqn.params["num_consts"] :]
    return [i for i, x in operands if isinstance(x, Var) and is_inexact(x.aval)]


def forget_results(params: Params) -> None:
    """Lets a bind's `subfuns` run again. Each notes the structure of its result, only once."""
    for function in params.get("subfuns", ()):
        for store in filter(None, function.stores):
            store.reset()


def rule_key(eqn: Eqn) -> Hashable:
    """Returns a key that is equal for `custom_jvp` calls with the same function and rule.

    The rule must be the same Python function, and must trace to the same ops now, since it may
    read a variable. The key is None if it closes over an array, refuses to run, or has one op
    that makes both a result and its tangent.
    """
    thunk = eqn.params["jvp_jaxpr_fun"]
    if eqn.params["num_consts"] or eqn.params["symbolic_zeros"]:
        return None
    try:
        jaxpr, consts, _ = thunk.call_wrapped(*[False] * len(eqn.invars))
    except Exception:  # If the program is differentiated, JAX raises it again.
        return None
    flat, inner_consts = split_closed(inlined(ClosedJaxpr(jaxpr, consts)))
    results, tangents = flat.outvars[: len(eqn.outvars)], set(flat.invars[len(eqn.invars) :])
    mixed = any(tangents.intersection(variables(op.invars)) for op in needed(flat.eqns, results))
    if inner_consts or mixed or jaxpr.effects:
        return None
    written = getattr(thunk.f, "written", thunk.f)
    return written, structure(eqn.params["call_jaxpr"]), structure(jaxpr)
