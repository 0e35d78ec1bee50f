"""The ops of one block or body so far, as real equations."""

import collections
import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from autoprec import _jax
from autoprec._cast import programs
from autoprec._cast.calls import Reenter
from autoprec._cast.op import Op
from autoprec._cast.region import CURRENT, Site
from autoprec._cast.values import Value
from autoprec._policy import safety

GATHERS = frozenset(("all_gather", "all_gather_invariant", "all_gather_reduced"))
_NOT_CHEAP = GATHERS | {"argmax", "argmin"}
# These are steps only where they read logits.
ACROSS_DEVICES = frozenset(("psum", "psum_invariant", "pmax", "pmin"))
OF_LOGITS = ACROSS_DEVICES | {"top_k"}
# No window takes these in, but the rules by use look through them.
PASSES_ON = frozenset(("scatter", "scatter-add", "scatter-sub", "scatter-mul", "name", "copy"))
_MASK_OPS = frozenset(("iota", "and", "or", "not", "xor"))
_STEPS = _MASK_OPS | _NOT_CHEAP


@dataclasses.dataclass(eq=False)
class Step:
    """One op as the program wrote it. JAX's own cheap jits and `custom_jvp` calls count as one.

    Attributes:
        eqn: Its equation, with the declared types. Its variables are `Value`s.
        site: Where it stands.
        names: The primitives in it.
        rule: For a `custom_jvp`, what stands for its parameters in a comparison.
        number: How many steps came before it.
    """

    eqn: JaxprEqn
    site: Site
    names: frozenset[str]
    rule: Hashable = None
    number: int = 0

    @property
    def operands(self) -> list[Value]:
        return self.eqn.invars  # type: ignore[return-value]

    @property
    def results(self) -> list[Value]:
        return self.eqn.outvars  # type: ignore[return-value]

    @functools.cached_property
    def kinds(self) -> frozenset[str]:
        """The kinds of its primitives, on the safety list."""
        return frozenset(safety.lookup(name).kind for name in self.names)

    @property
    def is_matmul(self) -> bool:
        return safety.MATMUL in self.kinds

    @property
    def is_cheap(self) -> bool:
        """Whether it may be computed again for little, and gives the same up to a rounding."""
        return not self.is_matmul and self.names.isdisjoint(_NOT_CHEAP | OF_LOGITS | PASSES_ON)


def step_for(op: Op, also: frozenset[str] = frozenset()) -> Step | None:
    """Returns the step that `op` would be, or None if it is not pure and well understood."""
    name, kind, params, rule = op.primitive.name, op.entry.kind, op.params, None
    if op.site.handled or any(type(v.data) is np.ndarray and v.aval.shape for v in op.operands):
        return None  # The program could change a NumPy array before we read it again.
    if kind == safety.CALL:
        if name == _jax.CUSTOM_JVP and op.eqn and programs.summarise_eqn(op.eqn).cheap:
            params = op.eqn.params
            with CURRENT(op.site.region):
                rule = _jax.rule_key(op.eqn)
        if rule is None and not (
            _jax.is_plain_jit(op.primitive, params) and programs.summarise(params["jaxpr"]).cheap
        ):
            return None
    elif kind not in (*safety.CHEAP_KINDS, safety.MATMUL) and name not in _STEPS | also:
        return None
    if not (results := list(map(Var, op.result_avals()))):
        return None
    where = _jax.source_info(traceback=op.site.region.report is not None)
    eqn = _jax.equation(op.primitive, params, op.operands, results, where)
    return Step(eqn, op.site, op.names, rule)


class Tape:
    """Who made each value, and who has read it.

    Attributes:
        reenter: What a window needs to cast the rules of its calls.
        spent: The values whose present copy is needed by an op that no window takes in.
        fixed: Those for which that op cannot be bound again: a matmul, or one not on the tape.
        fused: The results of steps that a rewrite has replaced.
        redone: The results of steps that have been bound again.
    """

    def __init__(self, reenter: Reenter) -> None:
        self.reenter = reenter
        self._makers: dict[Value, Step] = {}
        self._readers: dict[Value, list[Step]] = collections.defaultdict(list)
        self.spent: set[Value] = set()
        self.fixed: set[Value] = set()
        self.fused: set[Value] = set()
        self.redone: set[Value] = set()

    def __len__(self) -> int:
        return len(self._makers)

    def maker(self, value: Any) -> Step | None:
        """Returns the step that made `value`, if it is on the tape."""
        return self._makers.get(value)

    def readers(self, value: Value) -> Sequence[Step]:
        """Returns the steps that have read `value` so far."""
        return self._readers.get(value, ())

    def record(self, step: Step, results: Sequence[Value]) -> None:
        """Adds a step, now that it has been bound."""
        step.number, step.results[:] = len(self), results
        self._makers.update(dict.fromkeys(results, step))
        for value in step.operands:
            self._readers[value].append(step)

    def spend(self, values: Sequence[Value], *, fixed: bool = True) -> None:
        """Notes that `values` are needed as they are, and so is all behind them up to a matmul."""
        for marked in (self.spent, self.fixed) if fixed else (self.spent,):
            pending = list(values)
            while pending:
                value = pending.pop()
                if value not in marked and (step := self.maker(value)):
                    marked.add(value)
                    if not step.is_matmul and value not in self.fused:
                        pending += step.operands

    def after(self, value: Value) -> list[Step]:
        """Returns the steps that derive from `value`, in order."""
        found: set[Step] = set()
        pending = [value]
        while pending:
            for step in set(self.readers(pending.pop())) - found:
                found.add(step)
                pending += step.results
        return sorted(found, key=lambda step: step.number)
