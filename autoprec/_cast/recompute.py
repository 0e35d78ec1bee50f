"""Emits a chain again for its consumer: cheap to differentiate, and in 16 bits where allowed.

The first copy of the chain becomes dead code. By now the whole chain is known, so no look-ahead
is needed to tell a GELU, which may be narrow, from the start of a softmax, which may not.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast import backward, marks, planning, replay
from autoprec._cast.chains import Op
from autoprec._cast.replay import Constant, Instruction, Program, Slot
from autoprec._cast.values import CASTABLE, NARROW, Value, cast
from autoprec._policy import safety
from autoprec._policy.dtypes import F32

_NARROWABLE = (safety.POINTWISE, safety.SUM, safety.LINEAR, safety.MOVE)


def settle(
    value: Value, dtype: np.dtype, *, checkpoint: bool, activation_dtype: np.dtype, labelled: bool
) -> Value:
    """Returns a copy of `value` that is cheap to differentiate, or `value` if it is already.

    Args:
        value: The end of a chain.
        dtype: The dtype in which its consumer reads it.
        checkpoint: Whether the backward pass should recompute the chain.
        activation_dtype: The dtype of its safe ops.
        labelled: Whether each op keeps its scopes and source line, which costs tracing time.
    """
    if value.step is None or value.dtype not in CASTABLE:
        return value
    shares = checkpoint and not labelled
    checkpoint = checkpoint and value.step.saves
    if not checkpoint and activation_dtype == F32:
        return value
    key = dtype, checkpoint, activation_dtype
    if key in value.settled:
        return value.settled[key]
    chain = _Chain(value)
    narrow = _narrowable(chain.ops) if activation_dtype in NARROW else set()
    if not checkpoint and not narrow:
        return value
    for op in chain.ops:
        for operand in op.operands:
            operand.replayed = True
    origin = None
    program, names = chain.program(narrow, activation_dtype), _jax.name_stack()
    if labelled:
        program, names = _label(program, chain.ops)
    with _jax.located(None, names), jax.named_scope(marks.RECOMPUTE):
        arrays = [source.read(source.stored_dtype) for source in chain.inputs]
        run = functools.partial(_replay, program, dtype)
        if any(op.callee and op.callee.key is None for op in chain.ops):
            # No cache or deferred rule may hold its closures.
            data = (jax.checkpoint(run) if checkpoint else run)(*arrays)
        elif not checkpoint:
            data = _shared_replay(program, dtype, *arrays) if shares else run(*arrays)
        else:
            plan = planning.plan(program, chain.ops, narrow, chain.slot, dtype, activation_dtype)
            computed, data, saved = (backward.recomputing if labelled else _shared)(plan)(*arrays)
            origin = (plan, (arrays, saved)) if plan.rebuilt else None
            if not narrow:
                value.shared = Value(computed, value.aval, activation=value.activation)
    value.settled[key] = Value(data, value.aval, activation=value.activation)
    value.settled[key].origin = origin
    return value.settled[key]


def _replay(program: Program, dtype: np.dtype, *arrays: Any) -> Any:
    return cast(replay.run(program, arrays), dtype)


_shared_replay = jax.jit(_replay, static_argnums=(0, 1))


@functools.lru_cache(maxsize=512)
def _shared(plan: backward.Plan) -> Callable[..., Any]:
    """The jit lets JAX differentiate the chain once for all layers."""
    return jax.jit(backward.recomputing(plan))


class _Chain:
    """The ops behind a value, each after its operands, and the arrays that they start from."""

    def __init__(self, value: Value) -> None:
        self._value = value
        ops: dict[Op, None] = {}

        def visit(value: Value) -> None:
            if value.step is not None and value.step.op not in ops:
                for operand in value.step.op.operands:
                    visit(operand)
                ops[value.step.op] = None

        visit(value)
        self.ops = list(ops)
        sources = dict.fromkeys(v for op in ops for v in op.operands if v.step is None)
        self.inputs = [source for source in sources if not _is_constant(source)]
        self._numbers: dict[Any, int] = {x: i for i, x in enumerate([*self.inputs, *ops])}

    def program(self, narrow: set[Op], activation_dtype: np.dtype) -> Program:
        """Returns the chain, with the ops in `narrow` in `activation_dtype`."""

        def instruction(op: Op) -> Instruction:
            dtypes = op.dtypes
            if op in narrow:
                dtypes = tuple(activation_dtype if d in CASTABLE else d for d in dtypes)
            operands = tuple(map(self._locate, op.operands))
            broadcast = op in narrow and op.kind != safety.MOVE
            key = op.callee or tuple(op.params.items())
            return Instruction(op.primitive, op.params, key, operands, dtypes, broadcast, op.mark)

        return Program(tuple(map(instruction, self.ops)), self.slot(self._value))

    def slot(self, item: Op | Value) -> Slot:
        """Returns where the program holds a value, or an op's first result."""
        if isinstance(item, Op) or item.step is None:
            return Slot(self._numbers[item])
        return Slot(self._numbers[item.step.op], item.step.index)

    def _locate(self, value: Value) -> Slot | Constant:
        if value.step is not None or value in self._numbers:
            return self.slot(value)
        return Constant(np.asarray(value.data, value.stored_dtype).tobytes(), value.stored_dtype)


def _is_constant(value: Value) -> bool:
    is_scalar = value.dtype in CASTABLE and not value.aval.shape
    return is_scalar and not isinstance(value.data, jax.Array)


def _label(program: Program, ops: Sequence[Op]) -> tuple[Program, Any]:
    """Returns `program` with each op's source line and scopes, and the scopes to run it under."""
    # Names inside a call are relative, so it must be bound under the scopes that all ops share.
    stacks = [op.source_info.name_stack for op in ops]
    shared = _jax.common_prefix([*stacks, _jax.name_stack()])
    instructions = tuple(
        dataclasses.replace(step, traceback=op.source_info.traceback, names=names[len(shared) :])
        for step, op, names in zip(program.instructions, ops, stacks, strict=True)
    )
    return Program(instructions, program.result), shared


def _producers(op: Op) -> list[Op]:
    return [operand.step.op for operand in op.operands if operand.step]


def _narrowable(ops: Sequence[Op]) -> set[Op]:
    """Returns the safe ops that neither lead to sensitive maths nor follow a reduction."""
    before: set[Op] = set()
    after: set[Op] = set()
    for op in ops:
        if op.kind in (safety.REDUCTION, safety.CALL) or after.intersection(_producers(op)):
            after.add(op)
    for op in reversed(ops):
        if op in before or op in after or op.mark.rule == safety.FULL:
            before.update(_producers(op))
    return {
        op
        for op in ops
        if op.mark.rule == safety.ACTIVATION
        and op.kind in _NARROWABLE
        and op not in before
        and op not in after
        and any(operand.activation for operand in op.operands)
    }
