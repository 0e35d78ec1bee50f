"""Decides where each chain starts and ends, and which copy of a value its readers get.

A chain is a graph of cheap steps, such as a GELU, a norm or a softmax. Its sources are the values
that it starts from, mostly 16-bit matmul results. When its consumer is known it is emitted again,
and the first copy becomes dead code.

Two copies of one value may differ by a rounding, so nothing may compare them. An op that selects,
such as a top-k, therefore reads the first copy and *pins* it: that value and all behind it become
sources, which no chain computes again.
"""

import collections
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax

from autoprec import _jax
from autoprec._cast import marks
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.region import Site
from autoprec._cast.values import CASTABLE, NARROW, Value, size_of
from autoprec._policy import safety
from autoprec._policy.dtypes import F32
from autoprec._rewrites import window
from autoprec._rewrites.recompute import plans
from autoprec._rewrites.recompute.keeping import SHRINKS
from autoprec._rewrites.tape import Step, Tape

# Emitting a chain takes time in proportion to its length, so these keep tracing linear.
_MAX_DEPTH = 48
_MAX_SOURCES = 24
_MAX_COPIES = 2


class _Link(NamedTuple):
    """A value's place in its chain.

    Attributes:
        sources: The values that the chain starts from.
        extent: The size of the largest value that the chain computes or reduces.
        depth: The length of the longest path from a source.
        saves: Whether autodiff would save anything for the chain.
    """

    sources: frozenset[Value]
    extent: int
    depth: int
    saves: bool


class Copy(NamedTuple):
    """A matmul's operand, and the plan and arrays that rebuild it if it need not be saved."""

    value: Value
    plan: plans.Plan | None = None
    origin: Any = None


