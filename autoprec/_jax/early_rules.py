"""Traces derivative rules while a block is recorded, which is when they would run without it.

A rule may read a Python variable that has changed by the block's end, or need an argument's value.
If one fails here it is left as it was, and JAX raises the error again if the rule is needed.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
from jax._src import core
from jax._src import linear_util as lu
from jax._src.interpreters import ad
from jax._src.interpreters import partial_eval as pe

from autoprec._jax.jaxprs import bodies, cached_on, swapped
from autoprec._jax.rules import decorate, forget_results
from autoprec._jax.traces import stack
from autoprec._jax.types import AnyJaxpr, Array, Eqn, is_inexact

_JVP, _FWD = "jvp_jaxpr_fun", "fwd_jaxpr_thunk"


def order_of(trace: Any) -> int:
    """Returns how many derivatives are taken of each op as it is bound under `trace`."""
    order = 0
    for below in stack(trace):
        if type(below) is pe.DynamicJaxprTrace:
            break
        order += isinstance(below, (ad.JVPTrace, ad.LinearizeTrace))
    return order


def with_values(function: Any, args: Sequence[Array], step: int = 1) -> Any:
    """Returns a staged call's function, given those of its numbers that are no tracers as they are.

    Args:
        function: The function or a rule.
        args: The call's operands.
        step: 2 if the function gets a flag after each.
    """
    plain = {step * i: x for i, x in enumerate(args) if not isinstance(x, jax.Array)}
    return decorate(function, lambda fn: lambda *xs: fn(*swapped(xs, plain))) if plain else function


def trace_jvp(params: Mapping[str, Any], rule: Any, args: Sequence[Array], order: int) -> None:
    """Traces the rule of a `custom_jvp` that has just been staged. JAX remembers the result."""
    zeros = [params["symbolic_zeros"] and not _may_move(x) for x in args]
    with _trying(rule):
        _trace_inside(params[_JVP].call_wrapped(*zeros)[0], order - 1)


def trace_fwd(params: dict[str, Any], rule: Any, args: Sequence[Array], order: int) -> None:
    """Traces the forward rule of a `custom_vjp`. JAX would refuse one that closes over a tracer."""
    late, moving = params[_FWD], tuple(map(_may_move, args))
    with _trying(rule):
        flagged = pe._interleave_fun(rule.with_unknown_names(), moving)
        jaxpr, _, consts = pe.trace_to_jaxpr_dynamic(flagged, list(map(jax.typeof, args)))
        stored = [(store, store.val) for store in rule.stores if store]

        def early(*asked: bool) -> Any:
            if params["symbolic_zeros"] and asked != moving:
                return late.call_wrapped(*asked)
            for store, value in stored:
                store.reset()
                store.store(value)
            return jaxpr, consts

        params[_FWD] = lu.wrap_init(early, debug_info=late.debug_info)
        _trace_inside(jaxpr, order - 1)


def trace_bodies(call: Eqn, order: int) -> None:
    """Traces the rules inside a jit, a loop or a checkpoint."""
    for body in bodies(call):
        _trace_inside(body, order)


def _trace_inside(jaxpr: AnyJaxpr, order: int) -> None:
    def each(jaxpr: AnyJaxpr) -> None:
        for eqn in jaxpr.eqns:
            name = next((x for x in (_JVP, _FWD) if x in eqn.params), None)
            if name is None:
                trace_bodies(eqn, order)
                continue
            thunk, operands = eqn.params[name], eqn.invars[eqn.params["num_consts"] :]
            zeros = eqn.params["symbolic_zeros"]
            moving = [isinstance(x, core.Var) and is_inexact(x.aval) for x in operands]
            flags = moving if name == _FWD else [zeros and not x for x in moving]
            with contextlib.suppress(Exception):
                _trace_inside(thunk.call_wrapped(*flags)[0], order - 1)
                if name == _FWD and not zeros:  # It would be traced again for other flags.
                    again = lambda *_, thunk=thunk, flags=flags: thunk.call_wrapped(*flags)  # noqa: E731
                    eqn.params[name] = lu.wrap_init(again, debug_info=thunk.debug_info)

    if order:
        cached_on(jaxpr, (_JVP, order), each)


@contextlib.contextmanager
def _trying(rule: Any) -> Iterator[None]:
    with contextlib.suppress(Exception):
        yield
    forget_results({"subfuns": [rule]})  # The caller expects only the function to have run.


def _may_move(array: Array) -> bool:
    while isinstance(array, pe.DynamicJaxprTracer) and array.get_const() is not None:
        array = array.get_const()
    return isinstance(array, core.Tracer) and is_inexact(array.aval)
