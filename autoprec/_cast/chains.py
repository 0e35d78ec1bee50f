"""Remembers how each value was made, back to the few arrays that are worth saving.

A chain is a graph of cheap, pure ops such as a GELU, a norm or a softmax. Its sources are the
values it starts from, mostly 16-bit matmul results.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from jax import lax
from jax.extend.core import Primitive

from autoprec._cast.callees import Callee
from autoprec._cast.marks import Mark
from autoprec._cast.values import CASTABLE, Value, size_of
from autoprec._policy import safety
from autoprec._policy.dtypes import F32

# Replaying takes time in proportion to a chain's length, so these keep tracing linear.
_MAX_DEPTH = 48
_MAX_SOURCES = 24


@dataclasses.dataclass(frozen=True, eq=False)
class Op:
    """One op as it was run, with enough to run it again.

    Attributes:
        primitive: The op.
        params: Its parameters.
        operands: Its operands.
        dtypes: The dtype in which it read each of them.
        kind: Its kind on the safety list.
        mark: The decision made for it.
        source_info: Its traceback and name stack.
        callee: What it runs, if it is a call.
    """

    primitive: Primitive
    params: dict[str, Any]
    operands: Sequence[Value]
    dtypes: tuple[Any, ...]
    kind: str
    mark: Mark
    source_info: Any
    callee: Callee | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    """A value's place in its chain.

    Attributes:
        op: The op that made it.
        index: Which of that op's results it is.
        sources: The values that the chain starts from.
        extent: The size of the largest value that the chain computes or reduces.
        depth: The length of the longest path from a source.
        saves: Whether autodiff would save anything for the chain.
    """

    op: Op
    index: int
    sources: frozenset[Value]
    extent: int
    depth: int
    saves: bool


def extend(op: Op, results: Sequence[Value]) -> None:
    """Makes `results` part of their operands' chains."""
    steps = [value.step for value in op.operands if value.step]
    sources = _sources(op.operands)
    sizes = [step.extent for step in steps]
    if op.kind == safety.REDUCTION:
        sizes += [size_of(value.aval) for value in op.operands]
    depth = 1 + max((step.depth for step in steps), default=0)
    saves = op.kind not in safety.LINEAR_KINDS or any(step.saves for step in steps)
    for index, result in enumerate(results):
        # A mask that owes nothing to the model, such as dropout's, is smaller than its noise.
        if result.dtype in CASTABLE or result.activation:
            extent = max(size_of(result.aval), *sizes, 0)
            result.step = Step(op, index, sources, extent, depth, saves)


def should_end(value: Value) -> bool:
    """Returns whether saving `value` is cheaper than saving what it is made from."""
    step = value.step
    if step is None:
        return False
    if step.depth >= _MAX_DEPTH or len(step.sources) > _MAX_SOURCES:
        return True
    if size_of(value.aval) == 1 < step.extent:
        return True  # A loss: no matmul will ever consume it.
    heavy = _full_size(step.sources, step.extent)
    return sum(source.stored_dtype.itemsize for source in heavy) > F32.itemsize and len(heavy) > 1


def extends_stream(value: Value) -> bool:
    """Returns whether `value` adds to an array that a layer has read, as a residual stream does.

    Its later sums end anyway. Ending the first ones too lets all layers share one trace.
    """
    step = value.step
    if step is None or step.saves or step.op.kind != safety.SUM:
        return False
    return any(
        addend.replayed
        and addend.step
        and addend.step.op.primitive is not lax.broadcast_in_dim_p
        and addend.aval.shape == value.aval.shape
        for addend in step.op.operands
    )


def is_residual_sum(operands: Sequence[Value]) -> bool:
    """Returns whether these addends are separate activations, one of them a layer's output."""
    size = size_of(operands[0].aval)
    return (
        size > 1
        and all(value.activation and size_of(value.aval) == size for value in operands)
        and not all(value.step and value.step.saves and not value.consumed for value in operands)
        and sum(source.activation for source in _full_size(_sources(operands), size)) > 1
    )


def join_skip(operands: Sequence[Value]) -> Sequence[Value]:
    """Returns the addends of a sum, each from the copy of its chain that a matmul has read.

    Otherwise a block's input would be differentiated twice, once for the block and once for the
    skip connection around it. A sum saves nothing, so starting it from float32 costs no memory.
    """
    if any(value.shared for value in operands) and is_residual_sum(operands):
        return [value.shared or value for value in operands]
    return operands


def pooled_before_relu(primitive: Primitive, params: dict[str, Any], value: Value) -> Value | None:
    """Returns `x` if this op max-pools `value`, which is `relu(x)`, and the two can swap.

    Swapped, they give the same values and gradients, and the ReLU runs on the smaller array.
    """
    op = value.step.op if value.step and primitive is lax.reduce_window_max_p else None
    if op is None or op.callee is None or not op.callee.is_relu:
        return None
    # A window that holds only padding gives -inf, which a ReLU after it would change.
    filled = all(
        max(padding) < size
        for padding, size in zip(params["padding"], params["window_dimensions"], strict=True)
    )
    dense = {*params["base_dilation"], *params["window_dilation"]} == {1}
    return op.operands[0] if filled and dense else None


def _sources(values: Iterable[Value]) -> frozenset[Value]:
    return frozenset().union(*(value.step.sources if value.step else (value,) for value in values))


def _full_size(sources: Iterable[Value], extent: int) -> list[Value]:
    return [source for source in sources if size_of(source.aval) >= extent > 1]
