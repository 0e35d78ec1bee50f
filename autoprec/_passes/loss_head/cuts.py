"""Decides along which axis a head is cut, into how many chunks, and what runs in each."""

import dataclasses
import math
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from autoprec import _jax
from autoprec._facts import axes, links
from autoprec._facts.expansions import SMALL
from autoprec._facts.layouts import Axis, Layout, axes_of
from autoprec._jax import AnyJaxpr, Aval, Eqn, Literal, Var, is_inexact
from autoprec._policy import safety

# A chunk adds to the weight's float32 gradient: 8 bytes moved for each 2 * rows operations. An H100
# does 230 in the time of a byte, so below some 900 rows that would be the longer part, whatever the
# head's size. This is twice that, on each device. More rows would only hold more.
ROWS = 2048
MIN_ROWS, MIN_CHUNKS = 256, 4

_TOTALS = {"reduce_sum": jnp.sum, "reduce_max": jnp.max, "reduce_min": jnp.min}
_TOTALS |= {"reduce_and": jnp.all, "reduce_or": jnp.any}


@dataclasses.dataclass(frozen=True)
class Cut:
    """How a head is divided.

    Attributes:
        axis: The axis of the logits that is cut. Chunk `i` has every `count`th row from row `i`,
            so each device that holds a stretch of the rows has a share of every chunk.
        count: The number of chunks.
        rows: The number of rows in all.
        layouts: Where that axis is in each value that derives from the logits.
        mesh: The mesh of the logits.
        inside: Those of the values that are made a chunk at a time.
        kept: What each chunk gives. Each is small, or else only a total of it is read, and the
            chunk's part of that reduction comes with it.
        tail: The ops that derive from the logits and run once, after the chunks.
    """

    axis: Axis
    count: int
    rows: int
    layouts: dict[Var, Layout]
    mesh: Any
    inside: set[Var] = dataclasses.field(default_factory=set)
    kept: list[tuple[Any, Eqn | None]] = dataclasses.field(default_factory=list)
    tail: list[Any] = dataclasses.field(default_factory=list)

    def summed(self, var: Var, total: Eqn | None) -> list[int]:
        """Returns the dimensions over which a chunk reduces a value before it keeps it."""
        dims = total.params["axes"] if total else ()
        return [dim for dim in dims if self.axis not in self.layouts[var][dim]]

    def reduced(self, piece: Any, var: Var, total: Eqn | None) -> Any:
        """Returns what a chunk keeps of its piece of a value."""
        if total is None:
            return piece
        reduce: Any = _TOTALS[total.primitive.name]
        return reduce(piece, self.summed(var, total), keepdims=True).astype(piece.dtype)

    def affine(self) -> set[Var]:
        """Returns the tail's values whose derivative by what is kept does not depend on that."""
        found = {var for var, _ in self.kept if is_inexact(var.aval)}
        for eqn in self.tail:
            moving = [
                i for i, x in enumerate(eqn.invars) if isinstance(x, Var) and x in self.layouts
            ]
            if all(eqn.invars[i] in found for i in moving) and is_linear(eqn, moving):
                found.update(x for x in eqn.outvars if is_inexact(x.aval))
        return found.difference(var for var, _ in self.kept)


def is_linear(eqn: Eqn, moving: Sequence[int]) -> bool:
    """Returns whether an op is linear in the operands at these positions."""
    name = eqn.primitive.name
    if name in ("mul", "dot_general", "div"):
        return len(moving) == 1 and (name != "div" or moving[0] == 0)
    linear = safety.kind_of(eqn) in safety.LINEAR_KINDS or safety.has(eqn, safety.LABEL)
    return linear or name in ("reduce_sum", "select_n")


