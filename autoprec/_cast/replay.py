"""A chain as a program without arrays, so that equal layers share one trace, and how to run it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from autoprec import _jax
from autoprec._cast.marks import Mark
from autoprec._cast.values import CASTABLE, NARROW, cast, is_tracer
from autoprec._policy.dtypes import F32


class Slot(NamedTuple):
    """One result of an instruction, or an input. The inputs are numbered first."""

    number: int
    result: int = 0


@dataclasses.dataclass(frozen=True)
class Constant:
    """A scalar, held as bits so that it can be hashed and NaN equals itself."""

    bits: bytes
    dtype: np.dtype


@dataclasses.dataclass(frozen=True)
class Instruction:
    """One op of a chain.

    Attributes:
        primitive: The op.
        params: Its parameters.
        key: Stands for `params` in comparisons.
        operands: Where its operands are.
        dtypes: The dtype in which it reads each of them.
        broadcast: Whether to broadcast operands before narrowing them.
        mark: The decision made for it.
        traceback: Its source line, or None for the caller's.
        names: Its scopes, relative to the caller's.
    """

    primitive: Primitive
    params: dict[str, Any] = dataclasses.field(compare=False)
    key: Hashable
    operands: tuple[Slot | Constant, ...]
    dtypes: tuple[Any, ...]
    broadcast: bool
    mark: Mark
    traceback: Any = dataclasses.field(default=None, compare=False)
    names: Any = dataclasses.field(default=_jax.NO_NAMES, compare=False)


class Program(NamedTuple):
    instructions: tuple[Instruction, ...]
    result: Slot


# Gets a value's place, the value, and the operands that made it. Returns what to use for it.
Edit = Callable[[Slot, Any, Sequence[Any]], Any]


def run(program: Program, arrays: Sequence[Any], edit: Edit | None = None) -> Any:
    """Returns the program's result. `edit` sees each input and each instruction's results."""
    slots: dict[Slot, Any] = {}
    wide: dict[Slot, Any] = {}

    def store(slot: Slot, array: Any, operands: Sequence[Any] = ()) -> None:
        slots[slot] = edit(slot, array, operands) if edit else array

    def fetch(where: Slot | Constant, dtype: Any) -> Any:
        if isinstance(where, Constant):
            return np.frombuffer(where.bits, where.dtype).astype(dtype).reshape(())
        if dtype != F32:
            return cast(slots[where], dtype) if dtype in CASTABLE else slots[where]
        if where not in wide:  # Shared, so that its gradient is summed in float32.
            wide[where] = cast(slots[where], F32)
        return wide[where]

    for number, array in enumerate(arrays):
        store(Slot(number), array)
    outer = _jax.name_stack()
    for number, step in enumerate(program.instructions, len(arrays)):
        with _jax.located(step.traceback, outer + step.names.extend(step.mark)):
            operands = [fetch(*pair) for pair in zip(step.operands, step.dtypes, strict=True)]
            if step.broadcast:
                # The backward pass sums over a broadcast, which must happen in float32.
                shape = jnp.broadcast_shapes(*map(jnp.shape, operands))
                like = next(x for x in operands if jnp.shape(x) == shape or x is operands[-1])
                for i, (where, dtype) in enumerate(zip(step.operands, step.dtypes, strict=True)):
                    if dtype in NARROW and is_tracer(operands[i]) and operands[i].shape != shape:
                        operands[i] = cast(_jax.broadcast(fetch(where, F32), shape, like), dtype)
            results = step.primitive.bind(*operands, **step.params)
            for i, result in enumerate(results if step.primitive.multiple_results else [results]):
                store(Slot(number, i), result, operands)
    return slots[program.result]
