"""Runs a matmul whose backward pass rebuilds an operand from its chain, rather than saving it.

The chain's own backward pass saves what it starts from anyway, so the operand takes no memory.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from autoprec._cast import backward, marks
from autoprec._cast.values import Value
from autoprec._formats.matmul import Format, Matmul
from autoprec._policy.dtypes import NAMES


@dataclasses.dataclass(frozen=True)
class _Product:
    """A matmul without its arrays. `key` stands for `matmul`, so that equal layers are equal."""

    format: Format
    mark: marks.Mark
    plans: tuple[backward.Plan | None, ...]
    key: Hashable
    matmul: Matmul = dataclasses.field(compare=False)


def applies(format: Format, matmul: Matmul, operands: Sequence[Value]) -> bool:
    """Returns whether an operand can be rebuilt, and the format would save it as it is."""
    one_pass = format.name == NAMES[format.operand_dtype]
    return one_pass and not matmul.extra and any(value.origin for value in operands)


def product(
    format: Format, matmul: Matmul, operands: Sequence[Value], mark: marks.Mark, *, labelled: bool
) -> Any:
    """Returns what `format.run` does. See `recompute.settle` for `labelled`."""
    plans, origins = zip(*(value.origin or (None, None) for value in operands), strict=True)
    key = matmul.primitive, tuple(matmul.params.items()), matmul.wide_result
    arrays = tuple(value.read(format.operand_dtype) for value in operands)
    run = _run if labelled else _shared
    return run(_Product(format, mark, plans, key, matmul), arrays, origins)


def _run(what: _Product, operands: tuple[Any, ...], origins: tuple[Any, ...]) -> Any:
    run = functools.partial(what.format.run, what.matmul)

    @jax.custom_jvp
    def multiply(operands: tuple[Any, ...], origins: tuple[Any, ...]) -> Any:
        return run(*operands)

    def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        kept = [x if origin is None else origin for x, origin in zip(*primals, strict=True)]
        derivative = jax.checkpoint(functools.partial(_tangent, what), prevent_cse=False)
        with jax.named_scope(what.mark):
            return run(*primals[0]), derivative(kept, backward.nonzero(tangents[0]))

    multiply.defjvp(jvp, symbolic_zeros=True)
    return multiply(operands, origins)


# The jit lets JAX differentiate the matmul once for all layers.
_shared = jax.jit(_run, static_argnums=0)


def _tangent(what: _Product, kept: Sequence[Any], moving: dict[int, Any]) -> Any:
    """Returns the product's tangent, given each operand or else the arrays that rebuild it."""
    with jax.named_scope(marks.RECOMPUTE):
        operands = [
            x if plan is None else backward.rebuild(plan, *x)
            for plan, x in zip(what.plans, kept, strict=True)
        ]
    run = functools.partial(what.format.run, what.matmul)
    return backward.partial_tangent(run, operands, moving)
