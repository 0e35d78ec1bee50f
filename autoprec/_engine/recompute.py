"""Emits a chain again for its consumer: under `jax.checkpoint`, and in 16 bits where allowed.

The first copy of the chain becomes dead code. By now the whole chain is known, so no look-ahead
is needed to tell a GELU, which may be narrow, from the start of a softmax, which may not.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from autoprec import _compat
from autoprec._engine import marks
from autoprec._engine.chains import Op
from autoprec._engine.values import CASTABLE, NARROW, Value, cast, is_tracer
from autoprec._policy import safety
from autoprec._policy.dtypes import F32

_NARROWABLE = (safety.POINTWISE, safety.SUM, safety.LINEAR, safety.MOVE)


class _Instruction(NamedTuple):
    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    operands: tuple[Any, ...]  # Each a `_Constant`, or an index into the inputs and results so far.
    dtypes: tuple[Any, ...]
    broadcast: bool  # Whether to broadcast operands before narrowing them.
    mark: marks.Mark


@dataclasses.dataclass(frozen=True)
class _Constant:
    bits: bytes
    dtype: np.dtype


class _Program(NamedTuple):
    """A chain without its arrays, so that equal layers share one trace."""

    instructions: tuple[_Instruction, ...]
    result: int
    dtype: np.dtype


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
    checkpoint = checkpoint and value.step.saves
    if not checkpoint and activation_dtype == F32:
        return value
    key = dtype, checkpoint, activation_dtype
    if key not in value.settled:
        ops = _in_order(value)
        narrow = _narrowable(ops) if activation_dtype in NARROW else set()
        if not checkpoint and not narrow:
            return value
        program, inputs = _compile(value, ops, narrow, activation_dtype, dtype)
        with jax.named_scope(marks.RECOMPUTE):
            arrays = [source.read(source.stored_dtype) for source in inputs]
            data = _emit(program, ops, arrays, checkpoint, labelled)
        value.settled[key] = Value(data, value.aval, activation=value.activation)
    return value.settled[key]


def _in_order(value: Value) -> list[Op]:
    """Returns the chain's ops, each after its operands."""
    ops: dict[Op, None] = {}

    def visit(value: Value) -> None:
        if value.step is not None and value.step.op not in ops:
            for operand in value.step.op.operands:
                visit(operand)
            ops[value.step.op] = None

    visit(value)
    return list(ops)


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


def _compile(
    value: Value, ops: Sequence[Op], narrow: set[Op], activation_dtype: np.dtype, dtype: np.dtype
) -> tuple[_Program, list[Value]]:
    sources = dict.fromkeys(v for op in ops for v in op.operands if v.step is None)
    inputs = [source for source in sources if not _is_constant(source)]
    slots: dict[Any, Any] = {item: index for index, item in enumerate([*inputs, *ops])}

    def locate(value: Value) -> Any:
        if value.step is not None:
            return slots[value.step.op], value.step.index
        if value in slots:
            return slots[value], 0
        return _Constant(np.asarray(value.data, value.stored_dtype).tobytes(), value.stored_dtype)

    instructions = []
    for op in ops:
        dtypes = op.dtypes
        if op in narrow:
            dtypes = tuple(activation_dtype if d in CASTABLE else d for d in dtypes)
        instructions.append(
            _Instruction(
                op.primitive,
                tuple(op.params.items()),
                tuple(map(locate, op.operands)),
                dtypes,
                op in narrow and op.kind != safety.MOVE,
                op.mark,
            )
        )
    return _Program(tuple(instructions), locate(value), dtype), inputs


def _is_constant(value: Value) -> bool:
    return (
        value.dtype in CASTABLE and not value.aval.shape and not isinstance(value.data, jax.Array)
    )


def _emit(
    program: _Program, ops: Sequence[Op], arrays: list[Any], checkpoint: bool, labelled: bool
) -> Any:
    if labelled:
        # Names inside a checkpoint are relative, so bind it under the scopes that all ops share.
        stacks = [op.source_info.name_stack for op in ops]
        shared = _compat.common_prefix([*stacks, _compat.source_info().name_stack])
        places = [
            (op.source_info.traceback, op.source_info.name_stack[len(shared) :]) for op in ops
        ]
        run = functools.partial(_run, program, places)
        with _compat.located(None, shared), jax.named_scope(marks.RECOMPUTE):
            return (jax.checkpoint(run) if checkpoint else run)(*arrays)
    if not checkpoint:
        return _run(program, None, *arrays)
    if any(
        op.kind == safety.CALL for op in ops
    ):  # Its rules are closures, which never compare equal.
        return jax.checkpoint(functools.partial(_run, program, None))(*arrays)
    return _checkpointed(program)(*arrays)


@functools.lru_cache(maxsize=512)
def _checkpointed(program: _Program) -> Callable[..., Any]:
    """The jit lets JAX differentiate the chain once for all layers."""

    def recomputed(*arrays: Any) -> Any:
        return _run(program, None, *arrays)

    return jax.jit(jax.checkpoint(recomputed))


def _run(program: _Program, places: Any, *arrays: Any) -> Any:
    slots: list[Sequence[Any]] = [[array] for array in arrays]
    wide: dict[Any, Any] = {}

    def fetch(where: Any, dtype: Any) -> Any:
        if isinstance(where, _Constant):
            return np.frombuffer(where.bits, where.dtype).astype(dtype).reshape(())
        array = slots[where[0]][where[1]]
        if dtype != F32:
            return cast(array, dtype) if dtype in CASTABLE else array
        if where not in wide:  # Shared, so that its gradient is summed in float32.
            wide[where] = cast(array, F32)
        return wide[where]

    for index, step in enumerate(program.instructions):
        traceback, names = places[index] if places else (None, _compat.NO_NAMES)
        with _compat.located(traceback, _compat.name_stack() + names.extend(step.mark)):
            operands = [fetch(*pair) for pair in zip(step.operands, step.dtypes, strict=True)]
            if step.broadcast:
                # The backward pass sums over a broadcast, which must happen in float32.
                shape = jnp.broadcast_shapes(*map(jnp.shape, operands))
                like = next(x for x in operands if jnp.shape(x) == shape or x is operands[-1])
                for i, (where, dtype) in enumerate(zip(step.operands, step.dtypes, strict=True)):
                    if dtype in NARROW and is_tracer(operands[i]) and operands[i].shape != shape:
                        operands[i] = cast(_compat.broadcast(fetch(where, F32), shape, like), dtype)
            results = step.primitive.bind(*operands, **dict(step.params))
        slots.append(results if step.primitive.multiple_results else [results])
    with jax.named_scope(marks.RESTORE):
        return fetch(program.result, program.dtype)
