"""The rules by use in eager code, which cannot wait for a later op.

The result of a matmul remembers how it was made, for a few ops. A use that cannot bear its rounding
computes it again, and every later op in the block reads the new copy.
"""

import collections
import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast import misses
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.values import Value
from autoprec._facts import roundings, summaries
from autoprec._facts.roundings import Product, Shown
from autoprec._jax import Eqn, Path
from autoprec._passes import by_use
from autoprec._policy import safety
from autoprec._policy.dtypes import CASTABLE

_OPS = 32  # How many ops may lie between a matmul and its use.
_LONG = 256  # A call of more ops than this is looked into only if it reads a matmul's result.


@dataclasses.dataclass(eq=False)
class _Step:
    """An op that can run again. An operand is a value, or a result of an earlier step."""

    op: Op
    eqn: Eqn
    operands: "list[Value | tuple[_Step, int]]"
    depth: int
    labels: dict[Path, list[str]] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class _Memory:
    """What is known of an array that the program holds. It never holds the array itself.

    Attributes:
        shown: Its fact.
        made: The step that made it, and which result it is.
        steps: The step in which each of its products was made.
        labels: How many labels those steps had when it, or `newer`, was computed.
        newer: Its copy from a matmul that has been widened since.
    """

    shown: Shown
    made: tuple[_Step, int] | None = None
    steps: dict[Product, _Step] = dataclasses.field(default_factory=dict)
    labels: int = 0
    newer: Value | None = None

    def count(self) -> int:
        return sum(len(x) for step in {*self.steps.values()} for x in step.labels.values())


class Recent:
    """Remembers the last few ops behind each array of one eager block."""

    def __init__(self, caster: Caster) -> None:
        self._caster = caster
        self._known: dict[int, tuple[weakref.ref[Any], _Memory]] = {}

    def clear(self) -> None:
        self._known.clear()

    def newer(self, array: Any) -> Value | None:
        """Returns an array's copy, if one of its matmuls has been widened since it was made."""
        _, memory = self._known.get(id(array), (None, None))
        if memory and memory.made and memory.labels < memory.count():
            memory.labels = memory.count()
            memory.newer = (self._again(memory.made[0], {}) or [None] * 99)[memory.made[1]]
        return memory and memory.newer  # type: ignore[return-value]

    def apply(self, op: Op, args: Sequence[Any], publish: Callable[..., list[Any]]) -> list[Any]:
        """Returns the arrays of an op's results, after widening any matmul that it uses unsafely."""
        site, known = op.site, [self._known.get(id(x), (None, None))[1] for x in args]
        op = op._replace(
            operands=[self.newer(x) or v for x, v in zip(args, op.operands, strict=True)]
        )
        results = self._caster.apply(op)
        steps = {x: step for memory in filter(None, known) for x, step in memory.steps.items()}
        if not site.policy.by_use or site.differentiated or not _is_followed(op, bool(steps)):
            return publish(results)
        memories = [
            x or self._note(array, _Memory(roundings.new(object())))
            for x, array in zip(known, args, strict=True)
        ]
        eqn = _jax.equation(
            op.primitive, op.params, [v.aval for v in op.operands], [v.aval for v in results]
        )
        walker = roundings.Roundings(max((value.past.mapped for value in op.operands), default=1))
        facts = walker.apply(eqn, [x.shown for x in memories], ())
        wanted = {x for fact in facts for x in fact.products} | {x for x, _ in walker.unsafe}
        step = _Step(op._replace(operands=()), eqn, [], 1)
        for array, value, memory in zip(args, op.operands, memories, strict=True) if wanted else ():
            if memory.made and not wanted.isdisjoint(memory.steps):
                step.operands.append(memory.made)
                step.depth = max(step.depth, memory.made[0].depth + 1)
            else:  # A copy forgets its own steps, and the program cannot change it.
                changes = memory.made or isinstance(array, np.ndarray)
                step.operands.append(
                    Value(value.data.copy(), value.aval, value.past) if changes else value
                )
        steps |= dict.fromkeys(walker.products.values(), step)
        if self._label(walker, steps, step):
            results = self._again(step, {}) or results
        arrays = publish(results)
        for i, (array, fact) in enumerate(zip(arrays, facts, strict=True)):
            memory = _Memory(fact._replace(products=frozenset(), linear=frozenset()))
            if fact.products and step.depth <= _OPS:
                memory = _Memory(fact, (step, i), {x: steps[x] for x in fact.products})
                memory.labels = memory.count()
            if not any(array is x for x in args):
                self._note(array, memory)
        return arrays

    def _label(self, walker: roundings.Roundings, steps: dict[Product, _Step], last: _Step) -> bool:
        """Labels the matmuls of earlier steps that this one uses unsafely, and says if any is new."""
        new = collections.Counter[_Step]()
        for product, use in walker.unsafe:
            step = steps[product]
            for path, label in by_use.labels_for(step.op.site, product.path, use, ()):
                labels = step.labels.setdefault(path[1:], [])
                if step is not last and label not in labels:
                    labels.append(label)
                    new[step] += 1
        return bool(new)

    def _again(self, step: _Step, done: dict[_Step, Any]) -> list[Value] | None:
        """Returns a step's results with its matmuls as they are labelled now, if they can be had."""
        if step not in done:
            operands = [
                x if isinstance(x, Value) else (self._again(x[0], done) or {x[1]: None})[x[1]]
                for x in step.operands
            ]
            if any(x is None or _jax.is_deleted(x.data) for x in operands):
                misses.warn(
                    "A matmul's result must not be rounded here, but an array that it was made from "
                    "has been deleted or donated. Run this block under jax.jit."
                )
                return None
            eqn = by_use.labelled_eqn(step.eqn, step.labels)
            site = step.op.site.descend(eqn.source_info.name_stack.stack)
            _jax.forget_results(eqn.params)
            done[step] = self._caster.apply(Op(eqn.primitive, eqn.params, operands, site))
        return done[step]

    def _note(self, array: Any, memory: _Memory) -> _Memory:
        if isinstance(array, jax.Array) and array.dtype in CASTABLE:
            key, known = id(array), self._known
            known[key] = weakref.ref(array, lambda _: known.pop(key, None)), memory
        return memory


def _is_followed(op: Op, reads_product: bool) -> bool:
    """Returns whether an op can run again, and may make, pass on or use a product or a norm."""
    if not any(value.dtype in CASTABLE for value in op.operands):
        return False
    if safety.kind_of(op) != safety.CALL or op.primitive.name == _jax.CUSTOM_JVP:
        return True
    bodies = _jax.bodies(op)
    if not bodies or any(x.effects for x in bodies) or any(op.params.get("donated_invars", ())):
        return False
    return reads_product or sum(summaries.summarise(x).length for x in bodies) <= _LONG
