"""Runs the program's own ops on a block of queries at a time, and again in the backward pass."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from autoprec import _jax
from autoprec._facts import axes
from autoprec._facts.layouts import Axis, Block, Span, axes_of, put, take
from autoprec._jax import Array, Atom, DType, Eqn
from autoprec._passes.attention.masks import Band
from autoprec._passes.attention.roles import Roles
from autoprec._passes.attention.softmax import Softmax
from autoprec._policy.dtypes import NARROW

ROWS = 128  # Fewer queries than this make a matmul slow.
_CPU_SCORES, _SCORES = 2**18, 2**25  # In one block: what fits a core's cache, or fills a GPU.
_CPU_LOOPS, _LOOPS = 8, 4  # Each range of keys is a loop of its own to compile.


class _Loop(NamedTuple):
    """Blocks of one shape: each axis in `steps` goes through `count` spans from its first."""

    steps: dict[Axis, tuple[Span, int]]

    def block(self, index: Any) -> Block:
        block = {}
        for axis, (span, count) in reversed(self.steps.items()):
            block[axis] = span
            if count > 1:
                block[axis] = Span(
                    span.start + lax.rem(index, jnp.int32(count)) * span.size, span.size
                )
                index = lax.div(index, jnp.int32(count))
        return block

    def run(self, body: Callable[[Any, Block], Any], carry: Any) -> Any:
        indices = lax.iota(jnp.int32, math.prod(count for _, count in self.steps.values()))
        return lax.scan(lambda x, i: (body(x, self.block(i)), None), carry, indices)[0]


class Blockwise:
    """One way to cut an attention into blocks.

    Only queries are cut, unless `target` says that no other axis can be sharded. Keys outside
    `band` are left out.
    """

    def __init__(
        self,
        roles: Roles,
        softmax: Softmax,
        dtype: DType,
        target: _jax.Hardware | None = None,
        band: Band | None = None,
    ) -> None:
        self._roles, self._layout = roles, roles.flow.layouts[roles.result]
        self._softmax = softmax
        self._aval = roles.result.aval.update(dtype=dtype, weak_type=False)
        self._loops = _loops(roles, target, band)
        cut = {axis for loop in self._loops for axis in loop.steps}
        self._plan = axes.Plan(roles.jaxpr, [(roles.result, self._layout)], cut, roles.flow.layouts)

    def forward(self, xs: Sequence[Array]) -> jax.Array:
        """Returns the attention's result. Any transformation can go through this."""
        sources = self._plan.prepare(xs, self._roles.bind)

        def body(out: jax.Array, block: Block) -> jax.Array:
            def piece(*sources: Any) -> jax.Array:
                return self._run(self._plan.take(sources, block), block)

            return put(out, jax.checkpoint(piece, prevent_cse=False)(*sources), self._layout, block)

        out = _jax.zeros(self._aval)
        for loop in self._loops:
            out = loop.run(body, out)
        return out

    def backward(self, moving: Sequence[int], xs: Sequence[Array], cotangent: Array) -> list[Any]:
        """Returns the gradients of the `moving` inputs, summed over the blocks in float32."""
        roles, plan = self._roles, self._plan
        live = [
            i
            for i, (var, _) in enumerate(plan.sources)
            if _is_float(var) and roles.inputs_of(var) & set(moving)
        ]

        def prepare(*moved: Array) -> tuple[list[Any], list[Any]]:
            sources = plan.prepare(replaced(xs, moving, moved), roles.bind)
            return [_wide(sources[i]) for i in live], sources

        def body(totals: list[Any], block: Block) -> list[Any]:
            pieces = plan.take(sources, block)
            _, pull = jax.vjp(
                lambda *moved: self._run(replaced(pieces, live, moved), block),
                *(_wide(pieces[i]) for i in live),
            )
            grads = pull(take(cotangent, self._layout, block))
            return [
                put(total, take(total, layout, block) + grad, layout, block)
                for total, grad, layout in zip(totals, grads, layouts, strict=True)
            ]

        # Without the barrier, XLA would keep the forward pass's scores rather than recompute them.
        xs, cotangent = _jax.after(xs, cotangent)
        wide, unprepare, sources = jax.vjp(prepare, *(xs[i] for i in moving), has_aux=True)
        layouts = [plan.sources[i][1] for i in live]
        totals = [_jax.zeros(jax.typeof(x)) for x in wide]
        for loop in self._loops:
            totals = loop.run(body, totals)
        return list(unprepare(totals))

    def _run(self, pieces: Sequence[Any], block: Block) -> jax.Array:
        def bind(eqn: Eqn, *arrays: Array, **changed: Any) -> Any:
            is_shift = eqn.primitive.name == "reduce_max" and self._roles.derived(eqn.invars[0])
            if is_shift and self._softmax.skips:  # Its gradient is zero, and slow to compute.
                arrays = lax.stop_gradient(arrays)
            return self._roles.bind(eqn, *arrays, **changed)

        return self._plan.run(pieces, block, bind)[0].astype(self._aval.dtype)


