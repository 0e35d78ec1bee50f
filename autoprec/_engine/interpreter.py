"""Runs one op under a policy. Both the trace and the jaxpr rewriter come through here."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal, Primitive

from autoprec import _compat
from autoprec._engine import callees, chains, decisions, marks, programs, recompute
from autoprec._engine.region import Site
from autoprec._engine.values import CASTABLE, NARROW, Deferred, Value
from autoprec._policy import safety
from autoprec._policy.dtypes import F32

# Returns `fn` so that it runs under the site's policy whenever JAX calls it. Given avals, it
# takes and returns float32 in place of 16 bits, and appends the declared results to the list.
Reenter = Callable[[Callable[..., Any], Site, "tuple[Sequence[Any], list[Any]] | None"], Any]


class Interpreter:
    """Emits ops under the trace that is current when its methods are called.

    Attributes:
        staging: Whether that trace builds a program, so that dead code costs nothing.
    """

    def __init__(self, staging: bool, reenter: Reenter, *, deferring: bool = False) -> None:
        self.staging = staging
        self._deferring = deferring
        self._reenter = reenter

    def apply(
        self,
        primitive: Primitive,
        params: dict[str, Any],
        operands: Sequence[Value],
        site: Site,
        eqn: Any = None,
    ) -> list[Value]:
        """Returns the op's results. `eqn` is its equation, if it comes from a jaxpr."""
        entry = safety.lookup(primitive.name, site.policy.ops)
        mark = site.handled or site.mark(entry.rule, entry.why)
        if entry.kind == safety.CALL:
            jaxpr = eqn.params.get("call_jaxpr") if eqn else None
            return self._call(primitive, params, operands, site, mark, jaxpr)
        dtype, declared = None, [var.aval for var in eqn.outvars] if eqn else None
        if site.handled:
            pass
        elif entry.kind == safety.MATMUL:
            return self._matmul(primitive, params, operands, entry, site, declared)
        elif entry.kind == safety.CAST:
            if operands[0].dtype in CASTABLE and params["new_dtype"] in CASTABLE:
                return self._cast(primitive, params, operands[0], site, mark)
        elif operands and (x := chains.pooled_before_relu(primitive, params, operands[0])):
            pooled = self._run(primitive, params, [x], site, mark, entry.kind)
            return self.run_jaxpr(_relu(pooled[0].aval), pooled, site)
        elif self._is_narrow_sum(operands, entry, site):
            dtype = site.policy.activation_dtype
            operands = [self.settle(value, site, dtype, narrow=True) for value in operands]
            return self._run(primitive, params, operands, site, mark, safety.OTHER, dtype)
        else:
            if entry.kind == safety.SUM and site.policy.activation_dtype == F32:
                operands = chains.join_skip(operands)
            dtype = decisions.op_dtype(params, operands, entry, site)
        declared = declared if self._deferring else None
        return self._run(primitive, params, operands, site, mark, entry.kind, dtype, declared)

    def run_jaxpr(self, closed: Any, operands: Sequence[Value], site: Site) -> list[Value]:
        """Replays a jaxpr op by op."""
        jaxpr, consts = _compat.split_closed(closed)
        values = [*map(Value, consts), *operands]
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read(atom: Any) -> Value:
            return Value(atom.val, atom.aval) if isinstance(atom, Literal) else env[atom]

        outer, library = _compat.name_stack(), _compat.is_library(jaxpr)
        for eqn in jaxpr.eqns:
            names = eqn.source_info.name_stack
            # JAX's own functions are traced once, so their tracebacks lead to the first caller.
            traceback = None if library else eqn.source_info.traceback
            with _compat.located(traceback, outer + names), eqn.ctx.manager:
                results = self.apply(
                    eqn.primitive,
                    eqn.primitive.get_bind_params(eqn.params),
                    [read(atom) for atom in eqn.invars],
                    site.descend(names.stack),
                    eqn,
                )
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def settle(
        self, value: Value, site: Site, dtype: np.dtype | None = None, *, narrow: bool = False
    ) -> Value:
        """Returns `value` for a consumer that ends its chain. See `recompute.settle`."""
        if value.step is None:
            return value
        return recompute.settle(
            value,
            value.dtype if dtype is None else dtype,
            checkpoint=self._recomputes(site) and site.policy.compute != "f32",
            activation_dtype=site.policy.activation_dtype if narrow else F32,
            labelled=site.region.report is not None,
        )

    def tracks(self, site: Site) -> bool:
        """Returns whether anything will use the record of how a value was made."""
        narrow = site.policy.activation_dtype in NARROW and not site.differentiated
        return narrow or self._recomputes(site)

    def _recomputes(self, site: Site) -> bool:
        free = self.staging and not site.differentiated and not site.checkpointed
        return free and site.policy.recompute

    def _is_unobserved(self, site: Site) -> bool:
        """Returns whether a chain's first copy is likely dead code, which no report will read."""
        return self._recomputes(site) and site.region.report is None

    def _is_narrow_sum(self, operands: Sequence[Value], entry: safety.Entry, site: Site) -> bool:
        return (
            site.policy.activation_dtype in NARROW
            and (entry.kind, entry.rule) == (safety.SUM, safety.ACTIVATION)
            and operands[0].dtype in CASTABLE
            and not site.differentiated
            and chains.is_residual_sum(operands)
        )

    def _run(
        self,
        primitive: Primitive,
        params: dict[str, Any],
        operands: Sequence[Value],
        site: Site,
        mark: marks.Mark,
        kind: str,
        dtype: np.dtype | None = None,
        declared: Sequence[Any] | None = None,
        callee: callees.Callee | None = None,
    ) -> list[Value]:
        """Binds an op with its floats in `dtype`, or as written, and records how."""
        chained = kind in safety.CHEAP_KINDS or kind == safety.CALL
        if dtype is not None and declared is None:
            declared = _compat.result_avals(primitive, params, [v.aval for v in operands])
            params = programs.widen_combiner(params) if dtype == F32 else params
        dtypes = tuple(
            dtype if dtype is not None and value.dtype in CASTABLE else value.dtype
            for value in operands
        )
        inputs = operands
        if not chained:
            inputs = [self.settle(v, site, d) for v, d in zip(operands, dtypes, strict=True)]
        recorded = chained and self.tracks(site) and any(v.dtype in CASTABLE for v in operands)

        def bind() -> Any:
            with jax.named_scope(mark):
                arrays = [
                    value.read(dtype) if dtype is not None and value.dtype in CASTABLE
                    else value.visible()
                    for value in inputs
                ]  # fmt: skip
                if callee and callee.key and dtype is None and self._is_unobserved(site):
                    return callees.call(callees.Bound(callee, primitive, params), *arrays)
                return primitive.bind(*arrays, **params)

        results: list[Value]
        if self._deferring and recorded and not primitive.multiple_results:
            [aval] = declared or _compat.result_avals(primitive, params, [v.aval for v in inputs])
            results = [Deferred(bind, aval) if aval.dtype == F32 else Value(bind(), aval)]
        else:
            out = bind() if primitive.multiple_results else [bind()]
            results = [Value(data, declared[i] if declared else None) for i, data in enumerate(out)]
        decisions.inherit(results, operands, kind)
        if recorded:
            info = _compat.source_info(traceback=site.region.report is not None)
            op = chains.Op(primitive, params, operands, dtypes, kind, mark, info, callee)
            chains.extend(op, results)
            wide = site.policy.activation_dtype == F32
            for result in results:
                if chains.should_end(result) or (wide and chains.extends_stream(result)):
                    self._deferring = False  # What follows must start from the settled copy.
                    result.data = self.settle(result, site, result.stored_dtype).data
                    result.step, result.shared, result.settled = None, None, {}
        return results

    def _cast(
        self,
        primitive: Primitive,
        params: dict[str, Any],
        value: Value,
        site: Site,
        mark: marks.Mark,
    ) -> list[Value]:
        declared = _compat.result_avals(primitive, params, [value.aval])
        if not decisions.honours_cast(value, params["new_dtype"]):
            params = {**params, "new_dtype": F32}
        return self._run(primitive, params, [value], site, mark, safety.CAST, F32, declared)

    def _matmul(
        self,
        primitive: Primitive,
        params: dict[str, Any],
        operands: Sequence[Value],
        entry: safety.Entry,
        site: Site,
        declared: Sequence[Any] | None,
    ) -> list[Value]:
        [aval] = declared or _compat.result_avals(primitive, params, [v.aval for v in operands])
        matmul, format, mark = decisions.matmul_format(primitive, params, operands, entry, site)
        if format is None:
            return self._run(primitive, params, operands, site, mark, safety.MATMUL)
        dtype = format.operand_dtype
        lhs, rhs = (self.settle(v, site, dtype, narrow=dtype in NARROW) for v in operands[:2])
        operands[0].consumed = operands[1].consumed = True
        report = site.region.report
        run = functools.partial(report.matmul, format) if report and report.matmul else format.run
        with jax.named_scope(mark):
            product = run(matmul, lhs.read(dtype), rhs.read(dtype))
        activation = any(matmul.activations) or mark.rule == safety.COMPUTE
        result = Value(product, aval, activation=activation and not site.differentiated)
        if report is not None:
            # Its gradient is narrowed by this cast, which should name the matmul, not a consumer.
            with jax.named_scope(mark):
                result.read(F32)
        return [result]

    def _call(
        self,
        primitive: Primitive,
        params: dict[str, Any],
        operands: Sequence[Value],
        site: Site,
        mark: marks.Mark,
        jaxpr: Any,
    ) -> list[Value]:
        """Runs an op that holds a program, as Python functions or as jaxprs."""
        if "subfuns" in params:
            return self._call_functions(primitive, params, operands, site, mark, jaxpr)
        if not site.handled and not self._leaves_alone(primitive, params, site):
            if self._inlines(primitive, params):
                if self._can_defer(params["jaxpr"], operands, site):
                    return self._record_and_call(primitive, params, operands, site, mark)
                return self.run_jaxpr(params["jaxpr"], operands, site)
            # The path only splits the cache, unless a rule reads it.
            inner = Site(
                site.region,
                site.path if site.policy.modules else (),
                site.differentiated,
                site.checkpointed or primitive.name == _compat.CHECKPOINT,
                custom_rule=site.custom_rule,
            )
            params = programs.rewrite_params(
                params, inner, lambda jaxpr, args: self._rewrite(jaxpr, args, inner)
            )
        return self._run(primitive, params, operands, site, mark, safety.OTHER)

    def _leaves_alone(self, primitive: Primitive, params: dict[str, Any], site: Site) -> bool:
        """Returns whether a jit would come out of the rewriter as it went in."""
        if primitive.name != _compat.JIT:
            return False
        summary = programs.summarise(params["jaxpr"])
        busy = self.staging or self.tracks(site) or site.policy.modules or site.policy.ops
        return not summary.floats or (summary.plain and not busy)

    def _inlines(self, primitive: Primitive, params: dict[str, Any]) -> bool:
        """Returns whether a jit is a mere part of an expression, as `jnp.where`'s is."""
        if not _compat.is_plain_jit(primitive, params):
            return False
        summary = programs.summarise(params["jaxpr"])
        library = _compat.is_library(params["jaxpr"])
        return (summary.flat and library) or (summary.cheap and self.staging)

    def _can_defer(self, jaxpr: Any, operands: Sequence[Value], site: Site) -> bool:
        """Returns whether inlining a jit would only record its ops, and change none of them."""
        summary, policy = programs.summarise(jaxpr), site.policy
        return (
            summary.plain
            and summary.cheap
            and self._is_unobserved(site)
            and not self._deferring
            and policy.activation_dtype == F32
            and not policy.ops
            and _compat.is_library(jaxpr)
            and not any(value.shared for value in operands)
        )

    def _record_and_call(
        self,
        primitive: Primitive,
        params: dict[str, Any],
        operands: Sequence[Value],
        site: Site,
        mark: marks.Mark,
    ) -> list[Value]:
        """Records a jit's ops for their chain, but emits the jit, whose derivative JAX caches."""
        recorder = Interpreter(self.staging, self._reenter, deferring=True)
        results = recorder.run_jaxpr(params["jaxpr"], operands, site)
        pending = [isinstance(value, Deferred) and value.pending for value in results]
        if any(pending):
            with jax.named_scope(mark):
                arrays = primitive.bind(*(value.visible() for value in operands), **params)
            for value, array in itertools.compress(zip(results, arrays, strict=True), pending):
                value.data = array
        return results

    def _rewrite(self, jaxpr: Any, args: Sequence[Any], site: Site) -> list[Any]:
        interpreter = Interpreter(True, self._reenter)
        results = interpreter.run_jaxpr(jaxpr, [Value(arg) for arg in args], site)
        results = [interpreter.settle(value, site) for value in results]
        with jax.named_scope(marks.RESTORE):
            return [value.visible() for value in results]

    def _call_functions(
        self,
        primitive: Primitive,
        params: dict[str, Any],
        operands: Sequence[Value],
        site: Site,
        mark: marks.Mark,
        jaxpr: Any,
    ) -> list[Value]:
        """Runs `custom_jvp`, `custom_vjp` or `shard_map`, keeping the rules and casting in them."""
        is_jvp = primitive.name == _compat.CUSTOM_JVP
        chained = is_jvp and jaxpr is not None and programs.summarise(jaxpr).cheap
        kind = safety.CALL if chained else safety.OTHER
        if site.handled:
            return self._run(primitive, params, operands, site, mark, kind, callee=callees.Callee())
        # `jax.nn.softmax` and `relu` are such calls, so float32 values must pass through them.
        widen = is_jvp and not params["symbolic_zeros"] and any(v.dtype in NARROW for v in operands)
        declared: list[Any] = []
        boundary = ([value.aval for value in operands], declared) if widen else None
        inner = dataclasses.replace(site, checkpointed=site.checkpointed or chained)

        def cast_inside(function: Any, rule: str) -> Any:
            where = dataclasses.replace(inner, custom_rule=rule)
            return _compat.decorate(function, lambda fn: self._reenter(fn, where, boundary))

        # The policy changes nothing in JAX's own float32 functions, nor in their rules.
        known = chained and _compat.is_library(jaxpr) and programs.summarise(jaxpr).plain
        if not known or widen or site.policy.ops or site.region.report is not None:
            rules = (site.custom_rule, site.custom_rule or "forward", "backward")
            params = {**params, "subfuns": tuple(map(cast_inside, params["subfuns"], rules))}
        dtype = F32 if widen else None
        context = site.region, site.path if site.policy.modules else ()
        callee = callees.identify(jaxpr, context) if chained else None
        return self._run(primitive, params, operands, site, mark, kind, dtype, declared, callee)


def _relu(aval: Any) -> Any:
    return jax.jit(jax.nn.relu).trace(aval).jaxpr
