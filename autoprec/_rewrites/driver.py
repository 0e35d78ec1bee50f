"""The caster with a tape: records each op, and offers it to the rewrites before binding it."""

import contextlib
import dataclasses
import functools
import importlib
import pkgutil
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from autoprec import _jax, _rewrites
from autoprec._cast import calls, decisions, marks, misses
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.region import Site
from autoprec._cast.values import NARROW, Past, Value
from autoprec._formats.matmul import Format, Matmul
from autoprec._policy import safety
from autoprec._policy.dtypes import F32
from autoprec._policy.policy import Policy
from autoprec._rewrites import by_use, gathering
from autoprec._rewrites.loss_head.heads import Heads
from autoprec._rewrites.recompute import narrowing, rebuilding
from autoprec._rewrites.recompute.chains import Chains, Copy
from autoprec._rewrites.rewrite import REWRITES, Declined, Replacement, Rewrite
from autoprec._rewrites.tape import OF_LOGITS, PASSES_ON, Step, Tape, step_for
from autoprec._rewrites.window import Cut, Window, cut

_EAGER_STEPS = 64

for _module in pkgutil.iter_modules(_rewrites.__path__):
    importlib.import_module(f"{_rewrites.__name__}.{_module.name}")


class Driver(Caster):
    """Casts the ops of one block or body, and rewrites them once their consumer is known.

    Eager code has no dead code to leave behind, so it keeps no tape. With 16-bit activations it
    remembers the few ops since the last matmul, which are the ones to narrow.
    """

    def __init__(self, reenter: calls.Reenter, *, staging: bool, body: bool = False) -> None:
        super().__init__(reenter, staging=staging, body=body)
        self.forget()

    def forget(self) -> None:
        """Lets go of every array."""
        self.tape = Tape(self.reenter)
        self.chains = Chains(self.tape, staging=self.staging)
        self.heads = Heads(self.tape)

    def apply(self, op: Op) -> list[Value]:
        if self.staging and self.heads.opens(op):
            return self.run_jaxpr(op.params["jaxpr"], op.operands, op.site)
        return super().apply(op)

    def bind(self, op: Op) -> list[Value]:
        if not self.staging:
            return self._bind_eagerly(op)
        op, step, head = self.heads.admit(op)
        results = self._rewrite(op, step)
        if step:
            self.heads.follow(step, head, self._run)
        return results

    def _rewrite(self, op: Op, step: Step | None) -> list[Value]:
        notes = []
        for rewrite in REWRITES:
            if step is None or not _may_fuse(op.site, rewrite.sees_gradients):
                continue
            found = rewrite.find(self.tape, step) if rewrite.wanted(op.site.policy) else None
            plan = found and _planned(rewrite, found.window, op.site.policy)
            if isinstance(plan, Declined):
                notes.append(marks.note("declined", rewrite.name, plan.reason))
            elif found and plan:
                return self._replace(step, found, rewrite.name, plan)
        notes += by_use.look_back(self.tape, op, self._redo, self.body)
        with contextlib.ExitStack() as scopes:
            for note in notes:
                scopes.enter_context(jax.named_scope(note))
            return self._record(op, step)

    def hand_over(self, values: Sequence[Value]) -> None:
        """Notes that code which we don't see reads these values."""
        self.heads.leave(values, "code outside the policy")
        self.tape.spend(values)
        self.chains.pin(values)

    def finish(self, results: list[Value], site: Site) -> list[Value]:
        results = self.finish_heads(results)
        self.chains.end(results, site)
        return results

    def finish_heads(self, results: Sequence[Value]) -> list[Value]:
        """Returns the copies of a function's results, now that no later op can read a head."""
        return self.heads.finish(results, self._run)

    def multiply(self, op: Op, matmul: Matmul, format: Format | None, mark: marks.Mark) -> Value:
        scope = self.heads.scope(op)
        if format is None:
            self.chains.end(op.operands, op.site)
            with scope:
                return super().multiply(op, matmul, format, mark)
        dtype = format.operand_dtype
        copies = [self._operand(value, op.site, dtype) for value in op.operands[:2]]
        if all(matmul.weights):  # As in a scan, whose carry is not known to be an activation.
            lhs, rhs = (
                copy.value is value or value.aval.ndim <= 2
                for copy, value in zip(copies, op.operands, strict=False)
            )
            matmul = dataclasses.replace(matmul, weights=(lhs or not rhs, rhs or not lhs))
        op = op._replace(operands=[*(copy.value for copy in copies), *op.operands[2:]])
        with scope:
            return super().multiply(op, matmul, rebuilding.around(format, matmul, copies), mark)

    def _operand(self, value: Value, site: Site, dtype: np.dtype) -> Copy:
        gathered = gathering.narrowed(self.tape, value, site, dtype) if self.staging else None
        return Copy(gathered) if gathered else self.chains.operand(value, site, dtype)

    def _record(self, op: Op, step: Step | None) -> list[Value]:
        if step is None or step.is_matmul or step.names & OF_LOGITS:
            self.tape.spend(op.operands)
        elif step.names & PASSES_ON:
            self.tape.spend(op.operands, fixed=False)
        if step is None or not (step.is_cheap or step.is_matmul):
            if op.site.handled or op.entry is safety.UNLISTED or op.names & safety.SELECTS:
                self.chains.pin(op.operands)
            else:
                self.chains.end(op.operands, op.site)
        narrowed = self.chains.residual_sum(self, op, step) if step else None
        results = narrowed or (self._call_again(op, step) if step else None) or super().bind(op)
        if step:
            self.tape.record(step, results)
            if step.is_cheap and not narrowed:
                self.chains.extend(step)
        return results

    def _call_again(self, op: Op, step: Step) -> list[Value] | None:
        """Binds a `custom_jvp` through a jit, so that JAX differentiates it once for all layers."""
        plain = all(value.dtype == value.stored_dtype == F32 for value in step.operands)
        if not step.rule or not plain or step.site.custom_rule:
            return None
        found = cut(self.tape, step, lambda value: True)
        with found.scope("", ""), jax.named_scope(step.site.mark(op.entry.rule, op.entry.why)):
            arrays = _as_written(found.window, *(value.data for value in found.sources))
        return [
            Value(array, var.aval, decisions.past_of(var.aval, op))
            for array, var in zip(arrays, step.results, strict=True)
        ]

    def _bind_eagerly(self, op: Op) -> list[Value]:
        if op.primitive.name == "dot_general" and op.params["dimension_numbers"][1][0]:
            misses.saw_eager_attention(op.site.policy)
        narrows = op.site.policy.activation_dtype in NARROW and not op.site.differentiated
        if not narrows or not any(value.past.activation for value in op.operands):
            results = super().bind(op)
        else:
            results = self._record(op, step_for(op))
        if len(self.tape) > _EAGER_STEPS or op.entry.kind == safety.MATMUL:
            self.forget()
        return results

    def _run(self, found: Cut, name: str, plan: Replacement, site: Site) -> Sequence[Any]:
        sources = [
            self._operand(value, site, dtype or value.stored_dtype).value
            for value, dtype in zip(found.sources, _operand_dtypes(found.window), strict=True)
        ]
        self.tape.spend(found.sources)
        with found.scope(name, plan.reason), jax.named_scope(marks.REPLACED):
            return plan.run(*(value.read(value.stored_dtype) for value in sources))

    def _replace(self, step: Step, found: Cut, name: str, plan: Replacement) -> list[Value]:
        arrays = self._run(found, name, plan, step.site)
        results = [
            Value(array, var.aval, Past(activation=True))
            for array, var in zip(arrays, step.results, strict=True)
        ]
        self.tape.record(step, results)
        self.tape.fused.update(results)
        return results

    def _redo(self, steps: Sequence[Step]) -> None:
        """Binds steps again, each at its present site. Later readers get the new copies."""
        for step in steps:
            where = step.eqn.source_info
            with _jax.located(where.traceback, where.name_stack), step.eqn.ctx.manager:
                results = super().bind(Op.of(step.eqn, step.operands, step.site))
            for old, new in zip(step.results, results, strict=True):
                old.store(new.data)
                self.chains.changed(old)
            self.tape.redone.update(step.results)


