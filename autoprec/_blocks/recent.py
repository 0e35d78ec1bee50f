"""The rules by use in eager code, which cannot wait for a later op.

The result of a matmul remembers how it was made, for a few ops. A use that cannot bear its rounding
computes it again. The arrays that derive from it then get the new values, so that the program never
compares two copies. A tracer cannot, so later ops in the block read its copy instead.
"""

import contextlib
import dataclasses
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.region import Site
from autoprec._cast.values import Value
from autoprec._facts import regions, roundings, summaries
from autoprec._facts.regions import Product, Rounding
from autoprec._jax import Array, Eqn, Path
from autoprec._passes import by_use
from autoprec._policy import safety, uses
from autoprec._policy.dtypes import CASTABLE

_OPS = 64  # How many ops may lie between a matmul and its use.
_LONG = 256  # A call of more ops than this is looked into only if it reads a matmul's result.


@dataclasses.dataclass(eq=False)
class _Redo:
    """An op that can run again. An operand is a value, or a result of an earlier step."""

    caster: Caster
    site: Site
    eqn: Eqn
    operands: "list[Value | tuple[_Redo, int]]"
    labels: dict[Path, list[str]] = dataclasses.field(default_factory=dict)

    @functools.cached_property
    def depth(self) -> int:
        return 1 + max((x[0].depth for x in self.operands if isinstance(x, tuple)), default=0)

    def again(self, done: "dict[_Redo, list[Value]]") -> list[Value]:
        """Returns its results, with each matmul as it is labelled now."""
        if self not in done:
            operands = [
                x if isinstance(x, Value) else x[0].again(done)[x[1]] for x in self.operands
            ]
            if any(_jax.is_deleted(value.data) for value in operands):
                raise RuntimeError(
                    "This op needs a matmul's result unrounded, but an array that it was made from "
                    "has since been deleted or donated. Keep that array, or use jax.jit."
                )
            eqn = by_use.labelled_eqn(self.eqn, self.labels)
            site = self.site.descend(eqn.source_info.name_stack.stack)
            _jax.forget_results(eqn.params)
            done[self] = self.caster.apply(Op(eqn.primitive, eqn.params, operands, site))
        return done[self]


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

    shown: Rounding
    made: tuple[_Redo, int] | None = None
    steps: dict[Product, _Redo] = dataclasses.field(default_factory=dict)
    labels: int = 0
    newer: Value | None = None


def _count(steps: Iterable[_Redo]) -> int:
    return sum(len(labels) for step in set(steps) for labels in step.labels.values())


