"""Follows what a program does with the logits of each large head.

Every op is bound as the program wrote it, which is the first copy. Once the ops are known to be a
loss or a metric, each small value gets a *twin* from one chunked pass, and the program is handed
the twin. The two are never mixed: an op as large as the logits reads first copies alone, so it
cannot compare a logit with a maximum from another copy.
"""

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from autoprec import _jax
from autoprec._cast import marks, programs
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.region import Site
from autoprec._cast.values import CASTABLE, Value, size_of
from autoprec._policy import safety
from autoprec._rewrites import window
from autoprec._rewrites.loss_head import cuts, planning
from autoprec._rewrites.rewrite import Declined, Replacement
from autoprec._rewrites.tape import OF_LOGITS, PASSES_ON, Step, Tape, step_for

Run = Callable[[window.Cut, str, Replacement, Site], Sequence[Any]]  # Binds a replacement.

NAME = "loss_head"
MIN_CLASSES = 1024
MIN_LOGITS = 2**24

_ESCAPES = (
    "its logits are returned or leave the block, and only a loss in the same block is chunked"
)
_EXPONENTIALS = frozenset(("exp", "exp2", "logistic"))
_LOGARITHMS = frozenset(("log", "log2", "log1p"))
_SINKS = ("debug_callback", "debug_print")  # Nothing comes back from them.
_RANKS = frozenset(("argmax", "argmin", "top_k"))


@dataclasses.dataclass(eq=False)
class _Logits:
    """One matmul's result.

    Attributes:
        step: The matmul.
        obstacle: Why it is not chunked, or not any more.
        note: What a report says if the first copy is alive. It is filled in as we learn more.
        names: The primitives that have read what derives from it.
        pinned: Whether something that we cannot run again has read a twin, which is then final.
        heads: Its own head, and one for each slice of it.
    """

    step: Step
    obstacle: str
    note: marks.Note
    names: set[str] = dataclasses.field(default_factory=set)
    pinned: bool = False
    heads: list["_Head"] = dataclasses.field(default_factory=list)

    def is_whole(self, value: Any) -> bool:
        return size_of(value.aval) * cuts.SMALL > size_of(self.step.results[0].aval)

    @property
    def is_scored(self) -> bool:
        """Whether a loss or a metric reads it, as opposed to a norm or a next layer."""
        names = self.names
        return bool(names & _RANKS or (names & _EXPONENTIALS and names & _LOGARITHMS))


@dataclasses.dataclass(eq=False)
class _Head:
    """The values that share a pass.

    Attributes:
        logits: What they derive from.
        values: Each, with whether it has a derivative.
        guesses: The arg-max over the last axis of whole values, which costs nothing unless read.
        summed: Whether a scalar with a derivative is among them.
        stale: Whether a later such scalar has no gradient from the pass.
    """

    logits: _Logits
    values: dict[Value, bool] = dataclasses.field(default_factory=dict)
    guesses: dict[Value, Any] = dataclasses.field(default_factory=dict)
    summed: bool = False
    stale: bool = False


