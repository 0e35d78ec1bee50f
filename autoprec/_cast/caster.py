"""Runs one op under a policy. Both the trace and the bodies of calls come through here."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast import calls, decisions, marks, misses, shared_weights
from autoprec._cast.op import Op
from autoprec._cast.region import Site
from autoprec._cast.values import Value, pinned
from autoprec._facts import pasts, summaries
from autoprec._facts.pasts import Past
from autoprec._formats.matmul import Format, Matmul
from autoprec._jax import AnyJaxpr, Array, Eqn
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE, F32, NARROW


@dataclasses.dataclass(frozen=True)
class Caster:
    """Binds each op at once, under the trace that is current.

    Attributes:
        reenter: See `calls.Reenter`.
        run_program: Returns a body's results, given this caster, its jaxpr, operands and site.
        staging: Whether that trace builds a program.
    """

    reenter: calls.Reenter
    run_program: Callable[[Caster, Any, Sequence[Value], Site], list[Value]]
    staging: bool = True

    def apply(self, op: Op) -> list[Value]:
        """Returns an op's results. A jit that is a mere part of an expression runs op by op."""
        if classic := _jax.classic_custom_jvp(op.params):
            return self.apply(Op(*classic, op.operands, op.site))
        if not calls.inlines(op, self.staging):
            return self.bind(op)
        if self.staging or not (jax.config.jax_debug_infs or jax.config.jax_debug_nans):
            return self.run_jaxpr(op.params["jaxpr"], op.operands, op.site)
        # As for any jit, only the results are checked. A softmax has a -inf on the way to them.
        with jax.debug_infs(False), jax.debug_nans(False):
            results = self.run_jaxpr(op.params["jaxpr"], op.operands, op.site)
        for value in results:
            if value.dtype in CASTABLE:
                _jax.convert(value.data, value.dtype, False)
        return results

    def run_jaxpr(self, jaxpr: AnyJaxpr, operands: Sequence[Value], site: Site) -> list[Value]:
        """Returns a jaxpr's results, running it op by op."""

        def apply(eqn: Eqn, operands: list[Value]) -> list[Value]:
            return self.apply(Op.of(eqn, operands, site.descend(eqn.source_info.name_stack.stack)))

        return _jax.evaluate(jaxpr, operands, apply, constant=Value)

    def run_body(
        self, jaxpr: AnyJaxpr, arrays: Sequence[Array], given: Sequence[Past] | None, site: Site
    ) -> list[Any]:
        """Returns the results of a call's body, with their declared types."""
        operands = map(Value, arrays, [None] * len(arrays), given or [pasts.UNKNOWN] * len(arrays))
        results = self.run_program(self, jaxpr, list(operands), site)
        with jax.named_scope(marks.RESTORE):
            return [value.visible() for value in results]

    def bind(self, op: Op) -> list[Value]:
        """Returns an op's results, by its row of the safety list."""
        entry = op.entry
        if op.site.handled:
            return self.emit(op, op.site.handled)
        if entry.kind == safety.MATMUL:
            if not self.staging and summaries.is_batched(op):
                misses.saw_eager_attention(op.site.policy)
            return [self.multiply(op, *decisions.matmul_format(op, eagerly=not self.staging))]
        mark = op.site.mark(entry.rule, entry.why)
        if entry.kind == safety.CALL:
            return self._call(op, mark)
        if entry.kind == safety.CAST and {op.operands[0].dtype, op.params["new_dtype"]} <= CASTABLE:
            declared = op.result_avals()
            if not decisions.honours_cast(op.operands[0], op.params["new_dtype"]):
                op = op._replace(params={**op.params, "new_dtype": F32})
            return self.emit(op, mark, F32, declared)
        dtype = decisions.op_dtype(op)
        if dtype is None:
            return self.emit(op, mark)
        params = calls.with_wide_combiner(op.params) if dtype == F32 else op.params
        return self.emit(op._replace(params=params), mark, dtype, op.result_avals())

    def multiply(self, op: Op, matmul: Matmul, format: Format | None, mark: marks.Mark) -> Value:
        """Returns a matmul's result in `format`, or without one as it is written."""
        if format is None:
            return self.emit(op, mark)[0]
        report = op.site.region.report
        run: Callable[..., Any] = (report and report.matmul) or _run
        activation = any(matmul.activations) or mark.rule == safety.COMPUTE or bool(mark.use)
        with jax.named_scope(mark):
            operands = (value.read(format.operand_dtype) for value in op.operands[:2])
            activation = activation and not op.site.differentiated
            past = pasts.of_product([value.past for value in op.operands], activation=activation)
            array = run(format, matmul, *operands)
            pins = self.staging and op.site.is_plain
            result = Value(pinned(array) if pins else array, op.result_avals()[0], past)
            if self.staging:
                result.read(F32)  # This cast narrows the gradient, so it is the matmul's.
        return result

    def emit(
        self, op: Op, mark: str, dtype: np.dtype | None = None, declared: Sequence[Any] = ()
    ) -> list[Value]:
        """Binds an op as written, or on floats in `dtype` with results of `declared` types."""
        with jax.named_scope(mark):
            arrays = [
                value.visible()
                if dtype is None or value.dtype not in CASTABLE
                else value.read(dtype)
                for value in op.operands
            ]
            if shared := shared_weights.positions(op):
                out = shared_weights.scan(op, shared, *arrays)
            else:
                out = op.primitive.bind(*arrays, **op.params)
        arrays = out if op.primitive.multiple_results else [out]
        results = [Value(data, declared[i] if declared else None) for i, data in enumerate(arrays)]
        avals, given = [x.aval for x in op.operands], [x.past for x in op.operands]
        for value in results:
            value.past = pasts.after(op.eqn or op, avals, given, value.aval)
        return results

    def _call(self, op: Op, mark: marks.Mark) -> list[Value]:
        """Keeps a call and its rules, and applies the policy to the code inside them."""
        if calls.is_whole(op, self.staging):
            return self.emit(op, op.site.mark(mark.rule, marks.WHOLE))
        op = calls.by_its_use(op)
        if "subfuns" not in op.params:
            return self.emit(calls.with_bodies_cast(op, self.run_body, self.reenter), mark)
        # `jax.nn.softplus` and `relu` are such calls, so float32 values must pass through them.
        is_jvp = op.primitive.name == _jax.CUSTOM_JVP and not op.params["symbolic_zeros"]
        if not is_jvp or not any(value.dtype in NARROW for value in op.operands):
            return self.emit(calls.with_functions_cast(op, self.reenter, None), mark)
        declared: list[Any] = []
        boundary = [value.aval for value in op.operands], declared
        return self.emit(calls.with_functions_cast(op, self.reenter, boundary), mark, F32, declared)


def _run(format: Format, matmul: Matmul, lhs: Any, rhs: Any) -> Any:
    return format.run(matmul, lhs, rhs)
