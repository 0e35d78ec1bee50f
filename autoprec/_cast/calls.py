"""Runs the ops that hold a program: jit, scan, cond, custom derivatives and their kin."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax

from autoprec import _jax
from autoprec._cast import callees, marks, programs
from autoprec._cast.emitter import Request
from autoprec._cast.region import Site
from autoprec._cast.values import NARROW, Deferred, Value
from autoprec._policy import safety
from autoprec._policy.dtypes import F32

if TYPE_CHECKING:
    from autoprec._cast.interpreter import Interpreter

# Returns `fn` so that it runs under the site's policy whenever JAX calls it. Given avals, it
# takes and returns float32 in place of 16 bits, and appends the declared results to the list.
Reenter = Callable[[Callable[..., Any], Site, "tuple[Sequence[Any], list[Any]] | None"], Any]


def call(interpreter: Interpreter, request: Request, jaxpr: Any) -> list[Value]:
    """Returns the call's results. `jaxpr` is its program, if known, where it takes functions."""
    if "subfuns" in request.params:
        return _call_functions(interpreter, request, jaxpr)
    if request.site.handled or _leaves_alone(interpreter, request):
        return interpreter.emit(request, safety.OTHER)
    if not _inlines(interpreter, request):
        return interpreter.emit(_rewritten(interpreter, request), safety.OTHER)
    if _can_defer(interpreter, request):
        return _record_and_call(interpreter, request)
    return interpreter.run_jaxpr(request.params["jaxpr"], request.operands, request.site)


def _leaves_alone(interpreter: Interpreter, request: Request) -> bool:
    """Returns whether a jit would come out of the rewriter as it went in."""
    if request.primitive.name != _jax.JIT:
        return False
    summary, policy = programs.summarise(request.params["jaxpr"]), request.site.policy
    busy = interpreter.staging or interpreter.tracks(request.site) or policy.modules or policy.ops
    return not summary.floats or (summary.plain and not busy)


def _inlines(interpreter: Interpreter, request: Request) -> bool:
    """Returns whether a jit is a mere part of an expression, as `jnp.where`'s is."""
    if not _jax.is_plain_jit(request.primitive, request.params):
        return False
    jaxpr = request.params["jaxpr"]
    summary = programs.summarise(jaxpr)
    return (summary.flat and _jax.is_library(jaxpr)) or (summary.cheap and interpreter.staging)


def _can_defer(interpreter: Interpreter, request: Request) -> bool:
    """Returns whether inlining a jit would only record its ops, and change none of them."""
    jaxpr, policy = request.params["jaxpr"], request.site.policy
    summary = programs.summarise(jaxpr)
    return (
        summary.plain
        and summary.cheap
        and interpreter.is_unobserved(request.site)
        and not interpreter.deferring
        and not policy.ops
        and _jax.is_library(jaxpr)
        and not any(value.shared for value in request.operands)
    )


def _record_and_call(interpreter: Interpreter, request: Request) -> list[Value]:
    """Records a jit's ops for their chain, but emits the jit, whose derivative JAX caches."""
    primitive, params, operands, site, mark = request
    results = interpreter.spawn(deferring=True).run_jaxpr(params["jaxpr"], operands, site)
    pending = [isinstance(value, Deferred) and value.pending for value in results]
    if any(pending):
        with jax.named_scope(mark):
            arrays = primitive.bind(*(value.visible() for value in operands), **params)
        for value, array in itertools.compress(zip(results, arrays, strict=True), pending):
            value.data = array
    return results


def _rewritten(interpreter: Interpreter, request: Request) -> Request:
    """Returns the call with the policy applied to its jaxprs."""
    outer = request.site
    site = dataclasses.replace(
        outer,
        path=_path_for_rules(outer),
        checkpointed=outer.checkpointed or request.primitive.name == _jax.CHECKPOINT,
    )

    def run(jaxpr: Any, args: Sequence[Any]) -> list[Any]:
        inner = interpreter.spawn()
        results = inner.run_jaxpr(jaxpr, [Value(arg) for arg in args], site)
        results = [inner.settle(value, site) for value in results]
        with jax.named_scope(marks.RESTORE):
            return [value.visible() for value in results]

    return request._replace(params=programs.rewrite_params(request.params, site, run))


def _call_functions(interpreter: Interpreter, request: Request, jaxpr: Any) -> list[Value]:
    """Runs `custom_jvp`, `custom_vjp` or `shard_map`, keeping the rules and casting in them."""
    primitive, params, operands, site, _ = request
    is_jvp = primitive.name == _jax.CUSTOM_JVP
    chained = is_jvp and jaxpr is not None and programs.summarise(jaxpr).cheap
    kind = safety.CALL if chained else safety.OTHER
    if site.handled:
        return interpreter.emit(request, kind, callee=callees.Callee())
    # `jax.nn.softmax` and `relu` are such calls, so float32 values must pass through them.
    widen = is_jvp and not params["symbolic_zeros"] and any(v.dtype in NARROW for v in operands)
    declared: list[Any] = []
    boundary = ([value.aval for value in operands], declared) if widen else None

    def cast_inside(function: Any, rule: str) -> Any:
        inner = dataclasses.replace(
            site, checkpointed=site.checkpointed or chained, custom_rule=rule
        )
        return _jax.decorate(function, lambda fn: interpreter.reenter(fn, inner, boundary))

    # The policy changes nothing in JAX's own float32 functions, nor in their rules.
    known = chained and _jax.is_library(jaxpr) and programs.summarise(jaxpr).plain
    if not known or widen or site.policy.ops or site.region.report is not None:
        rules = (site.custom_rule, site.custom_rule or "forward", "backward")
        functions = tuple(map(cast_inside, params["subfuns"], rules))
        request = request._replace(params={**params, "subfuns": functions})
    callee = callees.identify(jaxpr, (site.region, _path_for_rules(site))) if chained else None
    return interpreter.emit(request, kind, F32 if widen else None, declared, callee)


def _path_for_rules(site: Site) -> tuple[str, ...]:
    """Returns the path for a cache key. Unless a rule reads it, it would only split the cache."""
    return site.path if site.policy.modules else ()