class Heads:
    """The heads of one tape."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._of: dict[Value, _Head] = {}
        self._notes: dict[tuple[Value, ...], marks.Note] = {}  # By the operands of the matmul.
        self.twins: dict[Value, Value] = {}
        self.touched: set[Value] = set()  # The program may hold an older copy of these.

    def __bool__(self) -> bool:
        return bool(self._of)

    def shown(self, value: Value) -> Value:
        """Returns the copy of `value` for the program, and for ops that are no part of a head."""
        return self.twins.get(value, value)

    def opens(self, op: Op) -> bool:
        """Returns whether `op` is a jit that takes or returns logits, and so must run op by op."""
        if not _jax.is_plain_jit(op.primitive, op.params) or not _wanted(op.site):
            return False
        if "dot_general" in op.names and _returns_logits(op.params["jaxpr"]):
            return True
        found = (self._of[v].logits for v in op.operands if self._is_whole(v))
        return "dot_general" not in op.names and any(not logits.obstacle for logits in found)

    def scope(self, op: Op) -> contextlib.AbstractContextManager[Any]:
        """Returns the scope for the first copy of a matmul."""
        note = self._notes.get(tuple(op.operands)) if op.site.region.report else None
        return jax.named_scope(note) if note else contextlib.nullcontext()

    def admit(self, op: Op) -> tuple[Op, Step | None, _Head | None]:
        """Returns an op with the copies that it should read, its step, and the head it joins."""
        if any(value in self._of for value in op.operands):
            # A collective over an axis of `vmap` cannot be bound outside that `vmap`.
            named = {*op.params.get("axes", ())} <= {*jax.sharding.get_abstract_mesh().manual_axes}
            step = step_for(op, OF_LOGITS if named else frozenset())
            if step and (head := self._head_of(step)):
                return op, step, head
            reader = "a matmul" if op.entry.kind == safety.MATMUL else op.primitive.name
            op = op._replace(operands=self.leave(op.operands, reader))
        step = step_for(op, PASSES_ON)
        if step and _is_wide(step.eqn, 2):
            note = self._notes[tuple(op.operands)] = marks.Note(f"autoprec[{NAME}:declined]")
            note.kind = "declined" if _is_wide(step.eqn, 8) and not _obstacle(step) else ""
            note.name, note.reason = NAME, _obstacle(step) or _ESCAPES
        return op, step, None

    def _head_of(self, step: Step) -> _Head | None:
        members = [value for value in step.operands if value in self._of]
        first = [value for value in members if value not in self.twins]
        heads = dict.fromkeys(self._of[value] for value in first or members)
        head = max(heads, key=lambda head: (not head.logits.obstacle, head.summed))
        grows = any(map(head.logits.is_whole, step.results))
        if step.is_matmul:  # Only a sum of products belongs.
            return None if grows or len({*map(head.logits.is_whole, step.operands)}) > 1 else head
        if first:
            return head
        indexes = grows and not any(value.dtype in CASTABLE for value in members)
        leaves = len(heads) > 1 or head.logits.pinned or indexes or step.names & OF_LOGITS
        return None if leaves else head

    def leave(self, values: Sequence[Value], reader: str) -> list[Value]:
        """Returns the copies of `values` for a reader that is no part of a head."""
        for value in values:
            if value in self._of and value not in self.twins:
                logits = self._of[value].logits
                self._close(logits, f"{reader} needs its logits whole")
                if reader == "a matmul" and not logits.is_scored:
                    logits.note.kind = ""  # It is a hidden layer.
        for value in values:
            if value in self.twins and reader not in _SINKS:
                self._of[value].logits.pinned = True
        return list(map(self.shown, values))

    def finish(self, results: Sequence[Value], run: Run) -> list[Value]:
        """Returns the copies of a function's results, now that all their uses are known."""
        for value in results:
            if value in self._of and value not in self.twins:
                self._close(self._of[value].logits, _ESCAPES)
        for head in dict.fromkeys(self._of[value] for value in results if value in self._of):
            if head.stale and not head.logits.obstacle and not head.logits.pinned:
                self._fire(head, run)
        return list(map(self.shown, results))

    def follow(self, step: Step, head: _Head | None, run: Run) -> None:
        """Takes in a step that has been bound and recorded."""
        if head is None:
            if _is_wide(step.eqn, 2):
                logits = _Logits(step, _obstacle(step), self._notes[tuple(step.operands)])
                self._add(step, self._new_head(logits), smooth=True)
            return
        logits, members = head.logits, [value for value in step.operands if value in self._of]
        smooth = [value for value in members if self._of[value].values[value]]
        if step.names == {"slice"} and logits.is_whole(step.results[0]):
            head = self._new_head(logits)  # Its rows are not those of the whole.
        self._add(step, head, smooth=bool(smooth))
        logits.names |= step.names
        result = step.results[0]
        if logits.is_whole(result):
            return
        sums = head.values[result] and not result.aval.shape
        if all(value in self.twins for value in members):
            fires = sums and (not head.summed or len({*smooth}) > 1) and not logits.obstacle
            head.stale |= sums and any(value.aval.shape for value in smooth)
            self._fire(head, run) if fires else self._rebind(step)
        elif logits.is_scored:
            logits.note.kind = "declined"
            if not logits.obstacle and not self._guess(step, head):
                self._fire(head, run)

    def _new_head(self, logits: _Logits) -> _Head:
        logits.heads.append(_Head(logits))
        return logits.heads[-1]

    def _add(self, step: Step, head: _Head, *, smooth: bool) -> None:
        for value in step.results:
            self._of[value] = head
            head.values[value] = smooth and jnp.issubdtype(value.dtype, jnp.floating)

    def _is_whole(self, value: Value) -> bool:
        return value in self._of and self._of[value].logits.is_whole(value)

    def _twin(self, value: Value, array: Any) -> None:
        if not (self._of[value].logits.pinned and value in self.twins):
            self.twins[value] = Value(array, value.aval, value.past)
            self.touched.add(value)

    def _rebind(self, step: Step) -> None:
        op = Op.of(step.eqn, list(map(self.shown, step.operands)), step.site)
        twins = Caster(self._tape.reenter, staging=True).bind(op)
        for value, twin in zip(step.results, twins, strict=True):
            self._twin(value, twin.data)

    def _guess(self, step: Step, head: _Head) -> bool:
        """Answers an arg-max from the latest pass, if that has it."""
        guess, [result, *_] = head.guesses.get(step.operands[0]), step.results
        last = (len(result.aval.shape),)
        if guess is None or step.names != {"argmax"} or step.eqn.params["axes"] != last:
            return False
        self._twin(result, guess.astype(result.dtype))
        return True

    def _fire(self, head: _Head, run: Run) -> None:
        """Gives every small value of a head a twin, from one new pass."""
        logits = head.logits
        small = [value for value in head.values if not logits.is_whole(value)]
        whole = [v for v, smooth in head.values.items() if smooth and logits.is_whole(v)]
        found = window.cut(self._tape, [*small, *whole], lambda v: not self._belongs(v, logits))
        plan = planning.plan(found.window, len(small))
        if isinstance(plan, Declined):
            return self._close(logits, plan.reason)
        arrays = run(found, NAME, plan, logits.step.site)
        for value, array in zip(small, arrays, strict=False):
            self._twin(value, array)
        head.guesses = dict(zip(whole, arrays[len(small) :], strict=True))
        head.summed, head.stale = any(head.values[v] and not v.aval.shape for v in small), False

    def _belongs(self, value: Value, logits: _Logits) -> bool:
        """Returns whether a window takes in the step that made `value`."""
        if value in self._of:
            return not self._of[value].logits.obstacle  # Perhaps a teacher's logits.
        step = self._tape.maker(value)
        if step is None or not step.is_cheap or safety.REDUCTION in step.kinds:
            return False
        if logits.is_whole(value):  # Such as a one-hot: it can be made a chunk at a time.
            return all(not logits.is_whole(v) or self._belongs(v, logits) for v in step.operands)
        return all(v.dtype.kind in "biu" for v in (value, *step.operands))  # Perhaps an arange.

    def _close(self, logits: _Logits, reason: str) -> None:
        """Goes back to the first copy, which is needed anyway."""
        logits.obstacle = logits.obstacle or reason
        logits.note.reason = logits.obstacle
        for head in () if logits.pinned else logits.heads:
            for member in head.values:
                self.twins.pop(member, None)