def has_linear_rule(eqn: Eqn) -> bool:
    """Returns whether an op's gradient grows as its cotangent does. A `custom_vjp` may clip it."""
    if eqn.primitive.name != _jax.CUSTOM_VJP:
        return True
    rule = _jax.split_closed(_jax.reverse_rule(eqn))[0]
    scaled = set(rule.invars[len(eqn.invars) :])
    for op in rule.eqns:
        moving = [i for i, x in enumerate(op.invars) if isinstance(x, Var) and x in scaled]
        adds = op.primitive.name in ("add", "sub", "add_any") and len(moving) == 1
        if moving and (adds or not is_linear(op, moving) or not is_inexact(op.outvars[0].aval)):
            return False
        scaled.update(op.outvars if moving else ())
    makers = _jax.makers(rule)
    others = (
        _jax.origin(makers, x, _is_move) for x in _jax.variables(rule.outvars) if x not in scaled
    )
    return all(isinstance(x, Literal) and not np.any(x.val) for x in others)


def _is_move(eqn: Eqn) -> bool:
    return safety.has(eqn, safety.RESHAPES) or safety.kind_of(eqn) == safety.CAST


def choose(jaxpr: AnyJaxpr, dot: Eqn, wanted: Collection[Var], weight: int) -> Cut | str:
    """Returns the best way to cut a head, or why there is none.

    Args:
        jaxpr: The head.
        dot: The op that makes its logits.
        wanted: The small values that the program has.
        weight: The operand of `dot` that is more likely the weight.
    """
    logits: Any = dot.outvars[0]
    flow, sides = axes.follow(jaxpr, logits), links.links(dot).operands
    reasons, mesh = [], logits.aval.sharding.mesh
    for axis in sorted(
        axes_of(flow.layouts[logits]),
        key=lambda a: (a.dim in sides[weight], -a.size, -(a.dim or 0)),
    ):
        side = sides[1 - weight] if axis.dim in sides[1 - weight] else sides[weight]
        rows = math.prod(size for dim, size in enumerate(logits.aval.shape) if dim in side)
        count = _count(axis, rows, logits.aval)
        found = _divide(jaxpr, dot, wanted, Cut(axis, count, rows, flow.layouts, mesh), flow)
        if isinstance(found, Cut) and count >= 2:
            return found
        reasons.append(found if isinstance(found, str) else "it has too few rows to divide")
    return reasons[0]


def _count(axis: Axis, rows: int, aval: Aval) -> int:
    """Returns a number of chunks, which divides each device's share of `axis` if it can."""
    mesh = aval.sharding.mesh
    devices = math.prod(mesh.shape[name] for name in (*mesh.auto_axes, *mesh.explicit_axes))
    aim = max(min(MIN_CHUNKS, rows // MIN_ROWS), -(-rows // (ROWS * devices)))
    names = jax.tree.leaves(aval.sharding.spec[axis.dim])
    share, rest = divmod(aval.shape[axis.dim] // math.prod(map(mesh.shape.get, names)), axis.stride)
    room = 1 if rest else math.gcd(axis.size, share)
    divisors = (n for n in range(1, 2 * aim + 1) if room % n == 0)
    best = min(divisors, key=lambda n: max(n / aim, aim / n))
    return aim if 2 * best <= aim <= room == axis.size else best


def _divide(
    jaxpr: AnyJaxpr, dot: Eqn, wanted: Collection[Var], cut: Cut, flow: axes.Flow
) -> Cut | str:
    limit, inside = dot.outvars[0].aval.size // SMALL, cut.inside
    inside.update(dot.outvars)
    kept: dict[tuple[Var, Eqn | None], None] = {}
    for eqn in _jax.needed(jaxpr.eqns, list(wanted)):
        operands: list[Any] = [x for x in _jax.variables(eqn.invars) if x in flow.layouts]
        if not operands:
            continue
        if (
            inside.issuperset(operands)
            and eqn not in flow.mixed.get(cut.axis, ())
            and all(cut.axis in axes_of(flow.layouts[x]) for x in eqn.outvars)
        ):
            inside.update(eqn.outvars)
            continue
        cut.tail.append(eqn)
        for var in filter(inside.__contains__, operands):
            total = eqn if var.aval.size > limit and eqn.primitive.name in _TOTALS else None
            reduced = math.prod(var.aval.shape[dim] for dim in cut.summed(var, total))
            if var.aval.size // reduced > limit:
                return f"its {eqn.primitive.name} reads the logits of other rows"
            kept[var, total] = None
    cut.kept.extend(kept | dict.fromkeys((var, None) for var in wanted if var in inside))
    return cut