class _Recent(threading.local):
    """Remembers the last few ops behind each array, while its thread is in an eager block."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[weakref.ref[Any], _Memory]] = {}
        self._blocks = 0

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        self._blocks += 1
        try:
            yield
        finally:
            self._blocks -= 1
            if not self._blocks:
                self._known.clear()

    def newer(self, array: Array, done: dict[_Redo, list[Value]] | None = None) -> Value | None:
        """Returns an array's copy, if one of its matmuls has been widened since it was made."""
        if id(array) not in self._known:
            return None
        _, memory = self._known[id(array)]
        if memory.made and memory.labels < (labels := _count(memory.steps.values())):
            results = memory.made[0].again({} if done is None else done)
            memory.labels, memory.newer = labels, results[memory.made[1]]
            if not _jax.is_tracer(array) and not _jax.is_deleted(array):
                _jax.overwrite(array, memory.newer.visible())
        return memory.newer

    def apply(
        self, caster: Caster, op: Op, args: Sequence[Any], publish: Callable[..., list[Any]]
    ) -> list[Any]:
        """Returns the arrays of an op's results, after widening any matmul that needs it."""
        operands = [self.newer(x) or value for x, value in zip(args, op.operands, strict=True)]
        results = caster.apply(op := op._replace(operands=operands))
        if not _is_followed(
            op, any(self._known[id(x)][1].made for x in args if id(x) in self._known)
        ):
            return publish(results)
        pairs = zip(args, operands, strict=True)
        known = [self._note(x, _Memory(regions.new(object(), y.aval))) for x, y in pairs]
        eqn = _jax.equation(
            op.primitive, op.params, *([x.aval for x in xs] for xs in (operands, results))
        )
        walker = roundings.Roundings(max(value.past.mapped for value in operands))
        facts = walker.apply(eqn, [x.shown for x in known], ())
        wanted = _kept(facts) | {x for x, _ in walker.unsafe}
        kept = [
            _operand(value, x, wanted) for value, x in zip(operands, known, strict=True) if wanted
        ]
        step = _Redo(caster, op.site, eqn, kept)
        steps = {x: made for memory in known for x, made in memory.steps.items()}
        before = _count(steps.values())
        own = dict.fromkeys(walker.products.values(), step)
        if _labelled(steps | own, walker):
            done: dict[_Redo, list[Value]] = {}
            results = step.again(done)
            for ref, _ in list(self._known.values()) if _count(steps.values()) > before else ():
                if not _jax.is_tracer(array := ref()):
                    self.newer(array, done)
        steps |= own
        arrays = publish(results)
        for i, (array, fact) in enumerate(zip(arrays, facts, strict=True)):
            size = _jax.size_of(results[i].aval)
            # A loss that the program logs would keep its batch, and has averaged the rounding away.
            lost = size == 1 and not any(roundings.shows(x, size) for x in fact.products)
            is_loss = lost and summaries.traits_of(op) & safety.SUMS
            if fact.products and step.depth <= _OPS and not is_loss:
                own = {x: steps[x] for x in _kept([fact]) if x in steps}
                self._note(array, _Memory(fact, (step, i), own, _count(own.values())))
            else:
                self._note(array, _Memory(fact._replace(products=frozenset(), linear=frozenset())))
        return arrays

    def _note(self, array: Array, memory: _Memory) -> _Memory:
        """Returns what is known of an array, which is `memory` from now on if nothing was."""
        if not isinstance(array, jax.Array) or array.dtype not in CASTABLE:
            return memory
        key, known = id(array), self._known
        ref = weakref.ref(array, lambda _: known.pop(key, None))
        return known.setdefault(key, (ref, memory))[1]


RECENT = _Recent()


def _kept(facts: Sequence[Rounding]) -> set[Product]:
    """Returns the matmuls that a later use of these values could widen."""
    products = {x for fact in facts for x in fact.products}
    for product in products:
        if product.compounded >= roundings.LONG:  # Its region has been widened, and may never end.
            product.reads = regions.NONE
    return products.union(*(x.behind() for x in products))


def _operand(value: Value, memory: _Memory, wanted: set[Product]) -> Value | tuple[_Redo, int]:
    if memory.made and not wanted.isdisjoint(memory.steps):
        return memory.made
    if memory.made or isinstance(value.data, np.ndarray):
        # A copy forgets its own steps, and the program cannot change it.
        return Value(value.data.copy(), value.aval, value.past)
    return value


def _labelled(steps: dict[Product, _Redo], walker: roundings.Roundings) -> bool:
    """Labels the matmuls that an op makes or uses unsafely. Says if any label is new."""
    before = _count(steps.values())
    for product, use in walker.unsafe:
        step = steps.get(product)
        wide = step and not product.fed and by_use.is_last(product.path, step.site, 1, alone=True)
        is_own = product.path in walker.products  # A call surveys its own, for what they feed.
        if step and not (use.gets == uses.RESULT and (wide or is_own)):
            for path, label in by_use.labels_for(step.site, product.path, use, ()):
                if label not in (labels := step.labels.setdefault(path[1:], [])):
                    labels.append(label)
    return _count(steps.values()) > before


def _is_followed(op: Op, reads_product: bool) -> bool:
    """Returns whether an op can run again, and may make, pass on or use a product or a norm."""
    # An optimizer's state would keep the steps of many gradients.
    backward = op.site.differentiated and any(
        x.name == "transpose" for x in _jax.name_stack().stack
    )
    if backward or not op.site.policy.by_use or not any(x.dtype in CASTABLE for x in op.operands):
        return False
    if safety.kind_of(op) != safety.CALL or op.primitive.name == _jax.CUSTOM_JVP:
        return True
    bodies = _jax.bodies(op)
    if not bodies or any(x.effects for x in bodies) or any(op.params.get("donated_invars", ())):
        return False
    return reads_product or sum(summaries.summarise(x).length for x in bodies) <= _LONG