def _is_wide(eqn: Any, factor: int) -> bool:
    """Returns whether an op is a dot with many classes, this many times as many as features."""
    if eqn.primitive.name != "dot_general" or eqn.outvars[0].aval.dtype not in CASTABLE:
        return False
    (summed, _), (batch, _) = eqn.params["dimension_numbers"]
    features, shared = (
        math.prod(size_of(eqn.invars[0].aval.shape[d]) for d in x) for x in (summed, batch)
    )
    weights = [x for x in eqn.invars if not (isinstance(x, Value) and x.past.activation)]
    sizes = (
        size_of(x.aval) // (features * shared or 1)
        for x in weights or (() if batch else eqn.invars)
    )
    return features > 1 and max(sizes, default=0) >= max(MIN_CLASSES, factor * features)


def _returns_logits(closed: Any) -> bool:
    jaxpr = _jax.split_closed(closed)[0]
    large = {var for var in _jax.variables(jaxpr.outvars) if size_of(var.aval) >= MIN_LOGITS}
    for eqn in reversed(jaxpr.eqns) if large else ():
        if large.isdisjoint(eqn.outvars):
            continue
        if "dot_general" not in programs.summarise_eqn(eqn).names:
            large.update(x for x in _jax.variables(eqn.invars) if size_of(x.aval) >= MIN_LOGITS)
        elif eqn.primitive.name == _jax.JIT:
            return _returns_logits(eqn.params["jaxpr"])
        else:  # Of two operands that are not known apart, the rows' may be the larger.
            return _is_wide(eqn, 2) and size_of(eqn.outvars[0].aval) > 2 * max(
                size_of(x.aval) for x in eqn.invars
            )
    return False


def _wanted(site: Site) -> bool:
    return site.policy.recompute and site.policy.chunk_logits and not site.handled


def _obstacle(step: Step) -> str:
    """Returns why a wide matmul cannot be chunked, whatever reads it."""
    site, logits = step.site, size_of(step.results[0].aval)
    if not _wanted(site):
        return f"the policy says {'chunk_logits' if site.policy.recompute else 'recompute'}=False"
    if site.differentiated or site.custom_rule or not site.region.custom_rules:
        return "it is inside a derivative: put autocast inside jax.grad, and outside custom rules"
    if logits < MIN_LOGITS:
        return "it is too small to gain"
    return ""