def _may_fuse(site: Site, in_gradients: bool = False) -> bool:
    """A derivative rule's tangents must stay linear, and so must those of a `jax.grad` inside."""
    plain = (in_gradients or not site.differentiated) and not site.custom_rule
    return plain and site.region.custom_rules


@functools.partial(jax.jit, static_argnums=0, inline=True)
def _as_written(window: Window, *arrays: Any) -> list[Any]:
    return narrowing.run(window, set(), F32, *arrays)


@_jax.cache
def _planned(rewrite: Rewrite, window: Window, policy: Policy) -> Replacement | Declined | None:
    plan = rewrite.plan(window, policy)
    if not isinstance(plan, Replacement):
        return plan

    def replacement(*arrays: Any) -> Any:
        return plan.run(*arrays)

    replacement.__name__ = rewrite.name
    return plan._replace(run=jax.jit(replacement))  # So JAX differentiates it once for all layers.


@_jax.cache
def _operand_dtypes(window: Window) -> list[Any]:
    """Returns for each input the dtype in which matmuls read it, if nothing else does."""
    readers = _jax.readers(window.jaxpr)

    def dtypes(var: Any) -> set[Any]:
        found: set[Any] = set()
        for eqn in readers[var]:
            kind = safety.lookup(eqn.primitive.name).kind
            format = window.matmul(eqn)[1] if kind == safety.MATMUL else None
            moved = set().union(*map(dtypes, eqn.outvars)) if kind == safety.MOVE else {None}
            found |= {format.operand_dtype} if format else moved
        return found

    return [found.pop() if len(found) == 1 else None for found in map(dtypes, window.jaxpr.invars)]