def replaced(items: Sequence[Any], places: Sequence[int], others: Sequence[Any]) -> list[Any]:
    """Returns `items` with `others` at `places`."""
    return _jax.swapped(items, dict(zip(places, others, strict=True)))


def _is_float(var: Atom) -> bool:
    return jnp.issubdtype(var.aval.dtype, jnp.inexact)


def _wide(x: Any) -> Any:
    return x.astype(jnp.float32) if x.dtype in NARROW else x


def budget(platform: str) -> int:
    """Returns how many scores a block should hold."""
    return _CPU_SCORES if platform == "cpu" else _SCORES


def most_loops(platform: str) -> int:
    """Returns how many ranges of keys a causal attention gets."""
    return _CPU_LOOPS if platform == "cpu" else _LOOPS


def rows_for(platform: str, queries: int, *, skips: bool) -> int:
    """Returns the queries in a block. There are at least two, and short ones if they skip keys."""
    most = ROWS if platform == "cpu" else 8 * ROWS
    rows = max(min(most, queries // (most_loops(platform) if skips else 2)) // ROWS, 1) * ROWS
    return min(rows, -(-queries // 2))


def divisor(number: int, most: int) -> int:
    """Returns the largest divisor of `number` up to `most`, or 1."""
    return max(n for n in range(1, min(max(most, 1), number) + 1) if number % n == 0)


def _loops(roles: Roles, target: _jax.Hardware | None, band: Band | None) -> list[_Loop]:
    queries = roles.queries
    platform, devices = (target.platform, target.unsharded) if target else ("", 0)
    kept = axes_of(roles.flow.layouts[roles.result])
    others = [a for a in roles.axes if a != queries and a in kept and roles.flow.keeps_apart(a)]
    per_row = math.prod(axis.size for axis in roles.axes if axis != queries)
    rows = rows_for(platform, queries.size, skips=band is not None)
    if devices != 1:
        rows = min(rows, max(budget(platform) * devices // per_row // ROWS, 1) * ROWS)
    length = -(-queries.size // (rows * most_loops(platform))) * rows if band else queries.size
    whole = queries.size - queries.size % rows
    edges = sorted({*range(0, whole, length), whole, queries.size})
    loops = []
    for start, end in itertools.pairwise(edges):
        size = min(rows, end - start)
        steps, scores = {queries: (Span(start, size), (end - start) // size)}, size * per_row
        if band:
            [keys] = roles.keys
            first, last = int(band.first[start:end].min()), int(band.end[start:end].max())
            steps[keys] = Span(first, last - first), 1
            scores = scores // keys.size * (last - first)
        for axis in others if devices == 1 else ():
            size = divisor(axis.size, budget(platform) * axis.size // scores)
            if size < axis.size:
                steps = {axis: (Span(0, size), axis.size // size), **steps}
                scores = scores // axis.size * size
        loops.append(_Loop(steps))
    return loops