class Chains:
    """The chains of one tape."""

    def __init__(self, tape: Tape, *, staging: bool) -> None:
        self._tape, self._staging = tape, staging
        self._links: dict[Value, _Link] = {}
        self._emitted: collections.Counter[Value] = collections.Counter()
        self._copies: dict[Value, dict[Any, Copy]] = collections.defaultdict(dict)
        self._uncast: dict[Value, Any] = {}  # A matmul's copy before its cast to 16 bits.
        self._wide: set[Value] = set()  # 16-bit sources that are saved as they were read.

    def extend(self, step: Step) -> None:
        """Makes a cheap step part of its operands' chains."""
        site, size = step.site, max(size_of(value.aval) for value in step.results)
        tracked = self._recomputes(site) or site.policy.activation_dtype in NARROW
        if site.differentiated or not tracked or not self._belongs(step, size):
            return self.pin(step.operands, widen=safety.MOVE not in step.kinds)
        for value in step.operands:  # A gain is as cheap to save as to compute again.
            link = self._links.get(value)
            if link and not value.past.activation and link.extent * SHRINKS <= size:
                self.pin([value], widen=False)
        links = [self._links[value] for value in step.operands if value in self._links]
        read = step.operands if safety.REDUCTION in step.kinds else ()
        link = _Link(
            self._sources(step.operands),
            max(size, *(x.extent for x in links), *(size_of(value.aval) for value in read), 0),
            1 + max((x.depth for x in links), default=0),
            bool(step.rule) or not _is_linear(step.names) or any(x.saves for x in links),
        )
        self._links.update(dict.fromkeys(step.results, link))
        if self._should_end(step, link, size):
            self.end(step.results, site)
            for value in step.results:
                self._links.pop(value, None)

    def pin(self, values: Iterable[Value], *, widen: bool = True) -> None:
        """Makes sources of `values` and of all behind them.

        XLA:CPU reads a 16-bit source before it is rounded. So with `widen`, those behind the
        values are saved in float32: a backward pass may cancel them against what was selected.
        """
        pending = list(values)
        while pending:
            value = pending.pop()
            if self._links.pop(value, None) and (step := self._tape.maker(value)):
                pending += step.operands
            elif widen and value.past.activation and self._staging:
                self._wide.add(value)

    def end(self, values: Sequence[Value], site: Site) -> None:
        """Makes sources of `values`, each in a new copy that is cheap to differentiate."""
        self.pin(value for value in values if value.dtype not in CASTABLE)
        links = {v: x for v in values if (x := self._links.get(v)) and x.saves}
        if links and self._recomputes(site) and site.policy.compute != "f32":
            arrays, _, _ = self._emit(list(links), None, F32, recompute=True)
            for (value, link), array in zip(links.items(), arrays, strict=True):
                value.store(array)
                self._links.pop(value, None)
                if size_of(value.aval) < link.extent:
                    self._wide.update(link.sources)

    def operand(self, value: Value, site: Site, dtype: np.dtype) -> Copy:
        """Returns the copy of `value` for a consumer that reads it in `dtype`."""
        # `jet` would sum the series of a narrow op in 16 bits.
        narrows = dtype in NARROW and site.region.custom_rules
        narrow = site.policy.activation_dtype if narrows else F32
        recomputes = self._recomputes(site) and site.policy.compute != "f32"
        copies, key = self._copies[value], (dtype, narrow, recomputes)
        link = self._links.get(value)
        if key not in copies and link and value.dtype in CASTABLE and not site.differentiated:
            recomputes = recomputes and link.saves
            if (recomputes or narrow != F32) and not any(
                _jax.is_deleted(v.data) for v in link.sources
            ):
                arrays, plan, origin = self._emit([value], dtype, narrow, recompute=recomputes)
                if plan is not None:
                    copy = Value(arrays[-1], value.aval, value.past)
                    copies[key] = Copy(copy, plan, origin) if plan.rebuilds else Copy(copy)
                    if recomputes and not plan.narrowed:
                        self._uncast[value] = arrays[0]
        return copies.get(key, Copy(value))

    def residual_sum(self, caster: Caster, op: Op, step: Step) -> list[Value] | None:
        """Prepares the addends of a residual sum. With 16-bit activations, returns the sum."""
        add = safety.lookup("add", op.site.policy.ops)
        if not _is_one_add(step) or op.site.differentiated or not self._is_residual(op.operands):
            return None
        dtype = op.site.policy.activation_dtype
        if dtype in NARROW and add.rule == safety.ACTIVATION and op.operands[0].dtype in CASTABLE:
            addends = [self.operand(value, op.site, dtype).value for value in op.operands]
            narrowed = Op(lax.add_p, {}, addends, op.site)
            return caster.emit(narrowed, op.site.mark(add.rule, add.why), dtype, op.result_avals())
        # Otherwise a block's input would be differentiated twice, once for the block and once for
        # the skip connection. A sum saves nothing, so starting it from float32 costs no memory.
        for value in op.operands:
            if value in self._uncast and value in self._links:
                del self._links[value]
                value.store(self._uncast[value])
        return None

    def changed(self, value: Value) -> None:
        """Drops the copies of a value that has been bound again."""
        self._copies.pop(value, None)
        self._uncast.pop(value, None)

    def _emit(
        self, values: list[Value], dtype: np.dtype | None, narrow: np.dtype, *, recompute: bool
    ) -> tuple[list[Any], plans.Plan | None, Any]:
        """Returns the values as computed, then the one in `dtype`; the plan; and its origin."""
        found = window.cut(
            self._tape,
            values,
            lambda value: value not in self._links,
            lambda v: F32 if v in self._wide and v.dtype == F32 else v.stored_dtype,
        )
        plan = plans.plan(found.window, dtype, narrow, recompute)
        if plan is None:
            return [], None, None
        with found.scope(plan.name, plan.why), jax.named_scope(marks.RECOMPUTE):
            arrays = [
                value.share(source.dtype) if value.dtype in CASTABLE else value.data
                for value, source in zip(found.sources, found.window.inputs, strict=True)
            ]
            results, saved = plan.run(*arrays)
        inside = [value for step in found.steps for value in step.results if value in self._links]
        self._emitted.update(inside)
        if not dtype or recompute:
            self.pin((v for v in inside if self._emitted[v] > _MAX_COPIES), widen=False)
        return results, plan, (arrays, saved)

    def _recomputes(self, site: Site) -> bool:
        """Returns whether nothing else decides what the backward pass saves."""
        free = not (site.differentiated or site.checkpointed or site.custom_rule)
        return free and self._staging and site.policy.recompute and site.region.custom_rules

    def _belongs(self, step: Step, size: int) -> bool:
        if not any(value.dtype in CASTABLE or value in self._links for value in step.operands):
            return False
        if step.kinds == {safety.MOVE} and step.operands[0] not in self._links:
            whole = step.operands[0]
            if whole.stored_dtype == F32 and size < size_of(whole.aval) and len(step.results) == 1:
                return False  # A slice counts as a source of its own, so a recurrence ends.
        # A mask that owes nothing to the model, such as dropout's, is smaller than its noise.
        return all(
            value.dtype in CASTABLE
            or (value.past.activation and getattr(value.dtype, "kind", "") in ("b", "i"))
            for value in step.results
        )

    def _should_end(self, step: Step, link: _Link, size: int) -> bool:
        """Returns whether saving a step's result is cheaper than saving what it is made from."""
        if link.depth >= _MAX_DEPTH or len(link.sources) > _MAX_SOURCES:
            return True
        if step.results[0].dtype not in CASTABLE or not step.names & _ROUNDS:
            return False  # It may equal an operand, which a later op could test for.
        if size == 1 < link.extent:
            return True  # A loss: no matmul will ever consume it.
        heavy = _full_size(link.sources, link.extent)
        if len(heavy) > 1 and sum(value.stored_dtype.itemsize for value in heavy) > F32.itemsize:
            return True
        # A residual stream's later sums end anyway. If its first do too, all layers share a trace.
        stream = step.names == {"add"} and not link.saves
        return (
            stream
            and step.site.policy.activation_dtype == F32
            and any(
                self._emitted[value] and value in self._links and self._links[value].extent == size
                for value in step.operands
            )
        )

    def _is_residual(self, addends: Sequence[Value]) -> bool:
        """Returns whether these are separate activations, one of them a layer's output."""
        size = size_of(addends[0].aval)

        def unread(value: Value) -> bool:
            link = self._links.get(value)
            return bool(link and link.saves) and value not in self._copies

        return (
            size > 1
            and all(value.past.activation and size_of(value.aval) == size for value in addends)
            and not all(map(unread, addends))
            and sum(v.past.activation for v in _full_size(self._sources(addends), size)) > 1
        )

    def _sources(self, values: Iterable[Value]) -> frozenset[Value]:
        links = self._links
        return frozenset().union(*(links[v].sources if v in links else (v,) for v in values))


_ROUNDS = frozenset(("add", "sub", "mul", "div", "reduce_sum"))


def _is_one_add(step: Step) -> bool:
    eqns = [step.eqn] if step.eqn.primitive.name != _jax.JIT else _jax.bodies(step.eqn)[0].eqns
    return [eqn.primitive for eqn in eqns] == [lax.add_p] and len(step.operands) == 2


def _is_linear(names: frozenset[str]) -> bool:
    return all(x == "reduce_sum" or safety.lookup(x).kind in safety.LINEAR_KINDS for x in names)


def _full_size(sources: Iterable[Value], extent: int) -> list[Value]:
    return [source for source in sources if size_of(source.aval) >= extent > 1]
