"""Runs one op under a policy. Both the trace and the jaxpr rewriter come through here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Literal, Primitive

from autoprec import _jax
from autoprec._cast import calls, chains, decisions, programs, rebuilding
from autoprec._cast.emitter import Emitter, Request
from autoprec._cast.region import Site
from autoprec._cast.values import CASTABLE, NARROW, Value
from autoprec._policy import safety
from autoprec._policy.dtypes import F32


class Interpreter(Emitter):
    """Decides how each op runs, and emits it."""

    def __init__(self, reenter: calls.Reenter, *, staging: bool, deferring: bool = False) -> None:
        super().__init__(staging=staging, deferring=deferring)
        self.reenter = reenter

    def spawn(self, *, deferring: bool = False) -> Interpreter:
        """Returns a fresh interpreter for a program that is being staged."""
        return Interpreter(self.reenter, staging=True, deferring=deferring)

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
        request = Request(primitive, params, operands, site, mark)
        if entry.kind == safety.CALL:
            return calls.call(self, request, eqn.params.get("call_jaxpr") if eqn else None)
        declared = [var.aval for var in eqn.outvars] if eqn else None
        if site.handled:
            return self.emit(request, entry.kind, declared=declared if self.deferring else None)
        if entry.kind == safety.MATMUL:
            return self._matmul(request, entry, declared or request.result_avals())
        if entry.kind == safety.CAST and {operands[0].dtype, params["new_dtype"]} <= CASTABLE:
            return self._cast(request)
        return self._other(request, entry, declared if self.deferring else None)

    def run_jaxpr(self, closed: Any, operands: Sequence[Value], site: Site) -> list[Value]:
        """Replays a jaxpr op by op."""
        jaxpr, consts = _jax.split_closed(closed)
        values = [*map(Value, consts), *operands]
        env = dict(zip([*jaxpr.constvars, *jaxpr.invars], values, strict=True))

        def read(atom: Any) -> Value:
            return Value(atom.val, atom.aval) if isinstance(atom, Literal) else env[atom]

        outer, library = _jax.name_stack(), _jax.is_library(jaxpr)
        for eqn in jaxpr.eqns:
            names = eqn.source_info.name_stack
            # JAX's own functions are traced once, so their tracebacks lead to the first caller.
            traceback = None if library else eqn.source_info.traceback
            with _jax.located(traceback, outer + names), eqn.ctx.manager:
                results = self.apply(
                    eqn.primitive,
                    eqn.primitive.get_bind_params(eqn.params),
                    [read(atom) for atom in eqn.invars],
                    site.descend(names.stack),
                    eqn,
                )
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def _matmul(self, request: Request, entry: safety.Entry, declared: list[Any]) -> list[Value]:
        primitive, params, operands, site, _ = request
        matmul, format, mark = decisions.matmul_format(primitive, params, operands, entry, site)
        if format is None:
            return self.emit(request._replace(mark=mark), safety.MATMUL)
        dtype = format.operand_dtype
        lhs, rhs = (self.settle(v, site, dtype, narrow=dtype in NARROW) for v in operands[:2])
        operands[0].consumed = operands[1].consumed = True
        report = site.region.report
        activation = any(matmul.activations) or mark.rule == safety.COMPUTE
        with jax.named_scope(mark):
            if report and report.matmul:
                product = report.matmul(format, matmul, lhs.read(dtype), rhs.read(dtype))
            elif rebuilding.applies(format, matmul, (lhs, rhs)):
                labelled = report is not None
                product = rebuilding.product(format, matmul, (lhs, rhs), mark, labelled=labelled)
            else:
                product = format.run(matmul, lhs.read(dtype), rhs.read(dtype))
            result = Value(product, declared[0], activation=activation and not site.differentiated)
            if report is not None:
                # This cast narrows the gradient, and should name the matmul, not a consumer.
                result.read(F32)
        return [result]

    def _cast(self, request: Request) -> list[Value]:
        declared = request.result_avals()
        if not decisions.honours_cast(request.operands[0], request.params["new_dtype"]):
            request = request._replace(params={**request.params, "new_dtype": F32})
        return self.emit(request, safety.CAST, F32, declared)

    def _other(self, request: Request, entry: safety.Entry, declared: Any) -> list[Value]:
        primitive, params, operands, site, _ = request
        if operands and (x := chains.pooled_before_relu(primitive, params, operands[0])):
            pooled = self.emit(request._replace(operands=[x]), entry.kind)
            return self.run_jaxpr(jax.jit(jax.nn.relu).trace(pooled[0].aval).jaxpr, pooled, site)
        narrow = site.policy.activation_dtype
        if _is_narrow_sum(request, entry):
            self.deferring = False  # What follows must start from the narrow sum.
            settled = [self.settle(value, site, narrow, narrow=True) for value in operands]
            request = request._replace(operands=settled)
            return self.emit(request, safety.OTHER, narrow, request.result_avals())
        if entry.kind == safety.SUM and narrow == F32:
            request = request._replace(operands=chains.join_skip(operands))
        dtype = decisions.op_dtype(params, request.operands, entry, site)
        if dtype is not None:
            declared = declared or request.result_avals()
            if dtype == F32:
                request = request._replace(params=programs.widen_combiner(params))
        return self.emit(request, entry.kind, dtype, declared)


def _is_narrow_sum(request: Request, entry: safety.Entry) -> bool:
    return (
        request.site.policy.activation_dtype in NARROW
        and (entry.kind, entry.rule) == (safety.SUM, safety.ACTIVATION)
        and request.operands[0].dtype in CASTABLE
        and not request.site.differentiated
        and chains.is_residual_sum(request.operands)
    )
