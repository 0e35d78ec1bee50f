"""Runs a matmul whose backward pass rebuilds an operand from its chain, rather than saving it.

The chain's own backward pass saves what it starts from anyway, so the operand takes no memory.
"""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import numpy as np

from autoprec import _jax
from autoprec._cast import decisions, marks
from autoprec._cast.caster import Caster
from autoprec._cast.op import Op
from autoprec._cast.values import Value, cast
from autoprec._formats.matmul import Format, Matmul, is_plain
from autoprec._jax import Array, Aval, Eqn
from autoprec._passes.program import Replacement, replacement, site_of
from autoprec._passes.recompute.keeping import Kept

_WHY = "the backward pass rebuilds a norm's result from its input and statistics"


class Rebuildable(Value):
    """A chain's result, with what gives it again from the chain's inputs and statistics."""

    def __init__(self, data: Any, aval: Aval, kept: Kept, origin: Any) -> None:
        super().__init__(data, aval)
        self.kept, self.origin = kept, origin


def matmul_of_chains(caster: Caster, eqn: Eqn) -> Eqn:
    """Returns a matmul that rebuilds its operands, if it would save them as they are."""

    def run(operands: list[Value]) -> list[Value]:
        op = Op.of(eqn, operands, site_of(eqn))
        matmul, format, mark = decisions.matmul_format(op)
        chains = tuple(x if isinstance(x, Rebuildable) else None for x in operands)
        if format and is_plain(format) and not matmul.extra and any(chains):
            format = _Rebuilding(format, chains, format.name, format.operand_dtype)
        return [caster.multiply(op, matmul, format, mark)]

    return replacement(eqn, eqn.invars, eqn.outvars, Replacement(run))


@dataclasses.dataclass(frozen=True)
class _Rebuilding:
    inner: Format
    chains: tuple[Rebuildable | None, ...]
    name: str
    operand_dtype: np.dtype

    def choose(self, matmul: Matmul) -> tuple[Format, str]:
        return self, ""

    def run(self, matmul: Matmul, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        plans = tuple(x.kept if x else None for x in self.chains)
        what = _Multiplication(self.inner, plans, matmul.key, matmul)
        with jax.named_scope(marks.labels("rebuild", _WHY)):
            return rebuilt(what, (lhs, rhs), tuple(x and x.origin for x in self.chains))


@dataclasses.dataclass(frozen=True)
class _Multiplication:
    """A matmul without its arrays. `key` stands for `matmul`, so that equal layers are equal."""

    format: Format
    plans: tuple[Kept | None, ...]
    key: Hashable
    matmul: Matmul = dataclasses.field(compare=False)


@functools.partial(jax.jit, static_argnums=0)  # So JAX differentiates it once for all layers.
def rebuilt(what: _Multiplication, operands: tuple[Any, ...], origins: tuple[Any, ...]) -> Any:
    run = functools.partial(what.format.run, what.matmul)

    @jax.custom_jvp
    def multiply(operands: tuple[Any, ...], origins: tuple[Any, ...]) -> Any:
        return run(*operands)

    def tangent(kept: Sequence[Any], moving: dict[int, Any]) -> list[Any]:
        with jax.named_scope(marks.RECOMPUTE):
            arrays = [
                x if plan is None else again(plan, *x)
                for plan, x in zip(what.plans, kept, strict=True)
            ]

        return _jax.pushed(lambda *xs: [run(*xs)], arrays, moving)[1]

    def again(plan: Kept, arrays: Sequence[Array], saved: Sequence[Any]) -> Any:
        given = dict(zip([*plan.exact, *plan.statistics], saved, strict=True))
        return cast(*plan.run(arrays, given), what.format.operand_dtype)  # type: ignore[call-arg]

    def jvp(primals: Any, tangents: Any) -> tuple[Any, Any]:
        kept = [
            x if plan is None else (plan.stored(origin[0]), origin[1])
            for plan, x, origin in zip(what.plans, *primals, strict=True)
        ]
        moving = _jax.nonzero(tangents[0])
        # A checkpoint's policy sees the dot in the format's rule, and not in its function.
        out, _ = jax.jvp(run, primals[0], primals[0])
        return out, _jax.checkpoint(tangent, kept, moving)[0]

    multiply.defjvp(jvp, symbolic_zeros=True)
    return multiply(operands, origins)
